"""Checks that GPTQ (the operation "feedback") reduces a layer's output error, on held-out inputs too."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.base import ChecksBase
from nuqcodec.testing.matmul_reference import decode_to_float64
from nuqcodec.testing.samples import GGML_WEIGHT_FORMATS, WEIGHT_SAMPLES, AnyArray, make_rng, sample_normal

WEIGHT_FORMATS = [*GGML_WEIGHT_FORMATS, "NUQ", "SFP"]


def sample_correlated_inputs(sample_count: int, column_count: int, seed: int) -> Any:
    """Return float64 activations of shape (sample_count, column_count).

    The columns share 24 latent factors and have log-normal scales. That distribution does not depend on `seed`.
    """
    distribution_rng, rng = make_rng(100), make_rng(seed)
    low_rank = rng.standard_normal((sample_count, 24)) @ distribution_rng.standard_normal((24, column_count))
    noise = rng.standard_normal((sample_count, column_count))
    return (0.5 * low_rank + noise) * distribution_rng.lognormal(0, 0.5, column_count)


class _CalibrationData(NamedTuple):
    """Activations `x`, the Hessian of `x.T @ x`, and that matrix's diagonal as importance."""

    x: AnyArray
    hessian: nq.Hessian
    importance: AnyArray


def _make_calibration_data(x: AnyArray, sample_count: int | None = None) -> _CalibrationData:
    gram = x.T @ x
    return _CalibrationData(x, nq.Hessian(gram, sample_count), gram.diagonal().copy())


# Sampling and factorization take longer than encoding, so tests share these results and must not modify them.
@functools.cache
def _get_inputs(sample_count: int, column_count: int, seed: int, is_correlated: bool = True) -> Any:
    if is_correlated:
        return sample_correlated_inputs(sample_count, column_count, seed)
    return sample_normal(sample_count, column_count, seed=seed)


@functools.cache
def _get_calibration_data(
    sample_count: int, column_count: int, seed: int, is_correlated: bool = True
) -> _CalibrationData:
    return _make_calibration_data(_get_inputs(sample_count, column_count, seed, is_correlated))


@functools.cache
def _get_singular_calibration_data() -> _CalibrationData:
    """Return data in which some columns are always zero and others are duplicates."""
    x = sample_correlated_inputs(2048, 512, 1)
    x[:, 100:164] = x[:, 7] = 0
    x[:, 300:308] = x[:, 299:300]
    return _make_calibration_data(x)


def _compute_output_error(weights: AnyArray, tensor: nq.QuantizedTensor, x: AnyArray) -> float:
    """Return the squared error of `x @ weights.T` when `tensor` replaces `weights`."""
    return float(np.square(x @ (decode_to_float64(tensor) - weights).T).sum())


class GptqChecks(ChecksBase):
    """Tests of `encode` with a `hessian`."""

    def _compute_error_ratio(self, weights: AnyArray, format: str, data: _CalibrationData, held_out: AnyArray) -> float:
        """Calibrate on `data`, and return the output error on `held_out` with GPTQ over that with importance only."""
        gptq = self.run_encode(weights, format, hessian=data.hessian)
        baseline = self.run_encode(weights, format, data.importance)
        return _compute_output_error(weights, gptq, held_out) / _compute_output_error(weights, baseline, held_out)

    @pytest.mark.parametrize("format", WEIGHT_FORMATS)
    def test_gptq_reduces_held_out_error(self, format: str) -> None:
        data, held_out = _get_calibration_data(2048, 512, 1), _get_inputs(512, 512, 2)
        assert self._compute_error_ratio(sample_normal(37, 512), format, data, held_out) < 0.5

    @pytest.mark.parametrize(
        ("format", "column_count"),
        [("NUQ", 333), ("NUQ", 130), ("SFP", 301), ("Q4_1", 352), ("IQ4_NL", 96), ("Q8_0", 288)],
    )
    def test_gptq_accepts_partial_super_block(self, format: str, column_count: int) -> None:
        data, held_out = _get_calibration_data(2048, column_count, 1), _get_inputs(512, column_count, 2)
        assert self._compute_error_ratio(sample_normal(70, column_count), format, data, held_out) < 0.75

    def test_gptq_matches_reference_algorithm(self) -> None:
        """SFP has no block scales to search for, so the inverse Hessian determines every rounded value."""
        x, weights = sample_correlated_inputs(2048, 256, 1), sample_normal(8, 256).astype(np.float64)
        hessian = nq.Hessian(gram := x.T @ x)
        tensor, diagonal = self.run_encode(weights, "SFP", hessian=hessian), gram.diagonal()
        shrinkage = np.sqrt(hessian.trust * diagonal / (diagonal + 0.05 * np.median(diagonal)))
        regularized = gram * shrinkage * shrinkage[:, None]
        np.fill_diagonal(regularized, diagonal)
        codes = np.delete(np.arange(256, dtype=np.uint8), 128)  # code 128 is negative zero
        levels = decode_to_float64(nq.QuantizedTensor(codes, "SFP", (255,), tensor.scale))
        inverse, expected = np.linalg.inv(regularized), weights.copy()
        for column in np.argsort(-diagonal):
            nearest = levels[abs(expected[:, column, None] - levels).argmin(1)]
            expected -= np.outer(expected[:, column] - nearest, inverse[column] / inverse[column, column])
            inverse -= np.outer(inverse[:, column], inverse[column] / inverse[column, column])
        row_matches = np.isclose(decode_to_float64(tensor), expected, rtol=1e-6, atol=1e-9).all(axis=1)
        assert row_matches.sum() >= 7  # one of the 8 rows may round a near-tie differently

    @pytest.mark.parametrize("format", ["Q2_K", "Q4_0", "IQ4_XS", "NUQ"])
    @pytest.mark.parametrize("sample_count", [1, 30, 300])
    @pytest.mark.parametrize("is_correlated", [True, False])
    def test_gptq_does_not_overfit_few_samples(self, format: str, sample_count: int, is_correlated: bool) -> None:
        data = _get_calibration_data(sample_count, 512, sample_count, is_correlated)
        held_out = _get_inputs(1024, 512, 1024, is_correlated)
        assert self._compute_error_ratio(sample_normal(32, 512), format, data, held_out) < 1.005

    def test_gptq_ignores_spurious_correlations_given_sample_count(self) -> None:
        x, held_out = sample_normal(700, 512, seed=1), sample_normal(1024, 512, seed=2)
        assert (
            self._compute_error_ratio(sample_normal(32, 512), "Q4_K", _make_calibration_data(x, 700), held_out) < 1.005
        )

    @pytest.mark.parametrize("format", ["Q3_K", "Q5_1", "NUQ", "SFP"])
    def test_gptq_handles_singular_hessian(self, format: str) -> None:
        data, held_out, weights = _get_singular_calibration_data(), _get_inputs(512, 512, 2), sample_normal(32, 512)
        assert self._compute_error_ratio(weights, format, data, data.x) < 0.6
        assert self._compute_error_ratio(weights, format, data, held_out) < 1
        gptq_error = _compute_output_error(
            weights, self.run_encode(weights, format, hessian=np.zeros((512, 512))), held_out
        )
        baseline_error = _compute_output_error(weights, self.run_encode(weights, format, np.zeros(512)), held_out)
        assert gptq_error < 1.001 * baseline_error

    @pytest.mark.parametrize("format", ["Q2_K", "Q6_K", "Q4_1", "NUQ"])
    @pytest.mark.parametrize("distribution", WEIGHT_SAMPLES)
    def test_gptq_does_not_increase_error_for_any_distribution(self, format: str, distribution: str) -> None:
        (x, hessian, importance), weights = _get_calibration_data(1024, 512, 1), WEIGHT_SAMPLES[distribution]
        gptq_error = _compute_output_error(weights, self.run_encode(weights, format, hessian=hessian), x)
        baseline_error = _compute_output_error(weights, self.run_encode(weights, format, importance), x)
        assert gptq_error <= baseline_error + 1e-7 * np.square(x @ weights.T).sum()

    @pytest.mark.parametrize(("format", "factor"), [("NUQ", 2.0**120), ("SFP", 2.0**-100)])
    def test_gptq_is_scale_invariant(self, format: str, factor: float) -> None:
        x, weights = sample_correlated_inputs(1024, 256, 1), sample_normal(8, 256)
        unscaled = self.run_encode(weights, format, hessian=x.T @ x)
        scaled = self.run_encode(weights * np.float32(factor), format, hessian=x.T @ x * factor**4)
        assert np.array_equal(scaled.data, unscaled.data) and scaled.scale == unscaled.scale * factor

    def test_gptq_accepts_weights_at_float16_scale_limit(self) -> None:
        data, weights = _get_calibration_data(1024, 512, 1), sample_normal(8, 512)
        weights = np.maximum(weights * np.float32(1e5 / weights.std()), -65504)
        assert self._compute_error_ratio(weights, "Q4_1", data, data.x) < 1

    def test_gptq_uses_hessian_per_matrix(self) -> None:
        weights = sample_normal(256, 2, 3, 5).astype(np.float16).transpose(1, 2, 3, 0)
        activations = [sample_correlated_inputs(600, 256, seed) for seed in range(6)]
        grams = np.array([x.T @ x for x in activations]).reshape(2, 3, 256, 256)
        batched = decode_to_float64(self.run_encode(weights, "Q4_K", hessian=grams))
        for index in np.ndindex(2, 3):
            expected = decode_to_float64(self.run_encode(weights[index], "Q4_K", hessian=grams[index]))
            assert np.array_equal(batched[index], expected)
        assert self.run_encode(weights[0, 0, 0], "Q4_K", hessian=grams[0, 0]).shape == (256,)
        assert self.run_encode(weights[:0], "Q4_K", hessian=grams[0, 0]).nbytes == 0

    def test_gptq_reports_non_finite_weight_position(self) -> None:
        weights = sample_normal(4, 512)
        weights[2, 300] = np.inf
        with pytest.raises(nq.EncodeError) as exc_info:
            self.run_encode(weights, "Q4_K", hessian=np.eye(512))
        assert exc_info.value.position == (2, 300)
