"""Tests that other tools' quantized checkpoints decode to their specified values, or are rejected."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import nuqcodec as nq
from checkpoints import write_files
from nuqcodec import models
from nuqcodec.models.pipeline.input_checks import check_source
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.models.pipeline.quantized_sources import derived_tensors, load_weights, stored_matrices
from nuqcodec.models.pipeline.transposition import read_transposed_names
from quantized_checkpoints import (
    CASES,
    EXPERTS,
    FP8_BLOCKS,
    MODULE,
    make_compressed_integers,
    make_compressed_tensors_config,
    make_fp8,
    make_gptq,
)

pytestmark = pytest.mark.usefixtures("working_directory")

WEIGHT = f"{MODULE}.weight"
ONE = np.ones(1, np.float32)


def load_checkpoint(checkpoint, keep_ggml_types=False, **config):
    return load_weights(open_source(checkpoint.write(**config)), keep_ggml_types)


def replace_tensors(checkpoint, changes):
    """Add or replace tensors of `MODULE` by their suffix, and remove those that are None."""
    tensors = checkpoint.tensors | {f"{MODULE}.{suffix}": tensor for suffix, tensor in changes.items()}
    return checkpoint._replace(tensors={name: tensor for name, tensor in tensors.items() if tensor is not None})


@pytest.mark.parametrize("case", CASES)
def test_weights_decode_to_specified_values(case, monkeypatch):
    checkpoint = CASES[case]()
    # Small limits split each matrix into several steps and tiles.
    limit = min(expected.size for expected in checkpoint.expected.values()) // 7
    monkeypatch.setattr(derived_tensors, "MAX_CHUNK_SIZE", limit)
    monkeypatch.setattr(stored_matrices, "_TILE_BYTES", limit // 4)
    tensors = load_checkpoint(checkpoint)
    assert set(tensors) == set(checkpoint.expected)
    for name, expected in checkpoint.expected.items():
        np.testing.assert_array_equal(tensors[name], expected, strict=True)
        stored_info = tensors.get_stored_info(name)
        assert stored_info.type == case.partition("-")[0]
        assert stored_info.packed == (not stored_info.type.endswith("8") and case != "GPTQ-8-bit")

        start, stop = expected.size * 3 // 7, expected.size * 6 // 7  # inside a row, a block and a word
        tensors.prefetch_pages(name, 0, 4 * stop)
        values = tensors.read_bytes(name, 4 * start, 4 * stop).view(np.float32)
        np.testing.assert_array_equal(values, expected.reshape(-1)[start:stop])
    weight_tensors = (tensor for name, tensor in checkpoint.tensors.items() if ".input_" not in name)
    assert sum(tensors.get_stored_info(name).nbytes for name in tensors) == sum(t.nbytes for t in weight_tensors)


@pytest.mark.parametrize(
    ("make_checkpoint", "ggml_type"),
    [
        (CASES["MXFP4-gpt-oss"], "MXFP4"),
        (CASES["MXFP4-deepseek"], "MXFP4"),
        (CASES["INT4-symmetric"], "Q4_0"),
        (CASES["GPTQ-channel"], "Q4_0"),
        (lambda: make_gptq(group_size=64, is_symmetric=True), "Q4_0"),
        (lambda: make_gptq(is_symmetric=True, is_reordered=True), None),
        (lambda: make_gptq(is_symmetric=True, group_size=16), None),
        (lambda: make_compressed_integers(scale_dtype=np.float32), None),
        (CASES["INT4-channel"], None),
        (CASES["GPTQ-v1"], None),
        (CASES["NVFP4-modelopt"], None),
        (CASES["AWQ-gemm"], None),
    ],
)
def test_ggml_types_are_kept_only_without_loss(make_checkpoint, ggml_type):
    checkpoint = make_checkpoint()
    tensors = load_checkpoint(checkpoint, keep_ggml_types=True)
    for name, expected in checkpoint.expected.items():
        assert tensors.info[name].type == (ggml_type or "F32")
        values = gguf.dequantize(tensors.read_bytes(name), gguf.GGMLQuantizationType[ggml_type or "F32"])
        expected = expected.mT if name in read_transposed_names(tensors) else expected
        np.testing.assert_array_equal(values.reshape(tensors.info[name].shape), expected)


def test_layer_is_not_repacked_if_one_scale_underflows_float16():
    checkpoint = make_compressed_integers()
    copies = {
        name.replace(*replacement): tensor
        for name, tensor in checkpoint.tensors.items()
        for replacement in [("up_", "gate_"), (".0.", ".1.")]
    }
    checkpoint.tensors[f"{WEIGHT}_scale"] = checkpoint.tensors[f"{WEIGHT}_scale"].copy()
    checkpoint.tensors[f"{WEIGHT}_scale"][-1, -1] = bfloat16(1e-7)
    tensors = load_checkpoint(checkpoint._replace(tensors=checkpoint.tensors | copies), keep_ggml_types=True)
    assert [name for name, info in tensors.info.items() if info.packed] == [WEIGHT.replace(".0.", ".1.")]


@pytest.mark.parametrize("keep_ggml_types", [False, True])
def test_gpt2_weights_have_conv1d_orientation(keep_ggml_types):
    checkpoint = make_gptq(is_symmetric=True, is_reordered=not keep_ggml_types)
    renamed = {name.replace(MODULE, "h.0.mlp.c_fc"): tensor for name, tensor in checkpoint.tensors.items()}
    tensors = load_checkpoint(checkpoint._replace(tensors=renamed), keep_ggml_types, model_type="gpt2")
    name, expected = "h.0.mlp.c_fc.weight", checkpoint.expected[WEIGHT]
    if keep_ggml_types:
        assert read_transposed_names(tensors) == {name}
        np.testing.assert_array_equal(nq.decode(tensors[name]), expected)
    else:
        values = tensors.read_bytes(name, 4 * 70 * len(expected)).view(np.float32)
        np.testing.assert_array_equal(values, expected.T[70:].reshape(-1))


def test_activation_scales_are_omitted_and_model_parameters_kept():
    attention, checkpoint = "model.layers.0.self_attn", CASES["FP8-tensor"]()
    omitted = [f"{MODULE}.input_scale", f"{attention}.k_scale", f"{attention}.v_proj.v_scale"]
    omitted += [f"{attention}.k_proj.k_bias", f"{EXPERTS}.down_proj_activation_scale"]
    kept = [f"{MODULE}.bias", f"{attention}.q_bias", "model.layers.0.router.scale", "altup.correct_output_scale"]
    checkpoint.tensors.update(dict.fromkeys(omitted + kept, ONE))
    assert set(load_checkpoint(checkpoint)) == {WEIGHT, *kept}


@pytest.mark.parametrize("value", [0, 1])
def test_gptq_placeholder_bias_is_omitted(value):
    checkpoint = replace_tensors(make_gptq(), {"bias": np.full(24, value, np.float16), "g_idx": None})
    assert (f"{MODULE}.bias" in load_checkpoint(checkpoint)) == bool(value)


@pytest.mark.parametrize(
    ("case", "file_name", "contents"),
    [
        ("NVFP4-modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("GPTQ-v1", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("GPTQ-8-bit", "quantize_config.json", {"bits": 4, "group_size": 32, "dynamic": {"+:.*up.*": {"bits": 8}}}),
        ("FP8-tensor", "config.json", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}),
    ],
)
def test_scheme_is_read_from_other_locations(case, file_name, contents):
    checkpoint = CASES[case]()
    write_files(checkpoint.write(quantization_config=None), {file_name: contents})
    np.testing.assert_array_equal(load_weights(open_source("model"))[WEIGHT], checkpoint.expected[WEIGHT])


@pytest.mark.parametrize(
    ("config", "evidence"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"bits": 4}, "with an unnamed method"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size=[128, 0]"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"bits": 2}}}, "bits=2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A16_AWQ"}}},
            "quant_algo='W4A16_AWQ'",
        ),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "config_groups=[1]"),
        (make_compressed_tensors_config("marlin-24"), "format='marlin-24'"),
        (make_compressed_tensors_config("pack-quantized", num_bits=3), "num_bits=3"),
        (make_compressed_tensors_config("dense") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (make_compressed_tensors_config("dense") | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
    ],
)
def test_unsupported_scheme_is_rejected_from_config_alone(config, evidence):
    write_files("model", {"config.json": {"quantization_config": config}})
    with pytest.raises(ValueError, match="cannot be decoded") as error:
        check_source(open_source("model"))
    assert evidence in str(error.value)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("FP8-ragged", {"weight_scale_inv": np.ones((3, 3), np.float32)}, r"block shapes \[\(128, 128\)\]"),
        ("FP8-ragged", {"weight_scale_inv": None}, r"with FP8 \(tensor"),
        ("FP8-tensor", {"weight_scale_inv": np.ones((3, 2), np.float32)}, r"block shapes \[\]"),
        ("FP8-tensor", {"weight_scale_inv": np.ones(3, np.float32)}, "expected a grid"),
        ("FP8-tensor", {"weight_scale_inv": np.ones(1, np.int32)}, "is I32"),
        ("FP8-tensor", {"pre_quant_scale": ONE}, "pre_quant_scale' is not part of a known layout"),
        ("NVFP4-modelopt", {"weight_scale_2": None}, "weight_scale_2' is missing"),
        ("NVFP4-modelopt", {"weight_scale": np.ones((20, 5), np.uint8)}, "block shapes"),
        ("INT4-symmetric", {"weight_shape": np.array([21, 129])}, "rows of 129 codes"),
        ("INT4-symmetric", {"weight_shape": np.array([-21, 128])}, "expected codes for a weight"),
        ("INT4-symmetric", {"weight": np.ones((21, 128), np.float32)}, "not part of a known layout"),
        ("INT4-asymmetric", {"weight_zero_point": None}, "weight_zero_point' is missing"),
        ("INT4-asymmetric", {"weight_zero_point": np.ones((2, 3), np.int32)}, r"expected shape \(3, 3\)"),
        ("GPTQ-v1", {"qweight": np.ones((20, 23), np.int32)}, r"expected shape \(20, 24\)"),
        ("GPTQ-v1", {"qweight": np.ones((0, 24), np.int32)}, "expected non-empty"),
        ("GPTQ-v1", {"g_idx": np.arange(160, dtype=np.int32)}, "group indices from 0 to 4, got 0 to 159"),
        ("GPTQ-v1", {"g_idx": np.zeros(159, np.int32)}, r"expected shape \(160,\)"),
        ("AWQ-gemm", {"act.scales": ONE}, "act.scales' is not part of a known layout"),
    ],
)
def test_unknown_layout_is_rejected(case, changes, message):
    with pytest.raises(ValueError, match=message):
        load_checkpoint(replace_tensors(CASES[case](), changes))[WEIGHT]


def test_ambiguous_block_shape_is_rejected():
    checkpoint = make_compressed_integers((8, 192), group_size=128)
    checkpoint.quantization_config["config_groups"]["group_1"] = {"weights": {"num_bits": 4, "group_size": 96}}
    with pytest.raises(ValueError, match="exactly one of the config's block shapes"):
        load_checkpoint(checkpoint)


@pytest.mark.parametrize("case", ["FP8-ragged", "MXFP4-gpt-oss", "AWQ-gemm"])
def test_dequantize_writes_unquantized_model(case):
    checkpoint = CASES[case]()
    checkpoint.write(text_config={"quantization_config": checkpoint.quantization_config})
    write_files("model", {"hf_quant_config.json": {}, "quantize_config.json": {}})
    models.dequantize("model", "output")
    np.testing.assert_equal(dict(nq.load("output")), checkpoint.expected)
    assert sorted(path.name for path in Path("output").iterdir()) == ["config.json", "model.safetensors"]
    assert "quantization_config" not in Path("output/config.json").read_text()


def test_quantize_reads_fp8_in_several_chunks_without_flag():
    checkpoint = make_fp8(FP8_BLOCKS, (1400, 768), (128, 128), "_scale_inv")
    report = models.quantize(checkpoint.write(), "output", "Q8_0")
    assert report.tensors[WEIGHT].before.type == "FP8"
    np.testing.assert_array_equal(nq.load("output")[WEIGHT].data, nq.encode(checkpoint.expected[WEIGHT], "Q8_0").data)
    assert json.loads(Path("output/config.json").read_text())["quantization_config"]["quant_method"] == "nuqcodec"


@pytest.mark.parametrize("output", ["output.gguf", "output"])
def test_4_bit_source_needs_flag_unless_it_is_copied(output):
    checkpoint = make_gptq(is_symmetric=True)
    source = checkpoint.write(model_type=None)
    with pytest.raises(ValueError, match="already quantized as GPTQ"):
        models.quantize(source, output, "Q8_0")
    models.quantize(source, output, "Q8_0", allow_requantize=True)
    models.quantize(source, output, "Q4_0")
    np.testing.assert_array_equal(nq.decode(nq.load(output)[WEIGHT]), checkpoint.expected[WEIGHT])


def test_gpt_oss_experts_are_quantized_along_their_inputs():
    checkpoint = CASES["MXFP4-gpt-oss"]()
    models.quantize(checkpoint.write(model_type="gpt_oss"), "output", "Q8_0", allow_requantize=True)
    output = nq.load("output")
    assert read_transposed_names(output) == set(checkpoint.expected)
    for name, expected in checkpoint.expected.items():
        np.testing.assert_array_equal(output[name].data, nq.encode(expected.mT, "Q8_0").data)


@pytest.mark.parametrize(
    ("case", "name", "index", "value", "message"),
    [
        ("FP8-ragged", WEIGHT, (130, 299), float8_e4m3fn("nan"), r"at \(130, 299\) .* is NaN"),
        ("FP8-ragged", f"{WEIGHT}_scale_inv", (1, 2), np.inf, r"at \(128, 256\) .* is -?inf"),
        ("NVFP4-compressed", f"{WEIGHT}_global_scale", 0, 0, r"at \(0, 0\)"),
        ("INT4-symmetric", f"{WEIGHT}_scale", (2, 1), np.inf, r"at \(2, \d+\)"),
        ("MXFP4-compressed", f"{WEIGHT}_scale", (7, 0), 254, r"at \(7, \d+\) .* is -?inf"),
        ("MXFP4-gpt-oss", f"{EXPERTS}.down_proj_scales", (2, 5, 1), 255, r"at \(2, 5, 32\) .* is NaN"),
    ],
)
def test_non_finite_weight_is_reported(case, name, index, value, message):
    checkpoint = CASES[case]()
    checkpoint.tensors[name][index] = value
    with pytest.raises(nq.EncodeError, match=f"{message}.*finite"):
        models.quantize(checkpoint.write(model_type=None), "output.gguf", "Q4_0", allow_requantize=True)
