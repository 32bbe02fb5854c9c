"""The GPTQ driver for the CPU.

Columns are quantized in blocks of up to 256. A BLAS matmul propagates the errors of the earlier blocks to the next one,
and the codec's kernel propagates them from column to column within it.
"""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec import EncodeError, Format, Hessian, QuantizedTensor, codec
from nuqcodec.backend import Effort, Float32Array
from nuqcodec.backend.gptq import ColumnBlock, can_search_per_block, get_max_target

_CHUNK_ELEMENTS = 1 << 23
"""The number of weights that are processed at once."""
_MIN_CHUNK_ROWS = 512
"""BLAS needs this many rows to reach its full speed."""


def _search_scales(
    targets: Float32Array, format: Format, column_block: ColumnBlock, effort: Effort, packed_rows: NDArray[np.uint8]
) -> None:
    """Encode one column block's target weights into its bytes of `packed_rows`, which selects its scales."""
    encoded, max_magnitude = np.empty(format.packed_size(targets.size), np.uint8), get_max_target(format)
    clipped = targets.clip(-max_magnitude, max_magnitude)
    # If the compensation moves a weight out of the format's range, the scales of the initial encoding remain.
    with contextlib.suppress(EncodeError):
        codec.encode_into(encoded, clipped, format, column_block.importance[None], effort, 1.0)
        byte_offset = format.packed_size(column_block.columns.start)
        packed_rows[:, byte_offset : byte_offset + encoded.size // len(targets)] = encoded.reshape(len(targets), -1)


def _requantize_rows(
    weights: NDArray[Any], tensor: QuantizedTensor, first_row: int, hessian: Hessian, effort: Effort
) -> None:
    """Run GPTQ on the matrix `weights`, whose rows are stored in `tensor` from the flat row index `first_row` on."""
    format, (row_count, column_count), scale = tensor.format, weights.shape, np.float32(tensor.scale)
    codec.convert_floats(weights, values := np.empty(weights.shape, np.float32))
    values /= scale
    errors = np.empty_like(values)
    for column_block in hessian.column_blocks:
        compensation = hessian.compute_compensation(errors, column_block)
        targets = values[:, column_block.columns] + compensation
        if can_search_per_block(format, column_count):
            packed_rows = tensor.data.reshape(-1, format.packed_size(column_count))[first_row:][:row_count]
            _search_scales(targets, format, column_block, effort, packed_rows)
        offset = first_row * column_count + column_block.columns.start
        # The kernel overwrites `targets` with their quantization errors.
        codec.apply_gptq(
            tensor.data, format, offset, column_count, targets, column_block.order, column_block.error_coefficients
        )
        errors[:, column_block.permuted_columns] = targets - compensation


def requantize_tensor(weights: NDArray[Any], tensor: QuantizedTensor, hessians: list[Hessian], effort: Effort) -> None:
    """Replace an initial encoding with GPTQ's, in place.

    Args:
        weights: The original float weights, of shape (..., K).
        tensor: An encoding of `weights`. Its data is overwritten, and its tensor scale is kept.
        hessians: Factored (K, K) Hessians: one for each matrix of `weights`, or a single one for all.
        effort: How thoroughly to search for each column block's scales.
    """
    matrices = np.atleast_2d(weights)
    row_count, column_count = matrices.shape[-2:]
    chunk_rows = max(_CHUNK_ELEMENTS // column_count, _MIN_CHUNK_ROWS)
    for matrix_index, batch_index in enumerate(np.ndindex(matrices.shape[:-2])):
        hessian = hessians[matrix_index % len(hessians)]
        for start in range(0, row_count, chunk_rows):
            chunk = matrices[batch_index][start : start + chunk_rows]
            _requantize_rows(chunk, tensor, matrix_index * row_count + start, hessian, effort)
