"""Benchmarks each operation on each installed backend, with inputs and outputs in host memory."""

from importlib.metadata import entry_points
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import nuqcodec as nq
from asv_benches.support import workloads

# The backends are listed without being loaded: asv forks after this import, and a CUDA context is invalid after a fork.
BACKENDS = sorted(entry_points(group="nuqcodec.backends").names)
FORMATS = ["Q2_K", "Q4_K", "Q6_K", "Q4_0", "Q8_0", "IQ4_XS", "NUQ", "SFP"]
_ROW_COUNT, _BATCH_SIZE = 2048, 16


class _OperationBenchmark:
    """Measures the time, peak memory and error of one operation, or skips it if the backend does not support it.

    asv ignores a class whose name starts with an underscore, but collects its subclasses.
    """

    params: ClassVar = [BACKENDS, FORMATS]
    param_names: ClassVar = ["backend", "format"]

    def setup(self, backend: str, format: str) -> None:
        self.weights = workloads.load_pretrained_weights(_ROW_COUNT)
        self.tensor = nq.encode(self.weights, format, effort="fast")
        try:
            self.create_inputs(backend)
            self.run_operation(backend, format)
        except nq.BackendError as error:
            raise NotImplementedError(error) from None

    def create_inputs(self, backend: str) -> None:
        """Create any inputs other than `weights` and `tensor`."""

    def run_operation(self, backend: str, format: str) -> Any:
        """Run the measured operation once, and return its result."""
        raise NotImplementedError

    def compute_error(self, result: Any) -> float:
        """Return the relative RMS error of a result of `run_operation`."""
        raise NotImplementedError

    def time_call(self, backend: str, format: str) -> None:
        self.run_operation(backend, format)

    def peakmem_call(self, backend: str, format: str) -> None:
        self.run_operation(backend, format)

    def track_error(self, backend: str, format: str) -> float:
        return self.compute_error(self.run_operation(backend, format))


class Encode(_OperationBenchmark):
    """`nq.encode` at the default effort."""

    def run_operation(self, backend: str, format: str) -> nq.QuantizedTensor:
        return nq.encode(self.weights, format, backend=backend)

    def compute_error(self, result: nq.QuantizedTensor) -> float:
        return workloads.compute_relative_error(nq.decode(result), self.weights)


class Feedback(_OperationBenchmark):
    """`nq.encode` with GPTQ. The error is that of the layer's output."""

    def create_inputs(self, backend: str) -> None:
        self.x = workloads.make_correlated_activations()
        self.hessian = nq.Hessian(self.x.T @ self.x, len(self.x))

    def run_operation(self, backend: str, format: str) -> nq.QuantizedTensor:
        return nq.encode(self.weights, format, backend=backend, hessian=self.hessian)

    def compute_error(self, result: nq.QuantizedTensor) -> float:
        return workloads.compute_relative_error(self.x @ nq.decode(result).T, self.x @ self.weights.T)


class Decode(_OperationBenchmark):
    """`nq.decode` to float32."""

    def run_operation(self, backend: str, format: str) -> Any:
        return nq.decode(self.tensor, backend=backend)

    def compute_error(self, result: NDArray[np.float32]) -> float:
        return workloads.compute_relative_error(result, self.weights)


class Prepare(_OperationBenchmark):
    """`nq.prepare`."""

    def run_operation(self, backend: str, format: str) -> nq.PreparedTensor:
        return nq.prepare(self.tensor, backend)

    def compute_error(self, result: nq.PreparedTensor) -> float:
        return workloads.compute_relative_error(nq.decode(nq.unprepare(result)), self.weights)


class Linear(_OperationBenchmark):
    """`nq.linear` on prepared weights. The error excludes the weights' quantization error."""

    def create_inputs(self, backend: str) -> None:
        self.prepared = nq.prepare(self.tensor, backend)
        self.x = workloads.make_activations(_BATCH_SIZE, workloads.COLUMN_COUNT)

    def run_operation(self, backend: str, format: str) -> Any:
        return nq.linear(self.x, self.prepared)

    def compute_error(self, result: NDArray[np.float32]) -> float:
        return workloads.compute_relative_error(result, self.x.astype(np.float64) @ nq.decode(self.tensor).T)
