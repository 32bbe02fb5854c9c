"""Checks `indexed_linear` against a float64 matmul of each token with its decoded experts."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from nuqcodec.backend import Precision
from nuqcodec.testing.base import HYPOTHESIS_SETTINGS, ChecksBase
from nuqcodec.testing.check_linear import REPRESENTATIVE_FORMATS
from nuqcodec.testing.matmul_reference import TOLERANCES, assert_indexed_matmul_close, get_test_weights
from nuqcodec.testing.samples import FORMATS, AnyArray, make_rng, sample_normal


def _sample_indices(token_count: int, top_k: int, expert_count: int) -> AnyArray:
    """Return indices with repetitions, in which expert e is chosen with a probability proportional to 1 / (e + 1)."""
    frequencies = 1 / np.arange(1, expert_count + 1)
    return make_rng(token_count).choice(expert_count, (token_count, top_k), p=frequencies / frequencies.sum())


_ROUTINGS: dict[str, Callable[[int], AnyArray]] = {
    "one_expert": lambda token_count: np.full((token_count, 3), 5),
    "first_and_last_expert": lambda token_count: np.resize([0, 6], (token_count, 3)),
    "descending": lambda token_count: np.sort(_sample_indices(token_count, 3, 7), None)[::-1].reshape(-1, 3),
    "top_1": lambda token_count: _sample_indices(token_count, 1, 7),
    "top_k_above_expert_count": lambda token_count: _sample_indices(token_count, 9, 7),
}
"""Functions that return indices into seven experts."""


class IndexedLinearChecks(ChecksBase):
    """Tests of `indexed_linear`."""

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("precision", TOLERANCES)
    def test_indexed_linear_is_accurate_and_identical_after_prepare(self, format: str, precision: Precision) -> None:
        tensor, weights = get_test_weights(format, 5, 41, 768)
        prepared = self.run_prepare(tensor)
        for token_count in (1, 6, 150):
            x, indices = sample_normal(token_count, 768), _sample_indices(token_count, 2, 5)
            result = self.run_indexed_linear(x, tensor, indices, precision=precision)
            assert_indexed_matmul_close(result, x, weights, indices, precision)
            np.testing.assert_array_equal(self.run_indexed_linear(x, prepared, indices, precision=precision), result)

    @pytest.mark.parametrize("format", ["Q4_K", "SFP"])
    @pytest.mark.parametrize("routing", _ROUTINGS)
    def test_indexed_linear_accepts_any_routing(self, format: str, routing: str) -> None:
        tensor, weights = get_test_weights(format, 7, 32, 512)
        prepared = self.run_prepare(tensor)
        for token_count in (1, 3, 17, 300):
            indices = _ROUTINGS[routing](token_count)
            for x_shape in [(token_count,), (token_count, 1), indices.shape]:
                x = sample_normal(*x_shape, 512)
                assert_indexed_matmul_close(self.run_indexed_linear(x, prepared, indices), x, weights, indices)

    @HYPOTHESIS_SETTINGS
    @given(
        format_and_k=st.sampled_from([("Q5_0", 96), ("Q8_0", 416), ("NUQ", 99), ("NUQ", 192), ("SFP", 7)]),
        expert_count=st.integers(1, 9),
        n=st.integers(1, 70),
        token_count=st.integers(1, 90),
        top_k=st.integers(1, 4),
    )
    def test_indexed_linear_writes_only_within_out(
        self, format_and_k: tuple[str, int], expert_count: int, n: int, token_count: int, top_k: int
    ) -> None:
        format, k = format_and_k
        tensor, weights = get_test_weights(format, expert_count, n, k)
        x, indices = sample_normal(token_count, top_k, k), _sample_indices(token_count, top_k, expert_count)
        buffer = np.full(token_count * top_k * n + 32, np.nan, np.float32)
        out = buffer[16:-16].reshape(token_count, top_k, n)
        assert self.run_indexed_linear(x, self.run_prepare(tensor), indices, out=out) is out
        assert_indexed_matmul_close(out, x, weights, indices)
        assert np.isnan(buffer[:16]).all() and np.isnan(buffer[-16:]).all()

    @pytest.mark.parametrize("format", ["Q4_K", "SFP"])
    @pytest.mark.parametrize(("expert_count", "token_count"), [(512, 2), (512, 700), (2500, 300), (3, 9000)])
    def test_indexed_linear_accepts_many_experts_and_tokens(
        self, format: str, expert_count: int, token_count: int
    ) -> None:
        tensor, weights = get_test_weights(format, expert_count, 3, 256)
        x, indices = sample_normal(token_count, 256), expert_count - 1 - _sample_indices(token_count, 8, expert_count)
        assert_indexed_matmul_close(self.run_indexed_linear(x, tensor, indices), x, weights, indices)

    @pytest.mark.parametrize("format", REPRESENTATIVE_FORMATS)
    @pytest.mark.parametrize(
        ("token_count", "top_k", "shape"),
        [(0, 2, (3, 5, 256)), (4, 0, (3, 5, 256)), (0, 2, (0, 5, 256)), (4, 2, (3, 0, 256)), (4, 2, (3, 5, 0))],
        ids=str,
    )
    def test_indexed_linear_accepts_empty_dimensions(
        self, format: str, token_count: int, top_k: int, shape: tuple[int, int, int]
    ) -> None:
        (tensor, _), bias = get_test_weights(format, *shape), sample_normal(*shape[:2])
        x, indices = sample_normal(token_count, shape[2]), make_rng().randint(0, 3, (token_count, top_k))
        for operand in (tensor, self.run_prepare(tensor)):
            np.testing.assert_array_equal(self.run_indexed_linear(x, operand, indices, bias), bias[indices])
            np.testing.assert_array_equal(self.run_indexed_linear(x, operand, indices), 0 * bias[indices])

    @pytest.mark.parametrize("format", ["Q5_0", "SFP"])
    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
    @pytest.mark.parametrize("token_count", [2, 140])
    def test_indexed_linear_adds_each_experts_bias_for_any_dtype(
        self, format: str, dtype: DTypeLike, token_count: int
    ) -> None:
        (tensor, weights), indices = get_test_weights(format, 4, 22, 256), _sample_indices(token_count, 2, 4)
        x, bias = sample_normal(token_count, 256).astype(dtype), sample_normal(4, 22).astype(dtype)
        without_bias = self.run_indexed_linear(x.astype(np.float32), tensor, indices)
        assert_indexed_matmul_close(without_bias, x, weights, indices)
        expected = (without_bias + bias.astype(np.float32)[indices]).astype(
            np.float32 if dtype == np.float64 else dtype
        )
        layouts: list[Any] = [np.asarray, np.asfortranarray, lambda array: np.repeat(array, 2, axis=-1)[..., ::2]]
        for convert, index_dtype in zip(layouts, (np.int64, np.int32, np.uint8), strict=True):
            result = self.run_indexed_linear(convert(x), tensor, convert(indices.astype(index_dtype)), convert(bias))
            assert result.dtype == expected.dtype
            np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))

    @pytest.mark.parametrize("format", REPRESENTATIVE_FORMATS)
    @pytest.mark.parametrize("token_count", [7, 200])
    def test_indexed_linear_keeps_extreme_values_in_their_own_rows(self, format: str, token_count: int) -> None:
        (tensor, weights), indices = get_test_weights(format, 3, 40, 512), _sample_indices(token_count, 2, 3)
        x = sample_normal(token_count, 512)
        x[0], x[1, 300], x[2, 5], x[3, 70] = 0, np.nan, np.inf, 1e7
        x[4] *= 1e6
        x[5] *= 1e-25
        result = self.run_indexed_linear(x, tensor, indices)
        assert not result[0].any() and np.isnan(result[1]).all() and not np.isfinite(result[2]).any()
        assert_indexed_matmul_close(result[3:], x[3:], weights, indices[3:])
