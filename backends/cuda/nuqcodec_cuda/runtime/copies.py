"""Copies to, from and within a GPU, for arrays that kernels cannot read in place.

Every function enqueues its work on `ctx`, which must be entered.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycuda import driver as pycuda

from nuqcodec.backend import Array, DeviceArray
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext

UINT8 = np.dtype(np.uint8)
DTYPE_CODES = {np.dtype(name): code for code, name in enumerate(("float32", "float16", "bfloat16", "float64"))}
"""The values of the C enum `nq_dtype`."""
_UPLOAD_CHUNK_ELEMENTS = 1 << 22
_ACCESS_TYPES = {1: "uint8_t", 2: "uint16_t", 4: "uint32_t", 8: "uint2", 16: "uint4"}


def allocate_scratch(ctx: StreamContext, shape: tuple[int, ...], dtype: np.dtype[Any] = UINT8) -> DeviceArray:
    """Return an uninitialized array from the stream's pool. It may be dropped once its work is enqueued."""
    buffer = ctx.allocate_buffer(math.prod(shape) * dtype.itemsize)
    return DeviceArray(buffer, buffer.pointer, shape, dtype)


def copy_host_to_device(ctx: StreamContext, pointer: int, array: NDArray[Any]) -> None:
    """Write `array` to `pointer`, in C order and native byte order. Synchronizes, so `array` may change afterwards."""
    ctx.check_not_capturing("a call with an array in host memory")
    if not array.size:
        return
    chunks: Any = [array.reshape(-1)] if array.flags.c_contiguous and array.dtype.isnative else None
    if chunks is None:
        bits = array.view(np.dtype(f"u{array.itemsize}").newbyteorder(array.dtype.byteorder))
        operand_flags: Any = ["readonly", "contig", "nbo"]
        chunks = np.nditer(
            bits, ["external_loop", "buffered"], operand_flags, order="C", buffersize=_UPLOAD_CHUNK_ELEMENTS
        )
    for chunk in chunks:
        pycuda.memcpy_htod_async(pointer, chunk.view(np.uint8), ctx.launch_stream)
        pointer += chunk.nbytes
    ctx.synchronize()  # pinned memory is still being read when the copy returns


def copy_device_to_host(ctx: StreamContext, array: NDArray[Any], pointer: int) -> NDArray[Any]:
    """Fill the contiguous `array` from `pointer`, synchronize, and return `array`."""
    ctx.check_not_capturing("a call with an array in host memory")
    if array.size:
        pycuda.memcpy_dtoh_async(array.reshape(-1).view(np.uint8), pointer, ctx.launch_stream)
        ctx.synchronize()
    return array


def copy_device_to_device(ctx: StreamContext, source: DeviceArray, pointer: int) -> None:
    """Copy the contiguous `source` to `pointer`."""
    if source.size:
        pycuda.memcpy_dtod_async(pointer, source.pointer, source.nbytes, ctx.launch_stream)


def fill_bytes(ctx: StreamContext, array: DeviceArray, value: int = 0) -> None:
    """Set every byte of the contiguous `array` to `value`."""
    pycuda.memset_d8_async(array.pointer, value, array.nbytes, ctx.launch_stream)


def _gather_strided(ctx: StreamContext, array: DeviceArray) -> DeviceArray:
    # (length, stride in bytes), innermost first, with contiguous axes merged. The first axis counts bytes.
    axes = [(array.nbytes, 1)]
    if array.strides is not None:
        axes = [(array.dtype.itemsize, 1)]
        for length, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
            if stride == math.prod(axes[-1]):
                axes[-1] = (length * axes[-1][0], axes[-1][1])
            elif length > 1:
                axes.append((length, stride))
    access_bytes = math.gcd(16, array.pointer, axes[0][0], *(stride for _, stride in axes[1:]))
    axes[0] = (axes[0][0] // access_bytes, access_bytes)
    result, count = allocate_scratch(ctx, array.shape, array.dtype), array.nbytes // access_bytes
    variant = make_variant("common/gather", AXIS_COUNT=len(axes), ACCESS_TYPE=_ACCESS_TYPES[access_bytes])
    kernel = ctx.device.get_kernel(variant, f"3Q{2 * len(axes)}q")
    axis_fields = (field for axis in axes for field in axis)
    ctx.launch_kernel(kernel, ceil_div(count, 256), 256, array.pointer, result.pointer, count, *axis_fields)
    return result


def make_contiguous(ctx: StreamContext, array: Array, alignment: int = 0) -> DeviceArray:
    """Return a host or device array as a C-contiguous device array, copying only if necessary.

    The result is aligned to `alignment` bytes or, if that is 0, to its element size.
    """
    if isinstance(array, DeviceArray):
        is_usable = array.strides is None and not array.pointer % (alignment or array.dtype.itemsize)
        return array if is_usable or not array.size else _gather_strided(ctx, array)
    result = allocate_scratch(ctx, array.shape, np.dtype(array.dtype.type))
    copy_host_to_device(ctx, result.pointer, array)
    return result


def make_rows_contiguous(ctx: StreamContext, array: Array) -> tuple[DeviceArray, int]:
    """Return `array` on the device with contiguous, evenly spaced rows, and its row stride in elements."""
    if isinstance(array, DeviceArray) and not array.pointer % (itemsize := array.dtype.itemsize):
        if array.strides is None:
            return array, array.shape[-1]
        row_strides = [stride for length, stride in zip(array.shape[:-1], array.strides, strict=False) if length > 1]
        if array.strides[-1] == itemsize and len(row_strides) == 1 and not row_strides[0] % itemsize:
            return array, row_strides[0] // itemsize
    return make_contiguous(ctx, array), array.shape[-1]


def convert_rows(ctx: StreamContext, source: DeviceArray, row_stride: int, destination: DeviceArray) -> None:
    """Fill the contiguous `destination` with rows of `source`, converted to its float dtype.

    `row_stride` is that of `source`, in elements; 0 broadcasts one row.
    """
    columns = destination.shape[-1]
    vector_width = 8 if not (columns | row_stride) % 8 and not (source.pointer | destination.pointer) % 16 else 1
    kernel = ctx.device.get_kernel(make_variant("common/convert", VECTOR_WIDTH=vector_width), "4Qqii")
    arguments = (source.pointer, destination.pointer, destination.size, columns, row_stride)
    dtype_codes = (DTYPE_CODES[source.dtype], DTYPE_CODES[destination.dtype])
    ctx.launch_kernel(kernel, ceil_div(destination.size, 256 * vector_width), 256, *arguments, *dtype_codes)
