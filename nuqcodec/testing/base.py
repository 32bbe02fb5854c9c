"""The base class of the conformance checks, and their Hypothesis settings."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest
from hypothesis import HealthCheck, settings

import nuqcodec as nq
from nuqcodec.backend import Operation
from nuqcodec.backend.registry import load_backend

HYPOTHESIS_SETTINGS = settings(
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.differing_executors, HealthCheck.too_slow],
)
"""Generates the same examples in every run, without time limits or an example database."""


class ChecksBase:
    """Calls the public API on the backend under test, and skips the test if that call is unsupported.

    The `run_*` methods take the arguments of the nuqcodec function of the same name, except `backend`.

    Attributes:
        backend: The name of the backend's entry point.
    """

    backend: str

    @pytest.fixture(autouse=True)
    def _restore_thread_count(self) -> Iterator[None]:
        thread_count = nq.get_num_threads()
        yield
        nq.set_num_threads(thread_count)

    def skip_if_unsupported(self, operation: Operation, format: str) -> None:
        """Skip the current test unless the backend supports `operation` for `format`."""
        if not load_backend(self.backend).supports(operation, nq.Format(format)):
            pytest.skip(f"backend {self.backend!r} does not support operation {operation!r} for this format")

    def run_encode(self, weights: Any, format: str, *args: Any, **kwargs: Any) -> nq.QuantizedTensor:
        """Call `nq.encode`. With a `hessian` keyword, it requires the operation "feedback" (GPTQ)."""
        self.skip_if_unsupported("feedback" if "hessian" in kwargs else "encode", format)
        return partial(nq.encode, backend=self.backend)(weights, format, *args, **kwargs)

    def run_decode(self, tensor: nq.QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
        """Call `nq.decode`."""
        self.skip_if_unsupported("decode", tensor.format)
        return partial(nq.decode, backend=self.backend)(tensor, *args, **kwargs)

    def run_prepare(self, tensor: nq.QuantizedTensor) -> nq.PreparedTensor:
        """Call `nq.prepare`, which is part of the operation "linear"."""
        self.skip_if_unsupported("linear", tensor.format)
        return nq.prepare(tensor, self.backend)

    def run_linear(self, x: Any, weights: nq.QuantizedTensor | nq.PreparedTensor, *args: Any, **kwargs: Any) -> Any:
        """Call `nq.linear`."""
        self.skip_if_unsupported("linear", weights.format)
        return partial(nq.linear, backend=self.backend)(x, weights, *args, **kwargs)

    def run_indexed_linear(
        self, x: Any, weights: nq.QuantizedTensor | nq.PreparedTensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Call `nq.indexed_linear`."""
        self.skip_if_unsupported("indexed_linear", weights.format)
        return partial(nq.indexed_linear, backend=self.backend)(x, weights, *args, **kwargs)
