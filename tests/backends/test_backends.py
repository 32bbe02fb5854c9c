"""Tests the discovery, validation and selection of backend plugins."""

import ctypes
import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec.testing.samples import sample_normal
from processes import run_command, run_python

PLUGIN_SOURCE = """
import numpy, nuqcodec_cpu

class DecodeOnly(nuqcodec_cpu.CpuBackend):
    def supports(self, operation, format):
        return operation == "decode"
    def decode(self, tensor, rows, out, stream):
        out[...] = 42

class NewerProtocol(DecodeOnly):
    protocol_version = 99

class UnknownMemory(DecodeOnly):
    memory = "gpu"

class MissingMethods:
    protocol_version, memory = 1, "host"
    def supports(self, operation, format):
        return True

def raise_driver_error():
    raise RuntimeError("install the driver")

def raise_system_exit():
    raise SystemExit

class OneFormat(nuqcodec_cpu.CpuBackend):
    def supports(self, operation, format):
        return format == "Q5_0" and super().supports(operation, format)

class AcceptsAnyOperation(OneFormat):
    def supports(self, operation, format):
        return format == "Q5_0"

class RoundsDecodedValues(OneFormat):
    def decode(self, tensor, rows, out, stream):
        super().decode(tensor, rows, out, stream)
        out[...] = out.astype("float16")

class IgnoresImportance(OneFormat):
    def encode(self, weights, format, importance, *rest):
        return super().encode(weights, format, None, *rest)

class ReplacesNan(OneFormat):
    def encode(self, weights, *rest):
        return super().encode(numpy.nan_to_num(weights), *rest)

class IgnoresBias(OneFormat):
    def linear(self, x, weights, bias, *rest):
        super().linear(x, weights, None, *rest)

class UsesOnlyHessianDiagonal(OneFormat):
    def encode_with_feedback(self, weights, format, hessians, *rest):
        return self.encode(weights, format, hessians[0].importance[None], *rest)
"""


@pytest.fixture
def plugin_installer(tmp_path, install_entry_points):
    """A function that registers names from PLUGIN_SOURCE as the entry points of a distribution."""
    (tmp_path / "sample_plugin.py").write_text(PLUGIN_SOURCE)
    return functools.partial(install_entry_points, "sample_plugin")


def test_plugin_runs_only_when_named_and_for_supported_operations(plugin_installer):
    plugin_installer("sample", sample="DecodeOnly")
    tensor = nq.encode(np.zeros(32), "Q8_0")
    assert (nq.decode(tensor, backend="sample") == 42).all()
    assert not nq.decode(tensor).any()
    assert nq.backends()["sample"].offers == {"decode": nq.formats()}
    with pytest.raises(nq.BackendError, match="'sample' cannot encode Q8_0"):
        nq.encode(sample_normal(32), "Q8_0", backend="sample")


def test_invalid_plugins_are_reported_without_affecting_others(plugin_installer, command):
    plugin_installer(
        "first",
        broken="raise_driver_error",
        future="NewerProtocol",
        absent="missing",
        misspelled="UnknownMemory",
        gpu="UnknownMemory",
        duplicate="DecodeOnly",
        cpu="DecodeOnly",
    )
    plugin_installer("second", duplicate="DecodeOnly", incomplete="MissingMethods", exiting="raise_system_exit")
    statuses, output = nq.backends(), command("backends")
    for name, reason in {
        "broken": "the driver",
        "future": "protocol 99",
        "absent": "missing",
        "misspelled": "has memory='gpu', expected 'host', 'cuda' or its own name",
        "gpu": "has no method download",
        "duplicate": "several packages register the backend 'duplicate': first, second",
        "incomplete": "has no method encode",
        "exiting": "SystemExit",
        "cpu (first)": "is reserved",
    }.items():
        assert not statuses[name].available and reason in statuses[name].detail
        assert f"{name}: unavailable: {statuses[name].detail}" in output
        with pytest.raises(nq.BackendError, match=reason):
            nq.encode(sample_normal(32), "Q8_0", backend=name)
    assert not nq.decode(nq.encode(np.zeros(32), "Q8_0")).any()


def test_conformance_suite_fails_faulty_backends_and_passes_correct_one(plugin_installer, tmp_path):
    expected_failures = {
        "RoundsDecodedValues": "test_decode_random_blocks_matches_reference",
        "IgnoresImportance": "test_encode_matches_portable_kernels",
        "ReplacesNan": "test_encode_reports_first_non_finite_weight",
        "IgnoresBias": "test_linear_adds_bias_for_any_dtype_and_rank",
        "UsesOnlyHessianDiagonal": "test_gptq_reduces_held_out_error",
        "AcceptsAnyOperation": "test_unknown_operation_is_not_supported",
        "raise_driver_error": "test_backend_is_available_and_supports_an_operation",
    }
    names = [*expected_failures, "OneFormat"]
    plugin_installer("sample", **{name: name for name in names})
    suites = (f"class Test{name}(nuqcodec.testing.BackendSuite): backend = {name!r}" for name in names)
    (tmp_path / "test_plugin.py").write_text("\n".join(["import nuqcodec.testing", *suites]))
    formatless_tests = " or ".join([expected_failures["AcceptsAnyOperation"], expected_failures["raise_driver_error"]])
    selection = f"(Q5_0 or {formatless_tests}) and ({' or '.join(expected_failures.values())})"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-k", selection]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    failed = set(re.findall(r"^FAILED test_plugin.py::Test(\w+)::(\w+)", output, re.MULTILINE))
    assert failed >= expected_failures.items() and "OneFormat" not in dict(failed)


def test_documented_c_example_compiles_and_matches_decode(tmp_path):
    markdown = (Path(__file__).parents[2] / "docs/backends.md").read_text()
    (tmp_path / "mine.c").write_text(re.search(r"```c\n(.*?)```", markdown, re.DOTALL)[1])
    run_command(
        ["cc", "-shared", "-fPIC", "-ffp-contract=off", f"-I{nq.get_include()}", "mine.c", "-o", "mine.so"], tmp_path
    )
    packed, values = nq.encode(sample_normal(256), "Q4_K"), np.empty(256, np.float32)
    ctypes.CDLL(str(tmp_path / "mine.so")).decode_q4_k_block(packed.data.ctypes, values.ctypes)
    np.testing.assert_array_equal(values, nq.decode(packed))


def test_unknown_backend_error_lists_installed_backends():
    with pytest.raises(nq.BackendError, match=r"'nowhere' is installed; installed backends: .*cpu"):
        nq.encode(sample_normal(32), "Q8_0", backend="nowhere")


@pytest.mark.parametrize("max_isa", ["", "portable", "AVX2", "avx512", "neon"])
def test_nuqcodec_isa_variable_limits_kernels(max_isa):
    supported = codec.get_supported_isas()
    expected = max_isa.lower() if max_isa.lower() in supported else "portable"
    if not max_isa or (max_isa == "avx512" and "avx2" in supported):
        expected = supported[0]
    assert run_python("import nuqcodec; print(nuqcodec.backends()['cpu'].detail)", NUQCODEC_ISA=max_isa).startswith(
        expected
    )
