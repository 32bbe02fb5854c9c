"""Checks that decoded values are bit-identical to those of the reference decoder."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.typing import DTypeLike

import nuqcodec as nq
from nuqcodec.testing import oracles
from nuqcodec.testing.base import HYPOTHESIS_SETTINGS, ChecksBase
from nuqcodec.testing.samples import FORMATS, AnyArray, sample_bytes

OUTPUT_DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def assert_same_bits(actual: AnyArray, expected: AnyArray) -> None:
    """Assert that `actual` has the shape and bits of `expected` cast to `actual.dtype`. NaN payloads may differ."""
    assert actual.shape == expected.shape
    bits_dtype = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        expected = expected.astype(actual.dtype, copy=False)
        differs = actual.view(bits_dtype) != expected.view(bits_dtype)
        actual, expected = actual[differs], expected[differs]
        is_mismatch = ~(np.isnan(actual) & np.isnan(expected))
    assert not is_mismatch.any(), f"values {actual[is_mismatch]} differ from the expected {expected[is_mismatch]}"


def _cast_ignoring_fp_errors(values: AnyArray, dtype: DTypeLike) -> AnyArray:
    with np.errstate(all="ignore"):
        return values.astype(dtype, copy=False)


@functools.cache
def _get_exhaustive_q8_0_case(dtype: Any) -> tuple[nq.QuantizedTensor, AnyArray]:
    """Return a tensor that combines every float16 scale with every code, and its reference values in `dtype`."""
    if dtype != np.float32:
        tensor, values = _get_exhaustive_q8_0_case(np.float32)
        return tensor, _cast_ignoring_fp_errors(values, dtype)
    blocks = np.empty((65536, 8, 34), np.uint8)
    blocks[..., :2] = np.arange(65536, dtype="<u2").view(np.uint8).reshape(-1, 1, 2)
    blocks[..., 2:] = np.arange(256).reshape(8, 32)
    return nq.QuantizedTensor(blocks, "Q8_0", [1 << 24]), oracles.decode_bytes(blocks.reshape(-1), "Q8_0", 1 << 24)


def _make_random_tensor(format: str, shape: tuple[int, ...]) -> tuple[nq.QuantizedTensor, AnyArray]:
    """Return a tensor of random bytes and its reference float32 values."""
    element_count = int(np.prod(shape))
    data = sample_bytes(format, element_count)
    return nq.QuantizedTensor(data, format, shape), oracles.decode_bytes(data, format, element_count).reshape(shape)


class DecodingChecks(ChecksBase):
    """Tests of `decode`: output dtypes, row selection and the `out` argument."""

    @pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
    @pytest.mark.parametrize("format", FORMATS)
    def test_decode_random_blocks_matches_reference(self, format: str, dtype: DTypeLike) -> None:
        tensor, expected = _make_random_tensor(format, (512, 512))
        assert_same_bits(self.run_decode(tensor, dtype), expected)

    @pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
    def test_decode_q8_0_all_scales_and_codes(self, dtype: Any) -> None:
        tensor, expected = _get_exhaustive_q8_0_case(dtype)
        assert_same_bits(self.run_decode(tensor, dtype), expected)

    @pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
    @pytest.mark.parametrize("scale", [1, 2**-126, 2**127, 0.37, -3.3e5, 0])
    def test_decode_sfp_all_codes_with_tensor_scale(self, scale: float, dtype: DTypeLike) -> None:
        tensor = nq.QuantizedTensor(bytes(range(256)), "SFP", [256], scale)
        assert_same_bits(self.run_decode(tensor, dtype), oracles.SFP_TABLE * np.float32(scale))

    @pytest.mark.parametrize("format", FORMATS)
    @pytest.mark.parametrize(
        "rows",
        [
            slice(2, 5),
            slice(None, None, -2),
            slice(5, 2),
            slice(3, 99),
            [6, 0, 0, -1],
            [[1, 2], [3, 4]],
            3,
            [],
            np.array([5, 1], np.uint8),
            np.arange(7) % 2 == 0,
        ],
        ids=str,
    )
    def test_decode_rows_matches_numpy_indexing(self, format: str, rows: Any) -> None:
        column_count = 99 if nq.Format(format).is_flat else 3 * nq.Format(format).block_size
        for shape in [(7, column_count), (7, 2, column_count)]:
            tensor, expected = _make_random_tensor(format, shape)
            assert_same_bits(self.run_decode(tensor, rows=rows), expected[rows])

    @HYPOTHESIS_SETTINGS
    @given(
        format=st.sampled_from(FORMATS),
        dtype=st.sampled_from(OUTPUT_DTYPES),
        start=st.integers(0, 1024),
        stop=st.integers(0, 1024),
        offset=st.integers(0, 9),
    )
    def test_decode_range_writes_only_within_out(
        self, format: str, dtype: DTypeLike, start: int, stop: int, offset: int
    ) -> None:
        tensor, expected = _make_random_tensor(format, (1001 if nq.Format(format).is_flat else 1024,))
        expected = expected[start:stop]
        sentinel = 7
        buffer = np.full(offset + expected.size + 64, sentinel, dtype)
        out = buffer[offset:-64]
        assert self.run_decode(tensor, rows=slice(start, stop), out=out) is out
        assert_same_bits(out, expected)
        assert (buffer[:offset] == sentinel).all() and (buffer[-64:] == sentinel).all()

    @pytest.mark.parametrize(("format", "dtype", "offset"), [("NUQ", "f4", 0), ("Q4_K", "f2", 0), ("Q5_0", "f4", 1)])
    def test_decode_output_larger_than_cache(self, format: str, dtype: DTypeLike, offset: int) -> None:
        """At this size a backend may use non-temporal stores, which require alignment."""
        row, expected = _make_random_tensor(format, (4096,))
        tensor = nq.QuantizedTensor(np.tile(row.data, 2100), format, (2100, 4096))
        out = np.empty(tensor.size + offset, dtype)[offset:].reshape(tensor.shape)
        assert_same_bits(
            self.run_decode(tensor, out=out), np.broadcast_to(_cast_ignoring_fp_errors(expected, dtype), tensor.shape)
        )
