"""Combines all conformance checks in one test class."""

from typing import cast

import nuqcodec as nq
from nuqcodec.backend import Operation
from nuqcodec.backend.registry import load_backend
from nuqcodec.testing.check_decoding import DecodingChecks
from nuqcodec.testing.check_determinism import DeterminismChecks
from nuqcodec.testing.check_edge_cases import EdgeCaseChecks
from nuqcodec.testing.check_encoding import EncodingChecks
from nuqcodec.testing.check_gptq import GptqChecks
from nuqcodec.testing.check_indexed_linear import IndexedLinearChecks
from nuqcodec.testing.check_linear import LinearChecks


class BackendSuite(
    DecodingChecks, EncodingChecks, DeterminismChecks, EdgeCaseChecks, GptqChecks, LinearChecks, IndexedLinearChecks
):
    """The conformance tests for one backend.

    Subclass it under a name that pytest collects, and set `backend`. A test is skipped if the backend's `supports`
    returns False for its operation and format. The suite fails if the backend is unavailable.

    Attributes:
        backend: The name of the backend's entry point in the group `nuqcodec.backends`.
    """

    def test_backend_is_available_and_supports_an_operation(self) -> None:
        status = nq.backends()[self.backend]
        assert status.available, status.detail
        assert status.detail and status.offers

    def test_unknown_operation_is_not_supported(self) -> None:
        """New operations do not change the protocol version, so `supports` must return False for unknown ones."""
        backend = load_backend(self.backend)
        assert not any(backend.supports(cast(Operation, "future_operation"), format) for format in nq.Format)
