"""Random checkpoints in other tools' quantized layouts, each with its values from a NumPy statement of the format."""

from functools import partial
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

from checkpoints import write_files

MODULE = "model.layers.0.mlp.up_proj"
EXPERTS = "model.layers.0.mlp.experts"


class Checkpoint(NamedTuple):
    """Stored tensors by name, their quantization config, and the unquantized model's float32 tensors by name."""

    tensors: dict
    quantization_config: dict
    expected: dict

    def write(self, directory="model", **config):
        config = {"model_type": "tiny", "quantization_config": self.quantization_config} | config
        write_files(directory, {"model.safetensors": self.tensors, "config.json": config})
        return directory


def pack_fields(codes, bits, dtype):
    """Pack unsigned codes along the last axis, the first in the lowest bits. The last word is padded with zeros."""
    count = 8 * np.dtype(dtype).itemsize // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)]).astype(np.int64)
    return (padded.reshape(*codes.shape[:-1], -1, count) << bits * np.arange(count)).sum(-1).astype(dtype)


def expand_grid(grid, block_shape, shape):
    expanded = grid.astype(np.float32).repeat(block_shape[0], -2).repeat(block_shape[1], -1)
    return expanded[..., : shape[-2], : shape[-1]]


def get_grid_shape(shape, block_shape):
    return *shape[:-2], -(-shape[-2] // block_shape[0]), -(-shape[-1] // block_shape[1])


def sample_scales(rng, shape, dtype):
    """Sample positive scales. For uint8 they are biased exponents."""
    if dtype in (np.uint8, float8_e8m0fnu):
        return rng.integers(115, 125, shape, np.uint8).view(dtype)
    return np.asarray(rng.uniform(0.001, 0.01, shape) * (1e4 if dtype == float8_e4m3fn else 1)).astype(dtype)


def decode_scales(scales):
    return np.ldexp(np.float32(1), scales.astype(np.int32) - 127) if scales.dtype == np.uint8 else scales


def make_compressed_tensors_config(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def make_fp8(
    config, shape, block_shape, suffix="_scale", dtype=float8_e4m3fn, scale_dtype=np.float32, stored_shape=None
):
    rng, name = np.random.default_rng(0), f"{EXPERTS}.gate_up_proj" if len(shape) == 3 else f"{MODULE}.weight"
    codes = (rng.standard_normal(shape, np.float32) * 50).astype(dtype)
    scales = sample_scales(rng, get_grid_shape(shape, block_shape), scale_dtype)
    expected = codes.astype(np.float32) * expand_grid(decode_scales(scales), block_shape, shape)
    scales_name = MODULE + suffix if suffix.startswith(".") else name + suffix
    tensors = {name: codes, scales_name: scales if stored_shape is None else scales.reshape(stored_shape)}
    return Checkpoint(tensors, config, {name: expected})


def sample_fp4(shape, group_size, scale_dtype):
    """Return packed codes, their scales, and the levels and scale of each weight."""
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 16, shape, np.uint8)
    scales = sample_scales(rng, get_grid_shape(shape, (1, group_size)), scale_dtype)
    levels = codes.view(float4_e2m1fn).astype(np.float32)
    return pack_fields(codes, 4, np.uint8), scales, levels, expand_grid(decode_scales(scales), (1, group_size), shape)


def make_mxfp4(config, codes_suffix="weight", scales_suffix="weight_scale", dtypes=(np.uint8, np.uint8)):
    packed, scales, levels, factors = sample_fp4((20, 96), 32, dtypes[1])
    tensors = {f"{MODULE}.{codes_suffix}": packed.view(dtypes[0]), f"{MODULE}.{scales_suffix}": scales}
    return Checkpoint(tensors, config, {f"{MODULE}.weight": levels * factors})


def make_gpt_oss(expert_count=3, hidden_size=96, intermediate_size=64):
    tensors, expected = {}, {}
    shapes = {"gate_up_proj": (2 * intermediate_size, hidden_size), "down_proj": (hidden_size, intermediate_size)}
    for projection, shape in shapes.items():
        name = f"{EXPERTS}.{projection}"
        packed, scales, levels, factors = sample_fp4((expert_count, *shape), 32, np.uint8)
        tensors |= {f"{name}_blocks": packed.reshape(*scales.shape, 16), f"{name}_scales": scales}
        expected[name] = (levels * factors).mT
    return Checkpoint(tensors, {"quant_method": "mxfp4"}, expected)


def make_nvfp4(is_modelopt, shape=(20, 80)):
    packed, scales, levels, factors = sample_fp4(shape, 16, float8_e4m3fn)
    if is_modelopt:
        config, global_scale = {"quant_method": "modelopt", "quant_algo": "NVFP4"}, np.array(3e-5, np.float32)
        tensors = {"weight": packed, "weight_scale_2": global_scale, "input_scale": global_scale}
        expected = levels * (factors * global_scale)
    else:
        config = make_compressed_tensors_config("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)
        global_scale = np.array([3e4], np.float32)
        tensors = {"weight_packed": packed, "weight_global_scale": global_scale, "input_global_scale": global_scale}
        expected = levels * (factors / global_scale)
    return _make_module(tensors | {"weight_scale": scales}, config, expected)


def _make_module(tensors, config, expected):
    named_tensors = {f"{MODULE}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return Checkpoint(named_tensors, config, {f"{MODULE}.weight": expected})


def sample_integers(shape, bits, group_size, is_symmetric, is_reordered, scale_dtype):
    """Return unsigned codes and zero points, scales, each column's group, and the weights."""
    rng, width = np.random.default_rng(2), group_size if group_size > 0 else shape[-1]
    codes = rng.integers(0, 2**bits, shape, np.int16)
    scales = sample_scales(rng, get_grid_shape(shape, (1, width)), scale_dtype)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else rng.integers(0, 2**bits, scales.shape)
    groups = np.arange(shape[-1], dtype=np.int32) // width
    groups = rng.permutation(groups) if is_reordered else groups
    levels = (codes - zeros.astype(np.int16)[..., groups]).astype(np.float32)
    return codes, zeros, scales, groups, levels * scales.astype(np.float32)[..., groups]


def make_compressed_integers(
    shape=(21, 128), bits=4, group_size=32, is_symmetric=True, is_reordered=False, is_packed=True, scale_dtype=bfloat16
):
    codes, zeros, scales, groups, expected = sample_integers(
        shape, bits, group_size, is_symmetric, is_reordered, scale_dtype
    )
    if is_packed:
        tensors = {"weight_packed": pack_fields(codes, bits, np.int32), "weight_shape": np.array(shape)}
        zeros = pack_fields(zeros.mT, bits, np.int32).mT
    else:
        tensors, zeros = {"weight": (codes - 128).astype(np.int8)}, (zeros - 128).astype(np.int8)
    tensors |= {"weight_scale": scales} | ({} if is_symmetric else {"weight_zero_point": zeros})
    tensors |= {"weight_g_idx": groups} if is_reordered else {}
    config = make_compressed_tensors_config(
        "pack-quantized" if is_packed else "int-quantized", num_bits=bits, group_size=group_size, symmetric=is_symmetric
    )
    return _make_module(tensors, config, expected)


def make_gptq(shape=(24, 160), bits=4, group_size=32, is_symmetric=False, is_reordered=False, format="gptq"):
    codes, zeros, scales, groups, expected = sample_integers(
        shape, bits, group_size, is_symmetric, is_reordered, np.float16
    )
    stored_zeros = (zeros - 1) % 2**bits if format == "gptq" else zeros
    tensors = {"qweight": pack_fields(codes, bits, np.int32).T, "qzeros": pack_fields(stored_zeros.T, bits, np.int32)}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "checkpoint_format": format}
    return _make_module(tensors | {"scales": scales.T, "g_idx": groups}, config, expected)


def make_awq(shape=(40, 160), group_size=32):
    codes, zeros, scales, _, expected = sample_integers(shape, 4, group_size, False, False, np.float16)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1)
    tensors = {"qweight": pack_fields(codes[order].T, 4, np.int32), "qzeros": pack_fields(zeros[order].T, 4, np.int32)}
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return _make_module(tensors | {"scales": scales.T}, config, expected)


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_FBGEMM = {"quant_method": "fbgemm_fp8"}
_make_compressed_fp8_config = partial(make_compressed_tensors_config, "float-quantized", type="float", num_bits=8)


def _make_modelopt_config(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


# Each key starts with the stored type. With 192 rows, two scales would also fit blocks of 96.
CASES = {
    "FP8-ragged": partial(make_fp8, FP8_BLOCKS, (192, 300), (128, 128), "_scale_inv"),
    "FP8-e5m2": partial(make_fp8, FP8_BLOCKS, (130, 129), (128, 128), "_scale_inv", float8_e5m2, bfloat16),
    "FP8-ue8m0": partial(make_fp8, FP8_BLOCKS, (130, 160), (128, 128), ".scale", scale_dtype=float8_e8m0fnu),
    "FP8-experts": partial(make_fp8, FP8_BLOCKS, (3, 130, 160), (128, 128), "_scale_inv"),
    "FP8-expert-tensor": partial(make_fp8, {"quant_method": "fp8"}, (3, 9, 64), (9, 64), stored_shape=3),
    "FP8-tensor": partial(make_fp8, {"quant_method": "fp8"}, (9, 70), (9, 70), "_scale_inv", stored_shape=()),
    "FP8-channel": partial(make_fp8, _make_compressed_fp8_config(), (9, 70), (1, 70), scale_dtype=bfloat16),
    "FP8-narrow-blocks": partial(make_fp8, _make_compressed_fp8_config(block_structure=[5, 24]), (9, 70), (5, 24)),
    "FP8-mx": partial(make_fp8, _make_modelopt_config("MXFP8"), (9, 96), (1, 32), scale_dtype=np.uint8),
    "FP8-modelopt-channel": partial(
        make_fp8, _make_modelopt_config("FP8_PER_CHANNEL_PER_TOKEN"), (9, 70), (1, 70), stored_shape=9
    ),
    "FP8-modelopt-blocks": partial(
        make_fp8, _make_modelopt_config("FP8_PB_WO"), (130, 260), (128, 128), stored_shape=(2, 1, 3, 1)
    ),
    "FP8-fbgemm": partial(make_fp8, _FBGEMM, (9, 64), (1, 64)),
    "FP8-fbgemm-experts": partial(make_fp8, _FBGEMM, (2, 40, 40), (40, 1), stored_shape=(2, 40, 1)),
    "MXFP4-gpt-oss": make_gpt_oss,
    "MXFP4-compressed": partial(
        make_mxfp4,
        make_compressed_tensors_config("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
        "weight_packed",
    ),
    "MXFP4-modelopt": partial(make_mxfp4, _make_modelopt_config("MXFP4")),
    "MXFP4-deepseek": partial(make_mxfp4, FP8_BLOCKS, "weight", "scale", (np.int8, float8_e8m0fnu)),
    "NVFP4-modelopt": partial(make_nvfp4, True),
    "NVFP4-compressed": partial(make_nvfp4, False),
    "INT4-symmetric": make_compressed_integers,
    "INT4-asymmetric": partial(make_compressed_integers, (21, 150), group_size=64, is_symmetric=False),
    "INT4-channel": partial(make_compressed_integers, (21, 77), group_size=-1),
    "INT4-reordered": partial(make_compressed_integers, (21, 150), is_symmetric=False, is_reordered=True),
    "INT4-experts": partial(make_compressed_integers, (3, 11, 64), is_symmetric=False),
    "INT8-packed": partial(make_compressed_integers, bits=8, is_symmetric=False),
    "INT8-bytes": partial(make_compressed_integers, bits=8, group_size=-1, is_symmetric=False, is_packed=False),
    "GPTQ-v1": make_gptq,
    "GPTQ-v2": partial(make_gptq, group_size=64, format="gptq_v2"),
    "GPTQ-act-order": partial(make_gptq, is_reordered=True),
    "GPTQ-channel": partial(make_gptq, group_size=-1, is_symmetric=True),
    "GPTQ-8-bit": partial(make_gptq, bits=8, is_reordered=True),
    "AWQ-gemm": make_awq,
    "AWQ-ragged": partial(make_awq, (16, 75)),
}
