"""Compare the kernel configuration that the CUDA backend selects with the fastest candidate, for each matmul size.

python -m asv_benches.tune_routes [FORMAT ...]
"""

import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import nuqcodec as nq
from asv_benches.support import gpu_workloads
from asv_benches.support.kernel_override import force_kernel_config
from asv_benches.support.timing import print_table

if TYPE_CHECKING:  # asv also imports this module on machines without CUDA
    from nuqcodec_cuda.matmul.kernel_selection import KernelConfig, MatmulProblem

BATCH_SIZES = (1, 4, 8, 16, 32, 64, 128, 512, 2048)
BLOCK_SHAPES = ((1, 8, 4), (1, 16, 1), (2, 4, 4), (2, 8, 2), (2, 16, 1), (3, 8, 2), (4, 4, 4), (4, 8, 2), (7, 8, 1))
"""Triples of row tiles per thread block, warps per thread block, and resident thread blocks per SM."""


def generate_candidates(job: "MatmulProblem") -> Iterator["KernelConfig"]:
    """Yield the kernel configurations that are worth timing for `job`."""
    from nuqcodec_cuda.matmul import kernel_selection
    from nuqcodec_cuda.matmul.kernel_selection import KernelConfig

    if job.m <= 8:
        yield from (KernelConfig("mma_f16_fused", job.m, *shape) for shape in BLOCK_SHAPES)
    if 8 <= job.m <= 16:
        yield from (KernelConfig("mma_f16", job.m, *shape) for shape in BLOCK_SHAPES)
    if job.m >= 16 and job.target_arch == 90:
        tile_m_range = range(min(job.m, 256) // 4, job.m + 1)
        for config in kernel_selection.WGMMA_CONFIGS:
            if config.tile_m in tile_m_range and config.k_split_count <= job.layout.k_tile_count:
                yield config
    if job.m >= 128 and job.can_use_cublas():
        yield KernelConfig("cublas")
    yield (
        kernel_selection.select_kernel(job._replace(is_int8=True))
        if job.layout.format.has_int8_levels
        else kernel_selection.select_kernel(job)
    )


def main() -> None:
    gpu_workloads.import_cuda_torch()
    from nuqcodec_cuda.layout import get_layout
    from nuqcodec_cuda.matmul.kernel_selection import KernelConfig, MatmulProblem
    from nuqcodec_cuda.runtime import cublas, streams

    device = streams.get_device_state().device
    rows = [["case", "selected, us", "fastest, us", "fastest configuration"]]
    shapes = gpu_workloads.MAIN_SHAPES + gpu_workloads.OTHER_SHAPES
    for format, shape, m in itertools.product(sys.argv[1:] or ["Q4_K"], shapes, BATCH_SIZES):
        capabilities = (False, True, cublas.is_installed, bool, device.target_arch, device.sm_count)
        job = MatmulProblem(get_layout(nq.Format(format), shape), m, 1, "fast", *capabilities)
        times = {}
        for config in generate_candidates(job):
            with force_kernel_config(config):
                times[config] = gpu_workloads.measure_linear_microseconds(format, shape, m)
        selected_time = gpu_workloads.measure_linear_microseconds(format, shape, m)
        fastest = min(times, key=times.__getitem__)
        label = f"{format} {shape[0]}x{shape[1]} {m}"
        rows.append([label, f"{selected_time:.1f}", f"{times[fastest]:.1f}", " ".join(map(str, fastest))])
    print_table(f"{device.name}; configuration fields: {', '.join(KernelConfig._fields)}", rows)


if __name__ == "__main__":
    main()
