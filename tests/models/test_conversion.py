"""Tests a conversion's validation of tensors, its changes to the config, and its report."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nuqcodec as nq
from asv_benches.support.synthetic_models import SyntheticModel
from checkpoints import MATRIX, MATRIX_NAME, write_checkpoint
from nuqcodec import models
from nuqcodec.models.pipeline import kl_estimation, transposition
from nuqcodec.models.planning.name_patterns import PatternIndex
from nuqcodec.testing.samples import sample_normal

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("output", ["output", "output.gguf"])
def test_quantize_rejects_non_finite_copied_tensor(command, dtype, value, output):
    norm = np.where(np.arange(256) == 9, value, 1).astype(dtype)
    write_checkpoint({"model.safetensors": {MATRIX_NAME: MATRIX, "norm.weight": norm}})
    assert "of tensor 'norm.weight' is" in command("quantize", "model", output, "Q8_0", status=1)
    assert not Path(output).exists()


def test_quantize_rejects_non_finite_copied_packed_tensor(command):
    packed = nq.encode(MATRIX, "Q8_0")
    packed.data[34:36] = np.float16([np.nan]).view(np.uint8)
    nq.save("input.gguf", {"blk.0.ffn_up.weight": packed})
    assert "(0, 32) of tensor 'blk.0.ffn_up.weight'" in command("quantize", "input.gguf", "o.gguf", "COPY", status=1)


def test_quantize_copies_parameters_other_than_layer_weights():
    copied = dict.fromkeys(("scale_shift_table", "blocks.0.gate_table", "blocks.0.q.lora_A.weight"), MATRIX)
    copied |= {"blocks.0.modulation": MATRIX[None], "attn.mask": np.triu(MATRIX - np.inf), "large": np.array([1e300])}
    layers = dict.fromkeys(("blocks.0.modulation.1.weight", "attn.in_proj_weight", "mlp.experts.down"), MATRIX)
    nq.save("input.safetensors", copied | layers)
    models.quantize("input.safetensors", "output.safetensors", "Q8_0")
    output = nq.load("output.safetensors")
    assert {name for name, info in output.info.items() if info.packed} == set(layers)
    for name, expected in copied.items():
        np.testing.assert_array_equal(output[name], expected, strict=True)


def test_config_declares_dtype_of_float_output():
    write_checkpoint({"config.json": {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"}}})
    models.quantize("model", "packed", "Q8_0")
    models.quantize("model", "float16", "F16")
    models.dequantize("packed", "decoded")
    for directory, expected in {"packed": "bfloat16", "float16": "float16", "decoded": "float32"}.items():
        config = json.loads(Path(directory, "config.json").read_text())
        assert config["dtype"] == config["text_config"]["torch_dtype"] == expected


@pytest.mark.parametrize("suffix", ["", ".gguf", ".safetensors"])
def test_dequantized_weights_require_allow_requantize(command, suffix):
    write_checkpoint({})
    command("quantize", "model", "packed", "Q4_0")
    command("dequantize", "packed", f"decoded{suffix}")
    command("quantize", f"decoded{suffix}", f"float16{suffix}", "F16")
    for arguments in ([f"decoded{suffix}", "o.gguf", "Q4_0"], ["--target-bpw", 7, f"float16{suffix}", "o.gguf"]):
        assert "were dequantized" in command("quantize", *arguments, status=1)
        command("quantize", "--allow-requantize", *arguments)


def test_compare_omits_total_if_differing_tensors_are_unmeasured(command):
    for path, sign in (("a.safetensors", 1), ("b.safetensors", -1)):
        nq.save(path, {"codes": np.arange(9) * sign, "norm.weight": MATRIX[0]})
    assert "Error: not measured" in command("compare", "a.safetensors", "b.safetensors")
    for other, expected in (("b.safetensors", None), ("a.safetensors", 0)):
        result = json.loads(command("compare", "--json", "a.safetensors", other))
        assert result["relative_error"] == result["largest_error"] == expected


@pytest.mark.parametrize(
    ("option", "value", "matching_value"),
    [
        ("exclude_weights", ["missing"], ["attn_v"]),
        ("include_weights", ["attn", "missing"], ["attn"]),
        ("output_tensor_type", "Q8_0", "Q8_0"),
        ("token_embedding_type", "Q8_0", "Q8_0"),
        ("leave_output_tensor", True, True),
    ],
)
def test_quantize_reports_unmatched_option(option, value, matching_value):
    model = SyntheticModel(is_tied=False, max_rows=2)
    imatrix = model.save_imatrix(Path("imatrix.gguf"))
    nq.save("layers.gguf", {name: tensor for name, tensor in model.make_tensors().items() if name.startswith("blk")})
    for source, option_value, expected in (
        ("layers.gguf", value, 1),
        (model.save(Path("whole.gguf")), matching_value, 0),
    ):
        notes = models.quantize(source, None, "Q4_K_M", dry_run=True, imatrix=imatrix, **{option: option_value}).notes
        assert sum(note.startswith("No effect") for note in notes) == expected


@pytest.mark.parametrize(("layer_count", "draft_count", "is_accepted"), [(2, 0, False), (4, 0, False), (4, 1, True)])
def test_quantize_checks_imatrix_layer_count(layer_count, draft_count, is_accepted, command):
    SyntheticModel(layer_count=3).save_imatrix(Path("imatrix.gguf"))
    model = SyntheticModel(layer_count=layer_count, max_rows=2)
    nq.save("input.gguf", model.make_tensors(), model.make_metadata() | {"llama.nextn_predict_layers": draft_count})
    output = command("quantize", "--imatrix", "imatrix.gguf", "input.gguf", "Q4_K_M", status=int(not is_accepted))
    assert (f"has 3 layers, but this model has {layer_count}" in output) != is_accepted


@pytest.mark.parametrize("number_type", [int, float])
def test_quantize_accepts_float_head_counts(number_type):
    config = {"num_attention_heads": number_type(8), "num_key_value_heads": number_type(2)}
    write_checkpoint({"config.json": config, "model.safetensors": {"model.layers.0.self_attn.v_proj.weight": MATRIX}})
    (tensor,) = models.quantize("model", None, "Q2_K", dry_run=True).tensors.values()
    assert tensor.after.type == "Q4_K"


PATTERN_TOKENS = st.sampled_from(["a", "B", "1", ".", r"\.", r"\U00000041", "^", "$", r"\d", "a*", "|"])


@given(st.lists(st.lists(PATTERN_TOKENS, max_size=4).map("".join)), st.lists(st.text("abAB1.\n", max_size=6)))
def test_pattern_index_matches_linear_search(patterns, names):
    index = PatternIndex(patterns)
    for name in names:
        matches = (i for i, pattern in enumerate(patterns) if re.search(pattern, name, re.IGNORECASE))
        assert index.find_first_match(name) == next(matches, None)


@pytest.mark.parametrize(("format", "column_count"), [(None, 96), ("Q8_0", 96), ("NUQ", 512), ("NUQ", 99)])
def test_transposed_file_reads_any_byte_range(format, column_count, monkeypatch):
    monkeypatch.setattr(transposition, "_WEIGHTS_PER_READ", 3 * column_count)
    stored = nq.encode(sample_normal(10, column_count), format) if format else sample_normal(10, column_count)
    nq.save("input.safetensors", {"matrix": stored})
    expected = np.ascontiguousarray((nq.decode(stored) if format else stored).T).view(np.uint8).ravel()
    transposed = transposition.TransposedTensorFile(nq.load("input.safetensors"), ["matrix"])
    for start, stop in [(0, None), (0, 0), (4, 12), (38, 1601), (1400, 3000)]:
        np.testing.assert_array_equal(transposed.read_bytes("matrix", start, stop), expected[start:stop])


def test_size_target_is_independent_of_column_chunking(monkeypatch):
    tensors = {f"m{seed}": sample_normal(8, 1024, seed=seed) * np.logspace(0, seed, 1024) ** 0.1 for seed in range(6)}
    nq.save("input.safetensors", tensors)
    reports = [models.quantize("input.safetensors", None, dry_run=True, target_bpw=4.9)]
    monkeypatch.setattr(kl_estimation, "_MAX_COLUMNS", 256)
    reports.append(models.quantize("input.safetensors", None, dry_run=True, target_bpw=4.9))
    assert reports[0].tensors == reports[1].tensors
