"""A ctypes binding of cuBLAS's GEMM. cuBLAS is an optional dependency."""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from nuqcodec.backend import BFLOAT16, FLOAT32
from nuqcodec_cuda.runtime import copies, driver
from nuqcodec_cuda.runtime.device import CudaDevice
from nuqcodec_cuda.runtime.streams import StreamContext

# From cublas_api.h and library_types.h.
CUDA_DATA_TYPES = {FLOAT32: 0, BFLOAT16: 14}
OP_N, OP_T = 0, 1
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
_GEMM_DEFAULT = -1
_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_WORKSPACE_BYTES = 32 << 20
_handle_lock = threading.Lock()
"""Held for a whole call, because all threads share a device's handle, with its stream and workspace."""


@functools.cache
def _load_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError:
        return None


def is_installed() -> bool:
    """Return whether cuBLAS can be loaded. The first call loads it."""
    return _load_library() is not None


def _call_cublas(function_name: str, *arguments: object) -> None:
    library = _load_library()
    assert library is not None
    if status := library[f"cublas{function_name}"](*arguments):
        raise RuntimeError(f"cublas{function_name} failed with status {status}")


@functools.cache
def _get_handle(device: CudaDevice) -> c_void_p:
    handle = c_void_p()
    with driver.relax_capture_mode():
        _call_cublas("Create_v2", byref(handle))
    _call_cublas("SetMathMode", handle, _MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle


def call_gemm_ex(ctx: StreamContext, *arguments: object) -> None:
    """Enqueue `cublasGemmEx`, given its arguments from `transa` to `computeType`."""
    workspace = copies.allocate_scratch(ctx, (_WORKSPACE_BYTES,))
    with _handle_lock:
        handle = _get_handle(ctx.device)
        _call_cublas("SetStream_v2", handle, c_void_p(ctx.launch_handle))
        _call_cublas("SetWorkspace_v2", handle, c_void_p(workspace.pointer), c_size_t(_WORKSPACE_BYTES))
        _call_cublas("GemmEx", handle, *arguments, _GEMM_DEFAULT)


class Float32Matrix(NamedTuple):
    """A row-major float32 matrix in device memory. `row_stride` is in elements."""

    pointer: int
    row_count: int
    column_count: int
    row_stride: int


def multiply_tf32(ctx: StreamContext, left: Float32Matrix, right: Float32Matrix, out: Float32Matrix) -> None:
    """Enqueue `out = left @ right`. Tensor cores may round the operands to TF32, which has 11 significant bits."""
    # cuBLAS is column-major, so it computes out.T = right.T @ left.T.
    a, b, c = ((c_void_p(matrix.pointer), CUDA_DATA_TYPES[FLOAT32], matrix.row_stride) for matrix in (right, left, out))
    sizes = (out.column_count, out.row_count, left.column_count)
    alpha, beta = byref(c_float(1)), byref(c_float(0))
    call_gemm_ex(ctx, OP_N, OP_N, *sizes, alpha, *a, *b, beta, *c, COMPUTE_32F_FAST_TF32)
