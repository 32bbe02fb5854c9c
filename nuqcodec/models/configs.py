"""The config.json entries and metadata keys that describe how a model's weights are quantized."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from nuqcodec.backend import Precision
from nuqcodec.files.model_directory import WEIGHTS_KEY

QUANTIZATION_METHOD = "nuqcodec"
QUANTIZATION_KEY = "quantization_config"
DEQUANTIZED_KEY = "nuqcodec_dequantized"
"""The config and metadata key that flags float weights which were decoded from packed ones."""
PRECISION_KEY_PREFIX = "nuqcodec.precision."
"""The metadata key `PRECISION_KEY_PREFIX + precision` lists the packed weights whose matmuls use that precision."""
REQUANTIZING_ADVICE = (
    "quantizing them again rounds most weights back to their earlier values, which erases a merged adapter or a "
    "fine-tune; start from the original weights, and merge any adapter into those"
)

# transformers ignores an unknown quantization method, and may then initialize every packed layer randomly. However, it
# raises an error that quotes the weights file name if that is not a safetensors file, so configs store this text as the
# name. The quantizer that `nuqcodec.torch` registers removes it. The text is stored data and must not change.
MISSING_IMPORT_SENTINEL = "these weights are packed by nuqcodec, so run `import nuqcodec.torch` before loading them"

LayerPrecision = Literal[Precision, "ggml"]
LAYER_PRECISIONS: tuple[LayerPrecision, ...] = get_args(LayerPrecision)

_DTYPE_KEYS = ("dtype", "torch_dtype")


def validate_precision(precision: object) -> None:
    """Raise `ValueError` unless `precision` is one of `LAYER_PRECISIONS`."""
    if precision not in LAYER_PRECISIONS:
        raise ValueError(f"precision must be one of {LAYER_PRECISIONS}, got {precision!r}")


def remove_quantization_config(config: dict[str, Any]) -> None:
    """Remove the quantization config and the weights file name from `config` and its nested dicts, in place."""
    config.pop(WEIGHTS_KEY, None)
    config.pop(QUANTIZATION_KEY, None)
    for value in config.values():
        if isinstance(value, dict):
            remove_quantization_config(value)


def add_quantization_config(config: dict[str, Any], recipe: str | None) -> None:
    """Declare in `config`, in place, that nuqcodec quantized the weights with `recipe`."""
    config |= {
        QUANTIZATION_KEY: {"quant_method": QUANTIZATION_METHOD, "recipe": recipe},
        WEIGHTS_KEY: MISSING_IMPORT_SENTINEL,
    }


def replace_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Copy `config`, with `dtype` in each dtype entry at any depth. transformers casts the weights to that dtype."""
    nested = {key: replace_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return {**config, **nested} | {key: dtype for key in _DTYPE_KEYS if isinstance(config.get(key), str)}
