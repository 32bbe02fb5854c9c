"""Types and documentation of the compiled codec.

Float inputs may be float16, bfloat16, float32 or float64, with any strides and byte order. An `out` array must be
writable, aligned and C-contiguous, with dtype float32, float16 or bfloat16. `packed` is contiguous uint8. A dtype
that is not a float raises TypeError, and any other invalid array raises ValueError.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.formats import Format

MAX_THREADS: int
FORMAT_INDICES: dict[str, int]
"""The enum value that the C headers give each format name."""
host: object
"""A capsule with the function table of nuqcodec/host.h."""

def get_supported_isas() -> tuple[str, ...]:
    """Return the names of the ISAs that this CPU supports, fastest first."""

def set_isa(name: str) -> None:
    """Select the kernels of an ISA for the whole process. Raise ValueError if this CPU does not support it."""

def get_isa() -> str:
    """Return the name of the selected ISA."""

def has_encoder(format: str) -> bool:
    """Return whether the kernel table has an encoder for `format`. Every format has a decoder."""

def has_gptq_kernel(format: str) -> bool:
    """Return whether the kernel table has a GPTQ kernel for `format`."""

def set_num_threads(count: int) -> None:
    """Set the thread limit of the process, clamped to the range from 1 to `MAX_THREADS`."""

def get_num_threads() -> int:
    """Return the number of threads that run the calling thread's operations."""

def disable_nested_parallelism() -> None:
    """Make all later operations of the calling thread run serially. Call it in the workers of another pool."""

def set_openmp_runtime(gomp_parallel_address: int, team_size: int) -> None:
    """Run the calling thread's operations on its OpenMP team instead of the codec's thread pool.

    Args:
        gomp_parallel_address: The address of `GOMP_parallel`, or 0 to return to the thread pool.
        team_size: The number of threads in the OpenMP team.
    """

def encode_tiles(
    weights: NDArray[Any],
    format: str,
    importance: NDArray[np.float32] | None,
    effort: str,
    scale: float,
    packed: NDArray[np.uint8],
) -> tuple[int, int | None]:
    """Encode as `encode_into` does, but report weights that the format cannot represent instead of raising.

    Returns:
        The number of unused NUQ centroids, and the flat index at which the first invalid tile starts, or None.

    Raises:
        BackendError: `format` has no encoder.
    """

def apply_gptq(
    packed: NDArray[np.uint8],
    format: Format,
    start: int,
    row_stride: int,
    targets: NDArray[np.float32],
    order: NDArray[np.uint8],
    coefficients: NDArray[np.float32],
) -> None:
    """Requantize one column block of `packed` in place with GPTQ. Only codes change, not scales or NUQ tables.

    Args:
        packed: The bytes of the whole tensor.
        format: The format of `packed`.
        start: The flat index of the block's first weight.
        row_stride: The number of columns of the tensor.
        targets: The target weights in units of the tensor scale, of shape (rows, width), with width at most 256.
            They are overwritten with their quantization errors.
        order: `ColumnBlock.order`, of shape (width,).
        coefficients: `ColumnBlock.error_coefficients`, of shape (width, width).

    Raises:
        BackendError: `format` has no GPTQ kernel.
    """

def decode_into(
    packed: NDArray[np.uint8],
    format: str,
    scale: float,
    out: NDArray[Any],
    start: int,
    row_indices: NDArray[np.int64] | None,
) -> None:
    """Decode `out.size` weights into `out`.

    Args:
        packed: The bytes of the whole tensor.
        format: The format of `packed`.
        scale: The tensor scale.
        out: The output array, which must not overlap `packed`.
        start: The flat index of the first weight, if `row_indices` is None.
        row_indices: The rows to gather, each of `out.size // row_indices.size` weights, or None.
    """

def convert_floats(values: NDArray[Any], out: NDArray[Any]) -> None:
    """Round `values` to float32 and then to `out.dtype`. `out` must have the same size, and not overlap `values`."""

def compute_absmax(values: NDArray[Any]) -> float:
    """Return `max(abs(values))` in float32, or infinity if any value is NaN."""

def compute_error_stats(original: NDArray[Any], approximation: NDArray[Any]) -> tuple[float, float, float]:
    """Return `sum(error**2)`, `sum(original**2)` and `max(abs(error))`, where `error = approximation - original`."""

def find_cluster_starts(values: NDArray[np.float64], weights: NDArray[np.float64], k: int) -> NDArray[np.intp]:
    """Solve weighted 1-D k-means for ascending `values`, and return the first index of each of the `k` clusters."""
