"""Benchmarks `quantize` on checkpoints that another tool has quantized, on all cores."""

import functools
import json
import shutil
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import nuqcodec as nq
from asv_benches.support import workloads
from asv_benches.support.timing import measure_seconds
from nuqcodec import models

_BLOCK_SIZE, _E4M3_MAX = 128, 448
_MODULE = "model.layers.0.mlp.up_proj"
_ROW_COUNT, _COLUMN_COUNT = 14336, 4096


def _write_model(directory: Path, tensors: dict[str, Any], config: dict[str, Any]) -> None:
    directory.mkdir(exist_ok=True)
    nq.save(directory / "model.safetensors", tensors)
    (directory / "config.json").write_text(json.dumps(config))


def write_fp8_copy(source: Path, directory: Path) -> None:
    """Copy a checkpoint, with its layers' matrices in E4M3 and one scale for each block, as DeepSeek and Qwen do."""
    tensors: dict[str, Any] = dict(nq.load(source))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weights = tensors[name].astype(np.float32)
        scales = np.abs(weights) / _E4M3_MAX
        for axis, length in enumerate(weights.shape):
            scales = np.maximum.reduceat(scales, range(0, length, _BLOCK_SIZE), axis)
        weights /= scales.repeat(_BLOCK_SIZE, 0).repeat(_BLOCK_SIZE, 1)[: len(weights), : weights.shape[1]]
        tensors |= {name: weights.astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scales}
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    quantization = {"quant_method": "fp8", "weight_block_size": [_BLOCK_SIZE, _BLOCK_SIZE]}
    config = json.loads((source / "config.json").read_text())
    _write_model(directory, tensors, config | {"quantization_config": quantization})


class Fp8Source:
    """Exporting a real model from FP8."""

    params: ClassVar = [["Q4_K_M", "Q8_0"]]
    param_names: ClassVar = ["recipe"]
    timeout = 300

    def setup_cache(self) -> str:
        write_fp8_copy(source := workloads.download_model(), Path("fp8"))
        return str(source)

    def peakmem_quantize(self, source: str, recipe: str) -> None:
        models.quantize("fp8", "out.gguf", recipe)

    def track_time_over_bfloat16(self, source: str, recipe: str) -> float:
        calls = (functools.partial(models.quantize, model, "out.gguf", recipe) for model in ("fp8", source))
        fp8_seconds, bfloat16_seconds = measure_seconds(*calls, round_count=5)
        return fp8_seconds / bfloat16_seconds


def _sample_codes(*shape: int) -> NDArray[np.int32]:
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)


def _make_4_bit_layer(method: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return one matrix's tensors, by their names within the module, and the quantization config."""
    n, k = _ROW_COUNT, _COLUMN_COUNT
    if method == "NVFP4":
        tensors = {
            "weight": _sample_codes(n, k // 8).view(np.uint8),
            "weight_scale": np.ones((n, k // 16), ml_dtypes.float8_e4m3fn),
            "weight_scale_2": np.full((), 0.01, np.float32),
        }
        return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    tensors = {
        "qweight": _sample_codes(k, n // 8) if method == "AWQ" else _sample_codes(k // 8, n),
        "qzeros": _sample_codes(k // _BLOCK_SIZE, n // 8),
        "scales": np.full((k // _BLOCK_SIZE, n), 0.01, np.float16),
    }
    if method == "GPTQ act-order":
        tensors["g_idx"] = np.random.default_rng(0).permutation(k).astype(np.int32) // _BLOCK_SIZE
    return tensors, {"quant_method": method.split()[0].lower(), "bits": 4, "group_size": _BLOCK_SIZE}


class FourBitSource:
    """Dequantizing one feed-forward matrix of an 8B model."""

    params: ClassVar = [["NVFP4", "GPTQ", "GPTQ act-order", "AWQ"]]
    param_names: ClassVar = ["method"]

    def setup(self, method: str) -> None:
        tensors, quantization = _make_4_bit_layer(method)
        named_tensors = {f"{_MODULE}.{name}": tensor for name, tensor in tensors.items()}
        _write_model(Path("model"), named_tensors, {"quantization_config": quantization})

    def time_dequantize(self, method: str) -> None:
        models.dequantize("model", "out.safetensors", "BF16")
