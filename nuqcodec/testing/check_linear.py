"""Checks that `linear` is within its documented error, and that `prepare` is lossless.

Shapes follow BLAS: the activations `x` are (m, k), the weights are (n, k) and the result is (m, n).
"""

import math
from typing import Any

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import DTypeLike

import nuqcodec as nq
from nuqcodec.backend import Precision
from nuqcodec.testing import oracles
from nuqcodec.testing.base import HYPOTHESIS_SETTINGS, ChecksBase
from nuqcodec.testing.matmul_reference import (
    TOLERANCES,
    assert_matmul_close,
    compute_relative_error,
    decode_to_float64,
    get_test_weights,
)
from nuqcodec.testing.samples import (
    FORMATS,
    GGML_FORMATS,
    GGML_WEIGHT_FORMATS,
    WEIGHT_SAMPLES,
    make_rng,
    sample_bytes,
    sample_normal,
)

REPRESENTATIVE_FORMATS = ["Q4_K", "Q5_0", "NUQ", "SFP"]
"""A ggml format with blocks of 256, one with blocks of 32, and the two flat formats."""


class LinearChecks(ChecksBase):
    """Tests of `linear` and `prepare`."""

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("precision", TOLERANCES)
    @pytest.mark.parametrize("m", [1, 2, 9, 65])
    def test_linear_is_accurate_and_identical_after_prepare(self, format: str, precision: Precision, m: int) -> None:
        (tensor, weights), x = get_test_weights(format, 129, 768), sample_normal(m, 768)
        result = self.run_linear(x, tensor, precision=precision)
        assert compute_relative_error(result, x @ weights.T) < TOLERANCES[precision]
        np.testing.assert_array_equal(self.run_linear(x, self.run_prepare(tensor), precision=precision), result)

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("shape", [(1, 256), (19, 512), (2, 3, 12, 256), (0, 256), (8, 0), (4100, 1024)], ids=str)
    def test_prepare_is_lossless_with_bounded_size(self, format: str, shape: tuple[int, ...]) -> None:
        tensor = nq.QuantizedTensor(sample_bytes(format, math.prod(shape)), format, shape)
        prepared = self.run_prepare(tensor)
        assert prepared.nbytes <= 1.1 * tensor.nbytes
        assert np.array_equal(nq.unprepare(prepared).data, tensor.data)

    @pytest.mark.parametrize("format", REPRESENTATIVE_FORMATS)
    @pytest.mark.parametrize("shape", [(19, 256), (5, 11, 256)], ids=str)
    def test_decode_rows_of_prepared_tensor(self, format: str, shape: tuple[int, ...]) -> None:
        tensor, weights = get_test_weights(format, *shape)
        for rows in ([-1, 0, 3, -2, 3], slice(2, None), slice(3, 9), slice(17, 18), slice(4, 1), []):
            out = nq.decode(self.run_prepare(tensor), rows=rows, out=np.empty(weights[rows].shape, np.float32))
            np.testing.assert_array_equal(out, weights[rows])

    @pytest.mark.parametrize("format", FORMATS)
    def test_linear_writes_only_within_out(self, format: str) -> None:
        row_lengths = [0, 1, 32, 33, 96, 255, 256, 257, 576, 1280]
        for k in [length for length in row_lengths if nq.Format(format).supports_shape([length])]:
            for n, m in [(1, 1), (3, 9), (17, 0), (0, 2), (17, 1), (9, 13)]:
                (tensor, weights), x = get_test_weights(format, n, k), sample_normal(m, k)
                prepared = self.run_prepare(tensor)
                cases: list[tuple[Any, Precision]] = [(tensor, "fast"), *((prepared, name) for name in TOLERANCES)]
                for operand, precision in cases:
                    buffer = np.full(m * n + 32, np.nan, np.float32)
                    out = buffer[16:-16].reshape(m, n)
                    assert self.run_linear(x, operand, precision=precision, out=out) is out
                    assert_matmul_close(out, x, weights, precision)
                    assert np.isnan(buffer[:16]).all() and np.isnan(buffer[-16:]).all()

    @HYPOTHESIS_SETTINGS
    @given(
        format=st.sampled_from(["NUQ", "SFP"]),
        n=st.integers(1, 40),
        k=st.integers(1, 9000),
        m=st.integers(1, 17),
        is_k_aligned=st.booleans(),
    )
    def test_linear_accepts_any_k_for_flat_formats(
        self, format: str, n: int, k: int, m: int, is_k_aligned: bool
    ) -> None:
        k = math.ceil(k / 64) * 64 if is_k_aligned else k
        data = nq.encode(sample_normal(n, k), format, effort="fast").data
        tensor = nq.QuantizedTensor(data, format, (n, k), 0.37)
        x = sample_normal(m, k)
        assert_matmul_close(self.run_linear(x, tensor), x, decode_to_float64(tensor))

    @pytest.mark.parametrize("format", REPRESENTATIVE_FORMATS)
    @pytest.mark.parametrize(("n", "m", "k"), [(70000, 1, 256), (3, 70000, 256), (9, 2, 70144)])
    def test_linear_accepts_dimensions_above_65535(self, format: str, n: int, m: int, k: int) -> None:
        # Encoded rows repeat with a prime period, so an index that wraps at 65,536 still selects different values.
        period, period_weights = get_test_weights(format, min(n, 997), k)
        data = np.resize(period.data, nq.Format(format).packed_size(n * k))
        tensor, weights = nq.QuantizedTensor(data, format, (n, k), period.scale), np.resize(period_weights, (n, k))
        x = np.resize(sample_normal(99991), (m, k))
        assert_matmul_close(self.run_linear(x, tensor), x, weights)
        if k > 256:
            assert_matmul_close(self.run_linear(x, tensor, precision="exact"), x, weights, "exact")

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("fill_byte", [0x00, 0x7F, 0x80, 0xFF, 0x77])
    def test_linear_does_not_saturate_on_extreme_codes(self, format: str, fill_byte: int) -> None:
        block_count = 9 * 4096 // nq.Format(format).block_size
        blocks = np.full((block_count, nq.Format(format).block_bytes), fill_byte, np.uint8)
        for offset in oracles.F16_SCALE_OFFSETS.get(format, ()):
            blocks[:, offset : offset + 2] = np.array([0.5], np.float16).view(np.uint8)
        if format == "Q8_K":
            blocks[:, :4] = np.array([0.5], np.float32).view(np.uint8)
        tensor = nq.QuantizedTensor(blocks, format, (9, 4096))
        x = np.resize([[3.0], [-3.0]], (14, 1)) * np.ones(4096)
        prepared, expected = self.run_prepare(tensor), x @ decode_to_float64(tensor).T
        for m in (1, 2, 14):
            assert compute_relative_error(self.run_linear(x[:m], prepared), expected[:m]) < 1e-3

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("m", [4, 16])
    def test_linear_is_accurate_for_extreme_activations(self, format: str, m: int) -> None:
        (tensor, weights), values = get_test_weights(format, 129, 512), make_rng().standard_normal((m, 512))
        values[0, 32:64], values[1, 70] = 3000, 1e7
        values[2] *= 1e6
        values[3] *= 1e-25
        for x in (values.astype(np.float32), values.astype(ml_dtypes.bfloat16)):
            result = self.run_linear(x, tensor, out=np.empty((m, 129), np.float32))
            for row, expected in zip(result, x.astype(np.float64) @ weights.T, strict=True):
                assert compute_relative_error(row, expected) < 1e-2

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("precision", TOLERANCES)
    @pytest.mark.parametrize("m", [5, 16])
    def test_linear_propagates_zero_nan_and_inf_per_row(self, format: str, precision: Precision, m: int) -> None:
        (tensor, weights), x = get_test_weights(format, 11, 512), sample_normal(m, 512)
        self.run_linear(np.full_like(x, np.nan), tensor, precision=precision)  # fills any reused workspace with NaN
        x[0], x[1, 300], x[2, 5] = 0, np.nan, np.inf
        result = self.run_linear(x, tensor, precision=precision)
        assert not result[0].any() and np.isnan(result[1]).all() and not np.isfinite(result[2]).any()
        assert_matmul_close(result[3:], x[3:], weights, precision)

    @pytest.mark.parametrize("format", ["NUQ", "SFP"])
    @pytest.mark.parametrize("distribution", ["outliers", "heavy_tails", "uneven_columns"])
    def test_linear_is_accurate_for_small_rows_of_flat_formats(self, format: str, distribution: str) -> None:
        """All rows share one tensor scale, although their magnitudes span a factor of 10,000."""
        tensor = nq.encode(WEIGHT_SAMPLES[distribution] * np.logspace(0, -4, 24)[:, None], format)
        for x in (sample_normal(8, 512), sample_normal(64, 512)):
            for column, expected in zip(self.run_linear(x, tensor).T, decode_to_float64(tensor) @ x.T, strict=True):
                assert compute_relative_error(column, expected) < 1e-2

    @pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
    def test_linear_is_as_accurate_as_ggml_for_activation_outliers(self, format: str) -> None:
        tensor, weights = get_test_weights(format, 129, 768)
        x = (sample_normal(16, 768) * make_rng().lognormal(0, 2, 768)).astype(np.float32)
        if nq.Format(format).block_size == 256:
            ggml_x = oracles.decode_bytes(oracles.encode_q8_k(x), "Q8_K", x.size).reshape(x.shape)
        else:
            ggml_x = gguf.dequantize(gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0)
        expected = x @ weights.T
        ggml_error = compute_relative_error(ggml_x @ weights.T, expected)
        assert compute_relative_error(self.run_linear(x, tensor), expected) < 1.1 * ggml_error

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("x_format", ["Q8_1", "Q8_K"])
    @pytest.mark.parametrize("has_int8_min", [False, True])
    def test_linear_does_not_requantize_activations(self, format: str, x_format: str, has_int8_min: bool) -> None:
        tensor, weights = get_test_weights(format, 19, 512)
        for m in (1, 5):
            x = nq.encode(WEIGHT_SAMPLES["uneven_columns"][:m], x_format)
            if has_int8_min:
                x.data[4:36] = 128  # sets the first 32 codes to -128
            expected, tolerance = decode_to_float64(x) @ weights.T, 1e-5 if format in GGML_FORMATS else 1e-3
            assert compute_relative_error(self.run_linear(x, self.run_prepare(tensor)), expected) < tolerance
            assert compute_relative_error(self.run_linear(x, tensor, precision="exact"), expected) < 1e-5

    @pytest.mark.parametrize("format", REPRESENTATIVE_FORMATS)
    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
    @pytest.mark.parametrize("leading_shape", [(), (3,), (2, 1, 3)], ids=str)
    def test_linear_adds_bias_for_any_dtype_and_rank(
        self, format: str, dtype: DTypeLike, leading_shape: tuple[int, ...]
    ) -> None:
        tensor, weights = get_test_weights(format, 21, 256)
        x, bias = sample_normal(*leading_shape, 256).astype(dtype), sample_normal(21).astype(dtype)
        without_bias = self.run_linear(x.astype(np.float32), tensor)
        assert_matmul_close(without_bias, x, weights)
        expected = (without_bias + bias.astype(np.float32)).astype(np.float32 if dtype == np.float64 else dtype)
        strided_x, byteswapped_x = np.repeat(x, 2, axis=-1)[..., ::2], x.byteswap().view(x.dtype.newbyteorder())
        for operand in (x, strided_x, byteswapped_x):
            result = self.run_linear(operand, tensor, bias)
            assert result.dtype == expected.dtype
            np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))

    @pytest.mark.parametrize(("format", "k"), [("Q4_K", 256), ("Q5_0", 96), ("NUQ", 99), ("NUQ", 192), ("SFP", 7)])
    @pytest.mark.parametrize(
        ("x_batch_shape", "weight_batch_shape"),
        [((4, 6), (2, 3)), ((2, 3), (2, 3)), ((), (3,)), ((5, 1), (2,)), ((6,), (2, 1)), ((0, 3), (3,))],
        ids=str,
    )
    def test_linear_broadcasts_batch_dimensions_by_integer_ratios(
        self, format: str, k: int, x_batch_shape: tuple[int, ...], weight_batch_shape: tuple[int, ...]
    ) -> None:
        tensor, weights = get_test_weights(format, *weight_batch_shape, 11, k)
        x, bias = sample_normal(*x_batch_shape, 2, k), sample_normal(11)
        for axis in range(-3, -3 - min(len(weight_batch_shape), len(x_batch_shape)), -1):
            weights = np.repeat(weights, max(x.shape[axis] // weights.shape[axis], 1), axis)
        expected = x @ weights.swapaxes(-1, -2) + bias
        for operand in (tensor, self.run_prepare(tensor)):
            for precision, tolerance in TOLERANCES.items():
                assert compute_relative_error(self.run_linear(x, operand, bias, precision), expected) < tolerance

    def test_linear_broadcasts_quantized_activations(self) -> None:
        (tensor, weights), x = get_test_weights("Q6_K", 2, 11, 256), nq.encode(sample_normal(4, 3, 256), "Q8_1")
        expected = decode_to_float64(x) @ np.repeat(weights, 2, 0).swapaxes(-1, -2)
        assert compute_relative_error(self.run_linear(x, tensor), expected) < 1e-5

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("precision", TOLERANCES)
    def test_linear_is_independent_of_thread_count(self, format: str, precision: Precision) -> None:
        prepared = self.run_prepare(get_test_weights(format, 1051, 256)[0])
        for x in (sample_normal(1, 256), sample_normal(14, 256)):
            results = []
            for thread_count in (1, 2, 7):
                nq.set_num_threads(thread_count)
                results.append(self.run_linear(x, prepared, precision=precision))
            np.testing.assert_array_equal(results[1:], [results[0]] * 2)
