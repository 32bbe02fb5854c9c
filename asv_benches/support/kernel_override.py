"""Overrides the CUDA backend's kernel selection, for tuning and tests. asv suites must not use this internal API."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING
from unittest import mock

if TYPE_CHECKING:
    from nuqcodec_cuda.matmul.kernel_selection import KernelConfig


@contextlib.contextmanager
def force_kernel_config(config: "KernelConfig") -> Iterator[None]:
    """Make every CUDA matmul within the `with` block use `config`. Cached launch plans are cleared before and after."""
    from nuqcodec_cuda.matmul import dispatch, indexed_selection, kernel_selection

    dispatch.clear_plan_caches()
    with (
        mock.patch.object(kernel_selection, "select_kernel", lambda problem: config),
        mock.patch.object(indexed_selection, "select_kernel", lambda problem: config),
    ):
        yield
    dispatch.clear_plan_caches()
