"""Repacks weights into the layout that the matmul kernels read, and back."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec import Format, QuantizedTensor
from nuqcodec.backend import Array, DeviceArray, get_array_view
from nuqcodec_cuda.layout import RUN_LENGTH, WeightLayout, get_layout
from nuqcodec_cuda.matmul import launch_cache
from nuqcodec_cuda.runtime import copies
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext, select_stream_context

PACKED_ALIGNMENT = 16
"""The alignment, in bytes, that kernels require of packed and prepared data."""


class PreparedWeights:
    """The `data` of a `PreparedTensor`: weights in device memory.

    Attributes:
        format: The format of the weights.
        shape: Their shape, (..., N, K).
        layout: Their prepared layout.
        is_repacked: Whether the memory is in that layout. If not, it holds the original packed bytes.
        nbytes: The size of the memory.
        pointer: Its address.
        device_index: The index of its GPU.
    """

    linear_again = indexed_linear_again = staticmethod(launch_cache.try_cached_launch)

    def __init__(
        self, format: Format, shape: tuple[int, ...], device_index: int, get_memory: Callable[[int], Any]
    ) -> None:
        """`get_memory(nbytes)` returns an object that owns that many bytes, and has their address as `pointer`."""
        self.format, self.shape, self.layout = format, shape, get_layout(format, shape)
        self.is_repacked = self.layout.is_persistent
        self.nbytes = self.layout.nbytes if self.is_repacked else format.packed_size(math.prod(shape))
        self._memory = get_memory(self.nbytes)
        self.pointer, self.device_index = self._memory.pointer, device_index

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.pointer, False), "version": 2}

    def view_bytes(self) -> DeviceArray:
        """Return the memory as a flat uint8 array."""
        return DeviceArray(self, self.pointer, (self.nbytes,), copies.UINT8)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle the packed bytes, so that pickles do not depend on the prepared layout."""
        return _rebuild_prepared_weights, (QuantizedTensor(unprepare_weights(self), self.format, self.shape),)


def _rebuild_prepared_weights(tensor: QuantizedTensor) -> PreparedWeights:
    """Unpickle `PreparedWeights`. Pickles store this function's module and name."""
    with select_stream_context(None, None) as ctx:
        return prepare_weights(ctx, tensor, tensor.data)


def adopt_weights(data: DeviceArray, format: Format, shape: tuple[int, ...]) -> PreparedWeights:
    """Wrap prepared bytes that another library owns. Raises ValueError if their size or alignment is wrong."""
    device_index = select_stream_context(None, None, data).device.index if data.device is None else data.device
    prepared = PreparedWeights(format, shape, device_index, lambda _: data)
    if data.nbytes != prepared.nbytes or data.strides or data.pointer % PACKED_ALIGNMENT:
        raise ValueError(
            f"prepared {format} data of shape {shape} must be {prepared.nbytes} contiguous bytes aligned to "
            f"{PACKED_ALIGNMENT}, got {data.nbytes} bytes at {data.pointer:#x} with strides {data.strides}"
        )
    return prepared


def get_packed_data(tensor: QuantizedTensor, stream: int | None) -> Array:
    """Return `tensor.data` as a NumPy array or a `DeviceArray`, without copying it."""
    return get_array_view(tensor.data, "packed data", stream)


def get_device_bytes(ctx: StreamContext, data: PreparedWeights | Array) -> DeviceArray:
    """Return packed or prepared data as aligned, contiguous device memory, copying only if necessary."""
    return (
        data.view_bytes() if isinstance(data, PreparedWeights) else copies.make_contiguous(ctx, data, PACKED_ALIGNMENT)
    )


def repack_weights(ctx: StreamContext, layout: WeightLayout, packed: DeviceArray, destination_pointer: int) -> None:
    """Enqueue the repacking of `packed` into `layout.nbytes` bytes at `destination_pointer`."""
    macros = {**layout.macros, "STORED_FORMAT": layout.stored_format, "HAS_PARTIAL_RUN": bool(layout.k % RUN_LENGTH)}
    kernel = ctx.device.get_kernel(make_variant("weights/prepare", **macros), "2Q7I")
    block_count = layout.matrix_count * layout.row_tile_count if layout.nbytes else 0
    ctx.launch_kernel(kernel, block_count, 256, packed.pointer, destination_pointer, *layout.kernel_fields)


def prepare_weights(ctx: StreamContext, tensor: QuantizedTensor, packed: Array) -> PreparedWeights:
    """Copy `packed`, the data of `tensor`, to new device memory, and repack it if its layout is persistent."""
    ctx.check_not_capturing("prepare")
    prepared = PreparedWeights(tensor.format, tensor.shape, ctx.device.index, ctx.device_state.allocate_memory)
    source = get_device_bytes(ctx, packed)
    if prepared.is_repacked:
        repack_weights(ctx, prepared.layout, source, prepared.pointer)
    else:
        copies.copy_device_to_device(ctx, source, prepared.pointer)
    if not isinstance(packed, DeviceArray):
        ctx.synchronize()  # so that any stream may use the result
    return prepared


def unprepare_weights(prepared: PreparedWeights) -> NDArray[np.uint8]:
    """Return the original packed bytes as a flat host array."""
    layout, weight_count = prepared.layout, math.prod(prepared.shape)
    with select_stream_context(None, prepared.device_index) as ctx:
        packed = prepared.view_bytes()
        if prepared.is_repacked:
            packed = copies.allocate_scratch(ctx, (layout.format.packed_size(weight_count),))
            kernel = ctx.device.get_kernel(make_variant("weights/unprepare", **layout.macros), "3Q7I")
            block_count = ceil_div(weight_count, 128 * max(layout.format.block_size, RUN_LENGTH))
            ctx.launch_kernel(
                kernel, block_count, 128, prepared.pointer, packed.pointer, weight_count, *layout.kernel_fields
            )
        return copies.copy_device_to_host(ctx, np.empty(packed.shape, np.uint8), packed.pointer)
