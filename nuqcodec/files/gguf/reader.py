"""Reads one GGUF file, validating its header as untrusted input."""

import bisect
import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nuqcodec.files.binary_reader import BinaryReader, check_limit, make_truncation_error
from nuqcodec.files.gguf.constants import (
    GGML_TYPE_IDS,
    GGUF_MAGIC,
    GGUF_SUFFIX,
    MAX_ARRAY_DEPTH,
    MAX_ARRAY_STRINGS,
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_KEYS,
    MAX_NAME_BYTES,
    MAX_NESTED_ARRAYS,
    MAX_TENSORS,
    VALUE_TYPES,
    get_alignment,
    make_tensor_info,
)
from nuqcodec.files.metadata import ARRAY, STRING, Metadata, make_array_type
from nuqcodec.files.tensor_file import TensorFile, TensorInfo, TensorLocation, check_no_overlap, check_shape
from nuqcodec.files.writer import align_up


class _TensorEntry(NamedTuple):
    shape: tuple[int, ...]
    type_id: int
    offset: int
    """In bytes, from the start of the tensor data."""


class GgufHeader:
    """Everything in a GGUF file before the tensor data. The constructor parses it, or raises `ValueError`.

    Attributes:
        metadata: The metadata. Each top-level string array is a function that decodes it.
        tensor_entries: The shape, type ID and offset of each tensor, by name.
        nbytes: The header's size, without padding.
    """

    def __init__(self, memory: mmap.mmap | bytes) -> None:
        self._reader = BinaryReader(memory, len(GGUF_MAGIC), MAX_HEADER_BYTES)
        self._string_count = self._nested_array_count = 0
        self._check_version()
        tensor_count, key_count = self._reader.read_struct("QQ", "the header")
        check_limit(tensor_count, MAX_TENSORS, "the tensor count")
        check_limit(key_count, MAX_KEYS, "the metadata key count")
        self.metadata = Metadata()
        for _ in range(key_count):
            key = self._read_unique_name(self.metadata, "metadata key")
            self.metadata.types[key], self.metadata[key] = self._read_value(f"the metadata {key!r}")
        self.tensor_entries: dict[str, _TensorEntry] = {}
        for _ in range(tensor_count):
            name = self._read_unique_name(self.tensor_entries, "tensor name")
            (dimension_count,) = self._reader.read_struct("I", "the tensor list")
            check_limit(dimension_count, MAX_DIMENSIONS, "a tensor's dimension count")
            *dimensions, type_id, offset = self._reader.read_struct(f"{dimension_count}QIQ", "the tensor list")
            check_shape(name, shape := tuple(reversed(dimensions)))
            self.tensor_entries[name] = _TensorEntry(shape, type_id, offset)
        self.nbytes = self._reader.position

    def _check_version(self) -> None:
        (version,) = self._reader.read_struct("I", "the header")
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise ValueError("this is a big-endian GGUF file; convert it with the gguf package's gguf-convert-endian")
        if version not in (2, 3):
            raise ValueError(f"unsupported GGUF version {version}: only versions 2 and 3 can be read")

    def _read_unique_name(self, existing: dict[str, Any], kind: str) -> str:
        (length,) = self._reader.read_struct("Q", f"a {kind}")
        check_limit(length, MAX_NAME_BYTES, f"the length of a {kind}")
        name = self._reader.read_text(length, f"a {kind}")
        if name in existing:
            raise ValueError(f"duplicate {kind} {name!r}")
        return name

    def _read_value_type(self, field: str) -> str:
        (type_id,) = self._reader.read_struct("I", field)
        if type_id >= len(VALUE_TYPES):
            raise ValueError(f"{field} has the unknown type {type_id}")
        return VALUE_TYPES[type_id]

    def _read_value(self, field: str) -> tuple[str, Any]:
        """Return the type name and the value."""
        value_type = self._read_value_type(field)
        if value_type == ARRAY:
            return self._read_array(field, depth=1)
        if value_type == STRING:
            return STRING, self._reader.read_strings_lazily(1, field)()[0]
        return value_type, self._reader.read_array(value_type, 1, field).item()

    def _read_array(self, field: str, depth: int) -> tuple[str, Any]:
        """Return the array's type name and its items."""
        check_limit(depth, MAX_ARRAY_DEPTH, "the array nesting depth")
        item_type, (count,) = self._read_value_type(field), self._reader.read_struct("Q", field)
        array_type = make_array_type(item_type)
        if item_type == STRING:
            self._string_count += count
            check_limit(self._string_count, MAX_ARRAY_STRINGS, "the number of strings in arrays")
            decode_strings = self._reader.read_strings_lazily(count, field)
            return array_type, decode_strings if depth == 1 else decode_strings()
        if item_type == ARRAY:
            self._nested_array_count += count
            check_limit(self._nested_array_count, MAX_NESTED_ARRAYS, "the number of nested arrays")
            return array_type, [self._read_array(field, depth + 1)[1] for _ in range(count)]
        stored_dtype = np.uint8 if item_type == "bool" else item_type
        return array_type, self._reader.read_array(stored_dtype, count, field).astype(item_type)


def read_gguf(path: Path, memory: mmap.mmap) -> TensorFile:
    """Parse one GGUF file, mapped at `memory`, without following its split keys.

    Raises:
        ValueError: The file is corrupt, has an unsupported version or exceeds a limit.
    """
    header = GgufHeader(memory)
    alignment = get_alignment(header.metadata)
    data_start = align_up(header.nbytes, alignment)
    starts = sorted(data_start + entry.offset for entry in header.tensor_entries.values())
    infos, locations = {}, {}
    for name, (shape, type_id, offset) in header.tensor_entries.items():
        if offset % alignment:
            raise ValueError(f"the offset of tensor {name!r} ({offset}) is not a multiple of {alignment}")
        start = data_start + offset
        if (info := make_tensor_info(name, type_id, shape)) is None:
            # The block size of an unknown type is unknown, so the tensor extends to the start of the next one.
            next_index = bisect.bisect(starts, start)
            end = starts[next_index] if next_index < len(starts) else max(len(memory), start + 1)
            nbytes = end - start if math.prod(shape) else 0
            info = TensorInfo(GGML_TYPE_IDS.get_name(type_id), shape, nbytes, packed=True)
        if info.nbytes and start + info.nbytes > len(memory):
            raise make_truncation_error(f"tensor {name!r}", start + info.nbytes, len(memory))
        infos[name], locations[name] = info, TensorLocation(path, memory, min(start, len(memory)))
    check_no_overlap(
        (location.offset, location.offset + infos[name].nbytes, name) for name, location in locations.items()
    )
    memory.madvise(mmap.MADV_DONTNEED)  # drop the header's pages from the resident set
    return TensorFile(GGUF_SUFFIX, infos, locations, header.metadata, [path])
