"""Type stubs for the bindings of the CPU matmul kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec import PreparedTensor, QuantizedTensor

PANEL_ROWS: int
"""The number of weight rows that the prepared layout interleaves."""

def get_kernel_isa() -> str:
    """Return the ISA of the matmul kernels in use, such as "avx2" or "neon+dotprod"."""

def has_matmul_kernel(format: str) -> bool:
    """Return whether the kernel table has a kernel that multiplies by weights in `format`."""

def has_panel_layout(format: str) -> bool:
    """Return whether prepared weights in `format` are repacked into panels. If not, they stay row-major."""

def repack_weights(
    source: NDArray[np.uint8], target: NDArray[np.uint8], format: str, shape: tuple[int, ...], to_row_major: bool
) -> NDArray[np.uint8]:
    """Copy weights from the row-major layout to the prepared one, or back.

    Args:
        source: The flat, contiguous bytes of the weights.
        target: A flat, contiguous, writable array of the same size.
        format: The name of the weights' format.
        shape: The shape of the weights, (..., N, K).
        to_row_major: Whether `source` is the prepared layout.

    Returns:
        `target`.

    Raises:
        ValueError: If K is not whole blocks, an array is too small or not contiguous uint8, or `target` is read-only.
    """

def gather_rows(
    source: NDArray[np.uint8], format: str, n: int, k: int, row_indices: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """Copy some rows of a prepared matrix to the row-major layout. The format must not be flat.

    Args:
        source: The flat, contiguous bytes of the prepared matrix.
        format: The name of its format.
        n: Its number of rows.
        k: Its number of columns.
        row_indices: A flat, contiguous array of the rows to copy, in any order.

    Returns:
        The flat bytes of a (len(row_indices), k) matrix.

    Raises:
        IndexError: If an index is outside [0, n).
        ValueError: If `k` is not whole blocks, or `source` is too small or not contiguous uint8.
    """

def run_matmul(
    x: NDArray[Any],
    x_format: str | None,
    weights: QuantizedTensor | PreparedTensor,
    is_prepared: bool,
    bias: NDArray[np.float32] | None,
    precision: str,
    out: NDArray[Any],
    batch_indices: tuple[NDArray[np.intp], NDArray[np.intp]] | None,
) -> bool:
    """Compute `x @ weights.T + bias` into `out`, without holding the GIL.

    Args:
        x: Floats of shape (..., M, K), or the bytes of such a tensor in `x_format`.
        x_format: "Q8_1" or "Q8_K", or None if `x` holds floats.
        weights: Shape (N, K), or (..., N, K) with `batch_indices`.
        is_prepared: Whether `weights.data` is in the prepared layout.
        bias: A contiguous array of shape (N,), or None.
        precision: "fast", "fine" or "exact". It is ignored if `x` is quantized.
        out: Shape (..., M, N), C-contiguous, of float32, float16 or bfloat16.
        batch_indices: For each matrix of `out`, the flat index of its matrix in `x` and of that in `weights`.

    Returns:
        False if `x` is quantized and no int8 kernel supports it with these weights. `out` is then undefined.

    Raises:
        BackendError: If the format of `weights` has no matmul kernel.
        TypeError: If `x` or `out` does not have a float dtype.
        ValueError: If the sizes or layouts do not match, or `out` overlaps an input.
        MemoryError: If the workspace for the packed activations cannot be allocated.
    """

def run_indexed_matmul(
    x: NDArray[Any],
    weights: QuantizedTensor | PreparedTensor,
    is_prepared: bool,
    indices: NDArray[np.int64],
    bias: NDArray[np.float32] | None,
    precision: str,
    out: NDArray[Any],
) -> None:
    """Compute `out[t, j] = x[t, j] @ weights[e].T + bias[e]`, where `e = indices[t, j]`, without holding the GIL.

    Args:
        x: Floats of shape (tokens, top_k, K); or (tokens, K) or (tokens, 1, K), if a token's experts share one row.
        weights: Shape (experts, N, K).
        is_prepared: Whether `weights.data` is in the prepared layout.
        indices: A contiguous array of shape (tokens, top_k), which no other thread modifies during the call.
        bias: A contiguous array of shape (experts, N), or None.
        precision: "fast", "fine" or "exact".
        out: Shape (tokens, top_k, N), C-contiguous, of float32, float16 or bfloat16.

    Raises:
        BackendError: If the format of `weights` has no matmul kernel.
        TypeError: If `x` or `out` does not have a float dtype.
        ValueError: If the sizes or layouts do not match, an index is out of range, or `out` overlaps an input.
        MemoryError: If the workspace for the packed activations cannot be allocated.
    """
