"""Benchmarks the CUDA backend. They are skipped without a GPU or without a CUDA build of torch."""

from typing import ClassVar

from asv_benches.baselines import ggml_api, gpu_matmul
from asv_benches.support import gpu_experts, gpu_workloads
from asv_benches.support.workloads import WEIGHT_FORMATS

SHAPES = list(gpu_workloads.MAIN_SHAPES)
BATCH_SIZES = [1, 4, 8, 16, 64, 512, 4096]


class _GpuBenchmark:
    def setup(self, *_: object) -> None:
        gpu_workloads.import_cuda_torch()


class Products(_GpuBenchmark):
    """`nq.linear` with float32 activations."""

    params: ClassVar = [WEIGHT_FORMATS, SHAPES, BATCH_SIZES]
    param_names: ClassVar = ["format", "shape", "batch"]
    unit = "microseconds"

    def track_linear(self, format: str, shape: tuple[int, int], m: int) -> float:
        return gpu_workloads.measure_linear_microseconds(format, shape, m)


class GgmlProducts(_GpuBenchmark):
    """The baseline for `Products`: ggml on the same weights."""

    params: ClassVar = [list(ggml_api.TYPE_IDS), SHAPES, BATCH_SIZES]
    param_names: ClassVar = ["format", "shape", "batch"]
    unit = "microseconds"

    def setup(self, *_: object) -> None:
        super().setup()
        if not ggml_api.is_available():
            raise NotImplementedError("GGML_LIB_DIR is not set")

    def track_linear(self, format: str, shape: tuple[int, int], m: int) -> float:
        return gpu_matmul.measure_ggml_microseconds(format, shape, (m,))[0]


class Experts(_GpuBenchmark):
    """`nq.indexed_linear` with bfloat16 activations."""

    params: ClassVar = [["Q4_K", "Q6_K"], list(gpu_experts.EXPERT_SHAPES), [1, 8, 64, 512, 4096]]
    param_names: ClassVar = ["format", "shape", "tokens"]
    unit = "microseconds"

    def track_indexed_linear(self, format: str, shape_name: str, token_count: int) -> float:
        shape = gpu_experts.EXPERT_SHAPES[shape_name]
        return gpu_experts.measure_indexed_linear_microseconds(format, shape, token_count, "bfloat16")


class OtherProducts(_GpuBenchmark):
    """`nq.linear` on further shapes, with bfloat16 or Q8_1 activations or with exact precision."""

    params: ClassVar = [["Q4_K", "NUQ"], [SHAPES[1], *gpu_workloads.OTHER_SHAPES], [1, 2, 3, 24, 128]]
    param_names: ClassVar = ["format", "shape", "batch"]
    unit = "microseconds"

    def track_bfloat16(self, format: str, shape: tuple[int, int], m: int) -> float:
        return gpu_workloads.measure_linear_microseconds(format, shape, m, "bfloat16")

    def track_q8_1(self, format: str, shape: tuple[int, int], m: int) -> float:
        return gpu_workloads.measure_linear_microseconds(format, shape, m, "Q8_1")

    def track_exact(self, format: str, shape: tuple[int, int], m: int) -> float:
        return gpu_workloads.measure_linear_microseconds(format, shape, m, precision="exact")


class Encode(_GpuBenchmark):
    """`nq.encode` of bfloat16 weights in device memory."""

    params: ClassVar = [WEIGHT_FORMATS, [False, True]]
    param_names: ClassVar = ["format", "importance"]
    unit = "nanoseconds per weight"

    def track_encode(self, format: str, has_importance: bool) -> float:
        return 1e9 / gpu_workloads.measure_encode_throughput(format, has_importance)


class Decode(_GpuBenchmark):
    """`nq.decode`, relative to a memcpy with the same memory traffic."""

    params: ClassVar = [WEIGHT_FORMATS, ["float32", "bfloat16"], [False, True]]
    param_names: ClassVar = ["format", "dtype", "prepared"]
    unit = "time relative to memcpy"

    def track_decode(self, format: str, dtype: str, is_prepared: bool) -> float:
        return 1 / gpu_workloads.measure_decode_efficiency(format, dtype, is_prepared)


class Activations(_GpuBenchmark):
    """`quantize_q8_1`, relative to a memcpy with the same memory traffic."""

    params: ClassVar = [["mmq", "rows"], ["float32", "bfloat16"]]
    param_names: ClassVar = ["layout", "dtype"]
    unit = "time relative to memcpy"

    def track_quantize_q8_1(self, layout: str, dtype: str) -> float:
        return 1 / gpu_workloads.measure_q8_1_efficiency(layout, dtype)


class HostTime(_GpuBenchmark):
    """The host's overhead for one asynchronous `nq.linear`."""

    params: ClassVar = [[1, 64], [False, True], [True, False]]
    param_names: ClassVar = ["batch", "side_stream", "has_out"]
    unit = "microseconds"

    def track_linear(self, m: int, uses_side_stream: bool, has_out: bool) -> float:
        return gpu_workloads.measure_host_microseconds(m, uses_side_stream, has_out)


class FirstCall(_GpuBenchmark):
    """The latency of the first `nq.linear` in a process, with an empty kernel cache."""

    unit = "seconds"

    def track_linear(self) -> float:
        return gpu_workloads.measure_first_call_seconds()
