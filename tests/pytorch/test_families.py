"""Tests that each family's table serves `from_gguf`, `evaluate`, calibration and imatrices."""

import copy
import dataclasses
import functools
import io
import re

import numpy as np
import pytest
import torch
import transformers as hf
from synthetic_text import TEXT
from tiny_models import TOKENS, compute_error, compute_logits

import nuqcodec as nq
import nuqcodec.torch as nt
from asv_benches.baselines import llama_programs
from nuqcodec import models
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.models.architectures.exports import open_export
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.torch.calibration.language_model import LanguageModel
from synthetic_checkpoints import CASES, write_synthetic_checkpoint

pytestmark = [
    pytest.mark.usefixtures("working_directory"),
    pytest.mark.filterwarnings("ignore:.*had to be dequantized.*kv_b_proj"),  # its halves have different block axes
]

LOADED_CASES = [name for name, case in CASES.items() if "quantization_config" not in case.config]
"""All but the case in MXFP4, which an export keeps in that type."""
CALIBRATED_CASES = ["gpt2", "granite_moe", "gpt_oss", "qwen35_moe", "gemma4_moe", "deepseek_v3", "ministral3"]


def mark_slow(names, quick=()):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.families) for name in names]


@pytest.fixture(scope="module")
def write_checkpoint(tmp_path_factory):
    """A function from a case's name to its directory, its float32 GGUF file and its transformers model."""

    @functools.cache
    def write_once(name):
        model = write_synthetic_checkpoint(directory := tmp_path_factory.mktemp(name), name)
        models.quantize(directory, path := tmp_path_factory.mktemp("export") / f"{name}.gguf", "F32")
        return directory, path, model

    return write_once


@pytest.fixture
def text_path(working_directory, tmp_path):
    (path := tmp_path / "text").write_text(TEXT)
    return path


@pytest.fixture
def short_text_path(tmp_path):
    (path := tmp_path / "short_text").write_text(TEXT[:100])
    return path


@torch.no_grad()
def compute_outputs(model):
    if model.config.model_type == "bert":
        return model.base_model(TOKENS).last_hidden_state
    return model(TOKENS, use_cache=False).logits


def load_float32(path):
    return nt.set_precision(nt.from_gguf(path, dtype=torch.float32, attn_implementation="eager"), "exact")


@pytest.mark.parametrize("name", mark_slow(LOADED_CASES, ["granite_moe"]))
def test_exported_file_gives_original_outputs(write_checkpoint, name):
    directory, path, original = write_checkpoint(name)
    assert compute_error(compute_outputs(load_float32(path)), expected := compute_outputs(original)) < 1e-4
    models.quantize(directory, "packed.gguf", "Q8_0")
    models.dequantize("packed.gguf", "dequantized.gguf")
    outputs = compute_outputs(load_float32("packed.gguf"))  # it warns if it must dequantize a weight
    assert compute_error(outputs, compute_outputs(load_float32("dequantized.gguf"))) < 1e-3
    assert compute_error(outputs, expected) < 0.3  # some tokens are routed to other experts


def convert_to_older_deepseek(tensors, metadata):
    for layer in range(2):
        keys, values = (tensors.pop(f"blk.{layer}.attn_{role}_b.weight") for role in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 64)
    for role in ("key", "value"):
        metadata[f"deepseek2.attention.{role}_length"] = metadata.pop(f"deepseek2.attention.{role}_length_mla")


def remove_expert_sizes(tensors, metadata):
    for key in [key for key in metadata if re.search("expert_(shared_)?feed_forward_length", key)]:
        del metadata[key]


def fuse_gates(tensors, metadata):
    parts = [tensors.pop(f"blk.0.ffn_{role}_exps.weight") for role in ("gate", "up")]
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(parts, 1)


@pytest.mark.families
@pytest.mark.parametrize(
    ("name", "change_layout"),
    [
        ("deepseek_v3", convert_to_older_deepseek),
        ("qwen2_moe", remove_expert_sizes),
        ("qwen35_moe", remove_expert_sizes),
        ("qwen35_moe", fuse_gates),
        ("gemma2", lambda tensors, _: tensors.update({"output.weight": tensors["token_embd.weight"]})),
    ],
)
def test_layouts_of_other_converters_give_original_outputs(write_checkpoint, name, change_layout):
    _, path, original = write_checkpoint(name)
    change_layout(tensors := dict(exported := nq.load(path)), metadata := exported.metadata.copy())
    nq.save("changed.gguf", tensors, metadata)
    assert compute_error(compute_outputs(load_float32("changed.gguf")), compute_outputs(original)) < 1e-4


@pytest.mark.parametrize("name", mark_slow({CASES[name].model_class: name for name in LOADED_CASES}.values()))
def test_evaluate_compares_checkpoint_with_its_export(write_checkpoint, text_path, name):
    directory, path, _ = write_checkpoint(name)
    if CASES[name].architecture == "bert":
        with pytest.raises(ValueError, match="is a bert model, not a causal language model"):
            nt.evaluate(path, directory, text_path)
    else:
        assert nt.evaluate(directory, path, text_path, chunks=1, context=16).kl_divergence.value < 1e-6


@pytest.mark.parametrize("name", mark_slow(CALIBRATED_CASES))
def test_calibrating_checkpoint_equals_calibrating_its_export(write_checkpoint, short_text_path, name):
    calibration = nt.Calibration(short_text_path)
    for source, output in zip(write_checkpoint(name), ("direct.gguf", "indirect.gguf"), strict=False):
        report = models.quantize(source, output, "Q4_0", calibration=calibration, effort="fast")
    actual, expected = nq.load("direct.gguf"), nq.load("indirect.gguf")
    packed_names = [tensor for tensor, info in expected.info.items() if info.packed]
    assert all(np.array_equal(actual.read_bytes(tensor), expected.read_bytes(tensor)) for tensor in packed_names)
    # No matmul of transformers' model has the input axis of these tensors.
    excluded = r"attn_k_b|blk\.4\." + (r"|token_embd" if "output.weight" in expected else "")
    calibrated_count = sum(not re.search(excluded, tensor) for tensor in packed_names)
    assert any(note.startswith(f"Calibrated: {calibrated_count} of") for note in report.notes)


@pytest.mark.families
def test_calibration_for_gemma_cpp_covers_concatenated_keys_and_values(short_text_path):
    case = dataclasses.replace(CASES["gemma2"], config=CASES["gemma2"].config | {"rms_norm_eps": 1e-6})
    original = write_synthetic_checkpoint("gemma", case)
    model = LanguageModel(open_export(open_source("gemma"), ".sbs")).load_model("cpu")
    model.set_attn_implementation("eager")
    assert compute_error(compute_outputs(model), compute_outputs(original)) < 1e-4
    report = models.quantize("gemma", "model.sbs", "NUQ", calibration=nt.Calibration(short_text_path))
    assert any(re.match(r"Calibrated: (\d+) of \1 ", note) for note in report.notes)


@pytest.mark.families
def test_size_target_measures_exported_tensors(write_checkpoint, short_text_path):
    options = {"calibration": nt.Calibration(short_text_path), "target_bpw": 5, "dry_run": True}
    direct, indirect = (
        models.quantize(source, "out.gguf", **options) for source in write_checkpoint("deepseek_v3")[:2]
    )
    assert all(direct.tensors[name].after == indirect.tensors[name].after for name in indirect.allocated_names)


@pytest.mark.parametrize("name", mark_slow(CALIBRATED_CASES))
def test_imatrix_of_checkpoint_has_entries_of_its_export(write_checkpoint, short_text_path, name):
    directory, path, _ = write_checkpoint(name)
    nt.save_imatrix(directory, "actual.gguf", short_text_path)
    nt.save_imatrix(path, "expected.gguf", short_text_path)
    actual = read_imatrix("actual.gguf")
    for entry, expected in read_imatrix("expected.gguf").items():
        if "gate_inp" not in entry:
            np.testing.assert_allclose(actual[entry], expected, rtol=0.05, err_msg=entry)


@pytest.mark.llamacpp
@pytest.mark.parametrize("name", ["qwen35_text", "gemma4_moe", "deepseek_v3"])
def test_imatrix_of_checkpoint_matches_llama_imatrix(write_checkpoint, text_path, tmp_path, name):
    directory, path, _ = write_checkpoint(name)
    nt.save_imatrix(directory, "actual.gguf", text_path, chunks=4)
    llama_programs.save_imatrix(path, text_path, tmp_path / "expected.gguf", 2)
    actual = read_imatrix("actual.gguf")
    for entry, expected in read_imatrix("expected.gguf").items():
        if "gate_inp" not in entry:
            # llama.cpp's chunks are twice as long, and its attn_v_b reads the latent vectors after attention.
            correlation = np.corrcoef(actual[entry].ravel(), expected.ravel())[0, 1]
            assert correlation > (0.5 if "attn_v_b" in entry else 0.8), entry


@pytest.fixture(scope="module")
def qwen35_files(write_checkpoint, tmp_path_factory):
    """A Qwen3.5 file in which each block of ssm_out spans several heads, and its dequantized model."""
    directory = tmp_path_factory.mktemp("qwen35")
    models.quantize(write_checkpoint("qwen35_text")[0], directory / "packed.gguf", "Q4_K_M", effort="fast")
    models.dequantize(directory / "packed.gguf", directory / "dequantized.gguf")
    return directory / "packed.gguf", load_float32(directory / "dequantized.gguf")


def get_output_projection(model):
    return model.model.layers[0].linear_attn.out_proj


def pickle_and_load(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.families
def test_permuted_weight_stays_packed_and_hides_its_order(qwen35_files, device):
    path, reference = qwen35_files
    layer, expected = get_output_projection(load_float32(path)).to(device), get_output_projection(reference).weight
    assert isinstance(layer, nt.QuantLinear) and layer.weight.format == "Q4_K"
    other = nt.QuantLinear(nq.encode(torch.zeros_like(expected), "Q8_0"), device=device)
    other.load_state_dict(layer.state_dict())
    compiled = torch.compile(copy.deepcopy(layer), backend="aot_eager", fullgraph=True)
    empty = copy.deepcopy(layer).to("meta")
    empty.load_state_dict(layer.state_dict(), assign=True)
    for variant in (layer, other, compiled, empty.to(device), pickle_and_load(layer), copy.deepcopy(layer).double()):
        x = torch.randn(3, 256, device=device, dtype=variant.weight.dtype, requires_grad=True)
        (y := variant(x)).backward(gradient := torch.randn_like(y))
        assert compute_error(y, x.cpu().float() @ expected.T) < 1e-4
        assert compute_error(x.grad, gradient.cpu().float() @ expected) < 1e-2
        assert torch.equal(variant.weight.dequantize().cpu().float(), expected)
    with pytest.raises(ValueError, match="quantized with permuted columns"):
        layer.weight.quantized()
    assert torch.equal(layer.requires_grad_().weight.cpu(), expected)


@pytest.mark.families
def test_permuted_weight_is_saved_and_dequantized_in_model_order(qwen35_files):
    path, reference = qwen35_files
    (model := load_float32(path)).save_pretrained("saved")
    saved = hf.AutoModelForCausalLM.from_pretrained("saved")
    for variant in (model, saved, nt.dequantize_model(copy.deepcopy(model))):
        assert compute_error(compute_logits(variant), compute_logits(reference)) < 1e-4


@pytest.mark.families
def test_adapter_of_permuted_weight_applies_to_float_model(qwen35_files):
    peft, (path, reference) = pytest.importorskip("peft"), qwen35_files
    config = peft.LoraConfig(target_modules=["out_proj"], init_lora_weights=False, use_dora=True)
    (model := peft.get_peft_model(load_float32(path), config)).save_pretrained("adapter", save_embedding_layers=False)
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(reference), "adapter").merge_and_unload()
    assert compute_error(compute_logits(model), compute_logits(merged)) < 1e-4
    assert compute_error(compute_logits(model), compute_logits(reference)) > 0.1
