"""Runs the conformance suite on the built-in backends."""

import functools

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec.testing import BackendSuite
from nuqcodec.testing.samples import sample_normal


@pytest.mark.usefixtures("isa")
class TestCpu(BackendSuite):
    backend = "cpu"


@pytest.mark.skipif(not nq.backends()["cuda"].available, reason=nq.backends()["cuda"].detail)
class TestCuda(BackendSuite):
    backend = "cuda"


@pytest.mark.large
@pytest.mark.parametrize("format", ["Q8_0", "Q4_K", "NUQ"])
def test_codec_handles_element_count_above_int32_max(backend, format):
    if codec.get_isa() == "portable":
        pytest.skip("takes minutes with the portable kernels, and the index arithmetic is the same for every ISA")
    encode, decode = (functools.partial(function, backend=backend) for function in (nq.encode, nq.decode))
    values = np.zeros((65537, 32768), np.float16)
    values[-1] = sample_normal(32768)
    tensor = encode(values, format, effort="fast")
    expected = nq.decode(encode(values[-1], format, effort="fast"))
    np.testing.assert_array_equal(decode(tensor, rows=[-1, 0]), [expected, 0 * expected])
    np.testing.assert_array_equal(decode(tensor, rows=slice(65536, None))[0], expected)
    np.testing.assert_array_equal(decode(tensor, np.float16, out=values)[-1], expected.astype(np.float16))
