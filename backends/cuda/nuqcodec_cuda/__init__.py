"""The backend for NVIDIA GPUs, described in docs/gpu.md. Importing this package loads no CUDA library."""

import importlib.util
from typing import TYPE_CHECKING, Any, Literal, cast

from nuqcodec.backend import get_float_view, get_stream_handle, load_backend

if TYPE_CHECKING:
    from nuqcodec_cuda.backend import CudaBackend

__all__ = ["open_backend", "quantize_q8_1", "release_memory"]

_INSTALL_HINT = "install nuqcodec with its `cuda` extra"


def open_backend() -> "CudaBackend":
    """Initialize the CUDA driver and create the backend. This is the `nuqcodec.backends` entry point.

    Returns:
        A new backend instance.

    Raises:
        ImportError: PyCUDA, another dependency or NVIDIA's driver is missing; the message says which.
        RuntimeError: The driver finds no GPU.
        BackendError: NVRTC cannot compile for the current GPU.
        ValueError: The environment variable `NUQCODEC_CUDA_ARCH` is invalid.
    """
    if importlib.util.find_spec("pycuda") is None:
        raise ImportError(f"PyCUDA is not installed; {_INSTALL_HINT}")
    try:
        from pycuda import driver
    except ImportError as error:
        raise ImportError(f"PyCUDA cannot load NVIDIA's driver ({error}); install or update the driver") from error
    try:
        driver.init()
    except driver.Error as error:
        raise RuntimeError(f"the CUDA driver found no GPU ({error})") from error
    try:
        from nuqcodec_cuda.backend import CudaBackend

        return CudaBackend()
    except ImportError as error:
        raise ImportError(f"{error}; {_INSTALL_HINT}") from error


def _get_cuda_backend() -> "CudaBackend":
    return cast("CudaBackend", load_backend("cuda"))


def quantize_q8_1(
    x: Any,
    layout: Literal["mmq", "rows"] = "mmq",
    sums: bool = True,
    padded_columns: int | None = None,
    *,
    stream: Any = None,
) -> Any:
    """Quantize activations to Q8_1 on the GPU, for other programs' integer kernels.

    Args:
        x: Floats of shape (..., rows, columns) or (columns,), in host or device memory.
        layout: "rows" for row-major blocks of 32 values in 36 bytes, or "mmq" for blocks of 128 values in 144 bytes,
            with the row index varying fastest. docs/gpu.md specifies both.
        sums: Whether to store the sum of each 32 values beside their scale.
        padded_columns: The length to which rows are padded with zeros: a multiple of 32 for "rows", and of 128 for
            "mmq". Defaults to the smallest such multiple.
        stream: A torch, CuPy or PyCUDA stream, or a stream handle. Defaults to the current stream.

    Returns:
        A flat uint8 `GPUArray` with 9 bytes for each 8 padded values.

    Raises:
        TypeError: `x` is not a float array, or `stream` is not a stream.
        ValueError: `layout` or `padded_columns` is invalid, or `x` is a scalar or has 2**31 rows or more.
        BackendError: The CUDA backend is unavailable.
    """
    handle = None if stream is None else get_stream_handle(stream)
    x = get_float_view(x, "x", handle)
    if layout not in ("mmq", "rows"):
        raise ValueError(f"layout must be 'mmq' or 'rows', got {layout!r}")
    if not x.shape:
        raise ValueError("x must have at least one dimension, got a scalar")
    block_size, columns = 128 if layout == "mmq" else 32, x.shape[-1]
    padded = columns + -columns % block_size if padded_columns is None else padded_columns
    if not columns <= padded < 2**31 or padded % block_size:
        raise ValueError(f"padded_columns must be a multiple of {block_size} from {columns} to 2**31, got {padded}")
    return _get_cuda_backend().quantize_q8_1(x, layout == "mmq", bool(sums), padded, handle)


def release_memory() -> None:
    """Free the device memory that is cached for later results and scratch buffers. Freeing synchronizes the GPU.

    Raises:
        BackendError: The CUDA backend is unavailable.
    """
    _get_cuda_backend().release_memory()
