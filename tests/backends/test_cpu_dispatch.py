"""Tests which kernels the CPU backend selects, and which operations it reports as supported."""

import platform
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec_cpu import CpuBackend, _matmul

CPUINFO = Path("/proc/cpuinfo")


@pytest.mark.skipif(platform.machine() != "x86_64" or not CPUINFO.exists(), reason="requires Linux on x86-64")
def test_kernels_match_cpuinfo_flags(isa):
    flags = set(CPUINFO.read_text().split())
    has_avx2 = {"avx2", "fma", "f16c"} <= flags
    has_avx512 = has_avx2 and {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags
    assert codec.get_supported_isas() == ("avx512",) * has_avx512 + ("avx2",) * has_avx2 + ("portable",)
    expected_matmul_isa = "avx2" if isa == "avx512" and "avx512_vnni" not in flags else isa
    assert _matmul.get_kernel_isa() == expected_matmul_isa
    description = CpuBackend().describe()
    assert description.startswith(f"{isa} kernels")
    assert expected_matmul_isa in description


@pytest.mark.usefixtures("isa")
def test_supports_reports_missing_kernels():
    unsupported = {
        (operation, format)
        for operation in ("encode", "feedback", "decode", "linear")
        for format in nq.formats()
        if not CpuBackend().supports(operation, format)
    }
    assert unsupported == {("feedback", "Q8_1"), ("feedback", "Q8_K")}
    assert not CpuBackend().supports("transpose", nq.Format.Q4_K)


@pytest.mark.usefixtures("isa")
def test_missing_gptq_kernel_raises_backend_error():
    targets = np.ones((1, 32), np.float32)
    packed, order = nq.encode(targets, "Q8_1").data.copy(), np.arange(32, dtype=np.uint8)
    with pytest.raises(nq.BackendError, match="no GPTQ kernel for Q8_1"):
        codec.apply_gptq(packed, nq.Format.Q8_1, 0, 32, targets, order, np.eye(32, dtype=np.float32))
