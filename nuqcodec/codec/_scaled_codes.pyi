from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

def decode_rows(
    code_type: Literal["E4M3", "E5M2", "INT8", "UINT8", "E2M1", "UINT4", "AWQ_UINT4"],
    codes: NDArray[np.uint8],
    scales: NDArray[np.float32],
    zero_points: NDArray[np.float32] | None,
    block_shape: tuple[int, int],
    group_indices: NDArray[np.int32] | None,
    first_row: int,
    out: NDArray[np.float32],
) -> None:
    """Compute `(level - zero_point) * scale` for consecutive rows of a matrix, on the calling thread.

    Args:
        code_type: The meaning and packing of the codes, as in scaled_codes/kernels.h.
        codes: A matrix of bytes, whose rows are each contiguous.
        scales: The scale of each block, as a contiguous matrix.
        zero_points: Like `scales` for integer codes, and None for the others.
        block_shape: The number of rows and columns that share a scale.
        group_indices: For each column, its column in `scales`. If it is given, `block_shape[1]` is ignored.
        first_row: The index of the first row to decode.
        out: Receives the weights. It is contiguous, with shape (rows, columns).

    Raises:
        ValueError: An array has the wrong dtype or layout, or is too small.
    """

def transpose_words(words: NDArray[Any], out: NDArray[Any]) -> None:
    """Set `out` to `words.T`. Both are matrices of 4-byte elements, whose rows are each contiguous."""

def split_nibbles(blocks: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    """Reorder blocks of 32 4-bit codes, from consecutive pairs to ggml's order. Both arrays have shape (blocks, 16)."""
