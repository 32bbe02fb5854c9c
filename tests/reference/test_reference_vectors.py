"""Compares the built-in backends with stored results of ggml and gemma.cpp."""

import numpy as np
import pytest

import ggml_errors
import nuqcodec as nq
from nuqcodec.testing.check_decoding import assert_same_bits
from nuqcodec.testing.matmul_reference import decode_to_float64
from nuqcodec.testing.oracles import SFP_TABLE, compute_squared_error
from nuqcodec.testing.samples import GGML_WEIGHT_FORMATS
from reference_data import GEMMA_VECTORS, NUQ_CASES


def compute_nuq_error(values, backend):
    return compute_squared_error(values, decode_to_float64(nq.encode(values, "NUQ", backend=backend)))


def test_reference_sfp_table_matches_gemma():
    assert_same_bits(SFP_TABLE, GEMMA_VECTORS["sfp/decode_table"])


def test_sfp_rounds_gemma_inputs_to_nearest(backend):
    values = GEMMA_VECTORS["sfp/f32_input"]
    values = values[abs(values) <= 1.875].astype(np.float64)
    errors = abs(decode_to_float64(nq.encode(values, "SFP", backend=backend, scale=1)) - values)
    np.testing.assert_array_equal(errors, abs(values[:, None] - SFP_TABLE).min(1))


@pytest.mark.parametrize("case", NUQ_CASES)
def test_nuq_decode_matches_gemma(backend, case):
    expected = GEMMA_VECTORS[f"nuq/{case}/decoded"]
    tensor = nq.QuantizedTensor(GEMMA_VECTORS[f"nuq/{case}/bytes"], "NUQ", expected.shape)
    assert_same_bits(nq.decode(tensor, backend=backend), expected)


@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_weighted_error_does_not_exceed_stored_ggml_error(backend, format):
    assert not ggml_errors.find_higher_errors(ggml_errors.load_errors(format), format, backend)


@pytest.mark.parametrize("case", NUQ_CASES)
def test_nuq_error_does_not_exceed_gemma(backend, case):
    values = GEMMA_VECTORS[f"nuq/{case}/input"]
    assert compute_nuq_error(values, backend) <= compute_squared_error(values, GEMMA_VECTORS[f"nuq/{case}/decoded"])


def test_nuq_error_does_not_exceed_gemma_with_tensor_scale(backend):
    values = GEMMA_VECTORS["nuq/scaled/unscaled"]
    gemma_values = GEMMA_VECTORS["nuq/scaled/decoded"] * GEMMA_VECTORS["nuq/scaled/scale"]
    assert compute_nuq_error(values, backend) <= compute_squared_error(values, gemma_values)
