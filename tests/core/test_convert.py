"""Tests the codec's conversions between float dtypes."""

import ml_dtypes
import numpy as np
import pytest

from nuqcodec import codec
from nuqcodec.testing.samples import make_rng

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("source_dtype", DTYPES)
@pytest.mark.parametrize("target_dtype", DTYPES)
def test_convert_floats_matches_numpy_rounding(isa, source_dtype, target_dtype):
    high_bits = np.arange(65536 + 77, dtype=np.uint32)
    # 0x1000 and 0x8000 are the low bits of a rounding tie in float16 and bfloat16.
    low_bit_patterns = [0, 0x1000, 0x8000, make_rng().randint(0, 65536, high_bits.size, np.uint32)]
    bits = (
        np.concatenate([high_bits << 16 | low_bits for low_bits in low_bit_patterns])
        if source_dtype is np.float32
        else high_bits.astype(np.uint16)
    )
    values, out = bits.view(source_dtype), np.full(bits.size + 1, 7, target_dtype)
    codec.convert_floats(values, out[:-1])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            out.astype(np.float32), [*values.astype(np.float32).astype(target_dtype).astype(np.float32), 7]
        )
