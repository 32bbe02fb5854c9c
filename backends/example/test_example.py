"""Runs the conformance suite on the example backend."""

import nuqcodec.testing


class TestExample(nuqcodec.testing.BackendSuite):
    backend = "example"
