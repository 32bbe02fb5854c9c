"""Checks the encoders' error bounds, and their bytes where a format's definition determines them."""

import functools
from collections.abc import Callable

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.typing import DTypeLike

import nuqcodec as nq
from nuqcodec.testing import oracles
from nuqcodec.testing.base import ChecksBase
from nuqcodec.testing.matmul_reference import decode_to_float64
from nuqcodec.testing.oracles import compute_squared_error, compute_weighted_error
from nuqcodec.testing.samples import (
    EFFORTS,
    FORMATS,
    GGML_WEIGHT_FORMATS,
    IMPORTANCE,
    WEIGHT_SAMPLES,
    AnyArray,
    make_rng,
    sample_normal,
)


def _get_nuq_group(distribution: str, has_importance: bool) -> tuple[AnyArray, AnyArray | None]:
    weights = WEIGHT_SAMPLES[distribution]
    return (weights[1, :256], IMPORTANCE[:256]) if has_importance else (weights[0, :256], None)


@functools.cache
def _get_min_nuq_error(distribution: str, has_importance: bool, tensor_scale: float) -> float:
    group, importance = _get_nuq_group(distribution, has_importance)
    return oracles.compute_min_nuq_error(group / tensor_scale, importance) * tensor_scale**2


class EncodingChecks(ChecksBase):
    """Tests of `encode` on typical weights: effort, importance, rounding and the tensor scale."""

    @pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
    def test_fast_effort_has_lower_error_than_round_to_nearest(self, format: str) -> None:
        weights, ggml_type = WEIGHT_SAMPLES["normal"], gguf.GGMLQuantizationType[format]
        baseline = gguf.dequantize(gguf.quantize(weights, ggml_type), ggml_type)
        actual = decode_to_float64(self.run_encode(weights, format, effort="fast"))
        assert compute_weighted_error(weights, actual) < compute_weighted_error(weights, baseline)

    @pytest.mark.parametrize("format", [*GGML_WEIGHT_FORMATS, "NUQ"])
    def test_higher_effort_reduces_error(self, format: str) -> None:
        weights = WEIGHT_SAMPLES["heavy_tails"]
        compute_error = compute_squared_error if format == "NUQ" else compute_weighted_error
        tensors = [self.run_encode(weights, format, IMPORTANCE, effort) for effort in EFFORTS]
        fast, default, best = (compute_error(weights, decode_to_float64(tensor), IMPORTANCE) for tensor in tensors)
        assert best < default < fast

    @pytest.mark.parametrize("format", [*GGML_WEIGHT_FORMATS, "NUQ"])
    def test_importance_reduces_error_in_important_columns(self, format: str) -> None:
        weights, importance = WEIGHT_SAMPLES["normal"], np.where(np.arange(512) % 16 == 3, 100, 1)
        tensors = self.run_encode(weights, format), self.run_encode(weights, format, importance)
        error_without, error_with = (
            compute_squared_error(weights[:, 3::16], decode_to_float64(tensor)[:, 3::16]) for tensor in tensors
        )
        assert error_with < 0.75 * error_without

    @pytest.mark.parametrize(("format", "column_count"), [("Q4_K", 256), ("NUQ", 96), ("Q4_0", 96), ("Q8_0", 96)])
    def test_batched_encode_uses_importance_per_matrix(self, format: str, column_count: int) -> None:
        weights, importance = sample_normal(2, 3, 8, column_count), make_rng().lognormal(0, 2, (2, 3, column_count))
        options = {"scale": 0.125} if format == "NUQ" else {}
        expected = np.concatenate(
            [self.run_encode(weights[index], format, importance[index], **options).data for index in np.ndindex(2, 3)]
        )
        for equivalent in (importance, importance.reshape(-1), importance * 2.0**200, importance * 2.0**-200):
            np.testing.assert_array_equal(self.run_encode(weights, format, equivalent, **options).data, expected)

    @pytest.mark.parametrize(
        ("format", "encode_reference"), [("Q8_1", oracles.encode_q8_1), ("Q8_K", oracles.encode_q8_k)]
    )
    def test_activation_formats_match_reference_bytes(
        self, format: str, encode_reference: Callable[[AnyArray], AnyArray]
    ) -> None:
        ties = np.resize(np.append(np.arange(31) - 15.5, [127, *np.arange(31) + 0.5, -127]), (2, 512))
        values = np.concatenate([WEIGHT_SAMPLES["heavy_tails"], WEIGHT_SAMPLES["uniform"], ties])
        np.testing.assert_array_equal(self.run_encode(values, format).data, encode_reference(values))

    def test_sfp_rounds_to_nearest_with_ties_to_even(self) -> None:
        levels = oracles.SFP_TABLE[:128]
        ties = (levels[:-1] + levels[1:]) / 2
        log_uniform = np.exp2(make_rng().uniform(-30, 1, 4096)).astype(np.float32)
        magnitudes = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, 2), log_uniform])
        magnitudes = magnitudes[magnitudes <= 1.875]
        distances = abs(magnitudes[:, None].astype(np.float64) - levels)
        codes = np.where(distances == distances.min(1, keepdims=True), np.arange(128) % 2, 2).argmin(1)
        np.testing.assert_array_equal(self.run_encode(magnitudes, "SFP").data, codes)
        np.testing.assert_array_equal(self.run_encode(-magnitudes, "SFP").data, np.where(codes, codes + 128, 0))

    @pytest.mark.parametrize("distribution", WEIGHT_SAMPLES)
    def test_nuq_error_is_near_optimal(self, distribution: str) -> None:
        for has_importance in (False, True):
            group, importance = _get_nuq_group(distribution, has_importance)
            for effort, max_ratio in (("default", 1.02), ("best", 1.001)):
                tensor = self.run_encode(group, "NUQ", importance, effort)
                min_error = _get_min_nuq_error(distribution, has_importance, tensor.scale)
                error_weights = 1 if importance is None else importance
                assert compute_squared_error(group, decode_to_float64(tensor), error_weights) <= min_error * max_ratio

    @pytest.mark.parametrize("format", ["NUQ", "SFP"])
    @pytest.mark.parametrize(
        ("absmax", "expected_scale"), [(1.875, 1), (1.876, 2), (0.9375, 0.5), (0.94, 1), (1e4, 8192), (0, 1)]
    )
    def test_tensor_scale_is_smallest_sufficient_power_of_two(
        self, format: str, absmax: float, expected_scale: float
    ) -> None:
        assert self.run_encode(np.array([0, -absmax, absmax / 3]), format).scale == expected_scale

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
    def test_encode_converts_input_to_float32(self, format: str, dtype: DTypeLike) -> None:
        weights = (sample_normal(3, 256).astype(np.float64) * 1.0001).astype(dtype)
        expected = self.run_encode(weights.astype(np.float32), format).data
        np.testing.assert_array_equal(self.run_encode(weights, format).data, expected)

    @pytest.mark.parametrize("format", ["Q4_0", "Q5_1", "Q8_0", "Q8_1", "IQ4_NL"])
    @pytest.mark.parametrize("block_count", [1, 7, 9])
    def test_encode_accepts_partial_super_block(self, format: str, block_count: int) -> None:
        weights = sample_normal(block_count, 32)
        tensor = self.run_encode(weights, format, IMPORTANCE[:32])
        assert tensor.nbytes == block_count * nq.Format(format).block_bytes
        assert compute_squared_error(weights, decode_to_float64(tensor)) < 0.02 * compute_squared_error(weights, 0)
