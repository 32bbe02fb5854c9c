"""The manifest: JSON, stored in a safetensors or .sbs file, for what that container cannot represent itself.

It holds the format, shape and scale of quantized tensors (safetensors), shapes that are not 2-D (.sbs), and typed
metadata (both). docs/files.md specifies it. The JSON validators here also serve the safetensors header.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import check_shape

MANIFEST_KEY = "nuqcodec"
"""The metadata key (safetensors) or blob key (.sbs) of the manifest."""
_MANIFEST_VERSION = 1
_MAX_DIMENSIONS = 64


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return list(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"metadata values must be arrays or JSON-serializable, got {type(value).__name__}")


def make_manifest_entry(format: str, shape: tuple[int, ...], scale: float) -> dict[str, Any]:
    """Create the manifest entry of a quantized tensor, from which a reader interprets its flat uint8 data."""
    return {"format": format, "shape": shape, "scale": scale}


def serialize_manifest(tensor_entries: Mapping[str, Mapping[str, Any]], metadata: Metadata, keys: Iterable[str]) -> str:
    """Serialize a manifest.

    Args:
        tensor_entries: The entry of each tensor that needs one, by name.
        metadata: The file's metadata.
        keys: The keys of `metadata` to include.

    Returns:
        JSON text in ASCII.

    Raises:
        TypeError: A metadata value is neither an array nor JSON-serializable.
    """
    values = {key: metadata[key] for key in keys}
    types = {key: metadata.types[key] for key in values if key in metadata.types}
    for key, value in values.items():
        if isinstance(value, np.ndarray | np.generic | bytes | bytearray):
            types[key] = metadata.get_typed_value(key)[0]
    manifest = {"version": _MANIFEST_VERSION, "tensors": tensor_entries, "metadata": values}
    if types:
        manifest["types"] = types
    return json.dumps(manifest, separators=(",", ":"), default=_convert_to_json_value)


def parse_manifest(text: Any, metadata: Metadata) -> dict[str, dict[str, Any]]:
    """Parse a manifest.

    Args:
        text: The manifest's JSON, as `str` or `bytes`.
        metadata: Updated in place with the manifest's metadata values and their types.

    Returns:
        The entry of each listed tensor, by name. The caller validates the entries' fields.

    Raises:
        ValueError: `text` is not a valid manifest, or has an unknown version.
    """
    manifest = parse_json_object(text, "the manifest")
    if (version := manifest.get("version")) != _MANIFEST_VERSION:
        raise ValueError(f"manifest version {version!r} needs a newer nuqcodec")
    metadata.update(validate_json_object(manifest.get("metadata", {}), "the manifest's 'metadata'"))
    types = validate_json_object(manifest.get("types", {}), "the manifest's 'types'")
    metadata.types |= {key: type_name for key, type_name in types.items() if isinstance(type_name, str)}
    entries = validate_json_object(manifest.get("tensors"), "the manifest's 'tensors'")
    return {name: validate_json_object(entry, f"the manifest entry of {name!r}") for name, entry in entries.items()}


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"duplicate JSON key {key!r}")
        result[key] = value
    return result


def parse_json_object(text: Any, field: str) -> dict[str, Any]:
    """Parse `text` as a JSON object without duplicate keys, or raise a `ValueError` that names `field`."""
    try:
        return validate_json_object(json.loads(text, object_pairs_hook=_reject_duplicate_keys), field)
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
        raise ValueError(f"{field} is not valid JSON: {error}") from error


def validate_json_object(value: Any, field: str) -> dict[str, Any]:
    """Return `value` if it is a dict, or raise a `ValueError` that names `field`."""
    if not isinstance(value, dict):
        raise ValueError(f"{field} is not a JSON object")
    return value


def parse_sizes(entry: dict[str, Any], key: str, tensor_name: str) -> tuple[int, ...]:
    """Return `entry[key]`, a shape or list of offsets, as a tuple.

    Raises:
        ValueError: It is not a list of at most 64 non-negative int64 values, or is a shape that is too large.
    """
    sizes = entry.get(key)
    if not (
        isinstance(sizes, list)
        and len(sizes) <= _MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 2**63 for size in sizes)
    ):
        raise ValueError(f"tensor {tensor_name!r} has a missing or invalid {key}")
    if key == "shape":
        check_shape(tensor_name, tuple(sizes))
    return tuple(sizes)
