"""Launches the kernels that dequantize packed or prepared weights."""

import math

from nuqcodec import Format
from nuqcodec.backend import DeviceArray, Rows
from nuqcodec_cuda.layout import WeightLayout
from nuqcodec_cuda.runtime import copies
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext

_ROW_SELECTION_FORMAT = "QqqQi4x"
"""The `struct` format of `RowSelection` in kernels/common/row_selection.cuh."""
_VECTORS_PER_THREAD = 2
_K_TILES_PER_WARP = 2


def _make_row_selection(
    ctx: StreamContext, rows: Rows | None, axis_length: int, items_per_index: int
) -> tuple[DeviceArray | None, tuple[int, ...]]:
    """Return the device indices, which must stay referenced until the launch, and the fields of `RowSelection`."""
    if rows is None or isinstance(rows, range):
        return None, (0, rows.start if rows else 0, axis_length, items_per_index, 0)
    indices = copies.make_contiguous(ctx, rows)
    return indices, (indices.pointer, 0, axis_length, items_per_index, indices.dtype.itemsize)


def decode_packed(
    ctx: StreamContext,
    packed: DeviceArray,
    format: Format,
    shape: tuple[int, ...],
    tensor_scale: float,
    rows: Rows | None,
    out: DeviceArray,
) -> None:
    """Enqueue the dequantization of packed blocks.

    Args:
        ctx: The entered stream context.
        packed: The tensor's bytes, aligned to 16 bytes.
        format: The tensor's format.
        shape: The tensor's shape.
        tensor_scale: The scale of NUQ or SFP weights, and otherwise 1.
        rows: Indices along the first axis, or None for all.
        out: A contiguous float32, float16 or bfloat16 array with the size of the selection.
    """
    weights_per_index = math.prod(shape[1:])
    indices, selection = _make_row_selection(ctx, rows, shape[0], weights_per_index)
    first_index = selection[1]
    # Vectors need groups of eight weights that are aligned in both the tensor and `out`. A scalar kernel does the rest.
    can_vectorize = not out.pointer % 16 and not (weights_per_index if indices else first_index * weights_per_index) % 8
    vector_end = out.size - out.size % 8 if can_vectorize else 0
    for start, end, vector_width in ((0, vector_end, 16 // out.dtype.itemsize), (vector_end, out.size, 1)):
        if start < end:
            variant = make_variant(
                "codec/decode",
                STORED_FORMAT=format,
                VECTOR_WIDTH=vector_width,
                VECTORS_PER_THREAD=_VECTORS_PER_THREAD,
                HAS_INDICES=bool(indices),
                OUT_TYPE=out.dtype,
            )
            kernel = ctx.device.get_kernel(variant, f"4Q{_ROW_SELECTION_FORMAT}f")
            block_count = ceil_div(end - start, vector_width * _VECTORS_PER_THREAD * 256)
            ctx.launch_kernel(
                kernel, block_count, 256, packed.pointer, out.pointer, start, end, *selection, tensor_scale
            )


def decode_prepared(
    ctx: StreamContext,
    weights_pointer: int,
    layout: WeightLayout,
    axis_length: int,
    tensor_scale: float,
    rows: Rows | None,
    out: DeviceArray,
) -> None:
    """Enqueue the dequantization of weights in the prepared layout.

    Args:
        ctx: The entered stream context.
        weights_pointer: The address of the weights.
        layout: Their layout.
        axis_length: The length of the tensor's first axis, which is a batch dimension if it has any.
        tensor_scale: The scale of NUQ or SFP weights, and otherwise 1.
        rows: Indices along the first axis, or None for all.
        out: A contiguous float32, float16 or bfloat16 array with the size of the selection.
    """
    _indices, selection = _make_row_selection(ctx, rows, axis_length, layout.matrix_count * layout.n // axis_length)
    variant = make_variant(
        "weights/dequantize", OUT_TYPE=out.dtype, K_TILES_PER_WARP=_K_TILES_PER_WARP, **layout.macros
    )
    kernel = ctx.device.get_kernel(variant, f"3Q7I{_ROW_SELECTION_FORMAT}f")
    aligned_out = copies.allocate_scratch(ctx, out.shape, out.dtype) if out.pointer % 16 else out
    row_count = out.size // layout.k
    block_count = ceil_div(row_count, 8) * ceil_div(layout.k_tile_count, 4 * _K_TILES_PER_WARP)
    arguments = (weights_pointer, aligned_out.pointer, row_count, *layout.kernel_fields, *selection, tensor_scale)
    ctx.launch_kernel(kernel, block_count, 128, *arguments)
    if aligned_out is not out:
        copies.copy_device_to_device(ctx, aligned_out, out.pointer)
