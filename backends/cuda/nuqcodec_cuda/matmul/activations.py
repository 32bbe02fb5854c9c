"""Plans the kernels that pack activations for a matmul kernel: to Q8_1, or to scaled float16."""

import math
from typing import Any, NamedTuple

import numpy as np

from nuqcodec import Format
from nuqcodec_cuda.layout import TILE_K
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.device import CudaDevice, Kernel
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext


class ActivationDescriptor(NamedTuple):
    """Everything about activations that a plan depends on, which excludes their address.

    Attributes:
        shape: (..., M, K) or (K,).
        element_type: A float dtype, or Q8_1 or Q8_K.
        row_stride: The distance between rows, in elements. It may be zero or negative.
        alignment: The alignment of the address in bytes, up to 16.
    """

    shape: tuple[int, ...]
    element_type: np.dtype[Any] | Format
    row_stride: int
    alignment: int

    def supports_vector_loads(self, vector_width: int) -> bool:
        """Return whether the activations are floats whose rows are aligned vectors of `vector_width` elements."""
        if isinstance(self.element_type, Format):
            return False
        is_aligned = self.alignment >= min(vector_width * self.element_type.itemsize, 16)
        return is_aligned and not (self.row_stride | self.shape[-1]) % vector_width

    def get_byte_range(self) -> tuple[int, int]:
        """Return the start and end of the activations' memory, as byte offsets from the first element."""
        last_row_offset = (math.prod(self.shape[:-1]) - 1) * self.row_stride
        start, end = min(last_row_offset, 0), max(last_row_offset, 0) + self.shape[-1]
        if isinstance(self.element_type, Format):
            return 0, self.element_type.packed_size(end)
        return start * self.element_type.itemsize, end * self.element_type.itemsize


class PackingPlan(NamedTuple):
    """A launch of a packing kernel, complete except for its two pointers.

    Attributes:
        kernel: The loaded kernel.
        grid_dim: The number of blocks.
        block_dim: The threads per block.
        arguments: The kernel's arguments after the two pointers.
        output_bytes: The size of the packed activations.
    """

    kernel: Kernel
    grid_dim: tuple[int]
    block_dim: tuple[int]
    arguments: tuple[int, ...]
    output_bytes: int

    def launch_kernel(self, ctx: StreamContext, x_pointer: int, output_pointer: int) -> None:
        """Enqueue the packing of the activations at `x_pointer`."""
        (launch, pack_arguments, _), grid_dim, block_dim, arguments, _ = self
        launch(grid_dim, block_dim, pack_arguments(x_pointer, output_pointer, *arguments), 0, ctx.launch_stream)


def plan_q8_1_packing(
    device: CudaDevice, x: ActivationDescriptor, padded_k: int, *, mmq_layout: bool, with_sums: bool
) -> PackingPlan:
    """Plan kernels/activations/quantize_q8_1.cu, which quantizes float activations, and repacks quantized ones.

    Args:
        device: The device, whose context must be current.
        x: The activations.
        padded_k: The length to which rows are padded with zeros: a multiple of 32 or, with `mmq_layout`, of 128.
        mmq_layout: Whether to write the MMQ layout, instead of row-major Q8_1 blocks.
        with_sums: Whether to store the sum of each 32 values beside their scale.

    Raises:
        ValueError: `x` has 2**31 rows or more.
    """
    total_m, (m, k), threads_per_row = math.prod(x.shape[:-1]), (1, *x.shape)[-2:], padded_k // 8
    if total_m >= 2**31:
        raise ValueError(f"x must have fewer than 2**31 rows on a GPU, got {total_m}")
    macros: dict[str, object] = {"MMQ_LAYOUT": mmq_layout, "WITH_SUMS": with_sums}
    if isinstance(x.element_type, Format):
        macros |= {"STORED_FORMAT": x.element_type}
    else:
        macros |= {"X_TYPE": x.element_type, "X_ALIGNED": x.supports_vector_loads(8)}
    log2_block_width = min((threads_per_row - 1).bit_length(), 6)  # a block's threads per row of X
    blocks_along_k = ceil_div(threads_per_row, 1 << log2_block_width)
    return PackingPlan(
        device.get_kernel(make_variant("activations/quantize_q8_1", **macros), "2Qq6I"),
        (ceil_div(total_m, 256 >> log2_block_width) * blocks_along_k,),
        (256,),
        (x.row_stride, total_m, m, k, padded_k, log2_block_width, blocks_along_k),
        Format.Q8_1.packed_size(total_m * padded_k),
    )


def plan_f16_packing(device: CudaDevice, x: ActivationDescriptor, padded_m: int, k_split_count: int) -> PackingPlan:
    """Plan kernels/activations/pack_f16.cu, which converts activations to scaled float16.

    Args:
        device: The device, whose context must be current.
        x: Float activations of shape (matrices, M, K).
        padded_m: M, rounded up to the matmul kernel's tile.
        k_split_count: The number of parts into which the matmul kernel splits K. Each gets its own scale.
    """
    matrix_count, m, k = x.shape
    k_tile_count = ceil_div(k, TILE_K)
    variant = make_variant("activations/pack_f16", X_TYPE=x.element_type, X_ALIGNED=x.supports_vector_loads(8))
    return PackingPlan(
        device.get_kernel(variant, "2Qq6i"),
        (matrix_count * m * k_split_count,),
        (min(32 * ceil_div(k_tile_count, 4 * k_split_count), 1024),),
        (x.row_stride, k, m, matrix_count, k_tile_count, padded_m, k_split_count),
        matrix_count * padded_m * (2 * k_tile_count * TILE_K + 4 * k_split_count),
    )
