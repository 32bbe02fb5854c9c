"""GPTQ on a GPU, one column block of up to 256 columns at a time.

For each column block, cuBLAS computes the compensation for the errors of the earlier ones, the encoder selects scales
for the compensated weights, and kernels/codec/gptq_update.cu rounds the columns and propagates errors among them.
"""

import math
import weakref
from typing import NamedTuple

import numpy as np

from nuqcodec import Format, Hessian
from nuqcodec.backend import FLOAT32, TILE, DeviceArray, Effort
from nuqcodec.backend.gptq import ColumnBlock, can_search_per_block, get_max_target
from nuqcodec_cuda.encoding import Encoder
from nuqcodec_cuda.runtime import copies
from nuqcodec_cuda.runtime.compiler import make_variant
from nuqcodec_cuda.runtime.copies import DTYPE_CODES
from nuqcodec_cuda.runtime.cublas import Float32Matrix, multiply_tf32
from nuqcodec_cuda.runtime.extents import ceil_div
from nuqcodec_cuda.runtime.streams import StreamContext

_ROWS_PER_BLOCK = 8
_WEIGHTS_PER_CHUNK = 1 << 27
"""Bounds the scratch memory for errors."""
_MIN_ROWS_PER_CHUNK = 4096
"""Keeps the GPU occupied at large K, since the GPTQ kernel is parallel only over rows."""


class _DeviceFactors(NamedTuple):
    """One column block's part of a factorized Hessian, in device memory."""

    coupling_matrix: DeviceArray  # (earlier columns, width)
    inverse_factor: DeviceArray  # (width, width)
    column_importance: DeviceArray  # (width,)
    column_order: DeviceArray  # (width,), uint8
    error_coefficients: DeviceArray  # (width, 256)


_factor_cache = weakref.WeakKeyDictionary[Hessian, dict[int, list[_DeviceFactors]]]()
"""Keyed by Hessian and device index. Several calls often share a Hessian, and uploading it takes longer than GPTQ."""


def _get_device_factors(ctx: StreamContext, hessian: Hessian) -> list[_DeviceFactors]:
    def upload_factors(block: ColumnBlock) -> _DeviceFactors:
        coefficients = np.pad(block.error_coefficients.T, [(0, 0), (0, TILE - len(block.order))])
        arrays = (hessian.get_factor_panel(block), block.inverse_factor, block.importance, block.order, coefficients)
        return _DeviceFactors(*(copies.make_contiguous(ctx, np.ascontiguousarray(array)) for array in arrays))

    factors_by_device = _factor_cache.setdefault(hessian, {})
    if ctx.device.index not in factors_by_device:
        factors_by_device[ctx.device.index] = list(map(upload_factors, hessian.column_blocks))
    return factors_by_device[ctx.device.index]


class _ChunkQuantizer:
    """The scratch buffers and launches that apply GPTQ to chunks of up to `max_row_count` rows of a tensor."""

    def __init__(
        self,
        ctx: StreamContext,
        values: DeviceArray,
        format: Format,
        effort: Effort,
        tensor_scale: float,
        max_row_count: int,
    ) -> None:
        self._ctx, self._values, self._format, self._k = ctx, values, format, values.shape[-1]
        self._dtype_and_inverse_scale = (DTYPE_CODES[values.dtype], 1 / tensor_scale)
        self._errors = copies.allocate_scratch(ctx, (max_row_count, self._k), FLOAT32)
        self._compensation = copies.allocate_scratch(ctx, (max_row_count, TILE), FLOAT32)
        self._targets = copies.allocate_scratch(ctx, (max_row_count, TILE), FLOAT32)
        self._reencoded = copies.allocate_scratch(ctx, (format.packed_size(max_row_count * TILE),))
        reselects_scales = can_search_per_block(format, self._k)
        self._encoder = Encoder(ctx, format, effort, True, max_row_count * TILE) if reselects_scales else None

    def _compute_compensation(self, row_count: int, block: ColumnBlock, factors: _DeviceFactors) -> None:
        """Set compensation = errors of the earlier columns @ coupling_matrix @ inverse_factor."""
        earlier_columns, width = block.permuted_columns.start, len(block.order)
        if not earlier_columns:
            return copies.fill_bytes(self._ctx, self._compensation)
        errors = Float32Matrix(self._errors.pointer, row_count, earlier_columns, self._k)
        coupling = Float32Matrix(factors.coupling_matrix.pointer, earlier_columns, width, width)
        inverse_factor = Float32Matrix(factors.inverse_factor.pointer, width, width, width)
        intermediate = Float32Matrix(self._targets.pointer, row_count, width, width)  # _targets is written only later
        compensation = Float32Matrix(self._compensation.pointer, row_count, width, width)
        multiply_tf32(self._ctx, errors, coupling, intermediate)
        multiply_tf32(self._ctx, intermediate, inverse_factor, compensation)

    def _reselect_scales(
        self, first_weight: int, row_count: int, width: int, factors: _DeviceFactors
    ) -> tuple[int, int]:
        """Encode the compensated weights. Returns `reencoded` and `first_invalid_tile` for `GptqParams`, or nulls."""
        if self._encoder is None:
            return 0, 0
        ctx, targets = self._ctx, DeviceArray(self._targets, self._targets.pointer, (row_count, width), FLOAT32)
        pointers = (self._values.pointer, self._compensation.pointer, targets.pointer)
        sizes = (first_weight, self._k, targets.size, width)
        arguments = (*pointers, *sizes, *self._dtype_and_inverse_scale, get_max_target(self._format))
        kernel = ctx.device.get_kernel(make_variant("codec/gptq_targets"), "6Q2i2f")
        ctx.launch_kernel(kernel, ceil_div(targets.size, 256), 256, *arguments)
        self._encoder.launch_kernel(targets, factors.column_importance, 1.0, self._reencoded)
        return self._reencoded.pointer, self._encoder.first_invalid_tile.pointer

    def requantize_rows(self, start_row: int, row_count: int, hessian: Hessian, packed: DeviceArray) -> None:
        """Apply GPTQ to `row_count` rows from `start_row`, which counts over all matrices."""
        ctx, k = self._ctx, self._k
        variant = make_variant("codec/gptq_update", FORMAT=self._format, ROWS_PER_BLOCK=_ROWS_PER_BLOCK)
        kernel = ctx.device.get_kernel(variant, "11Q4if4x")
        # With odd K, adjacent NUQ rows share a byte, so even and odd rows need separate launches.
        row_step = 1 + (self._format is Format.NUQ and k % 2)
        block_count = ceil_div(row_count, _ROWS_PER_BLOCK * row_step)
        for block, factors in zip(hessian.column_blocks, _get_device_factors(ctx, hessian), strict=True):
            first_weight, width = start_row * k + block.columns.start, len(block.order)
            self._compute_compensation(row_count, block, factors)
            pointers = (
                self._values.pointer,
                self._compensation.pointer,
                self._errors.pointer + block.permuted_columns.start * FLOAT32.itemsize,
                packed.pointer,
                *self._reselect_scales(first_weight, row_count, width, factors),
                factors.column_order.pointer,
                factors.error_coefficients.pointer,
            )
            for first_row in range(row_step):
                sizes = (first_weight, k, row_count, first_row, row_step, width)
                ctx.launch_kernel(
                    kernel, block_count, 32 * _ROWS_PER_BLOCK, *pointers, *sizes, *self._dtype_and_inverse_scale
                )


def apply_gptq(
    ctx: StreamContext,
    values: DeviceArray,
    format: Format,
    hessians: list[Hessian],
    effort: Effort,
    tensor_scale: float,
    packed: DeviceArray,
) -> None:
    """Requantize `packed` in place with GPTQ, and synchronize the stream.

    Args:
        ctx: The entered stream context.
        values: The original weights: contiguous floats of shape (..., K).
        format: The format of `packed`.
        hessians: One (K, K) Hessian per matrix, or one for all matrices.
        effort: How thoroughly to search for each column block's scales.
        tensor_scale: The scale that `packed` was encoded with.
        packed: An encoding of `values` without GPTQ.
    """
    rows_per_hessian = math.prod(values.shape[:-1]) // len(hessians)
    rows_per_chunk = min(max(_WEIGHTS_PER_CHUNK // values.shape[-1], _MIN_ROWS_PER_CHUNK), rows_per_hessian)
    quantizer = _ChunkQuantizer(ctx, values, format, effort, tensor_scale, rows_per_chunk)
    for index, hessian in enumerate(hessians):
        for start_row in range(0, rows_per_hessian, rows_per_chunk):
            row_count = min(rows_per_chunk, rows_per_hessian - start_row)
            quantizer.requantize_rows(index * rows_per_hessian + start_row, row_count, hessian, packed)
    ctx.synchronize()  # the cached factors may come from another stream's pool, which could reuse their memory
