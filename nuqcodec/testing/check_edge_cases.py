"""Checks encoding on edge-case inputs on which other quantizers are known to fail.

Constant, all-positive and outlier blocks are in `WEIGHT_SAMPLES`, which the other checks use.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.typing import DTypeLike

import nuqcodec as nq
from nuqcodec.backend import Effort
from nuqcodec.testing.base import HYPOTHESIS_SETTINGS, ChecksBase
from nuqcodec.testing.oracles import SFP_VALUES, compute_squared_error
from nuqcodec.testing.samples import (
    EFFORTS,
    FORMATS,
    GGML_FORMATS,
    GGML_WEIGHT_FORMATS,
    AnyArray,
    make_rng,
    sample_normal,
)

NEAR_ZERO_SAMPLES = {
    "zeros": np.zeros((2, 256), np.float32),
    "negative_zeros": np.full((2, 256), -0.0, np.float32),
    "2e-38": np.full((2, 256), 2e-38, np.float32),
    "subnormal": np.full((2, 256), -1e-44, np.float32),
    **{f"normal_{std}": sample_normal(2, 256) * np.float32(50 * std) for std in (1e-20, 1e-9, 1e-7)},
}

FLOAT16_MAX = 65504
MAX_SCALE_MULTIPLES = {
    "Q4_0": 8, "Q5_0": 16, "Q8_0": 127, "IQ4_NL": 127, "Q4_1": 1, "Q5_1": 1,
    "Q2_K": 15, "Q4_K": 63, "Q5_K": 63, "Q3_K": 4 * 32, "Q6_K": 32 * 128, "IQ4_XS": 127 * 32,
}  # fmt: skip
"""The magnitude of the most negative weight that each format can represent, in multiples of `FLOAT16_MAX`."""


def _copy_unaligned(values: AnyArray) -> AnyArray:
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


MEMORY_LAYOUTS: dict[str, Callable[[AnyArray], AnyArray]] = {
    "fortran": np.asfortranarray,
    "stride_2": lambda values: np.repeat(values, 2, axis=-1)[..., ::2],
    "stride_9": lambda values: np.repeat(values, 9, axis=-1)[..., ::9],
    "padded_rows": lambda values: np.concatenate([values, values], axis=-1)[..., : values.shape[-1]],
    "negative_strides": lambda values: values[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "big_endian": lambda values: values.byteswap().view(values.dtype.newbyteorder()),
    "unaligned_and_read_only": _copy_unaligned,
}
"""Functions that return the same values as a 3-D array, in another memory layout."""


def _compute_relative_rms_error(values: AnyArray, restored: AnyArray) -> float:
    return math.sqrt(compute_squared_error(values, restored) / compute_squared_error(values, 0))


class EdgeCaseChecks(ChecksBase):
    """Tests of `encode` on extreme values, non-finite values, unusual shapes and non-contiguous arrays."""

    def _run_round_trip(self, values: AnyArray, format: str, *args: Any, **kwargs: Any) -> Any:
        """Encode on the backend under test, and decode on the default backend."""
        return nq.decode(self.run_encode(values, format, *args, **kwargs))

    def _compute_round_trip_error(self, values: AnyArray, format: str, effort: Effort = "default") -> float:
        return _compute_relative_rms_error(values, self._run_round_trip(values, format, effort=effort))

    @pytest.mark.parametrize("effort", EFFORTS)
    @pytest.mark.parametrize("format", FORMATS)
    def test_near_zero_blocks_have_error_bounded_by_magnitude(self, format: str, effort: Effort) -> None:
        for name, values in NEAR_ZERO_SAMPLES.items():
            for importance in (None, np.arange(256)):
                restored = self._run_round_trip(values, format, importance, effort)
                assert compute_squared_error(values, restored) <= compute_squared_error(values, 0), name

    @pytest.mark.parametrize("effort", EFFORTS)
    @pytest.mark.parametrize("format", GGML_FORMATS)
    def test_zero_sub_block_is_exact_and_does_not_increase_error(self, format: str, effort: Effort) -> None:
        values = sample_normal(8, 256)
        baseline_error = self._compute_round_trip_error(values, format, effort)
        values[:, 64:96] = 0
        restored = self._run_round_trip(values, format, effort=effort)
        assert not restored[:, 64:96].any()
        assert _compute_relative_rms_error(values, restored) < 1.1 * baseline_error

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize(
        ("value", "pattern"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf"), (1e300, "1e.300")]
    )
    def test_encode_reports_first_non_finite_weight(self, format: str, value: float, pattern: str) -> None:
        values = 1000 * sample_normal(3, 40, 256).astype(np.float64)
        values[1, 7, 200] = values[2, 30, 5] = value
        with pytest.raises(nq.EncodeError, match=rf"\(1, 7, 200\) is {pattern}") as exc_info:
            self.run_encode(values, format)
        assert exc_info.value.position == (1, 7, 200)

    @pytest.mark.parametrize("effort", EFFORTS)
    @pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
    def test_encode_is_accurate_within_range_and_rejects_overflow(self, format: str, effort: Effort) -> None:
        values = make_rng().uniform(-1, 1, (4, 256)).astype(np.float32)
        baseline_error = self._compute_round_trip_error(values, format, effort)
        values *= MAX_SCALE_MULTIPLES[format] * FLOAT16_MAX
        assert self._compute_round_trip_error(values, format, effort) < 1.25 * baseline_error
        values[2, 9] = -1.01 * MAX_SCALE_MULTIPLES[format] * FLOAT16_MAX
        with pytest.raises(nq.EncodeError, match=rf"\(2, 9\).*too large for the scales of {format}"):
            self.run_encode(values, format, effort=effort)

    def test_q8_1_rejects_block_sum_above_float16_max(self) -> None:
        values = sample_normal(2, 128)
        values[1, 32:64], values[0, 0] = 3000, 5000
        with pytest.raises(nq.EncodeError, match=r"\(1, 32\).*sums to 96000"):
            self.run_encode(values, "Q8_1")

    @pytest.mark.parametrize("format", [*GGML_WEIGHT_FORMATS, "NUQ"])
    def test_zero_importance_keeps_error_near_unweighted(self, format: str) -> None:
        values = sample_normal(2, 48, 512)
        baseline = self._run_round_trip(values, format)
        zero_regions: list[Any] = [np.s_[:, 16:32], np.s_[:, 32:64], np.s_[:, 256:], np.s_[1, :], np.s_[:, :]]
        for matrices, columns in zero_regions:
            importance, region = np.ones((2, 512)), (matrices, slice(None), columns)
            importance[matrices, columns] = 0
            restored = self._run_round_trip(values, format, importance)
            baseline_error = _compute_relative_rms_error(values[region], baseline[region])
            assert _compute_relative_rms_error(values[region], restored[region]) < 1.35 * baseline_error, region

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize("shape", [(0, 256), (3, 0), (1, 8, 256), (2, 1, 2, 1, 256), (256,)], ids=str)
    def test_encode_preserves_shape(self, format: str, shape: tuple[int, ...]) -> None:
        values = sample_normal(*shape)
        tensor = self.run_encode(values, format, np.ones(shape[-1]))
        assert tensor.shape == self.run_decode(tensor).shape == shape
        np.testing.assert_array_equal(tensor.data, self.run_encode(values.reshape(-1, 256), format, np.ones(256)).data)

    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
    @pytest.mark.parametrize(("format", "column_count"), [("SFP", 1), ("SFP", 333), ("Q8_0", 96), ("Q3_K", 256)])
    def test_encode_is_independent_of_memory_layout(self, format: str, column_count: int, dtype: DTypeLike) -> None:
        values = sample_normal(3, 70, column_count).astype(dtype)
        expected = self.run_encode(values, format).data
        for layout, convert_layout in MEMORY_LAYOUTS.items():
            np.testing.assert_array_equal(self.run_encode(convert_layout(values), format).data, expected, layout)

    @pytest.mark.parametrize("format", ["NUQ", "SFP"])
    @pytest.mark.parametrize("absmax", [1.95, 2, 1e4, 1e-6, 1e-30, 3e38])
    def test_tensor_scale_keeps_relative_error_at_any_magnitude(self, format: str, absmax: float) -> None:
        values = sample_normal(4096)
        baseline_error = self._compute_round_trip_error(values, format)
        values = (values.astype(np.float64) / abs(values).max() * absmax).astype(np.float32)
        assert self._compute_round_trip_error(values, format) < 1.1 * baseline_error

    @pytest.mark.parametrize(("format", "tolerance"), [("NUQ", 0.1), ("SFP", 0.0625)])
    @pytest.mark.parametrize("length", [1, 255, 257])
    def test_flat_formats_accept_any_length(self, format: str, tolerance: float, length: int) -> None:
        values = sample_normal(length)
        tensor = self.run_encode(values, format)
        assert tensor.nbytes == (length if format == "SFP" else 16 * math.ceil(length / 256) + math.ceil(length / 2))
        assert _compute_relative_rms_error(values, nq.decode(tensor)) < tolerance

    @pytest.mark.parametrize("distinct_count", [1, 2, 15, 16])
    def test_nuq_is_lossless_for_up_to_16_sfp_values(self, distinct_count: int) -> None:
        values = np.resize(make_rng(distinct_count).choice(SFP_VALUES, distinct_count, replace=False), 300)
        np.testing.assert_array_equal(self._run_round_trip(values, "NUQ"), values)

    @pytest.mark.parametrize("outlier_sigmas", [30, 1e3, 1e5])
    def test_nuq_outlier_uses_only_one_centroid(self, outlier_sigmas: float) -> None:
        values = sample_normal(8, 256)
        values[:, 0] = 0.02 * outlier_sigmas * np.resize([1, -1.1], 8)
        assert _compute_relative_rms_error(values[:, 1:], self._run_round_trip(values, "NUQ")[:, 1:]) < 0.1

    @HYPOTHESIS_SETTINGS
    @given(
        format=st.sampled_from(FORMATS),
        effort=st.sampled_from(EFFORTS),
        values=arrays(np.float32, 256, elements=st.floats(-2000, 2000, width=32)),
        importance=st.none() | arrays(np.float32, 256, elements=st.floats(0, 2.0**100, width=32)),
    )
    def test_finite_block_has_bounded_error(
        self, format: str, effort: Effort, values: AnyArray, importance: AnyArray | None
    ) -> None:
        restored = self._run_round_trip(values, format, importance, effort)
        assert abs(restored - values).max() <= 2 * abs(values).max()
