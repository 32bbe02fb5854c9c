"""Compare the speed of nuqcodec's CPU matmul with ggml's, in interleaved rounds.

GGML_LIB_DIR=directory/with/libggml-cpu python -m asv_benches.products_versus_ggml [linear | experts]
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

import nuqcodec as nq
from asv_benches.baselines import ggml_api
from asv_benches.baselines.ggml_matmul import GgmlMatmul
from asv_benches.support import workloads
from asv_benches.support.timing import measure_seconds, print_table, run_with_threads

SUMMARY_FORMATS = (*workloads.K_QUANTS, "Q4_0", "Q8_0")
OTHER_SHAPES = ((576, 1536), (8192, 2048), (49152, 2048))
GGML_SUBSTITUTES = {"NUQ": "IQ4_NL", "SFP": "Q8_0"}
"""Each format that ggml lacks is compared with a ggml format of about the same size."""


class MatmulTimes(NamedTuple):
    """The seconds per matmul of one case.

    Attributes:
        prepared: nuqcodec on prepared weights.
        unprepared: nuqcodec on row-major weights.
        ggml_best: ggml on repacked or row-major weights, whichever is faster.
        ggml_row_major: ggml on row-major weights, with or without its tiled kernels, whichever is faster.
    """

    prepared: float
    unprepared: float
    ggml_best: float
    ggml_row_major: float

    @property
    def prepared_speedup(self) -> float:
        return self.ggml_best / self.prepared

    @property
    def unprepared_speedup(self) -> float:
        return self.ggml_row_major / self.unprepared


def _measure_calls(weights: nq.QuantizedTensor, m: int, *calls: Callable[[], object] | None) -> list[float]:
    """Return the seconds per call. None stands for a kernel that ggml lacks, and gives infinity."""
    times = iter(measure_seconds(*filter(None, calls), calls_per_round=workloads.get_copy_count(weights, m)))
    return [next(times) if call else math.inf for call in calls]


@contextlib.contextmanager
def _open_ggml_call(weights: nq.QuantizedTensor, m: int, repack: bool) -> Iterator[Callable[[], object] | None]:
    x = workloads.make_activations(m, weights.shape[1])
    with GgmlMatmul(x, weights, repack, workloads.get_copy_count(weights, m)) as matmul:
        yield matmul.run_next if matmul.is_supported else None


def _measure_ggml_row_major(format: str, shape: tuple[int, int], m: int) -> float:
    weights = workloads.get_random_tensor(format, shape)
    with _open_ggml_call(weights, m, repack=False) as call:
        return _measure_calls(weights, m, call)[0]


def measure_case(untiled_executor: Executor, format: str, shape: tuple[int, int], m: int) -> MatmulTimes:
    """Time one case. `untiled_executor` is a process in which ggml's tiled kernels are disabled."""
    ggml_format = GGML_SUBSTITUTES.get(format, format)
    weights, ggml_weights = workloads.get_random_tensor(format, shape), workloads.get_random_tensor(ggml_format, shape)
    calls = [workloads.make_linear_call(weights, m, is_prepared) for is_prepared in (True, False)]
    with (
        _open_ggml_call(ggml_weights, m, repack=False) as row_major_call,
        _open_ggml_call(ggml_weights, m, repack=True) as repacked_call,
    ):
        prepared, unprepared, row_major, repacked = _measure_calls(weights, m, *calls, row_major_call, repacked_call)
    if m > 1:
        row_major = min(row_major, untiled_executor.submit(_measure_ggml_row_major, ggml_format, shape, m).result())
    return MatmulTimes(prepared, unprepared, min(row_major, repacked), row_major)


def compare_square_shape(untiled_executor: Executor) -> None:
    """Print the throughput and speedup of each format for 4096 x 4096 weights."""
    shape, batch_sizes = (4096, 4096), (1, 8, 32, 512)
    formats, element_count = [*ggml_api.TYPE_IDS, *GGML_SUBSTITUTES], math.prod(shape)
    times = {(format, m): measure_case(untiled_executor, format, shape, m) for format in formats for m in batch_sizes}
    rows = [["format", "us", "GB/s", "speedup", *["GFLOP/s", "speedup"] * 3, "unprepared"]]
    for format in formats:
        gemv_seconds = times[format, 1].prepared
        bandwidth = nq.Format(format).packed_size(element_count) / gemv_seconds
        row = [format, f"{gemv_seconds * 1e6:.0f}", f"{bandwidth / 1e9:.1f}"]
        for m in batch_sizes:
            if m > 1:
                row.append(f"{2 * m * element_count / times[format, m].prepared / 1e9:.0f}")
            row.append(f"{times[format, m].prepared_speedup:.2f}x")
        rows.append([*row, f"{min(times[format, m].unprepared_speedup for m in batch_sizes):.2f}x"])
    print_table("4096 x 4096 at batch 1, 8, 32 and 512; last column: minimum speedup on row-major weights", rows)
    for m in batch_sizes:
        mean = geometric_mean(times[format, m].prepared_speedup for format in SUMMARY_FORMATS)
        print(f"Batch {m}, geometric mean of the K-quants, Q4_0 and Q8_0: {mean:.2f}x")


def compare_other_shapes(untiled_executor: Executor) -> None:
    """Print a summary of the speedups for each of `OTHER_SHAPES`."""
    rows = [["shape", "batch", "mean", "minimum", "minimum unprepared", "NUQ"]]
    for shape in OTHER_SHAPES:
        for m in (1, 2, 3, 17, 100):
            *cases, nuq_case = (
                measure_case(untiled_executor, format, shape, m) for format in (*SUMMARY_FORMATS, "NUQ")
            )
            speedups = [case.prepared_speedup for case in cases]
            min_unprepared = min(case.unprepared_speedup for case in cases)
            values = (geometric_mean(speedups), min(speedups), min_unprepared, nuq_case.prepared_speedup)
            rows.append([f"{shape[0]}x{shape[1]}", str(m), *(f"{value:.2f}x" for value in values)])
    print_table("Speedup over ggml on other shapes: the K-quants, Q4_0 and Q8_0, and then NUQ", rows)


def _measure_expert_calls(
    format: str, shape: workloads.ExpertShape, token_count: int, thread_count: int, is_row_major_only: bool = False
) -> list[float]:
    """Return the seconds per call of ggml on row-major weights, on repacked ones if it can, and of nuqcodec."""
    workload = workloads.ExpertWorkload(format, shape, token_count)
    call_count = len(workload.routings)
    with contextlib.ExitStack() as stack:
        matmuls = [
            stack.enter_context(
                GgmlMatmul(workload.x, workload.weights, repack, workload.copy_count, workload.routings, thread_count)
            )
            for repack in ([False] if is_row_major_only else [False, True])
        ]
        calls: list[Callable[[], object]] = [matmul.run_next for matmul in matmuls if matmul.is_supported]
        if not is_row_major_only:
            calls.append(workload.make_call())
        # Idle threads spin for some milliseconds, which would slow the next library's threads.
        wait_for_idle_threads = functools.partial(time.sleep, 0.03 * (thread_count > 1) / call_count)
        nq.set_num_threads(thread_count)
        times = measure_seconds(
            *(function for call in calls for function in (call, wait_for_idle_threads)),
            round_count=7 if token_count <= 8 else 3,
            calls_per_round=call_count,
        )
        nq.set_num_threads(1)
    return times[::2]


def measure_experts(
    untiled_executor: Executor, format: str, shape: workloads.ExpertShape, token_count: int, thread_count: int
) -> tuple[float, float]:
    """Return the seconds per call of `indexed_linear`, and those of the fastest path of ggml's `mul_mat_id`."""
    case = (format, shape, token_count, thread_count)
    *ggml_times, seconds = _measure_expert_calls(*case)
    if token_count > 1:
        ggml_times += untiled_executor.submit(_measure_expert_calls, *case, is_row_major_only=True).result()
    return seconds, min(ggml_times)


def compare_experts(untiled_executor: Executor, thread_count: int) -> None:
    """Print the time and speedup of `indexed_linear` for each of `workloads.EXPERT_SHAPES`."""
    token_counts = (1, 8, 64, 512)
    rows = [["shape", "format", *["ms", "speedup"] * len(token_counts)]]
    for name, shape in workloads.EXPERT_SHAPES.items():
        for format in ("Q4_K", "Q6_K"):
            rows.append([name, format])
            for token_count in token_counts:
                seconds, ggml_seconds = measure_experts(untiled_executor, format, shape, token_count, thread_count)
                rows[-1] += [f"{seconds * 1e3:.2f}", f"{ggml_seconds / seconds:.2f}x"]
    print_table(f"indexed_linear at 1, 8, 64 and 512 tokens; threads: {thread_count}", rows)


def report_limits() -> None:
    """Print the thread scaling, the overhead per call, the speed of exact precision and the memory bandwidth."""
    print()
    for format in ("Q4_K", "NUQ"):
        large_call = workloads.make_linear_call(
            workloads.get_random_tensor(format, (4096, 4096)), 512, is_prepared=True
        )
        one_thread, two_threads = measure_seconds(large_call, functools.partial(run_with_threads, 2, large_call))
        x, small_weights = (
            workloads.make_activations(1, 256),
            nq.prepare(workloads.get_random_tensor(format, (64, 256))),
        )
        [latency] = measure_seconds(functools.partial(nq.linear, x, small_weights), calls_per_round=1000)
        print(
            f"{format}: speedup with two threads {one_thread / two_threads:.2f}x; 64 x 256 takes {latency * 1e6:.1f} us"
        )
    for m in (1, 512):
        x, weights = workloads.make_activations(m, 4096), workloads.get_random_tensor("Q4_K", (4096, 4096))
        [seconds] = measure_seconds(functools.partial(nq.linear, x, weights, precision="exact"), round_count=3)
        print(f"Q4_K, exact, batch {m}: {2 * m * weights.size / seconds / 1e9:.0f} GFLOP/s")
    buffer = np.ones(workloads.WORKING_SET_BYTES // 4, np.uint32)
    print(f"NumPy's memory read bandwidth: {buffer.nbytes / measure_seconds(buffer.max)[0] / 1e9:.1f} GB/s")


def _disable_ggml_tiling() -> None:
    os.environ["GGML_CPU_TILED_MM"] = "0"  # ggml reads this variable only once, so it requires a separate process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("section", nargs="?", choices=["linear", "experts"], help="the default is both")
    section, max_thread_count = parser.parse_args().section, nq.get_num_threads()
    if not ggml_api.is_available():
        raise SystemExit("set GGML_LIB_DIR to a directory that contains libggml-cpu")
    nq.set_num_threads(1)
    print(f"nuqcodec {nq.__version__} ({nq.backends()['cpu'].detail}); ggml {ggml_api.get_version()}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _disable_ggml_tiling) as untiled_executor:
        if section != "experts":
            compare_square_shape(untiled_executor)
            report_limits()
            compare_other_shapes(untiled_executor)
        if section != "linear":
            for thread_count in sorted({1, max_thread_count}):
                compare_experts(untiled_executor, thread_count)


if __name__ == "__main__":
    main()
