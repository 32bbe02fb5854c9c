"""GPU workloads and their timing.

Kernels are timed by replaying a CUDA graph, which excludes the host's launch overhead. Matmuls cycle through enough
copies of the weights that each is evicted from L2 before its next use. `shape` is the weights' (n, k), and `m` is the
number of activation rows.
"""

import functools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nuqcodec as nq
import nuqcodec_cuda
from asv_benches.support import workloads

WORKING_SET_BYTES = 400_000_000
"""The total size of the weight copies. It exceeds the GPU's L2 cache."""
MAIN_SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192))
OTHER_SHAPES = ((768, 768), (5120, 5120), (2048, 5632), (151936, 1024))
CODEC_SHAPE = (14336, 8192)
_MIN_ROUND_SECONDS = 0.005


@functools.cache
def import_cuda_torch() -> Any:
    """Return the torch module.

    Raises:
        NotImplementedError: If the `cuda` backend or torch has no GPU. asv then skips the benchmark.
    """
    if not nq.backends()["cuda"].available:
        raise NotImplementedError(nq.backends()["cuda"].detail)
    import torch

    if not torch.cuda.is_available():
        raise NotImplementedError("the GPU benchmarks require a CUDA build of torch")
    return torch


@functools.cache
def _get_stream() -> Any:
    return import_cuda_torch().cuda.Stream()


def _copy_to_device(tensor: nq.QuantizedTensor) -> nq.QuantizedTensor:
    data = import_cuda_torch().tensor(tensor.data).cuda()
    return nq.QuantizedTensor(data, tensor.format, tensor.shape, tensor.scale)


def get_copy_count(nbytes: int) -> int:
    """Return how many copies of weights of `nbytes` bytes fill `WORKING_SET_BYTES`, clamped to [4, 400]."""
    return min(max(math.ceil(WORKING_SET_BYTES / nbytes), 4), 400)


@functools.lru_cache(maxsize=1)
def get_prepared_copies(format: str, shape: tuple[int, ...]) -> list[nq.PreparedTensor]:
    """Return enough prepared copies of random weights of shape (..., n, k) to fill `WORKING_SET_BYTES`."""
    rows = _copy_to_device(workloads.get_random_tensor(format, (math.prod(shape[:-1]), shape[-1])))
    tensor = nq.QuantizedTensor(rows.data, format, shape, rows.scale)
    return [nq.prepare(tensor) for _ in range(get_copy_count(tensor.nbytes))]


def schedule_copies(copies: Sequence[Any], m: int) -> list[tuple[int, Any]]:
    """Return (buffer index, weight copy) for each matmul of one graph. The buffer index alternates between 0 and 1.

    A graph holds enough matmuls to amortize its launch latency, and for large `m` no more than that.
    """
    count = len(copies) * math.ceil(32 / len(copies)) if m <= 128 else min(len(copies), 16 if m <= 512 else 4)
    return [(index % 2, copies[index % len(copies)]) for index in range(count)]


@functools.lru_cache(maxsize=1)
def get_double_buffers(shape: tuple[int, int], m: int, dtype: str) -> tuple[Any, Any]:
    """Return two (m, k) inputs and two (m, n) outputs, for alternate use by consecutive matmuls."""
    torch = import_cuda_torch()
    x, out = (torch.randn(2, m, length, device="cuda").to(getattr(torch, dtype)) for length in shape[::-1])
    return x.unbind(), out.unbind()


def measure_async_seconds(
    enqueue: Callable[[], object], synchronize: Callable[[], object], warmup_count: int = 1
) -> float:
    """Return the seconds per call of `enqueue`, as the median of three rounds of at least 5 ms."""

    def measure_round(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            enqueue()
        synchronize()
        return (time.perf_counter() - start_time) / call_count

    measure_round(warmup_count)
    calls_per_round = int(_MIN_ROUND_SECONDS / measure_round(1)) + 1
    return statistics.median(measure_round(calls_per_round) for _ in range(3))


def measure_graph_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Capture `calls` in one CUDA graph, and return its replay time per call."""
    torch = import_cuda_torch()
    torch.cuda.synchronize()
    with torch.cuda.stream(_get_stream()):
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()  # torch.cuda.graph would first collect garbage, which takes far longer than the capture
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        return 1e6 * measure_async_seconds(graph.replay, torch.cuda.synchronize) / len(calls)


def measure_linear_microseconds(
    format: str, shape: tuple[int, int], m: int, dtype: str = "float32", precision: Any = "fast"
) -> float:
    """Return the GPU time of one `nq.linear`. With `dtype` "Q8_1", activations are quantized and results float32."""
    x, out = get_double_buffers(shape, m, "float32" if dtype == "Q8_1" else dtype)
    x = [nq.encode(values, dtype) for values in x] if dtype == "Q8_1" else x
    calls = [
        functools.partial(nq.linear, x[index], weights, precision=precision, out=out[index], stream=_get_stream())
        for index, weights in schedule_copies(get_prepared_copies(format, shape), m)
    ]
    return measure_graph_microseconds(calls)


@functools.cache
def measure_memcpy_bandwidth() -> float:
    """Return the bytes read plus written per microsecond by a device-to-device memcpy."""
    torch = import_cuda_torch()
    source, destination = torch.randn(2, 1 << 28, device="cuda")
    seconds = measure_async_seconds(lambda: destination.copy_(source), torch.cuda.synchronize)
    return 2 * int(source.nbytes) / (1e6 * seconds)


def measure_decode_efficiency(format: str, dtype: str, is_prepared: bool) -> float:
    """Return the memory bandwidth of `nq.decode` as a fraction of the memcpy bandwidth."""
    torch, tensor = import_cuda_torch(), _copy_to_device(workloads.get_random_tensor(format, CODEC_SHAPE))
    operand = nq.prepare(tensor) if is_prepared else tensor
    out = torch.empty(CODEC_SHAPE, device="cuda").to(getattr(torch, dtype))
    microseconds = measure_graph_microseconds([lambda: nq.decode(operand, out=out)] * 4)
    return int(tensor.nbytes + out.nbytes) / microseconds / measure_memcpy_bandwidth()


def measure_q8_1_efficiency(layout: Any, dtype: str) -> float:
    """Return the memory bandwidth of `quantize_q8_1` as a fraction of the memcpy bandwidth."""
    torch = import_cuda_torch()
    x = torch.randn(CODEC_SHAPE, device="cuda").to(getattr(torch, dtype))
    microseconds = measure_graph_microseconds([lambda: nuqcodec_cuda.quantize_q8_1(x, layout)] * 4)
    return (int(x.nbytes) + nq.Format.Q8_1.packed_size(x.numel())) / microseconds / measure_memcpy_bandwidth()


@functools.cache
def _get_student_t_weights() -> Any:
    """Student's t with 8 degrees of freedom has about the tails of trained weights."""
    torch = import_cuda_torch()
    torch.manual_seed(0)
    return (0.02 * torch.distributions.StudentT(torch.tensor(8.0, device="cuda")).sample(CODEC_SHAPE)).bfloat16()


def measure_encode_throughput(format: str, has_importance: bool) -> float:
    """Return the weights per second at which `nq.encode` encodes a bfloat16 tensor on the GPU."""
    weights = _get_student_t_weights()
    importance = np.random.default_rng(0).lognormal(0, 1, CODEC_SHAPE[1]) if has_importance else None
    return int(weights.numel()) / measure_async_seconds(lambda: nq.encode(weights, format, importance), lambda: None)


def measure_host_microseconds(m: int, uses_side_stream: bool, has_out: bool) -> float:
    """Return the host time of one asynchronous `nq.linear` on torch tensors."""
    torch, weights = import_cuda_torch(), nq.prepare(workloads.get_random_tensor("Q4_K", (256, 256)), "cuda")
    x, out = torch.randn(2, m, 256, device="cuda")
    with torch.cuda.stream(_get_stream() if uses_side_stream else None):
        call = functools.partial(nq.linear, x, weights, out=out if has_out else None)
        return 1e6 * min(timeit.repeat(call, torch.cuda.synchronize, number=100, repeat=20)) / 100


_FIRST_CALL_SCRIPT = """
import time, numpy as np, nuqcodec as nq
weights, x = nq.encode(np.ones((4096, 4096)), "Q4_K"), np.ones((64, 4096), np.float32)
start_time = time.perf_counter()
nq.linear(x, nq.prepare(weights, "cuda"))
print(time.perf_counter() - start_time)
"""


def measure_first_call_seconds() -> float:
    """Return the time of `prepare` and `linear` in a new process: CUDA initialization and compiling three kernels."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUQCODEC_CACHE": cache_directory}
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL_SCRIPT], env=environment))
