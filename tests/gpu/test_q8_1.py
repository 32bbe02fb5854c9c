"""`nuqcodec_cuda.quantize_q8_1` against a NumPy reference."""

import ml_dtypes
import numpy as np
import pytest

import nuqcodec_cuda
from nuqcodec.testing.samples import make_rng


def compute_expected_blocks(x, padded_columns):
    """Return the scale, the sum and the codes of each block of 32 values."""
    runs = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (0, padded_columns - x.shape[-1])]).reshape(
        *x.shape[:2], -1, 32
    )
    scales = abs(runs).max(-1, keepdims=True) / np.float32(127)
    quotients = np.divide(runs, scales, out=np.zeros_like(runs), where=scales > 0).astype(np.float64)
    return scales[..., 0], runs.sum(-1, np.float64), np.trunc(quotients + np.copysign(0.5, quotients)).astype(np.int8)


def make_activations(columns, dtype):
    x = make_rng().standard_normal((2, 37, columns)) * make_rng().lognormal(0, 2, (2, 37, 1))
    x[0, 0], x[0, 1, :32] = 0, np.append(np.arange(31) - 15.5, 127)
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("columns", "padded_columns"), [(256, None), (99, None), (96, 512)])
@pytest.mark.parametrize("sums", [True, False])
@pytest.mark.parametrize("layout", ["rows", "mmq"])
def test_quantize_q8_1_matches_reference(layout, sums, columns, padded_columns, dtype):
    x = make_activations(columns, dtype)
    packed = nuqcodec_cuda.quantize_q8_1(x, layout, sums, padded_columns).get()
    padded_columns = padded_columns or columns + -columns % (128 if layout == "mmq" else 32)
    scales, expected_sums, codes = compute_expected_blocks(x, padded_columns)
    if layout == "rows":
        headers, actual_codes = np.split(packed.reshape(2, 37, -1, 36), [4], -1)
    else:
        headers, actual_codes = np.split(packed.reshape(2, -1, 37, 144).swapaxes(1, 2), [16], -1)
    headers = headers.reshape(2, 37, -1, 4).copy()
    np.testing.assert_array_equal(actual_codes.reshape(codes.shape).view(np.int8), codes)
    if layout == "mmq" and not sums:
        np.testing.assert_array_equal(headers.view(np.float32)[..., 0], scales)
    else:
        np.testing.assert_array_equal(headers.view(np.float16)[..., 0], scales.astype(np.float16))
        assert (
            abs(headers.view(np.float16)[..., 1] - expected_sums * sums)
            <= 5e-4 * abs(expected_sums) + 1e-3 * scales + 1e-7
        ).all()


def test_codes_match_correctly_rounded_division():
    x = (make_rng().standard_normal((1, 4096, 1024)) * np.logspace(-35, 35, 4096)[:, None]).astype(np.float32)
    packed = nuqcodec_cuda.quantize_q8_1(x, "rows").get()
    np.testing.assert_array_equal(
        packed.reshape(1, 4096, 32, 36)[..., 4:].view(np.int8), compute_expected_blocks(x, 1024)[2]
    )


def test_sum_overflowing_float16_is_stored_as_infinity():
    packed = nuqcodec_cuda.quantize_q8_1(np.full(32, 3000, np.float32), "rows").get()
    assert packed[:4].view(np.float16).tolist() == [np.float16(3000 / 127), np.inf]


def test_empty_input_returns_empty_array():
    assert nuqcodec_cuda.quantize_q8_1(np.ones((0, 128), np.float32)).size == 0
