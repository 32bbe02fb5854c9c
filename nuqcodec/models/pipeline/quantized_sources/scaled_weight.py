"""Decodes a quantized weight. Every method is a case of `(level(code) - zero_point) * scale`, on a grid of blocks."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nuqcodec.codec._scaled_codes import decode_rows
from nuqcodec.core.dtypes import FLOAT32
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES
from nuqcodec.models.pipeline.chunking import get_scratch_buffer
from nuqcodec.models.pipeline.quantized_sources.stored_matrices import StoredMatrices, find_block_range

CodeType = Literal["E4M3", "E5M2", "INT8", "UINT8", "E2M1", "UINT4", "AWQ_UINT4"]

_MAX_CODES_PER_WORD = 8
_AWQ_FIELD_INDICES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The index of each row's nibble within a word."""


def get_code_bits(code_type: CodeType) -> int:
    """Return the size of one code."""
    return 4 if code_type in ("E2M1", "UINT4", "AWQ_UINT4") else 8


@functools.cache
def _make_scale_table(type_name: str) -> NDArray[np.float32]:
    """Make the values of a one-byte scale type, since a lookup is faster than a cast. Scales in U8 are E8M0."""
    dtype = UNQUANTIZED_DTYPES["F8_E8M0" if type_name == "U8" else type_name]
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class ScaledWeight:
    """The stored tensors of one quantized matrix, or of a batch of matrices.

    Attributes:
        name: The weight's name in the unquantized model.
        method: The name of its type in reports, such as "FP8".
        is_4_bit: Whether the weight has at most 16 levels in each block.
        shape: (..., rows, columns), where rows are the axis of the codes that `code_type` calls rows.
        code_type: The meaning and packing of the codes.
        codes: Bytes or 32-bit words of codes.
        scales: One scale for each block.
        block_shape: The numbers of rows and columns in a block. The last blocks may be partial.
        zero_points: One for each block of integer codes. I32 packs the codes of consecutive rows; I8 holds levels.
        zero_point_offset: The amount to add to packed zero points, modulo the number of levels.
        group_indices: For each column, its column in `scales`.
        global_scale: One factor for the scales of each matrix.
        is_global_scale_divisor: Whether the scales are divided by `global_scale` instead.
        is_transposed: Whether the unquantized model stores the transpose of each matrix.
        auxiliary_names: Further stored tensors that belong to the weight.
    """

    name: str
    method: str
    is_4_bit: bool
    shape: tuple[int, ...]
    code_type: CodeType
    codes: StoredMatrices
    scales: StoredMatrices
    block_shape: tuple[int, int]
    zero_points: StoredMatrices | None = None
    zero_point_offset: int = 0
    group_indices: StoredMatrices | None = None
    global_scale: StoredMatrices | None = None
    is_global_scale_divisor: bool = False
    is_transposed: bool = False
    auxiliary_names: tuple[str, ...] = ()

    def list_stored_names(self) -> list[str]:
        """List the stored tensors that the decoded weight replaces."""
        parts = self.codes, self.scales, self.zero_points, self.group_indices, self.global_scale
        return [*(part.name for part in parts if part), *self.auxiliary_names]

    def _get_code_rows(self, rows: range) -> range:
        return find_block_range(rows, _MAX_CODES_PER_WORD) if self.code_type == "AWQ_UINT4" else rows

    def read_codes(self, matrix_index: int, rows: range) -> NDArray[np.uint8]:
        """Return the bytes that hold the codes of `rows`, as a contiguous matrix."""
        return self.codes.read_rows(matrix_index, self._get_code_rows(rows)).view(np.uint8)

    def read_scales(self, matrix_index: int, grid_rows: range, groups: slice = slice(None)) -> NDArray[np.float32]:
        """Return part of the grid of scales, with the global scale applied. It is valid until the next call."""
        stored = self.scales.read_rows(matrix_index, grid_rows)[:, groups]
        scales = get_scratch_buffer("source_scales", stored.size, FLOAT32).reshape(stored.shape)
        with np.errstate(all="ignore"):  # whoever uses a weight that is not finite reports it
            if stored.itemsize == 1:
                _make_scale_table(self.scales.type).take(stored.view(np.uint8), out=scales, mode="wrap")
            else:
                np.copyto(scales, stored, "unsafe")
            if self.global_scale:
                factors = self.global_scale.read_all().astype(np.float32)
                operation: Any = np.divide if self.is_global_scale_divisor else np.multiply
                operation(scales, factors[matrix_index % factors.size], out=scales)
        self.scales.release_rows(matrix_index, grid_rows)
        return scales

    def read_zero_points(self, matrix_index: int, grid_rows: range) -> NDArray[np.float32] | None:
        """Return rows of the grid of zero points, in a shape that broadcasts to them, or None for float codes."""
        if "INT" not in self.code_type:
            return None
        bits = get_code_bits(self.code_type)
        midpoint = 1 << bits - 1 if "UINT" in self.code_type else 0
        if not self.zero_points:
            return np.full((1, 1), midpoint, np.float32)
        is_packed = self.zero_points.type == "I32"
        stored_rows = find_block_range(grid_rows, 32 // bits) if is_packed else grid_rows
        stored = self.zero_points.read_rows(matrix_index, stored_rows)
        zero_points: NDArray[np.float32]
        if is_packed:
            fields = np.array(_AWQ_FIELD_INDICES if self.code_type == "AWQ_UINT4" else range(32 // bits), np.int32)
            codes = (stored[:, None] >> bits * fields[:, None]) + self.zero_point_offset & (1 << bits) - 1
            codes = codes.reshape(-1, stored.shape[1])[grid_rows.start % len(fields) :][: len(grid_rows)]
            zero_points = codes.astype(np.float32)
        else:
            zero_points = stored.astype(np.float32) + np.float32(midpoint)
        self.zero_points.release_rows(matrix_index, stored_rows)
        return zero_points

    def read_group_indices(self) -> NDArray[np.int32] | None:
        """Return each column's group, or None if the groups are consecutive. Raises `ValueError` for an invalid one."""
        if not self.group_indices:
            return None
        indices, group_count = self.group_indices.read_all(), self.scales.shape[2]
        # compressed-tensors stores -1 in every column if it did not reorder them.
        if (
            np.array_equal(indices, np.arange(indices.size, dtype=np.int32) // self.block_shape[1])
            or (indices == -1).all()
        ):
            return None
        if indices.min() < 0 or indices.max() >= group_count:
            raise ValueError(
                f"tensor {self.group_indices.name!r} must contain group indices from 0 to {group_count - 1}, "
                f"got {indices.min()} to {indices.max()}"
            )
        return indices

    def align_columns(self, columns: range) -> range:
        """Extend `columns` to the left, so that they start at a block and at a byte."""
        return range(columns.start - columns.start % math.lcm(self.block_shape[1], 2), columns.stop)

    def decode(self, matrix_index: int, rows: range, columns: range, out: NDArray[np.float32]) -> None:
        """Decode part of one matrix into the contiguous matrix `out`. `columns` must be as from `align_columns`."""
        block_height, block_width = self.block_shape
        # The kernel counts rows from the start of a block, and for AWQ of a word.
        alignment = math.lcm(block_height, _MAX_CODES_PER_WORD if self.code_type == "AWQ_UINT4" else 1)
        aligned_rows = range(rows.start - rows.start % alignment, rows.stop)
        grid_rows, groups = find_block_range(aligned_rows, block_height), slice(None)
        if (group_indices := self.read_group_indices()) is None:
            groups = slice(columns.start // block_width, -(-columns.stop // block_width))
        else:
            group_indices = group_indices[columns.start : columns.stop]
        scales = self.read_scales(matrix_index, grid_rows, groups)
        if (zero_points := self.read_zero_points(matrix_index, grid_rows)) is not None:
            zero_points = np.broadcast_to(zero_points, (len(grid_rows), self.scales.shape[2]))[:, groups].copy()
        column_bits = 32 if self.code_type == "AWQ_UINT4" else get_code_bits(self.code_type)
        codes = self.read_codes(matrix_index, aligned_rows)[:, columns.start * column_bits // 8 :]
        first_row = rows.start - aligned_rows.start
        decode_rows(self.code_type, codes, scales, zero_points, self.block_shape, group_indices, first_row, out)
        self.codes.release_rows(matrix_index, self._get_code_rows(rows))

    def prefetch_rows(self, matrix_index: int, rows: range) -> None:
        """Start reading the codes and scales of `rows` from disk."""
        self.codes.prefetch_rows(matrix_index, self._get_code_rows(rows))
        self.scales.prefetch_rows(matrix_index, find_block_range(rows, self.block_shape[0]))
