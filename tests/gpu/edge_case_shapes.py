"""Runs every kernel on shapes that are not multiples of its tile sizes, for compute-sanitizer.

Each array gets its own allocation of its exact size, because a pool would hide out-of-bounds accesses.
"""

import sys

import numpy as np

import nuqcodec as nq
import nuqcodec_cuda
from asv_benches.support.kernel_override import force_kernel_config
from gpu_kernel_configs import TARGET_ARCHS, list_selectable_configs, list_selectable_indexed_configs
from nuqcodec.testing.samples import make_rng, sample_normal
from nuqcodec_cuda.runtime import copies, memory, streams
from nuqcodec_cuda.runtime.result_array import allocate_result


def run_kernels(format):
    nq.backends()
    device = streams.get_device_state().device
    columns = 2304 if nq.Format(format).block_size == 256 and format != "NUQ" else 2208
    for shape in [(3, 99), (1, 1)] * nq.Format(format).is_flat + [
        (1, columns),
        (2, 3, columns),
        (189, columns),
    ]:
        packed = nq.encode(sample_normal(*shape), format, np.arange(shape[-1]), backend="cuda")
        if shape[0] < 9:
            nq.encode(sample_normal(*shape), format, hessian=np.eye(shape[-1]), backend="cuda")
        prepared = nq.prepare(packed, "cuda")
        nq.unprepare(prepared)
        for rows in (None, [-1, 0]):
            nq.decode(packed, np.float16, rows, backend="cuda")
            nq.decode(prepared, np.float16, rows).get()
        for m in (1, 9, 65):
            nq.linear(sample_normal(m, shape[-1]), prepared, sample_normal(shape[-2]))
            nuqcodec_cuda.quantize_q8_1(sample_normal(2, m, shape[-1]), "mmq" if m > 1 else "rows")
    for device.target_arch in [arch for arch in TARGET_ARCHS if arch <= 80 or arch == device.architecture]:
        for config in list_selectable_configs(format, device.target_arch):
            x = sample_normal(
                max(config.tile_m - 1, 1) if config.name == "mma_f16_fused" else config.tile_m + 1, columns
            )
            with force_kernel_config(config):
                nq.linear(nq.encode(x, "Q8_1") if config.name in ("dp4a", "mmq") else x, prepared, sample_normal(189))


def run_indexed_kernels(format):
    columns = 1280 if nq.Format(format).block_size == 256 and format != "NUQ" else 1184
    prepared = nq.prepare(nq.encode(sample_normal(3, 189, columns), format, effort="fast"), "cuda")
    device = streams.get_device_state().device
    for device.target_arch in [arch for arch in TARGET_ARCHS if arch <= 80 or arch == device.architecture]:
        for config in list_selectable_indexed_configs(format, device.target_arch):
            for token_count in (3, 131) if config.tile_m > 1 else (3,):
                indices = make_rng().choice([0, 0, 0, 0, 0, 0, 2, 2, -1, 3, 2**40], (token_count, 2))
                with streams.select_stream_context(None, None) as ctx:
                    device_indices = allocate_result(ctx, indices.shape, indices.dtype)
                    copies.copy_host_to_device(ctx, device_indices.gpudata, indices)
                with force_kernel_config(config):
                    nq.indexed_linear(
                        sample_normal(token_count, columns), prepared, device_indices, sample_normal(3, 189)
                    )


if __name__ == "__main__":
    memory.MemoryPool.allocate_buffer = lambda pool, size: streams.get_device_state().allocate_memory(size)
    {"dense": run_kernels, "indexed": run_indexed_kernels}[sys.argv[1]](sys.argv[2])
