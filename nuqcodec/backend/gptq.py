"""What a backend needs to implement `encode_with_feedback`, which is GPTQ (Frantar et al., 2022).

A backend's driver runs these steps:

1. Encode the weights without GPTQ, with the options from `get_initial_options`. This selects the tensor scale,
   detects invalid weights, and provides initial block scales.
2. For each `ColumnBlock` of `Hessian.column_blocks`, in order:
   a. Add `Hessian.compute_compensation` to the block's weights, which gives the target weights.
   b. If `can_search_per_block`, search new scales for the targets, clipped to `get_max_target`.
   c. With the scales fixed, quantize the block's columns one at a time in `ColumnBlock.order`, and propagate each
      error to the later columns through `ColumnBlock.error_coefficients`.
   d. Store the block's errors, the original minus the quantized weights, for step (a) of the later blocks.
"""

import numpy as np

from nuqcodec.backend.protocol import Effort
from nuqcodec.core.dtypes import Float32Array
from nuqcodec.core.formats import Format
from nuqcodec.core.hessian import ColumnBlock, Hessian

__all__ = ["ColumnBlock", "Hessian", "can_search_per_block", "get_initial_options", "get_max_target"]


def can_search_per_block(format: Format, column_count: int) -> bool:
    """Return whether scales can be searched again for each column block of a matrix with `column_count` columns.

    SFP, whose block is one weight, has no block scales. If NUQ's groups cross rows, their tables must be fixed
    before any error is known.
    """
    return format.block_size > 1 and column_count % format.block_size == 0


def get_max_target(format: Format) -> float:
    """Return the maximum magnitude of a target weight in the scale search, in units of the tensor scale."""
    return format.max_magnitude


def get_initial_options(format: Format, hessians: list[Hessian], effort: Effort) -> tuple[Float32Array, Effort]:
    """Return the `importance` and `effort` of the initial encoding, which precedes GPTQ.

    Args:
        format: The target format.
        hessians: One Hessian for each matrix, or one for all of them.
        effort: The effort that the caller requested.

    Returns:
        The Hessians' relative diagonals, of shape (len(hessians), K), and the effort. That is "fast" if the scales
        will be searched again.
    """
    importance = np.stack([hessian.importance for hessian in hessians])
    return importance, "fast" if can_search_per_block(format, hessians[0].size) else effort
