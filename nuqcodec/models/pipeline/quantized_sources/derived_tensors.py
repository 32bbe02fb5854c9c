"""Presents a quantized weight as a tensor of a view: decoded to float32, or repacked in a ggml type without loss."""

import abc
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.codec import convert_floats
from nuqcodec.codec._scaled_codes import split_nibbles, transpose_words
from nuqcodec.core.dtypes import FLOAT32
from nuqcodec.core.formats import Format
from nuqcodec.errors import EncodeError
from nuqcodec.files import TensorInfo
from nuqcodec.files.tensor_view import DerivedTensor
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.pipeline.chunking import MAX_CHUNK_SIZE, get_scratch_buffer
from nuqcodec.models.pipeline.quantized_sources.scaled_weight import ScaledWeight
from nuqcodec.models.pipeline.quantized_sources.stored_matrices import find_block_range, split_range
from nuqcodec.models.pipeline.transposition import transpose_shape

_GGML_BLOCK_SIZE = 32
_GGML_CODE_BYTES = _GGML_BLOCK_SIZE // 2
_Q4_0_ZERO_POINT = 8
_MAX_SAFE_EXPONENT = 252
"""The largest E8M0 scale whose product with any FP4 level is finite in float32."""


def _split_rows(shape: tuple[int, ...], first: int, end: int) -> Iterator[tuple[int, range]]:
    """Split rows of a batch of matrices into (matrix index, rows), each of about one chunk at most."""
    row_count, column_count = shape[-2:]
    for matrix_index in find_block_range(range(first, end), row_count):
        offset = matrix_index * row_count
        rows = range(max(first - offset, 0), min(end - offset, row_count))
        yield from ((matrix_index, part) for part in split_range(rows, MAX_CHUNK_SIZE // column_count + 2))


class _DerivedWeight(DerivedTensor):
    """A tensor that is computed from a `ScaledWeight`, one part of one matrix at a time."""

    def __init__(self, weight: ScaledWeight, info: TensorInfo, dtype: type[np.generic]) -> None:
        stored_bytes = sum(weight.codes.tensors.info[name].nbytes for name in weight.list_stored_names())
        self.info = info
        self.stored_info = TensorInfo(weight.method, info.shape, stored_bytes, packed=weight.is_4_bit)
        self._weight, self._dtype = weight, np.dtype(dtype)

    @abc.abstractmethod
    def _fill_rows(self, matrix_index: int, rows: range, out: NDArray[Any]) -> None: ...

    def read_rows(self, first: int, end: int) -> NDArray[Any]:
        row_bytes = self.info.nbytes // math.prod(self.info.shape[:-1])
        out, position = np.empty((end - first, row_bytes // self._dtype.itemsize), self._dtype), 0
        for matrix_index, rows in _split_rows(self.info.shape, first, end):
            self._fill_rows(matrix_index, rows, out[position : position + len(rows)])
            position += len(rows)
        return out

    def prefetch_rows(self, first: int, end: int) -> None:
        for matrix_index, rows in _split_rows(self.info.shape, first, end):
            self._weight.prefetch_rows(matrix_index, rows)

    def release_rows(self, first: int, end: int) -> None:
        """Do nothing: `read_rows` returns a copy, and releases the pages as it reads them."""


class DecodedWeight(_DerivedWeight):
    """A weight in float32, in the orientation of its codes."""

    def __init__(self, weight: ScaledWeight) -> None:
        super().__init__(weight, TensorInfo.from_type("F32", weight.shape), np.float32)

    def _fill_rows(self, matrix_index: int, rows: range, out: NDArray[Any]) -> None:
        self._weight.decode(matrix_index, rows, range(out.shape[1]), out)


class TransposedWeight(_DerivedWeight):
    """A weight in float32, with each matrix of its codes transposed."""

    def __init__(self, weight: ScaledWeight) -> None:
        super().__init__(weight, TensorInfo.from_type("F32", transpose_shape(weight.shape)), np.float32)

    def _fill_rows(self, matrix_index: int, rows: range, out: NDArray[Any]) -> None:
        columns = self._weight.align_columns(rows)
        # Each step decodes at most one chunk, and maps whole stored rows of at most eight.
        step = MAX_CHUNK_SIZE // max(len(columns), self._weight.shape[-1] // 8)
        for stored_rows in split_range(range(out.shape[1]), step):
            values = get_scratch_buffer("source_values", len(stored_rows) * len(columns), FLOAT32)
            self._weight.decode(matrix_index, stored_rows, columns, values := values.reshape(-1, len(columns)))
            transpose_words(values[:, -len(rows) :], out[:, stored_rows.start : stored_rows.stop])

    def transpose(self) -> DerivedTensor:
        return DecodedWeight(self._weight)

    def prefetch_rows(self, first: int, end: int) -> None:
        for matrix_index, rows in _split_rows(self.info.shape, first, end):
            if not rows.start:  # the first row spans all pages of its matrix
                self._weight.prefetch_rows(matrix_index, range(self.info.shape[-1]))


def is_exact_in_type(weight: ScaledWeight, ggml_type: str) -> bool:
    """Return whether "MXFP4" represents an MXFP4 weight, or "Q4_0" another one.

    Q4_0 needs consecutive, symmetric groups with scales that float16 represents, so all of those may be read.
    """
    block_height, block_width = weight.block_shape
    if block_height != 1 or block_width % _GGML_BLOCK_SIZE or weight.shape[-1] % _GGML_BLOCK_SIZE:
        return False
    if ggml_type != Format.Q4_0:
        return True
    if weight.code_type != "UINT4" or weight.read_group_indices() is not None:
        return False
    matrix_count, row_count, _ = grid_shape = weight.scales.shape
    for matrix_index, grid_rows in _split_rows(grid_shape, 0, matrix_count * row_count):
        if np.any(weight.read_zero_points(matrix_index, grid_rows) != _Q4_0_ZERO_POINT):
            return False
        if weight.scales.type != "F16":
            scales = weight.read_scales(matrix_index, grid_rows)
            convert_floats(scales, rounded := np.empty(scales.shape, np.float16))
            if ErrorStatistics.from_arrays(scales, rounded).squared != 0:
                return False
    return True


class RepackedWeight(_DerivedWeight):
    """A weight in a type that passed `is_exact_in_type`, in the orientation of its codes.

    A block of either type is a scale, followed by 32 codes.
    """

    def __init__(self, weight: ScaledWeight, ggml_type: str) -> None:
        self._scale_dtype = np.dtype(np.float16 if ggml_type == Format.Q4_0 else np.uint8)
        nbytes = math.prod(weight.shape) // _GGML_BLOCK_SIZE * (self._scale_dtype.itemsize + _GGML_CODE_BYTES)
        type_name = Format.__members__.get(ggml_type, ggml_type)
        super().__init__(weight, TensorInfo(type_name, weight.shape, nbytes, packed=True), np.uint8)

    def _check_finite(self, matrix_index: int, rows: range) -> None:
        """Raise `EncodeError` for a weight that is not finite. The writer cannot, since it only copies MXFP4."""
        *batch_shape, _, column_count = self.info.shape
        values = np.empty((len(rows), column_count), FLOAT32)
        self._weight.decode(matrix_index, rows, range(column_count), values)
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0].tolist()
            position = [*map(int, np.unravel_index(matrix_index, batch_shape)), rows[row], column]
            raise EncodeError(position, float(values[row, column]), "weights must be finite", self._weight.name)

    def _fill_rows(self, matrix_index: int, rows: range, out: NDArray[Any]) -> None:
        weight, scale_bytes = self._weight, self._scale_dtype.itemsize
        scales: NDArray[Any]
        if self.info.type == Format.Q4_0:
            scales = np.empty((len(rows), weight.scales.shape[2]), self._scale_dtype)
            convert_floats(weight.read_scales(matrix_index, rows), scales)
        else:
            scales = weight.scales.read_rows(matrix_index, rows).view(np.uint8)
            if scales.max() > _MAX_SAFE_EXPONENT:
                self._check_finite(matrix_index, rows)
        blocks = out.reshape(-1, scale_bytes + _GGML_CODE_BYTES)
        block_scales = blocks[:, :scale_bytes].view(self._scale_dtype).reshape(len(rows), -1)
        block_scales[:] = scales.repeat(weight.block_shape[1] // _GGML_BLOCK_SIZE, 1)[:, : block_scales.shape[1]]
        split_nibbles(weight.read_codes(matrix_index, rows).reshape(-1, _GGML_CODE_BYTES), blocks[:, scale_bytes:])
        for part in (weight.codes, weight.scales):
            part.release_rows(matrix_index, rows)
