"""Lists the matmul kernel configurations that the CUDA backend can select, by querying it over many shapes."""

import functools
import itertools

import nuqcodec as nq
from nuqcodec_cuda.layout import get_layout
from nuqcodec_cuda.matmul import indexed_selection, kernel_selection

TARGET_ARCHS = [61, 75, 80, 90]
WEIGHT_SHAPES = [
    (n, k) for n in (64, 576, 1024, 2048, 4096, 6144, 14336, 28672, 151936) for k in (256, 1024, 4096, 14336)
]
M_VALUES = [1, 2, 3, 8, 16, 24, 64, 128, 256, 512, 4096]
EXPERT_SHAPES = [(1024, 512), (768, 2048), (2048, 768), (14336, 4096), (4096, 14336)]
ROW_COUNTS = [2**exponent for exponent in range(1, 16)]
H100_SM_COUNT = 132


@functools.cache
def list_selectable_configs(format, target_arch):
    """Return the sorted configurations, other than cuBLAS, that are selected for some shape and precision."""
    format, configs = nq.Format(format), set()
    modes = [("fast", False), ("exact", False)] + [("fast", True)] * format.has_int8_levels
    register_checks = (lambda _: False, lambda _: True)
    for shape, m, (precision, is_int8), fits_in_registers in itertools.product(
        WEIGHT_SHAPES, M_VALUES, modes, register_checks
    ):
        layout = get_layout(format, shape)
        problem = kernel_selection.MatmulProblem(
            layout, m, 1, precision, is_int8, True, lambda: False, fits_in_registers, target_arch, H100_SM_COUNT
        )
        configs.add(kernel_selection.select_kernel(problem))
    return sorted(configs)


@functools.cache
def list_selectable_indexed_configs(format, target_arch):
    """Return the sorted configurations that are selected for some indexed matmul."""
    configs = set()
    for expert_count, (n, k), row_count, precision in itertools.product(
        (8, 128), EXPERT_SHAPES, ROW_COUNTS, ("fast", "exact")
    ):
        layout = get_layout(nq.Format(format), (expert_count, n, k))
        problem = indexed_selection.IndexedProblem(layout, row_count, precision, True, target_arch, H100_SM_COUNT)
        configs.add(indexed_selection.select_kernel(problem))
    return sorted(configs)
