"""Reads rows of a quantized weight's codes, scales or zero points, with few of their pages mapped at a time."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec.codec._scaled_codes import transpose_words
from nuqcodec.files import TensorFile
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES

_TILE_BYTES = 1 << 22
"""The size of a row tile of a transposed matrix, and of the part of its file that is mapped at a time."""
_MAX_CACHED_TILES = 9


def find_block_range(indices: range, block_size: int) -> range:
    """Return the indices of the blocks that overlap `indices`."""
    return range(indices.start // block_size, -(-indices.stop // block_size))


def split_range(indices: range, step: int) -> Iterator[range]:
    """Split `indices` into consecutive ranges of `step` elements, or of one if `step` is 0."""
    step = max(step, 1)
    return (indices[offset : offset + step] for offset in range(0, len(indices), step))


class TileCache:
    """The most recently used row tiles of transposed matrices, which all threads share.

    Each row of such a matrix spans all of its pages. Mapping those once for each chunk would cost more than encoding.
    """

    def __init__(self) -> None:
        self._get_entry = functools.lru_cache(_MAX_CACHED_TILES)(lambda key: (threading.Lock(), list[NDArray[Any]]()))

    def get_tile(self, key: Hashable, read_tile: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Return the tile for `key`. If it is not cached, one thread calls `read_tile` while the others wait."""
        lock, tiles = self._get_entry(key)
        with lock:
            if not tiles:
                tiles.append(read_tile())
        return tiles[0]


class StoredMatrices(NamedTuple):
    """A stored tensor, viewed as a batch of matrices whose rows follow the weight's outputs.

    Attributes:
        tensors: The file that contains the tensor.
        name: The tensor's name.
        shape: The numbers of matrices, rows and columns. A single matrix serves all of the weight's matrices.
        tile_cache: If the file holds the transpose of a single matrix, the cache for its rows. Otherwise None.
    """

    tensors: TensorFile
    name: str
    shape: tuple[int, int, int]
    tile_cache: TileCache | None = None

    @property
    def type(self) -> str:
        """The tensor's type in the file."""
        return self.tensors.info[self.name].type

    def _get_byte_range(self, matrix_index: int, stored_rows: range) -> tuple[int, int]:
        """Return the bytes of rows in the file's orientation. Rows beyond the matrix are ignored."""
        row_count = self.shape[2 if self.tile_cache else 1]
        row_bytes = self.tensors.info[self.name].nbytes // (self.shape[0] * row_count)
        offset = matrix_index % self.shape[0] * row_count
        return (offset + stored_rows.start) * row_bytes, (offset + min(stored_rows.stop, row_count)) * row_bytes

    def _view_rows(self, matrix_index: int, stored_rows: range) -> NDArray[Any]:
        data = self.tensors.read_bytes(self.name, *self._get_byte_range(matrix_index, stored_rows))
        return data.view(UNQUANTIZED_DTYPES[self.type]).reshape(-1, self.shape[1 if self.tile_cache else 2])

    def _read_transposed_rows(self, rows: range) -> NDArray[Any]:
        dtype, (_, row_count, column_count) = UNQUANTIZED_DTYPES[self.type], self.shape
        out = np.empty((len(rows), column_count), dtype)
        for columns in split_range(range(column_count), _TILE_BYTES // (row_count * dtype.itemsize)):
            source = self._view_rows(0, columns)[:, rows.start : rows.stop]
            if dtype.itemsize == 4:
                transpose_words(source, out[:, columns.start : columns.stop])
            else:
                np.copyto(out[:, columns.start : columns.stop], source.T)
            self.tensors.release_pages(self.name, *self._get_byte_range(0, columns))
        return out

    def read_rows(self, matrix_index: int, rows: range) -> NDArray[Any]:
        """Return `rows` of one matrix, as a contiguous array that must not be modified."""
        if not self.tile_cache:
            return self._view_rows(matrix_index, rows)
        tile_height, parts = max(_TILE_BYTES * self.shape[1] // self.tensors.info[self.name].nbytes, 1), []
        for tile_index in find_block_range(rows, tile_height):
            start = tile_index * tile_height
            read_tile = functools.partial(self._read_transposed_rows, range(self.shape[1])[start:][:tile_height])
            tile = self.tile_cache.get_tile((self.name, tile_index), read_tile)
            parts.append(tile[max(rows.start - start, 0) : rows.stop - start])
        return np.concatenate(parts) if parts[1:] else parts[0]

    def release_rows(self, matrix_index: int, rows: range) -> None:
        """Release the pages that `read_rows` mapped."""
        if not self.tile_cache:
            self.tensors.release_pages(self.name, *self._get_byte_range(matrix_index, rows))

    def prefetch_rows(self, matrix_index: int, rows: range) -> None:
        """Start reading `rows` from disk. In a transposed matrix, the first row spans all pages."""
        if not (self.tile_cache and rows.start):
            stored_rows = range(self.shape[2]) if self.tile_cache else rows
            self.tensors.prefetch_pages(self.name, *self._get_byte_range(matrix_index, stored_rows))

    def read_all(self) -> NDArray[Any]:
        """Return a flat copy of a small tensor, and release its pages."""
        values = np.array(self.tensors[self.name]).reshape(-1)
        self.tensors.release_pages(self.name, 0, values.nbytes)
        return values
