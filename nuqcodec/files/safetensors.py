"""Reads and writes safetensors files. The reader validates the header as untrusted input.

    header length: uint64, little-endian | header: JSON | tensor data, without gaps

The header maps each tensor name to its `dtype`, `shape` and `data_offsets`, and `__metadata__` to a map of strings.
safetensors has no quantized types, so such a tensor is stored as flat U8 data and described in the manifest.
docs/files.md specifies that extension.
"""

import json
import math
import mmap
import re
from pathlib import Path
from typing import Any

from nuqcodec.core.formats import Format
from nuqcodec.files.manifest import (
    MANIFEST_KEY,
    make_manifest_entry,
    parse_json_object,
    parse_manifest,
    parse_sizes,
    serialize_manifest,
    validate_json_object,
)
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES, TensorFile, TensorInfo, TensorLocation, check_no_overlap
from nuqcodec.files.writer import Writer, align_up

SAFETENSORS_SUFFIX = ".safetensors"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the reference library's limit
_METADATA_KEY = "__metadata__"
_DATA_ALIGNMENT = 64
_MAX_SCALE_CHARACTERS = 24  # the longest repr of a float
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def _read_header(memory: mmap.mmap) -> tuple[dict[str, Any], int]:
    """Return the parsed header and the offset of the tensor data."""
    length = int.from_bytes(memory[:_LENGTH_BYTES], "little")
    if length > _MAX_HEADER_BYTES or memory[_LENGTH_BYTES : _LENGTH_BYTES + 1] not in (b"{", b" ", b""):
        raise ValueError(f"not a safetensors file, or its header exceeds {_MAX_HEADER_BYTES} bytes")
    end = _LENGTH_BYTES + length
    if end > len(memory):
        raise ValueError(f"the file is truncated: the header ends at byte {end} of {len(memory)}")
    return parse_json_object(memory[_LENGTH_BYTES:end], "the header"), end


def _parse_type_name(entry: dict[str, Any], key: str, tensor_name: str) -> str:
    if not isinstance(value := entry.get(key), str):
        raise ValueError(f"tensor {tensor_name!r} has a missing or invalid {key}")
    return value


def _parse_header_entry(name: str, entry: dict[str, Any], nbytes: int) -> TensorInfo:
    info = TensorInfo(_parse_type_name(entry, "dtype", name), parse_sizes(entry, "shape", name), nbytes)
    if info.type in UNQUANTIZED_DTYPES and info.size * UNQUANTIZED_DTYPES[info.type].itemsize != nbytes:
        raise ValueError(f"tensor {name!r} has {nbytes} bytes, which does not match {info.type} of shape {info.shape}")
    return info


def _parse_manifest_entry(name: str, entry: dict[str, Any], header_info: TensorInfo) -> TensorInfo:
    """Return the info of the quantized tensor whose flat U8 data `header_info` describes."""
    if header_info.type != "U8":
        raise ValueError(f"tensor {name!r} is quantized in the manifest, but its dtype is {header_info.type}, not U8")
    type_name, shape = _parse_type_name(entry, "format", name), parse_sizes(entry, "shape", name)
    scale, nbytes = entry.get("scale", 1.0), header_info.nbytes
    if type(scale) not in (int, float) or not abs(scale) < 2**128:
        raise ValueError(f"tensor {name!r} has an invalid scale")
    format = Format.__members__.get(type_name)
    if format and not (format.supports_shape(shape) and format.packed_size(math.prod(shape)) == nbytes):
        raise ValueError(f"tensor {name!r} has {nbytes} bytes, which does not match {format} of shape {shape}")
    return TensorInfo(format or type_name, shape, nbytes, float(scale), packed=True)


def read_safetensors(path: Path, memory: mmap.mmap) -> TensorFile:
    """Parse one safetensors file, mapped at `memory`, and apply its manifest if it has one.

    Raises:
        ValueError: The file is corrupt or is not a safetensors file.
    """
    header, data_start = _read_header(memory)
    metadata = Metadata(validate_json_object(header.pop(_METADATA_KEY, None) or {}, "the metadata"))
    infos, locations, byte_ranges = {}, {}, []
    for name, entry in header.items():
        offsets = parse_sizes(validate_json_object(entry, f"the header entry of {name!r}"), "data_offsets", name)
        if len(offsets) != 2 or offsets[0] > offsets[1]:
            raise ValueError(f"tensor {name!r} has invalid data_offsets")
        start, end = data_start + offsets[0], data_start + offsets[1]
        if end > len(memory):
            raise ValueError(f"the file is truncated: tensor {name!r} ends at byte {end} of {len(memory)}")
        infos[name] = _parse_header_entry(name, entry, end - start)
        locations[name] = TensorLocation(path, memory, start)
        byte_ranges.append((start, end, name))
    check_no_overlap(byte_ranges)
    if MANIFEST_KEY in metadata:
        for name, entry in parse_manifest(metadata.pop(MANIFEST_KEY), metadata).items():
            if name in infos:  # transformers writes the whole model's manifest into every shard
                infos[name] = _parse_manifest_entry(name, entry, infos[name])
    return TensorFile(SAFETENSORS_SUFFIX, infos, locations, metadata, [path])


def _get_itemsize(info: TensorInfo) -> int:
    return UNQUANTIZED_DTYPES[info.type].itemsize if info.type in UNQUANTIZED_DTYPES else 1


def _is_utf8_string(value: object) -> bool:
    return isinstance(value, str) and not _SURROGATE_PATTERN.search(value)


class SafetensorsWriter(Writer):
    """Writes one safetensors file, with a manifest if it has quantized tensors or metadata other than strings."""

    @staticmethod
    def supports_type(type_name: str) -> bool:
        return True

    def _compute_layout(self) -> None:
        if _METADATA_KEY in self.infos or MANIFEST_KEY in self.metadata:
            raise ValueError(f"the tensor name {_METADATA_KEY!r} and the metadata key {MANIFEST_KEY!r} are reserved")
        self._data_offsets, data_size = {}, 0
        # The format allows no gaps, so descending item size is the order that keeps every tensor aligned.
        for name, info in sorted(self.infos.items(), key=lambda item: -_get_itemsize(item[1])):
            if not _is_utf8_string(name):
                raise ValueError(f"the tensor name {name!r} is not UTF-8, which safetensors requires")
            self._data_offsets[name], data_size = data_size, data_size + info.nbytes
        # `set_scale` can lengthen the header after the layout is fixed, so reserve space for each scale.
        reserved_bytes = _MAX_SCALE_CHARACTERS * sum(info.packed for info in self.infos.values())
        header_size = _LENGTH_BYTES + len(self._serialize_header()) + reserved_bytes
        self._data_start = align_up(header_size, _DATA_ALIGNMENT)
        if self._data_start > _MAX_HEADER_BYTES:
            raise ValueError(f"the header size ({header_size} bytes) exceeds safetensors' limit ({_MAX_HEADER_BYTES})")
        self.offsets = {name: self._data_start + offset for name, offset in self._data_offsets.items()}
        self.size = self._data_start + data_size

    def _serialize_header(self) -> bytes:
        header_entries, manifest_entries = {}, {}
        for name, info in self.infos.items():
            # Quantized tensors are flat, so that a loader which ignores the manifest fails its shape check.
            dtype, shape = ("U8", (info.nbytes,)) if info.packed else (info.type, info.shape)
            start = self._data_offsets[name]
            header_entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, start + info.nbytes)}
            if info.packed:
                manifest_entries[name] = make_manifest_entry(info.type, info.shape, info.scale)
        strings = {
            key: value for key, value in self.metadata.items() if _is_utf8_string(key) and _is_utf8_string(value)
        }
        other_keys = [key for key in self.metadata if key not in strings]
        if manifest_entries or other_keys:
            strings[MANIFEST_KEY] = serialize_manifest(manifest_entries, self.metadata, other_keys)
        header = {_METADATA_KEY: strings} if strings else {}
        return json.dumps(header | header_entries, separators=(",", ":"), ensure_ascii=False).encode()

    def _serialize_sections(self) -> dict[int, bytes]:
        length = self._data_start - _LENGTH_BYTES
        return {0: length.to_bytes(_LENGTH_BYTES, "little") + self._serialize_header().ljust(length)}
