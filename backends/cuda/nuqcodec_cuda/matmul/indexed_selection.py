"""Selects the kernel and tile shape for an indexed matmul, from its shapes alone.

The host does not know how many rows each expert has, so selection uses their mean. The thresholds are from measurements
on an H100 with randomly selected experts. Every configuration is correct for any routing.
"""

import itertools
import math
from typing import NamedTuple

from nuqcodec.backend import Precision
from nuqcodec_cuda.layout import WeightLayout
from nuqcodec_cuda.matmul.kernel_selection import KernelConfig
from nuqcodec_cuda.runtime.extents import ceil_div

_MATVEC_WARPS_PER_SM = 16
"""This leaves each thread 128 registers."""
_COMPACT_FORMATS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
"""Formats without 8-bit codes or lookup tables. They dequantize quickly, and four fragments fit in registers."""
_MAX_GROUPED_EXPERTS = 4096
"""Grouping takes eight bytes of shared memory for each expert. With more experts, each row is a tile of its own."""


class IndexedProblem(NamedTuple):
    """Everything about an indexed matmul and its device that kernel selection depends on.

    Attributes:
        layout: The layout of the weights, which has one matrix for each expert.
        row_count: The rows of the output: tokens times top_k.
        precision: How much the kernel may round its operands.
        is_x_pair_aligned: Whether X can be loaded two elements at a time.
        target_arch: The architecture whose code paths the kernels take.
        sm_count: The number of multiprocessors.
    """

    layout: WeightLayout
    row_count: int
    precision: Precision
    is_x_pair_aligned: bool
    target_arch: int
    sm_count: int

    @property
    def mean_m(self) -> float:
        """The mean number of rows per expert."""
        return self.row_count / self.layout.matrix_count

    def count_row_tiles_per_sm(self) -> float:
        """Return the row tiles of W per multiprocessor, if as many experts as possible have a row."""
        return min(self.row_count, self.layout.matrix_count) * self.layout.row_tile_count / self.sm_count


def _select_matvec_config(problem: IndexedProblem) -> KernelConfig:
    """Aim for one full wave of blocks, so that all of them start their loads while the previous kernel is finishing."""
    layout, row_tiles_per_sm = problem.layout, problem.count_row_tiles_per_sm()

    def estimate_time(tile_shape: tuple[int, int]) -> int:
        """Count the fragments that a warp multiplies in sequence. Starting a block takes as long as two."""
        row_tile_count, warp_count = tile_shape
        block_count = problem.row_count * ceil_div(layout.row_tile_count, row_tile_count)
        wave_count = ceil_div(block_count * warp_count, _MATVEC_WARPS_PER_SM * problem.sm_count)
        return wave_count * (row_tile_count * ceil_div(layout.k_tile_count, warp_count) + 2)

    if layout.format not in _COMPACT_FORMATS:
        row_tile_count = 2
        warp_count = 8 if row_tiles_per_sm <= 4 else 4 if row_tiles_per_sm <= 8 or layout.k_tile_count > 8 else 2
    elif row_tiles_per_sm <= 4 and layout.k_tile_count >= 64:  # more warps would spill registers
        return KernelConfig("mma_f16_fused", 1, 2, 14, 2)
    else:
        warp_counts = [count for count in (1, 2, 4, 8) if count <= layout.k_tile_count]
        row_tile_count, warp_count = min(itertools.product((4, 3, 2), warp_counts), key=estimate_time)
    return KernelConfig("mma_f16_fused", 1, row_tile_count, warp_count, _MATVEC_WARPS_PER_SM // warp_count)


def _select_mma_config(problem: IndexedProblem) -> KernelConfig:
    if problem.mean_m > 20:
        return KernelConfig("mma_f16", 32, 4, 4, 2)
    k_tile_count = problem.layout.k_tile_count
    warp_count = 2 if k_tile_count <= 8 else 4 if k_tile_count <= 16 else 8
    return KernelConfig("mma_f16", 8 if problem.mean_m <= 10 else 16, 2, warp_count, 16 // warp_count)


def _select_wgmma_config(problem: IndexedProblem) -> KernelConfig:
    """Select a tile that usually holds all of an expert's rows, since each further tile dequantizes W again."""
    layout, mean_m = problem.layout, problem.mean_m
    has_many_row_tiles = problem.count_row_tiles_per_sm() >= 24  # the smallest tiles need over four blocks per SM
    # If K is small, a block's startup weighs more, which favors one tile per expert and several blocks per SM.
    is_k_small = layout.k_tile_count <= 16
    would_12_warps_pad_n = -layout.row_tile_count % 12 > layout.row_tile_count / 10
    if mean_m <= 12 and has_many_row_tiles:
        tile_m, warp_count, min_blocks_per_sm, stage_count = 16, 4, 7 if layout.format in _COMPACT_FORMATS else 6, 4
    elif mean_m <= 20 and not is_k_small and has_many_row_tiles:
        tile_m, warp_count, min_blocks_per_sm, stage_count = 32, 4, 5, 4
    elif mean_m <= 24:
        tile_m, warp_count, min_blocks_per_sm, stage_count = 64, 4, 4, 3
    elif mean_m <= 104 or is_k_small or would_12_warps_pad_n:
        tile_m, warp_count, min_blocks_per_sm, stage_count = 128, 8, 2, 3
    elif mean_m <= 160 and problem.count_row_tiles_per_sm() <= 16:  # with so few blocks, second tiles add a wave
        tile_m, warp_count, min_blocks_per_sm, stage_count = 256, 8, 1, 3
    else:
        tile_m = min((160, 192), key=lambda size: math.ceil((mean_m + math.sqrt(mean_m)) / size))
        warp_count, min_blocks_per_sm, stage_count = 12, 1, 4
    wave_count = problem.count_row_tiles_per_sm() * math.ceil(mean_m / tile_m) / (warp_count * min_blocks_per_sm)
    n_tiles_per_block = 2 if layout.k_tile_count <= 8 and tile_m > 16 and wave_count >= 4 else 1
    return KernelConfig(
        "wgmma_f16", tile_m, warp_count, warp_count, min_blocks_per_sm, stage_count, n_tiles_per_block=n_tiles_per_block
    )


def select_kernel(problem: IndexedProblem) -> KernelConfig:
    """Return the configuration that is expected to be fastest among those that meet `problem.precision`.

    Unless its `tile_m` is 1, the rows must be grouped by expert first.
    """
    layout = problem.layout
    can_group = layout.matrix_count <= _MAX_GROUPED_EXPERTS
    # Without grouping, the rows that share an expert share its weights in L2, but each dequantizes them again.
    max_ungrouped_mean = 0.75 if layout.format in _COMPACT_FORMATS and problem.precision != "exact" else 0.5
    is_grouped = can_group and problem.mean_m > max_ungrouped_mean
    supports_f16 = problem.target_arch >= 75 and not layout.format.for_activations and layout.k
    if problem.precision == "exact" or not supports_f16 or not (can_group or problem.is_x_pair_aligned):
        return KernelConfig("exact", (8 if problem.mean_m > 4 else 4) if is_grouped else 1, 2, 4, 2)
    if problem.is_x_pair_aligned and not is_grouped:
        return _select_matvec_config(problem)
    if problem.target_arch != 90 or problem.mean_m <= 6:
        return _select_mma_config(problem)
    return _select_wgmma_config(problem)
