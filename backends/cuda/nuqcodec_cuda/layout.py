"""The sizes and offsets of the prepared weight layout, which kernels/weights/layout.cuh describes."""

import functools
import math
from typing import NamedTuple

from nuqcodec import Format
from nuqcodec_cuda.runtime.extents import ceil_div

ROW_TILE_N = 16
"""The rows of a row tile."""
RUN_LENGTH = 32
"""The consecutive weights of one row in a packed fragment."""
TILE_K = 128
"""The columns of a K tile."""
_MAX_K = 1 << 26
"""Keeps byte offsets within a row tile to 32 bits."""
_MAX_TOTAL_ROWS = 1 << 30

# (32-bit words per packed fragment, bytes per header). A static_assert in layout.cuh checks these.
_FRAGMENT_AND_HEADER_SIZES = {
    "Q2_K": (5, 4), "Q3_K": (7, 2), "Q4_K": (9, 4), "Q5_K": (11, 4), "Q6_K": (13, 2), "IQ4_XS": (9, 2),
    "Q4_0": (9, 0), "Q4_1": (10, 0), "Q5_0": (11, 0), "Q5_1": (12, 0), "Q8_0": (17, 0), "IQ4_NL": (9, 0),
    "Q8_1": (17, 0), "Q8_K": (18, 0), "NUQ": (8, 20), "SFP": (16, 0),
}  # fmt: skip


class WeightLayout(NamedTuple):
    """The prepared layout of a batch of (N, K) weight matrices.

    Attributes:
        stored_format: The format of the packed tensor.
        format: The format in this layout: `stored_format`, or SFP for NUQ whose K is not a multiple of 32.
        matrix_count: The product of the batch dimensions.
        n: The rows of one matrix.
        k: The columns.
        row_tile_count: The row tiles of one matrix.
        k_tile_count: The K tiles of one row tile.
        nbytes: The size of all matrices.
        kernel_fields: The fields of the kernels' `WeightLayout` struct.
    """

    stored_format: Format
    format: Format
    matrix_count: int
    n: int
    k: int
    row_tile_count: int
    k_tile_count: int
    nbytes: int
    kernel_fields: tuple[int, ...]

    @property
    def row_tile_bytes(self) -> int:
        """The size of one row tile."""
        return self.kernel_fields[0]

    @property
    def is_persistent(self) -> bool:
        """Whether `prepare` stores the weights in this layout, instead of leaving each matmul to repack them.

        It does not if the packed bytes could not be restored from the layout, or would grow by more than 10%.
        """
        if self.k % RUN_LENGTH or self.format.for_activations or not self.nbytes:
            return False
        return self.nbytes <= 1.1 * self.stored_format.packed_size(self.matrix_count * self.n * self.k)

    @property
    def macros(self) -> dict[str, object]:
        """The macros that layout.cuh requires."""
        fragment_words, header_bytes = _FRAGMENT_AND_HEADER_SIZES[self.format]
        return {
            "FORMAT": self.format,
            "FULL_K_TILES": not self.k % TILE_K,
            "HOST_FRAGMENT_WORDS": fragment_words,
            "HOST_HEADER_BYTES": header_bytes,
        }


@functools.lru_cache(maxsize=4096)
def get_layout(stored_format: Format, shape: tuple[int, ...]) -> WeightLayout:
    """Return the prepared layout for weights of shape (..., N, K).

    Raises:
        ValueError: The weights have more than 2**30 rows in total, or more than 2**26 columns.
    """
    matrix_count, (n, k) = math.prod(shape[:-2]), shape[-2:]
    if k > _MAX_K or matrix_count * n > _MAX_TOTAL_ROWS:
        raise ValueError(f"weights on a GPU must have at most 2**30 rows and 2**26 columns, got shape {shape}")
    format = Format.SFP if k % RUN_LENGTH else stored_format
    fragment_words, header_bytes = _FRAGMENT_AND_HEADER_SIZES[format]
    row_tile_count, run_count = ceil_div(n, ROW_TILE_N), ceil_div(k, RUN_LENGTH)
    max_group_phase = 8 - math.gcd(run_count, 8)  # a row can start this many runs into a NUQ group of 8 runs
    headers_per_row = ceil_div(max_group_phase + run_count, 8)
    headers_offset = run_count * ROW_TILE_N * 2 * fragment_words
    sqrt_row_scales_offset = headers_offset + headers_per_row * ROW_TILE_N * header_bytes
    row_tile_bytes = sqrt_row_scales_offset + 2 * ROW_TILE_N
    row_tile_bytes += -row_tile_bytes % 128
    fields = (row_tile_bytes, headers_offset, sqrt_row_scales_offset, n, k, row_tile_count, headers_per_row)
    nbytes = matrix_count * row_tile_count * row_tile_bytes
    return WeightLayout(stored_format, format, matrix_count, n, k, row_tile_count, ceil_div(k, TILE_K), nbytes, fields)
