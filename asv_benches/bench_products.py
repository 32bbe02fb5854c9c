"""Benchmarks matmul on the CPU, on one thread unless the thread count is a parameter.

The parameter "batch" is m, the number of activation rows. For m <= 8 the weights are read from DRAM, not from cache.
"""

from typing import ClassVar

import numpy as np

import nuqcodec as nq
from asv_benches.baselines import ggml_api
from asv_benches.baselines.ggml_matmul import GgmlMatmul
from asv_benches.support import workloads


class Square:
    """`nq.linear` on 4096 x 4096 weights."""

    params: ClassVar = [workloads.WEIGHT_FORMATS, [1, 8, 32, 512], [True, False]]
    param_names: ClassVar = ["format", "batch", "prepared"]

    def setup(self, format: str, m: int, is_prepared: bool) -> None:
        self.run_linear = workloads.make_linear_call(workloads.get_random_tensor(format, (4096, 4096)), m, is_prepared)
        nq.set_num_threads(1)

    def time_linear(self, format: str, m: int, is_prepared: bool) -> None:
        self.run_linear()


class GgmlSquare:
    """The baseline for `Square`: ggml on the same weights."""

    params: ClassVar = [list(ggml_api.TYPE_IDS), [1, 8, 32, 512], [True, False]]
    param_names: ClassVar = ["format", "batch", "repacked"]

    def setup(self, format: str, m: int, is_repacked: bool) -> None:
        if not ggml_api.is_available():
            raise NotImplementedError("GGML_LIB_DIR is not set")
        weights, x = workloads.get_random_tensor(format, (4096, 4096)), workloads.make_activations(m, 4096)
        self.matmul = GgmlMatmul(x, weights, is_repacked, workloads.get_copy_count(weights, m))
        if not self.matmul.is_supported:
            raise NotImplementedError(f"ggml cannot repack {format}")

    def teardown(self, format: str, m: int, is_repacked: bool) -> None:
        if hasattr(self, "matmul"):
            self.matmul.close()

    def time_linear(self, format: str, m: int, is_repacked: bool) -> None:
        self.matmul.run_next()


class Shapes:
    """`nq.linear` on prepared weights, by shape and thread count."""

    params: ClassVar = [
        ["Q4_K", "Q8_0", "NUQ"],
        [(64, 256), (576, 1536), (8192, 2048), (49152, 2048)],
        [2, 3, 17, 100],
        [1, 2],
    ]
    param_names: ClassVar = ["format", "shape", "batch", "threads"]

    def setup(self, format: str, shape: tuple[int, int], m: int, thread_count: int) -> None:
        self.run_linear = workloads.make_linear_call(workloads.get_random_tensor(format, shape), m, is_prepared=True)
        nq.set_num_threads(thread_count)

    def time_linear(self, format: str, shape: tuple[int, int], m: int, thread_count: int) -> None:
        self.run_linear()


class Experts:
    """`nq.indexed_linear` on prepared weights, which are read from DRAM at any number of tokens."""

    params: ClassVar = [["Q4_K", "Q6_K"], list(workloads.EXPERT_SHAPES), [1, 8, 512], [1, 2]]
    param_names: ClassVar = ["format", "shape", "tokens", "threads"]

    def setup(self, format: str, shape_name: str, token_count: int, thread_count: int) -> None:
        if not hasattr(nq, "indexed_linear"):
            raise NotImplementedError("this commit has no indexed_linear")
        workload = workloads.ExpertWorkload(format, workloads.EXPERT_SHAPES[shape_name], token_count)
        self.run_indexed_linear = workload.make_call()
        nq.set_num_threads(thread_count)

    def time_indexed_linear(self, format: str, shape_name: str, token_count: int, thread_count: int) -> None:
        self.run_indexed_linear()


class Formats:
    """For each format: the time of `nq.prepare` and of exact precision, and the error of the default precision."""

    params: ClassVar = [workloads.WEIGHT_FORMATS]
    param_names: ClassVar = ["format"]

    def setup(self, format: str) -> None:
        nq.set_num_threads(1)
        self.weights, self.x = workloads.get_random_tensor(format, (1024, 4096)), workloads.make_activations(32, 4096)

    def time_prepare(self, format: str) -> None:
        nq.prepare(self.weights)

    def time_exact(self, format: str) -> None:
        nq.linear(self.x, self.weights, precision="exact")

    def track_error(self, format: str) -> float:
        expected = self.x.astype(np.float64) @ nq.decode(self.weights).T
        return workloads.compute_relative_error(nq.linear(self.x, self.weights), expected)
