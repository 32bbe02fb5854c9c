"""Bounds-checked sequential reading of binary headers, whose lengths and counts are untrusted."""

import mmap
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nuqcodec.files._strings import read_strings


def check_limit(value: int, limit: int, quantity: str) -> int:
    """Return `value`, or raise `ValueError` if it exceeds `limit`. `quantity` names the value in the message."""
    if value > limit:
        raise ValueError(f"{quantity} ({value:,}) exceeds the limit ({limit:,})")
    return value


def make_truncation_error(field: str, end: int, file_size: int) -> ValueError:
    """Create the error for a field whose end offset, `end`, is beyond `file_size`."""
    return ValueError(f"the file is truncated or corrupt: {field} ends at byte {end:,} of {file_size:,}")


class BinaryReader:
    """Reads little-endian fields from a buffer, in sequence.

    Each method raises `ValueError` if the data would end beyond the buffer or beyond `max_bytes`. Its `field` argument
    names the data in that message.

    Attributes:
        position: The byte offset of the next read.
    """

    def __init__(self, memory: mmap.mmap | bytes, position: int = 0, max_bytes: int | None = None) -> None:
        self._file_size, self._data, self.position = len(memory), memoryview(memory)[:max_bytes], position

    def _advance_to(self, end: int, field: str) -> int:
        """Move to offset `end`, and return the previous position."""
        if end > self._file_size:
            raise make_truncation_error(field, end, self._file_size)
        if end > len(self._data):
            check_limit(end, len(self._data), "the header size in bytes")
        start, self.position = self.position, end
        return start

    def read_bytes(self, size: int, field: str) -> memoryview:
        """Return a view of the next `size` bytes."""
        return self._data[self._advance_to(self.position + size, field) : self.position]

    def read_text(self, size: int, field: str) -> str:
        """Decode the next `size` bytes as UTF-8. Invalid bytes become lone surrogates."""
        return str(self.read_bytes(size, field), "utf-8", "surrogateescape")

    def read_struct(self, struct_format: str, field: str) -> tuple[Any, ...]:
        """Unpack a `struct` format, given without a byte-order prefix."""
        struct_format = "<" + struct_format
        start = self._advance_to(self.position + struct.calcsize(struct_format), field)
        return struct.unpack_from(struct_format, self._data, start)

    def read_array(self, dtype: DTypeLike, count: int, field: str) -> NDArray[Any]:
        """Return a read-only view of the next `count` elements of `dtype`."""
        return np.frombuffer(self.read_bytes(count * np.dtype(dtype).itemsize, field), dtype)

    def read_strings_lazily(self, count: int, field: str) -> Callable[[], list[str]]:
        """Skip `count` strings with uint64 length prefixes, and return a function that decodes them."""
        start = self._advance_to(read_strings(self._data, self.position, count, False)[1], field)
        return lambda: read_strings(self._data, start, count, True)[0]
