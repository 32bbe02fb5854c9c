"""Benchmarks encoding and decoding on the CPU. Large inputs use one thread unless the thread count is a parameter."""

from typing import ClassVar

import numpy as np

import nuqcodec as nq
from asv_benches.baselines import ggml_api, ggml_codec
from asv_benches.support import workloads
from nuqcodec.backend import Effort


class Encode:
    """The time and weighted error of `nq.encode` on pretrained weights."""

    params: ClassVar = [workloads.FORMATS, ["fast", "default", "best"], [False, True]]
    param_names: ClassVar = ["format", "effort", "importance"]

    def setup(self, format: str, effort: Effort, has_importance: bool) -> None:
        nq.set_num_threads(1)
        self.weights = workloads.load_pretrained_weights(300)
        self.importance = workloads.make_importance() if has_importance else None
        self.tensor = nq.encode(self.weights, format, self.importance, effort)

    def time_encode(self, format: str, effort: Effort, has_importance: bool) -> None:
        nq.encode(self.weights, format, self.importance, effort)

    def track_error(self, format: str, effort: Effort, has_importance: bool) -> float:
        signal_power = workloads.compute_weighted_error(self.weights, np.zeros_like(self.weights), self.importance)
        return workloads.compute_weighted_error(self.weights, nq.decode(self.tensor), self.importance) / signal_power


class Factor:
    """The factorization of a Hessian for GPTQ."""

    def setup(self) -> None:
        self.x = workloads.make_correlated_activations()
        self.gram = self.x.T @ self.x

    def time_hessian(self) -> None:
        nq.Hessian(self.gram, len(self.x))


class GgmlEncode:
    """The baseline for `Encode`: ggml on the same weights."""

    params: ClassVar = [list(ggml_api.TYPE_IDS), [False, True]]
    param_names: ClassVar = ["format", "importance"]

    def setup(self, format: str, has_importance: bool) -> None:
        if not ggml_api.is_available():
            raise NotImplementedError("GGML_LIB_DIR is not set")
        self.weights = workloads.load_pretrained_weights(300)
        self.importance = workloads.make_importance() if has_importance else None

    def time_encode(self, format: str, has_importance: bool) -> None:
        ggml_codec.encode_weights(self.weights, format, self.importance)


class Inputs:
    """`nq.encode` by the input's dtype or memory layout, and by thread count."""

    params: ClassVar = [["float32", "bfloat16", "float16", "float64", ">f4", "transposed"], [1, 2]]
    param_names: ClassVar = ["kind", "threads"]

    def setup(self, input_kind: str, thread_count: int) -> None:
        nq.set_num_threads(thread_count)
        weights = workloads.load_pretrained_weights(4096)
        self.weights = weights.T if input_kind == "transposed" else weights.astype(input_kind)

    def time_encode(self, input_kind: str, thread_count: int) -> None:
        nq.encode(self.weights, "Q4_K")


class Decode:
    """`nq.decode` of a whole tensor into `out`, and of 512 random rows."""

    params: ClassVar = [workloads.FORMATS, ["float32", "float16", "bfloat16"]]
    param_names: ClassVar = ["format", "dtype"]

    def setup(self, format: str, dtype: str) -> None:
        self.tensor = nq.encode(workloads.load_pretrained_weights(16384), format, effort="fast")
        self.out = np.ones(self.tensor.shape, dtype)
        self.row_indices = np.random.default_rng(0).integers(0, 16384, 512)
        nq.set_num_threads(1)

    def time_whole(self, format: str, dtype: str) -> None:
        nq.decode(self.tensor, out=self.out)

    def time_rows(self, format: str, dtype: str) -> None:
        nq.decode(self.tensor, dtype, self.row_indices)


class OneBlock:
    """The overhead per call, measured on a single block."""

    params: ClassVar = [workloads.FORMATS]
    param_names: ClassVar = ["format"]

    def setup(self, format: str) -> None:
        self.block = workloads.load_pretrained_weights(1)[0, : workloads.BLOCK_SIZES[format]]
        self.tensor = nq.encode(self.block, format)

    def time_encode(self, format: str) -> None:
        nq.encode(self.block, format)

    def time_decode(self, format: str) -> None:
        nq.decode(self.tensor)


class Cluster:
    """One-dimensional k-means by the number of values."""

    params: ClassVar = [[256, 100_000]]
    param_names: ClassVar = ["values"]

    def setup(self, value_count: int) -> None:
        self.values = np.random.default_rng(0).normal(size=value_count)

    def time_cluster(self, value_count: int) -> None:
        nq.nuq.cluster(self.values)


class NuqStream:
    """Encoding and decoding at an offset within a flat NUQ buffer."""

    def setup(self) -> None:
        nq.set_num_threads(1)
        self.values = np.clip(workloads.load_pretrained_weights(64), -1.875, 1.875)
        self.buffer = np.zeros(nq.Format.NUQ.packed_size(self.values.size + 256), np.uint8)

    def time_encode_into(self) -> None:
        nq.nuq.encode_into(self.buffer, self.values, 256)

    def time_decode_range(self) -> None:
        nq.nuq.decode_range(self.buffer, 33, self.values.size)
