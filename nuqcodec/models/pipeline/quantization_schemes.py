"""Reads how another tool has quantized a model from its configs, and rejects the schemes that cannot be decoded."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from nuqcodec.files.model_directory import read_json_object
from nuqcodec.models.configs import QUANTIZATION_KEY, QUANTIZATION_METHOD
from nuqcodec.models.pipeline.model_source import ModelSource

_MODELOPT_CONFIG_NAME, _GPTQ_CONFIG_NAME = "hf_quant_config.json", "quantize_config.json"
_COMPRESSED_TENSORS_FORMATS = (
    "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized",
)  # fmt: skip
_MODELOPT_ALGORITHMS = (
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "NVFP4",
    "W4A16_NVFP4", "W4A8_NVFP4_FP8",
)  # fmt: skip


class QuantizationScheme(NamedTuple):
    """The facts about a quantized checkpoint that its tensors do not show.

    Layers may differ, so the sets hold each value that the config declares. A weight's shapes must select one of them.

    Attributes:
        method: The config's `quant_method`.
        block_shapes: The numbers of rows and columns that share a scale, other than whole rows or matrices.
        integer_bits: The sizes of integer codes.
        is_asymmetric: Whether every matrix of integer codes has zero points.
        zero_point_offset: The amount to add to each stored zero point.
    """

    method: str
    block_shapes: frozenset[tuple[int, int]] = frozenset()
    integer_bits: frozenset[int] = frozenset()
    is_asymmetric: bool = False
    zero_point_offset: int = 0


def make_quantization_error(source: ModelSource, method: str, evidence: str) -> ValueError:
    """Create the error for a source that is quantized with `method` and cannot be decoded."""
    return ValueError(
        f"{source.name} is quantized already, by another tool, with {method} ({evidence}), which cannot be decoded; "
        "start from the original weights"
    )


def _get_setting(settings: Mapping[str, Any], key: str, supported: Collection[Any], default: Any = None) -> Any:
    """Return `settings[key]`, or `default` if it is absent or null. Raise `ValueError` unless it is in `supported`."""
    value = default if settings.get(key) is None else settings[key]
    if str(value).lower() not in (str(candidate).lower() for candidate in supported):
        raise ValueError(f"{key}={value!r:.60}")
    return value.lower() if isinstance(value, str) else value


def _get_object(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise ValueError(f"{key}={value!r:.60}")
    return value


def _list_objects(settings: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """List the values of the JSON object `settings[key]`, which must be objects too."""
    objects = _get_object(settings, key)
    return [_get_object(objects, name) for name in objects]


def _parse_block_shapes(layers: Collection[Mapping[str, Any]], key: str) -> frozenset[tuple[int, int]]:
    """Collect `key` from each layer's settings. It is a block shape, a group size, or -1 or null for neither."""
    block_shapes = set()
    for value in (layer[key] for layer in layers if layer.get(key) not in (None, -1, 0)):
        sizes = value if isinstance(value, list) else [1, value]
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"{key}={value!r:.60}")
        block_shapes.add((sizes[0], sizes[1]))
    return frozenset(block_shapes)


def _parse_fp8(settings: Mapping[str, Any]) -> QuantizationScheme:
    return QuantizationScheme("fp8", _parse_block_shapes([settings], "weight_block_size"))


def _parse_compressed_tensors(settings: Mapping[str, Any]) -> QuantizationScheme:
    groups = _list_objects(settings, "config_groups")
    for group in (settings, *groups):
        _get_setting(group, "format", _COMPRESSED_TENSORS_FORMATS, "dense")
    _get_setting(_get_object(settings, "sparsity_config"), "format", ["dense"], "dense")
    for key in ("transform_config", "moe_sparsity_config"):  # either may change the model's forward pass
        if settings.get(key):
            raise ValueError(key)
    layers = [weights for group in groups if (weights := _get_object(group, "weights"))]
    for layer in layers:
        _get_setting(layer, "num_bits", (4, 8), 8)
    integer_layers = [layer for layer in layers if _get_setting(layer, "type", ("int", "float"), "int") == "int"]
    return QuantizationScheme(
        "compressed-tensors",
        _parse_block_shapes(layers, "group_size") | _parse_block_shapes(layers, "block_structure"),
        frozenset(int(layer.get("num_bits") or 8) for layer in integer_layers),
        is_asymmetric=all(layer.get("symmetric") is False for layer in integer_layers),
    )


def _parse_modelopt(settings: Mapping[str, Any]) -> QuantizationScheme:
    settings = _get_object(settings, "quantization") or settings  # the separate file nests them
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    block_shapes = set[tuple[int, int]]()
    for layer in _list_objects(settings, "quantized_layers") if is_mixed else [settings]:
        groups = _parse_block_shapes([layer], "group_size")
        # The algorithm is null if only the KV cache is quantized.
        algorithm = _get_setting(layer, "quant_algo", (*_MODELOPT_ALGORITHMS, None))
        if algorithm == "fp8_pb_wo":
            block_shapes |= {(size, size) for _, size in groups} or {(128, 128)}
        else:
            block_shapes |= groups or ({(1, 32)} if algorithm == "mxfp8" else set())
    return QuantizationScheme("modelopt", frozenset(block_shapes))


def _parse_gptq(settings: Mapping[str, Any]) -> QuantizationScheme:
    format_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    is_version_1 = _get_setting(settings, format_key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    _get_setting(settings, "is_marlin_format", [False], False)
    _get_setting(settings, "pack_dtype", ["int32"], "int32")
    _get_setting(settings, "rotation", [None])
    layers = [settings, *_list_objects(settings, "dynamic")]
    bits = frozenset(int(_get_setting(layer, "bits", (4, 8), settings.get("bits"))) for layer in layers)
    block_shapes = _parse_block_shapes(layers, "group_size")
    return QuantizationScheme("gptq", block_shapes, bits, is_asymmetric=True, zero_point_offset=int(is_version_1))


def _parse_awq(settings: Mapping[str, Any]) -> QuantizationScheme:
    for key in ("version", "format", "checkpoint_format"):
        _get_setting(settings, key, ["gemm"], "gemm")
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend='llm-awq'")
    bits = frozenset([int(_get_setting(settings, "bits", [4], 4))])
    return QuantizationScheme("awq", _parse_block_shapes([settings], "group_size"), bits, is_asymmetric=True)


_PARSERS: dict[str, Callable[[Mapping[str, Any]], QuantizationScheme]] = {
    "fp8": _parse_fp8,
    "fbgemm_fp8": lambda settings: QuantizationScheme("fbgemm_fp8"),
    "mxfp4": lambda settings: QuantizationScheme("mxfp4"),
    "compressed-tensors": _parse_compressed_tensors,
    "modelopt": _parse_modelopt,
    "gptq": _parse_gptq,
    "awq": _parse_awq,
}
"""Each parser raises a `ValueError` whose message is the setting that it does not support."""


def _list_quantization_configs(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for key, value in config.items():
        if key == QUANTIZATION_KEY and value:
            yield value if isinstance(value, dict) else {}
        elif isinstance(value, dict):
            yield from _list_quantization_configs(value)


def _list_settings(source: ModelSource) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    """Yield (method, settings, origin) for each declaration. Older checkpoints have one only in a separate file."""
    if configs := list(_list_quantization_configs(source.config)):
        for settings in configs:
            default_method = "modelopt" if "quant_algo" in settings else "an unnamed method"
            yield str(settings.get("quant_method") or default_method), settings, f"{QUANTIZATION_KEY} in its config"
    elif source.has_file(name := _MODELOPT_CONFIG_NAME):
        yield "modelopt", read_json_object(source.fetch_file(name)), name
    elif source.has_file(name := _GPTQ_CONFIG_NAME):
        settings = read_json_object(source.fetch_file(name))
        yield str(settings.get("quant_method") or "gptq"), settings, name


def read_quantization_scheme(source: ModelSource) -> QuantizationScheme | None:
    """Read the scheme with which another tool has quantized `source`, without fetching its weights.

    Returns:
        The scheme, or None if the model declares none.

    Raises:
        ValueError: The method or one of its settings is not supported, or the config declares several schemes.
    """
    schemes = set()
    for method, settings, origin in _list_settings(source):
        if method == QUANTIZATION_METHOD:
            continue
        if method not in _PARSERS:
            raise make_quantization_error(source, method, origin)
        try:
            schemes.add(_PARSERS[method](settings))
        except ValueError as error:
            raise make_quantization_error(source, method, f"{origin} has {error}") from None
    if len(schemes) > 1:
        methods = " and ".join(sorted(scheme.method for scheme in schemes))
        raise make_quantization_error(source, methods, f"{len(schemes)} different {QUANTIZATION_KEY} entries")
    return next(iter(schemes), None)
