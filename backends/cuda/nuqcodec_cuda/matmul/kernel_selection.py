"""Selects the kernel and tile shape for a matmul. asv_benches/tune_routes.py times the alternatives."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from nuqcodec.backend import Precision
from nuqcodec_cuda.layout import ROW_TILE_N, TILE_K, WeightLayout
from nuqcodec_cuda.runtime import compiler
from nuqcodec_cuda.runtime.extents import ceil_div

KernelName = Literal["mma_f16_fused", "mma_f16", "wgmma_f16", "exact", "dp4a", "mmq", "cublas"]

_MIN_M_FOR_EXACT_CUBLAS = 96
"""From this M, cuBLAS's faster float32 main loop outweighs the cost of dequantizing the weights to memory."""
_LOOKUP_TABLE_FORMATS = ("NUQ", "IQ4_NL", "IQ4_XS")
"""Formats whose lookup tables use the registers that several row tiles per block would need."""
_SHORT_SUB_BLOCK_FORMATS = ("Q2_K", "Q3_K", "Q6_K")
"""Formats with sub-blocks of 16. In `mmq`, their scales take the registers that more row tiles would need."""


class KernelConfig(NamedTuple):
    """A matmul kernel with its tile shape. Kernels receive these values as the macros in kernels/matmul/params.cuh.

    Attributes:
        name: The stem of a file in kernels/matmul/, or "cublas", which ignores the other fields.
        tile_m: Rows of X per block.
        row_tile_count: Row tiles, of 16 rows of W, per block.
        warp_count: Warps per block.
        min_blocks_per_sm: Blocks that must fit in one multiprocessor's registers.
        stage_count: For wgmma_f16, the K tiles of X in its shared memory pipeline.
        k_split_count: For wgmma_f16, the blocks of a cluster, among which K is split.
        n_tiles_per_block: For an indexed wgmma_f16, the consecutive tiles of `row_tile_count` row tiles that a block
            computes.
    """

    name: KernelName
    tile_m: int = 0
    row_tile_count: int = 0
    warp_count: int = 0
    min_blocks_per_sm: int = 1
    stage_count: int = 0
    k_split_count: int = 1
    n_tiles_per_block: int = 1

    @property
    def shared_memory_bytes(self) -> int:
        """The dynamic shared memory for the split-K reduction. wgmma_f16 first uses it for its pipeline."""
        partial_sum_bytes = 4 * self.tile_m * (ROW_TILE_N * self.row_tile_count + 8)
        if self.name == "wgmma_f16":
            return max(self.stage_count * self.tile_m * 2 * TILE_K, partial_sum_bytes if self.k_split_count > 1 else 0)
        return self.warp_count * partial_sum_bytes

    @property
    def reads_packed_f16(self) -> bool:
        """Whether an earlier kernel must convert X to scaled float16."""
        return self.name in ("mma_f16", "wgmma_f16")

    def make_variant(
        self,
        layout: WeightLayout,
        x_dtype: object,
        out_dtype: object,
        is_out_pair_aligned: bool,
        is_batched: bool,
        index_dtype: np.dtype[Any] | None = None,
    ) -> compiler.KernelVariant:
        """Return the kernel's source file and macros for the given weight layout and operand types.

        `index_dtype` is int32 or int64 for an indexed matmul, and otherwise None.
        """
        macros = layout.macros | {
            "TILE_M": self.tile_m,
            "ROW_TILES": self.row_tile_count,
            "WARP_COUNT": self.warp_count,
            "MIN_BLOCKS_PER_SM": self.min_blocks_per_sm,
            "STAGE_COUNT": self.stage_count,
            "K_SPLIT_COUNT": self.k_split_count,
            "N_TILES_PER_BLOCK": self.n_tiles_per_block,
            "BATCHED": is_batched,
            "INDEXED": index_dtype is not None,
            "OUT_TYPE": out_dtype,
            "OUT_PAIR_ALIGNED": is_out_pair_aligned and not layout.n % 2,
        }
        if self.name in ("mma_f16_fused", "exact"):
            macros["X_TYPE"] = x_dtype
        if index_dtype is not None:
            macros["INDEX_TYPE"] = f"{index_dtype}_t"
        return compiler.make_variant(f"matmul/{self.name}", **macros)


class MatmulProblem(NamedTuple):
    """Everything about a matmul and its device that kernel selection depends on.

    Attributes:
        layout: The layout of the weights, with N and K.
        m: Rows of X per output matrix.
        matrix_count: The number of output matrices.
        precision: How much the kernel may round its operands.
        is_int8: Whether X is Q8_1 or Q8_K.
        is_x_pair_aligned: Whether X can be loaded two elements at a time.
        can_use_cublas: Returns whether cuBLAS is applicable and installed. Calling it may load cuBLAS.
        fits_in_registers: Returns whether a configuration compiles without significant spills. A spill stalls a warp
            until its loads arrive, which can cost 20% of the throughput.
        target_arch: The architecture whose code paths the kernels take.
        sm_count: The number of multiprocessors.
    """

    layout: WeightLayout
    m: int
    matrix_count: int
    precision: Precision
    is_int8: bool
    is_x_pair_aligned: bool
    can_use_cublas: Callable[[], bool]
    fits_in_registers: Callable[[KernelConfig], bool]
    target_arch: int
    sm_count: int

    def count_row_tiles_per_sm(self, tile_m: int) -> int:
        """Return the number of (tile_m, 16) output tiles per multiprocessor, rounded up."""
        tile_count = self.layout.row_tile_count * self.matrix_count * ceil_div(self.m, tile_m)
        return ceil_div(tile_count, self.sm_count)

    def select_tile_m(self, minimum: int, maximum: int) -> int:
        """Return M rounded up to a power of two, and clamped to [minimum, maximum]."""
        return min(max(1 << (self.m - 1).bit_length(), minimum), maximum)

    @property
    def max_warp_count(self) -> int:
        """The most warps per block. Before sm_80, shared memory is too small for 16."""
        return 16 if self.target_arch >= 80 else 8


def _select_fused_config(problem: MatmulProblem) -> KernelConfig:
    """Aim for a single wave of blocks with all their loads in flight, as far as registers allow."""
    tile_m = problem.select_tile_m(1, 8)
    tiles_per_sm = problem.count_row_tiles_per_sm(tile_m)
    if tiles_per_sm <= 2:
        return KernelConfig("mma_f16_fused", tile_m, tiles_per_sm, problem.max_warp_count)
    if tiles_per_sm > 16 or (tiles_per_sm > 8 and problem.layout.k_tile_count <= 16):
        preferred = [KernelConfig("mma_f16_fused", tile_m, 4, 4, 4)] * (tile_m > 2)
        fallback = KernelConfig("mma_f16_fused", tile_m, 2, 4, 4)
    elif tiles_per_sm > 8 and tile_m == 1 and problem.layout.format in _LOOKUP_TABLE_FORMATS:
        return KernelConfig("mma_f16_fused", tile_m, 1, 8, 4)
    elif tiles_per_sm <= 4:
        preferred = [KernelConfig("mma_f16_fused", tile_m, 3, problem.max_warp_count)] * (tiles_per_sm == 3)
        fallback = KernelConfig("mma_f16_fused", tile_m, 2, 8, 2)
    else:
        preferred = [KernelConfig("mma_f16_fused", tile_m, min(ceil_div(tiles_per_sm, 2), 4), 8, 2)]
        fallback = KernelConfig("mma_f16_fused", tile_m, ceil_div(tiles_per_sm, ceil_div(tiles_per_sm, 7)), 8)
    return next(filter(problem.fits_in_registers, preferred), fallback)


def _select_mma_config(problem: MatmulProblem) -> KernelConfig:
    tile_m = problem.select_tile_m(8, 32)
    tiles_per_sm = problem.count_row_tiles_per_sm(tile_m)
    if tiles_per_sm <= 2:
        return KernelConfig("mma_f16", tile_m, tiles_per_sm, problem.max_warp_count if tile_m < 32 else 8)
    if tile_m == 32:
        return KernelConfig("mma_f16", tile_m, 4, 4, 2)
    if tiles_per_sm <= 4 or 8 < tiles_per_sm <= 16:
        return KernelConfig("mma_f16", tile_m, 2, 8, 2)
    return KernelConfig("mma_f16", tile_m, 2, 4, 4)


WGMMA_CONFIGS = tuple(
    KernelConfig("wgmma_f16", tile_m, warp_count, warp_count, min_blocks_per_sm, stage_count, k_split_count)
    for tile_m, warp_count, min_blocks_per_sm, stage_count in [
        (16, 4, 4, 4), (32, 4, 4, 4), (32, 8, 2, 4), (64, 4, 4, 3), (64, 8, 2, 3),
        (128, 8, 2, 3), (128, 16, 1, 4), (256, 8, 1, 3),
    ]
    for k_split_count in (1, 2, 3, 4, 6, 8)
)  # fmt: skip


def _select_wgmma_config(problem: MatmulProblem) -> KernelConfig:
    layout = problem.layout

    def estimate_time(config: KernelConfig) -> float:
        """Model the time of the busiest multiprocessor. The coefficients are fitted to measurements on an H100."""
        tile_m, warp_count, k_split_count = config.tile_m, config.warp_count, config.k_split_count
        tiles_per_matrix = ceil_div(layout.row_tile_count, warp_count) * ceil_div(problem.m, tile_m)
        block_count = problem.matrix_count * tiles_per_matrix * k_split_count
        usable_sm_count = problem.sm_count * (0.75 if k_split_count > 2 else 1)  # large clusters leave SMs idle
        blocks_per_sm = math.ceil(block_count / usable_sm_count)
        # The terms are for wgmma, dequantizing W, and loading X.
        step_time = blocks_per_sm * (warp_count * (tile_m + 84) + 4.2 * tile_m)
        step_latency = 7.2 * (tile_m + 284)
        epilogue_time = blocks_per_sm * warp_count * tile_m * (6.5 if k_split_count > 1 else 2.6)
        return ceil_div(layout.k_tile_count, k_split_count) * max(step_time, step_latency) + epilogue_time

    max_tile_m = problem.select_tile_m(16, 256)
    candidates = (
        config
        for config in WGMMA_CONFIGS
        if config.k_split_count <= layout.k_tile_count and config.tile_m <= max_tile_m
    )
    return min(candidates, key=estimate_time)


def _select_int8_config(problem: MatmulProblem) -> KernelConfig:
    if problem.m <= 4 or problem.target_arch < 75:
        tile_m = problem.select_tile_m(1, 8)
        return KernelConfig(
            "dp4a", tile_m, 1, problem.max_warp_count if problem.count_row_tiles_per_sm(tile_m) <= 2 else 8, 2
        )
    tile_m = problem.select_tile_m(8, 32)
    tiles_per_sm = problem.count_row_tiles_per_sm(tile_m)
    if tile_m < 32 and tiles_per_sm <= 2:
        return KernelConfig("mmq", 8, tile_m // 8, 8, 2)
    if tile_m == 32 and tiles_per_sm > 8 and problem.target_arch >= 80:
        if problem.layout.format in _SHORT_SUB_BLOCK_FORMATS:
            return KernelConfig("mmq", 32, 2, 2, 6)
        return KernelConfig("mmq", 32, 4, 2, 4)
    return KernelConfig("mmq", tile_m, 4 if tiles_per_sm > 4 and problem.target_arch >= 80 else 2, 4, 2)


def _select_exact_config(problem: MatmulProblem) -> KernelConfig:
    tile_m = problem.select_tile_m(1, 8)
    if problem.count_row_tiles_per_sm(tile_m) <= 2:
        return (
            KernelConfig("exact", tile_m, 2, problem.max_warp_count)
            if tile_m == 1
            else KernelConfig("exact", tile_m, 1, 8, 2)
        )
    return KernelConfig("exact", tile_m, 2, 8 if tile_m <= 2 else 4, 2)


def select_kernel(problem: MatmulProblem) -> KernelConfig:
    """Return the configuration that is expected to be fastest among those that meet `problem.precision`."""
    format, m = problem.layout.format, problem.m
    supports_f16 = problem.target_arch >= 75 and not format.for_activations
    if problem.is_int8 or (problem.precision == "fast" and not supports_f16 and format.has_int8_levels):
        return _select_int8_config(problem)
    if problem.precision == "exact" and m >= _MIN_M_FOR_EXACT_CUBLAS and problem.can_use_cublas():
        return KernelConfig("cublas")
    if problem.precision == "exact" or not supports_f16:
        return _select_exact_config(problem)
    if problem.is_x_pair_aligned and m <= (8 if problem.count_row_tiles_per_sm(8) <= 8 else 4):
        return _select_fused_config(problem)
    # Dequantizing for cuBLAS takes as long as a matmul with M of a few hundred, and wgmma_f16 is nearly as fast.
    min_m_for_cublas = max(2048, 2 * problem.layout.n / 7) if problem.target_arch == 90 else 256
    if m >= min_m_for_cublas and problem.target_arch >= 80 and problem.can_use_cublas():
        return KernelConfig("cublas")
    return _select_wgmma_config(problem) if problem.target_arch == 90 and m > 16 else _select_mma_config(problem)
