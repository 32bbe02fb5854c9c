"""Launches the kernels that quantize weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec import Format, codec
from nuqcodec.backend import TILE, DeviceArray, Effort
from nuqcodec_cuda.runtime import copies
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.copies import DTYPE_CODES
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext

_THREADS_PER_BLOCK = 128
_LANE_GROUPS_PER_BLOCK = _THREADS_PER_BLOCK // 8
"""A lane group is the eight threads that encode one tile of 256 weights."""
_NUQ_BLOCKS_PER_SM = 3
"""The thread block limit per SM for NUQ. More blocks need more workspace memory, for little speedup."""
_NUQ_WORKSPACE_BYTES = 117 << 10
"""The workspace of NUQ's search, per lane group."""
_NO_INVALID_TILE = 2**64 - 1


def _read_scalar(ctx: StreamContext, scalar: DeviceArray) -> Any:
    return copies.copy_device_to_host(ctx, np.empty((), scalar.dtype), scalar.pointer).item()


def _compute_absmax(ctx: StreamContext, values: DeviceArray) -> float:
    result = copies.allocate_scratch(ctx, (), np.dtype(np.float32))
    copies.fill_bytes(ctx, result)
    block_count = min(ceil_div(values.size, 8 * 256), 8 * ctx.device.sm_count)
    kernel = ctx.device.get_kernel(make_variant("codec/absmax"), "3Qi")
    ctx.launch_kernel(kernel, block_count, 256, values.pointer, result.pointer, values.size, DTYPE_CODES[values.dtype])
    return float(_read_scalar(ctx, result))


class Encoder:
    """The encode kernel and its workspace, for asynchronous launches on up to `max_weight_count` weights each.

    Attributes:
        first_invalid_tile: A uint64 scalar on the device: the lowest index, over all launches, of a tile of 256 weights
            that the format cannot represent. All bits are set while there is none.
    """

    def __init__(
        self, ctx: StreamContext, format: Format, effort: Effort, has_importance: bool, max_weight_count: int
    ) -> None:
        self._ctx, self._workspaces = ctx, None
        self._block_count = ceil_div(max_weight_count, TILE * _LANE_GROUPS_PER_BLOCK)
        if format is Format.NUQ:
            self._block_count = min(self._block_count, _NUQ_BLOCKS_PER_SM * ctx.device.sm_count)
            workspace_bytes = self._block_count * _LANE_GROUPS_PER_BLOCK * _NUQ_WORKSPACE_BYTES
            self._workspaces = ctx.device_state.allocate_memory(workspace_bytes)  # too large to keep in the pool
        self.first_invalid_tile = copies.allocate_scratch(ctx, (), np.dtype(np.uint64))
        copies.fill_bytes(ctx, self.first_invalid_tile, 0xFF)
        variant = make_variant(
            "codec/encode",
            FORMAT=format,
            HAS_IMPORTANCE=has_importance,
            THREADS=_THREADS_PER_BLOCK,
            EFFORT=f"NQ_{effort.upper()}",
            WORKSPACE_BYTES=_NUQ_WORKSPACE_BYTES,
        )
        self._kernel = ctx.device.get_kernel(variant, "8Qif")

    def launch_kernel(
        self, values: DeviceArray, importance: DeviceArray | None, tensor_scale: float, packed: DeviceArray
    ) -> None:
        """Enqueue the encoding of `values / tensor_scale` into `packed`. Shapes are as in `encode_weights`."""
        buffers = (values, importance, packed, self._workspaces, self.first_invalid_tile)
        pointers = [buffer.pointer if buffer else 0 for buffer in buffers]
        k = values.shape[-1]
        matrix_size = values.size // (importance.size // k if importance else 1)
        arguments = (*pointers, values.size, k, matrix_size, DTYPE_CODES[values.dtype], 1 / tensor_scale)
        self._ctx.launch_kernel(self._kernel, self._block_count, _THREADS_PER_BLOCK, *arguments)


def encode_weights(
    ctx: StreamContext,
    values: DeviceArray,
    format: Format,
    importance: NDArray[np.float32] | None,
    effort: Effort,
    tensor_scale: float | None,
    packed: DeviceArray,
) -> float:
    """Quantize weights into `packed`. Synchronizes the stream, to learn whether the format can represent them.

    Args:
        ctx: The entered stream context.
        values: Contiguous float weights of shape (..., K), aligned to 16 bytes.
        format: The target format.
        importance: Error weights of shape (matrices, K) or (1, K), or None.
        effort: How thoroughly to search for scales.
        tensor_scale: A fixed tensor scale, or None to compute it.
        packed: The output, of `format.packed_size(values.size)` bytes.

    Returns:
        The tensor's scale.

    Raises:
        EncodeError: The format cannot represent one of the weights.
    """
    if tensor_scale is None:
        tensor_scale = codec.compute_tensor_scale(_compute_absmax(ctx, values)) if format.has_tensor_scale else 1.0
    if not values.size:
        return tensor_scale
    device_importance = None if importance is None else copies.make_contiguous(ctx, importance)
    encoder = Encoder(ctx, format, effort, device_importance is not None, values.size)
    encoder.launch_kernel(values, device_importance, tensor_scale, packed)
    if (tile_index := _read_scalar(ctx, encoder.first_invalid_tile)) != _NO_INVALID_TILE:
        first_weight = tile_index * TILE
        tile_values = np.empty(min(TILE, values.size - first_weight), values.dtype)
        copies.copy_device_to_host(ctx, tile_values, values.pointer + first_weight * values.dtype.itemsize)
        raise codec.make_encode_error(tile_values, first_weight, values.shape, format, tensor_scale)
    return tensor_scale
