"""Plans an indexed matmul once for its shapes and dtypes. No part of a plan depends on the values of the indices."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from nuqcodec.backend import Precision
from nuqcodec_cuda.layout import TILE_K, WeightLayout
from nuqcodec_cuda.matmul import indexed_selection
from nuqcodec_cuda.matmul.activations import ActivationDescriptor
from nuqcodec_cuda.matmul.kernel_selection import KernelConfig
from nuqcodec_cuda.matmul.plan import MAX_TOTAL_M
from nuqcodec_cuda.runtime import driver
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.copies import DTYPE_CODES
from nuqcodec_cuda.runtime.device import CudaDevice, Kernel
from nuqcodec_cuda.runtime.extents import OperandExtents, ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext

_ROUTING_FORMAT = "2Q14I"
"""The `struct` format of `Routing` in kernels/matmul/routing.cuh."""
_CONSTANT_PARAMS = struct.Struct("=iq7I4x")
"""The fields of `MatmulParams`, in kernels/matmul/params.cuh, between the scale and the routing."""
_TILE_HEADER_BYTES = 8
_GROUPED_TILES_PER_BAND, _SINGLE_ROWS_PER_BAND = 4, 1024
"""The sizes of a band of M-tiles; see `get_block_tile` in kernels/matmul/params.cuh."""
_PREFETCH_BYTES = 8 << 20
"""About as many bytes of weights as an H100 can read during the prologue."""
_PROLOGUE_WARP_COUNT = 16
_ROWS_PER_GROUPING_BLOCK = 512
_MAX_GROUPING_BLOCKS = 32


class _ProloguePlan(NamedTuple):
    """A launch of kernels/matmul/indexed_prologue.cu.

    Attributes:
        kernel: The loaded kernel.
        grid_dim: The number of blocks.
        block_dim: The threads per block.
        shared_memory_bytes: The size of the experts' counters.
        arguments: The kernel's arguments between the two pointers and the routing.
        packed_x_bytes: The size of the packed activations, or 0 if the matmul kernel reads floats.
    """

    kernel: Kernel
    grid_dim: tuple[int]
    block_dim: tuple[int]
    shared_memory_bytes: int
    arguments: tuple[int, ...]
    packed_x_bytes: int


def _make_divisor(value: int) -> tuple[int, int, int]:
    """Return the fields of `Divisor` in kernels/matmul/routing.cuh."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def _plan_prologue(
    device: CudaDevice,
    config: KernelConfig,
    layout: WeightLayout,
    x: ActivationDescriptor,
    index_dtype: np.dtype[Any],
    row_count: int,
) -> _ProloguePlan:
    variant = make_variant(
        "matmul/indexed_prologue",
        TILE_M=config.tile_m,
        INDEX_TYPE=f"{index_dtype}_t",
        FOR_WGMMA=config.name == "wgmma_f16",
        X_TYPE=x.element_type,
        X_ALIGNED=x.supports_vector_loads(8),
    )
    packed_row_count = math.prod(x.shape[:-1]) if config.reads_packed_f16 else 0
    warps_per_row = min(max(ceil_div(layout.k_tile_count, 8), 1), 32)  # a warp holds eight K tiles in registers
    rows_per_block = max(_PROLOGUE_WARP_COUNT // warps_per_row, 1)
    grouping_block_count = min(ceil_div(row_count, _ROWS_PER_GROUPING_BLOCK), _MAX_GROUPING_BLOCKS)
    return _ProloguePlan(
        device.get_kernel(variant, f"2QqI2H{_ROUTING_FORMAT}"),
        (grouping_block_count + ceil_div(packed_row_count, rows_per_block),),
        (32 * warps_per_row * rows_per_block,),
        8 * (layout.matrix_count + 1),
        (x.row_stride, layout.k, warps_per_row, grouping_block_count),
        16 * ceil_div(packed_row_count * (2 * layout.k_tile_count * TILE_K + 4), 16),
    )


class IndexedMatmulPlan:
    """The kernels, grids and constant arguments of `out[t, j] = x[t, j] @ weights[indices[t, j]].T + bias[...]`.

    Attributes:
        extents: The sizes of the operands.
    """

    def __init__(
        self,
        device: CudaDevice,
        layout: WeightLayout,
        x: ActivationDescriptor,
        row_count: int,
        index_dtype: np.dtype[Any],
        bias_dtype: np.dtype[Any],
        out_dtype: np.dtype[Any],
        is_out_pair_aligned: bool,
        precision: Precision,
    ) -> None:
        """Select and load the kernels.

        Args:
            device: The device, whose context must be current.
            layout: The prepared layout of the weights, which has one matrix for each expert.
            x: Float activations, with one row for each token or for each row of the output.
            row_count: The rows of the output: tokens times top_k.
            index_dtype: int32 or int64.
            bias_dtype: The dtype of the bias, or any float dtype if there is none.
            out_dtype: float32, float16 or bfloat16.
            is_out_pair_aligned: Whether the output's address is aligned to two elements.
            precision: How much the kernel may round its operands.

        Raises:
            ValueError: There are more than 2**26 output rows.
        """
        if row_count > MAX_TOTAL_M:
            raise ValueError(f"indexed_linear on a GPU supports at most 2**26 output rows, got {row_count}")
        expert_count, x_row_count = layout.matrix_count, math.prod(x.shape[:-1])
        self.extents = OperandExtents(
            *x.get_byte_range(),
            expert_count * layout.n * bias_dtype.itemsize,
            row_count * layout.n * out_dtype.itemsize,
            row_count * index_dtype.itemsize,
        )
        problem = indexed_selection.IndexedProblem(
            layout, row_count, precision, x.supports_vector_loads(2), device.target_arch, device.sm_count
        )
        config = indexed_selection.select_kernel(problem)
        variant = config.make_variant(layout, x.element_type, out_dtype, is_out_pair_aligned, False, index_dtype)
        argument_format = f"4Qf{_CONSTANT_PARAMS.size}s{_ROUTING_FORMAT}"
        self._kernel = device.get_kernel(variant, argument_format, config.shared_memory_bytes)

        self._prologue = None
        m_tile_count, band_size = row_count, _SINGLE_ROWS_PER_BAND
        if config.tile_m > 1:
            # Each expert can have one partial tile, and so can the indices that are out of range.
            group_count = min(expert_count + 1, row_count)
            m_tile_count, band_size = group_count + (row_count - group_count) // config.tile_m, _GROUPED_TILES_PER_BAND
            self._prologue = _plan_prologue(device, config, layout, x, index_dtype, row_count)
        self._tiles_bytes = m_tile_count * (_TILE_HEADER_BYTES + 4 * config.tile_m)
        blocks_per_m_tile = ceil_div(layout.row_tile_count, config.row_tile_count * config.n_tiles_per_block)
        band_size = min(band_size, m_tile_count)
        self._grid_dim = (ceil_div(m_tile_count, band_size) * band_size * blocks_per_m_tile,)
        self._block_dim = (32 * config.warp_count,)
        self._shared_memory_bytes = config.shared_memory_bytes
        self._routing_sizes = (
            expert_count,
            row_count,
            x_row_count,
            m_tile_count,
            *_make_divisor(row_count // x_row_count),
            *_make_divisor(band_size),
            *_make_divisor(blocks_per_m_tile),
            _PREFETCH_BYTES // (config.row_tile_count * layout.row_tile_bytes),
        )
        self._constant_params = _CONSTANT_PARAMS.pack(DTYPE_CODES[bias_dtype], x.row_stride, *layout.kernel_fields)

    def launch_kernels(
        self,
        ctx: StreamContext,
        x_pointer: int,
        weights_pointer: int,
        are_weights_prepared: bool,
        tensor_scale: float,
        bias_pointer: int,
        out_pointer: int,
        indices_pointer: int,
    ) -> None:
        """Enqueue the prologue, if there is one, and the matmul kernel.

        The arguments are those of `MatmulPlan.launch_kernels`, and the address of the contiguous indices.
        """
        use_pdl = ctx.is_capturing and are_weights_prepared and ctx.device.target_arch >= 90
        routing = (indices_pointer, 0, *self._routing_sizes)
        if self._prologue:
            kernel, grid_dim, block_dim, shared_memory_bytes, constants, packed_x_bytes = self._prologue
            scratch = ctx.allocate_buffer(packed_x_bytes + self._tiles_bytes)
            routing = (indices_pointer, scratch.pointer + packed_x_bytes, *self._routing_sizes)
            arguments = kernel.pack_arguments(x_pointer, scratch.pointer, *constants, *routing)
            if use_pdl:
                driver.enable_pdl_for_next_kernel(ctx.launch_handle)
            kernel.launch(grid_dim, block_dim, arguments, shared_memory_bytes, ctx.launch_stream)
            if packed_x_bytes:
                x_pointer = scratch.pointer
        arguments = self._kernel.pack_arguments(
            x_pointer, weights_pointer, bias_pointer, out_pointer, tensor_scale, self._constant_params, *routing
        )
        if use_pdl:
            driver.enable_pdl_for_next_kernel(ctx.launch_handle)
        self._kernel.launch(self._grid_dim, self._block_dim, arguments, self._shared_memory_bytes, ctx.launch_stream)
