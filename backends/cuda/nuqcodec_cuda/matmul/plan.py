"""Plans a matmul once for its shapes and dtypes, so that each call only launches kernels."""

import math
import struct
from typing import Any

import numpy as np

from nuqcodec.backend import BFLOAT16, FLOAT32, Precision, get_batch_dimensions
from nuqcodec_cuda.layout import TILE_K, WeightLayout
from nuqcodec_cuda.matmul import kernel_selection
from nuqcodec_cuda.matmul.activations import ActivationDescriptor, plan_f16_packing, plan_q8_1_packing
from nuqcodec_cuda.runtime import cublas, driver
from nuqcodec_cuda.runtime.copies import DTYPE_CODES
from nuqcodec_cuda.runtime.device import CudaDevice, Kernel
from nuqcodec_cuda.runtime.extents import OperandExtents, ceil_div
from nuqcodec_cuda.runtime.memory import round_up_to_size_class
from nuqcodec_cuda.runtime.streams import StreamContext

MAX_TOTAL_M = 1 << 26
_MAX_BATCH_DIMENSIONS = 4
_CUBLAS_OUT_DTYPES = {"fast": (FLOAT32, BFLOAT16), "fine": (), "exact": (FLOAT32,)}
_CONSTANT_PARAMS = struct.Struct(f"=iq7I3I{3 * _MAX_BATCH_DIMENSIONS}I")
"""The fields of `MatmulParams`, in kernels/matmul/params.cuh, that follow the pointers and the scale."""


class MatmulPlan:
    """The kernels, grids and constant arguments of `out = x @ weights.T + bias`.

    Attributes:
        extents: The sizes of the operands.
        uses_cublas: Whether cuBLAS was selected. The caller then uses `run_cublas_matmul` instead of `launch_kernels`.
    """

    def __init__(
        self,
        device: CudaDevice,
        layout: WeightLayout,
        weights_shape: tuple[int, ...],
        x: ActivationDescriptor,
        bias_dtype: np.dtype[Any],
        out_dtype: np.dtype[Any],
        is_out_pair_aligned: bool,
        precision: Precision,
    ) -> None:
        """Select and load the kernels.

        Args:
            device: The device, whose context must be current.
            layout: The prepared layout of the weights.
            weights_shape: (..., N, K).
            x: The activations, of shape (..., M, K).
            bias_dtype: The dtype of the bias, or any float dtype if there is none.
            out_dtype: float32, float16 or bfloat16.
            is_out_pair_aligned: Whether the output's address is aligned to two elements.
            precision: How much the kernel may round its operands.

        Raises:
            ValueError: There are more than four batch dimensions, or more than 2**26 output rows.
        """
        # Each batch dimension's length in (out, x, weights). With one weight matrix, all of them fold into M.
        batch = [
            lengths
            for lengths in get_batch_dimensions(x.shape, weights_shape)
            if lengths[0] > 1 and layout.matrix_count > 1
        ]
        if len(batch) > _MAX_BATCH_DIMENSIONS:
            raise ValueError(
                f"linear on a GPU supports at most {_MAX_BATCH_DIMENSIONS} batch dimensions, got {len(batch)}"
            )
        matrix_count, x_matrix_count = (math.prod(lengths[i] for lengths in batch) for i in (0, 1))
        m = math.prod(x.shape[:-1]) // x_matrix_count
        if matrix_count * m > MAX_TOTAL_M:
            raise ValueError(f"linear on a GPU supports at most 2**26 output rows, got {matrix_count * m}")
        self.extents = OperandExtents(
            *x.get_byte_range(), layout.n * bias_dtype.itemsize, matrix_count * m * layout.n * out_dtype.itemsize
        )

        def load_kernel(config: kernel_selection.KernelConfig) -> Kernel:
            variant = config.make_variant(layout, x.element_type, out_dtype, is_out_pair_aligned, bool(batch))
            return device.get_kernel(variant, f"4Qf{_CONSTANT_PARAMS.size}s", config.shared_memory_bytes)

        is_cublas_applicable = layout.is_persistent and not batch and out_dtype in _CUBLAS_OUT_DTYPES[precision]
        problem = kernel_selection.MatmulProblem(
            layout,
            m,
            matrix_count,
            precision,
            is_int8=not isinstance(x.element_type, np.dtype),
            is_x_pair_aligned=x.supports_vector_loads(2),
            can_use_cublas=lambda: is_cublas_applicable and cublas.is_installed(),
            fits_in_registers=lambda config: load_kernel(config).spilled_bytes <= 8,
            target_arch=device.target_arch,
            sm_count=device.sm_count,
        )
        config = kernel_selection.select_kernel(problem)
        self.uses_cublas = config.name == "cublas"
        if self.uses_cublas:
            return

        padded_m, x = m + -m % config.tile_m, x._replace(shape=(x_matrix_count, m, layout.k))
        self._packing = None
        if config.name in ("dp4a", "mmq"):
            self._packing = plan_q8_1_packing(device, x, layout.k_tile_count * TILE_K, mmq_layout=True, with_sums=False)
        elif config.reads_packed_f16:
            k_split_count = config.warp_count if config.name == "mma_f16" else config.k_split_count
            self._packing = plan_f16_packing(device, x, padded_m, k_split_count)
        self._packed_x_bytes = round_up_to_size_class(self._packing.output_bytes) if self._packing else 0

        n_tile_count = ceil_div(layout.row_tile_count, config.row_tile_count)
        self._grid_dim = (matrix_count * n_tile_count * padded_m // config.tile_m * config.k_split_count,)
        self._block_dim, self._shared_memory_bytes = (32 * config.warp_count,), config.shared_memory_bytes
        self._launch, self._pack_arguments, _ = load_kernel(config)
        padded_batch = batch[::-1] + [(1, 1, 1)] * (_MAX_BATCH_DIMENSIONS - len(batch))
        sizes = (m, padded_m, x_matrix_count, *(length for lengths in padded_batch for length in lengths))
        self._constant_params = _CONSTANT_PARAMS.pack(
            DTYPE_CODES[bias_dtype], x.row_stride, *layout.kernel_fields, *sizes
        )

    def launch_kernels(
        self,
        ctx: StreamContext,
        x_pointer: int,
        weights_pointer: int,
        are_weights_prepared: bool,
        tensor_scale: float,
        bias_pointer: int,
        out_pointer: int,
    ) -> None:
        """Enqueue the packing kernel, if there is one, and the matmul kernel.

        Args:
            ctx: The entered stream context.
            x_pointer: The address of the activations.
            weights_pointer: The address of the weights, in the prepared layout.
            are_weights_prepared: False if this call repacked the weights. That rules out PDL, with which the matmul
                kernel reads them before the previous kernel has finished.
            tensor_scale: The scale of NUQ or SFP weights, and otherwise 1.
            bias_pointer: The address of the bias, or 0.
            out_pointer: The address of the output.
        """
        use_pdl = ctx.is_capturing and are_weights_prepared and ctx.device.target_arch >= 90
        if packing := self._packing:
            pool = ctx.get_capture_pool() if ctx.is_capturing else ctx.pool
            # Use the free list directly: creating a `PooledBuffer` takes as long as a driver call.
            free_list = pool.free_lists[self._packed_x_bytes]
            packed_x_pointer = pool.acquire_pointer(free_list, self._packed_x_bytes)
        try:
            if packing:
                if use_pdl:
                    driver.enable_pdl_for_next_kernel(ctx.launch_handle)
                packing.launch_kernel(ctx, x_pointer, packed_x_pointer)
                x_pointer = packed_x_pointer
            if use_pdl:
                driver.enable_pdl_for_next_kernel(ctx.launch_handle)
            arguments = self._pack_arguments(
                x_pointer, weights_pointer, bias_pointer, out_pointer, tensor_scale, self._constant_params
            )
            self._launch(self._grid_dim, self._block_dim, arguments, self._shared_memory_bytes, ctx.launch_stream)
        finally:
            if packing:
                free_list.append(packed_x_pointer)
