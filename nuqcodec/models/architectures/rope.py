"""Translates the parameters of rotary position embeddings (RoPE) between transformers' configs and GGUF."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.tensor_mapping import Config

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""The tensors that hold divisors of the frequencies: for any context length, for long ones and for short ones."""
DEFAULT_ROPE_BASE = 10000.0

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL_LENGTH: 8192}
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}
_UNROTATED_DIVISOR = 1e30


def normalize_rope(config: Config) -> dict[str, Any]:
    """Return `rope_parameters` for the full-attention layers, and any `rope_local_base_freq` for the sliding ones.

    transformers 4 wrote `rope_scaling` beside separate settings; version 5 writes one dict, or one for each layer type.
    """
    parameters: dict[str, Any] = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in parameters.get("full_attention", parameters).items() if value is not None}
    separate = {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH) if config.get(key)
    }
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    rope = (
        {"rope_theta": DEFAULT_ROPE_BASE}
        | separate
        | rope
        | {"rope_type": "longrope" if rope_type == "su" else rope_type}
    )
    local_base = parameters.get("sliding_attention", {}).get("rope_theta", config.get("rope_local_base_freq"))
    return {"rope_parameters": rope, "rope_local_base_freq": local_base}


def count_rotary_dimensions(config: Config) -> int:
    """Return the number of dimensions of each head that are rotated."""
    return int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1))


def _compute_llama3_divisors(rope: Config, frequency_count: int) -> NDArray[np.float64]:
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(frequency_count) / frequency_count)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled_fraction = np.clip((rope[_ORIGINAL_LENGTH] / wavelengths - low) / (high - low or 1e-9), 0, 1)
    divisors: NDArray[np.float64] = 1 / ((1 - unscaled_fraction) / rope["factor"] + unscaled_fraction)
    return divisors


def _check_yarn(rope: Config, stores_mscale: bool) -> None:
    """Raise `ValueError` for YaRN parameters that llama.cpp would replace by its own."""

    def compute_scale(mscale: float = 1) -> float:
        return 0.1 * mscale * math.log(max(rope["factor"], 1)) + 1

    has_mscale = rope.get("mscale") and rope.get("mscale_all_dim")
    scale = compute_scale(rope["mscale"]) / compute_scale(rope["mscale_all_dim"]) if has_mscale else compute_scale()
    actual = {"attention_factor": scale} | _YARN_DEFAULTS | dict(rope)
    expected = {"attention_factor": 1 if has_mscale and stores_mscale else compute_scale()} | _YARN_DEFAULTS
    for key, value in expected.items():
        if not math.isclose(actual[key], value, rel_tol=1e-3):
            raise ValueError(f"YaRN's {key} is {actual[key]:.4g}, but llama.cpp would use {value:.4g}")


def export_rope(
    config: Config, rope_types: Collection[str], stores_mscale: bool
) -> tuple[dict[str, Any], dict[str, NDArray[np.float32]]]:
    """Translate the RoPE parameters of a config that `normalize_rope` has completed.

    Args:
        config: The model's settings.
        rope_types: The kinds of scaling that llama.cpp implements for the architecture.
        stores_mscale: Whether the family's table stores YaRN's `mscale_all_dim`.

    Returns:
        The metadata by key, without the architecture's prefix and with None for an absent value, and the tensors.

    Raises:
        ValueError: llama.cpp cannot compute this embedding.
    """
    rope, context_length = config["rope_parameters"], config["max_position_embeddings"]
    rope_type, original_length = rope["rope_type"], rope.get(_ORIGINAL_LENGTH, context_length)
    if rope_type not in rope_types:
        raise ValueError(f"the RoPE type is {rope_type!r}, but llama.cpp supports only {', '.join(rope_types)} here")
    metadata = {"freq_base": rope["rope_theta"], "freq_base_swa": config["rope_local_base_freq"]}
    divisors: list[Any] = []
    if rope_type in ("linear", "yarn"):
        metadata |= {"scaling.type": rope_type, "scaling.factor": rope["factor"]}
    if rope_type == "yarn":
        _check_yarn(rope, stores_mscale)
        # llama.cpp runs gpt-oss with the same approximation, so rejecting it would leave no way to run that model.
        if not rope.get("truncate", True) and config["model_type"] != "gpt_oss":
            raise ValueError("YaRN's truncate is false, but llama.cpp always truncates")
        metadata |= {"scaling.original_context_length": original_length}
        metadata |= {f"scaling.yarn_{key}": rope.get(key) for key in _YARN_DEFAULTS}
    elif rope_type == "llama3":
        divisors = [_compute_llama3_divisors(_LLAMA3_DEFAULTS | rope, config["head_dim"] // 2)]
    elif rope_type == "proportional":
        indices = np.arange(config["global_head_dim"] // 2)
        is_rotated = indices < int(rope["partial_rotary_factor"] * config["global_head_dim"] // 2)
        divisors = [np.where(is_rotated, rope.get("factor", 1), _UNROTATED_DIVISOR)]
    elif rope_type == "longrope":
        divisors = [None, rope["long_factor"], rope["short_factor"]]
        if any(len(factors) != count_rotary_dimensions(config) // 2 for factors in divisors[1:]):
            raise ValueError(f"long_factor and short_factor must have {count_rotary_dimensions(config) // 2} entries")
        factor = max(rope.get("factor", context_length / original_length), 1)
        attention_factor = math.sqrt(1 + math.log(factor) / math.log(original_length))
        metadata["scaling.attn_factor"] = rope.get("attention_factor", attention_factor)
        metadata["scaling.original_context_length"] = original_length
    tensors = {
        name: np.array(values, np.float32)
        for name, values in zip(ROPE_TENSORS, divisors, strict=False)
        if values is not None
    }
    return {f"rope.{key}": value for key, value in metadata.items()}, tensors


def _read_scaling(model: GgufModel, base: float, context_length: int) -> dict[str, Any]:
    original_length = model.get("rope.scaling.original_context_length", context_length)
    divisors, long_divisors, short_divisors = (
        np.asarray(model.tensors[name], np.float64) if name in model.tensors else None for name in ROPE_TENSORS
    )
    if divisors is not None:
        if not np.all(is_rotated := divisors < _UNROTATED_DIVISOR / 2):
            scaling = {"rope_type": "proportional", "partial_rotary_factor": float(is_rotated.mean())}
            factor = float(divisors.min())
            return scaling | ({} if factor == 1 else {"factor": factor})  # transformers applies it, but warns of it
        llama3 = {"rope_type": "llama3", "factor": float(divisors.max()), **_LLAMA3_DEFAULTS}
        if np.allclose(divisors, _compute_llama3_divisors(llama3 | {"rope_theta": base}, len(divisors)), rtol=1e-4):
            return llama3
        long_divisors = short_divisors = divisors
    if long_divisors is not None and short_divisors is not None:
        return {
            "rope_type": "longrope",
            "long_factor": long_divisors.tolist(),
            "short_factor": short_divisors.tolist(),
            "factor": context_length / original_length,
            "attention_factor": model.get("rope.scaling.attn_factor", 1.0),
            _ORIGINAL_LENGTH: original_length,
        }
    rope_type, factor = model.get("rope.scaling.type", "linear"), model.get("rope.scaling.factor", 0)
    if rope_type == "none" or factor in (0, 1):
        return {"rope_type": "default"}
    if rope_type not in ("linear", "yarn"):
        raise ValueError(f"rope.scaling.type {rope_type!r} is not supported")
    return {"rope_type": rope_type, "factor": factor} | (
        {_ORIGINAL_LENGTH: original_length} if rope_type == "yarn" else {}
    )


def read_rope(model: GgufModel, context_length: int) -> dict[str, Any]:
    """Return transformers' `rope_parameters` for the full-attention layers of a GGUF model.

    Raises:
        ValueError: The file's `rope.scaling.type` is not supported.
    """
    base = model.get("rope.freq_base", DEFAULT_ROPE_BASE)
    return {"rope_theta": base} | _read_scaling(model, base, context_length)
