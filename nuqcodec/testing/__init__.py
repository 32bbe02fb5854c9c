"""The conformance suite for backends. It runs under pytest and requires the `testing` extra.

Example:
    class TestMine(nuqcodec.testing.BackendSuite):
        backend = "mine"
"""

import pkgutil

import pytest

# pytest rewrites assertions only in test files and in modules that are registered before they are imported.
pytest.register_assert_rewrite(*(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")))

from nuqcodec.testing.suite import BackendSuite  # noqa: E402

__all__ = ["BackendSuite"]
