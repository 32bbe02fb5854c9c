"""Tests the kernels that decode other tools' codes, on each ISA, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest

from nuqcodec.codec._scaled_codes import decode_rows, split_nibbles, transpose_words
from quantized_checkpoints import expand_grid, get_grid_shape, pack_fields

CODE_DTYPES = {
    "E4M3": ml_dtypes.float8_e4m3fn,
    "E5M2": ml_dtypes.float8_e5m2,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "E2M1": ml_dtypes.float4_e2m1fn,
    "UINT4": np.uint8,
    "AWQ_UINT4": np.uint8,
}


def make_codes(code_type, column_count):
    """Return the packed bytes and the levels of 16 rows, which contain every code if there are 16 columns or more."""
    bits = 4 if code_type in ("E2M1", "UINT4", "AWQ_UINT4") else 8
    codes = np.random.default_rng(0).permutation(16 * column_count).reshape(16, -1).astype(np.uint8) & 2**bits - 1
    if code_type == "AWQ_UINT4":
        words = pack_fields(codes.reshape(2, 8, -1)[:, [0, 2, 4, 6, 1, 3, 5, 7]].mT, 4, np.int32)
        packed = words.reshape(2, -1).view(np.uint8)
    else:
        packed = pack_fields(codes, bits, np.uint8)
    return packed.copy(), codes.view(CODE_DTYPES[code_type]).astype(np.float32)


@pytest.mark.parametrize("code_type", CODE_DTYPES)
def test_decode_rows_gives_exact_bits(isa, code_type):
    rng = np.random.default_rng(1)
    for column_count, block_shape in [
        (1, (1, 1)),
        (64, (1, 16)),
        (151, (5, 64)),
        (113, (3, 48)),
        (71, (16, 71)),
        (70, (2, 7)),
    ]:
        codes, levels = make_codes(code_type, column_count)
        scales = rng.standard_normal(get_grid_shape(levels.shape, block_shape), np.float32)
        zero_points = rng.integers(0, 16, scales.shape).astype(np.float32) if "INT" in code_type else None
        for order in (None, rng.permutation(column_count)):
            groups = None if order is None else (order // block_shape[1]).astype(np.int32)
            factors, offsets = (
                0 if grid is None else expand_grid(grid, block_shape, levels.shape)[:, ... if order is None else order]
                for grid in (scales, zero_points)
            )
            with np.errstate(invalid="ignore"):
                expected = ((levels - offsets) * factors)[3:]
            decode_rows(
                code_type, codes, scales, zero_points, block_shape, groups, 3, out := np.empty_like(expected, order="C")
            )
            np.testing.assert_array_equal(out, expected)
            assert np.array_equal(np.signbit(out[out == 0]), np.signbit(expected[out == 0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first_row": 1}, "codes of shape"),
        ({"first_row": 2**64 - 1}, "codes of shape"),
        ({"code_type": "E4M3"}, "codes of shape"),
        ({"code_type": "AWQ_UINT4"}, "codes of shape"),
        ({"codes": np.zeros((4, 64), np.uint8)[:, ::2]}, "contiguous rows"),
        ({"codes": np.zeros((4, 32), np.uint8)[::-1]}, "contiguous rows"),
        ({"block_shape": (1, 32)}, "scales of shape"),
        ({"block_shape": (2, 16)}, "scales of shape"),
        ({"block_shape": (2, 31)}, "scales of shape"),
        ({"block_shape": (0, 32)}, "block_shape must be positive"),
        ({"scales": np.ones((2, 2))}, "scales must be contiguous, aligned float32"),
        ({"zero_points": np.ones((2, 1), np.float32)}, "zero_points must have shape"),
        ({"zero_points": None}, "zero_points must be given"),
        ({"group_indices": np.zeros(63, np.int32)}, "group_indices must be"),
        ({"group_indices": np.full(64, 2, np.int32)}, "scales of shape"),
        ({"group_indices": np.full(64, -1, np.int32)}, "scales of shape"),
        ({"out": np.frombuffer(bytes(1024), np.float32).reshape(4, 64)}, "out must be writable"),
    ],
)
def test_decode_rows_rejects_out_of_bounds_arguments(change, message):
    arguments = {"code_type": "UINT4", "codes": np.zeros((4, 32), np.uint8), "scales": np.ones((2, 2), np.float32)}
    arguments |= {
        "zero_points": np.ones((2, 2), np.float32),
        "block_shape": (2, 32),
        "group_indices": None,
        "first_row": 0,
    }
    arguments["out"] = np.empty((4, 64), np.float32)
    decode_rows(**arguments)
    with pytest.raises(ValueError, match=message):
        decode_rows(**arguments | change)


def test_transpose_words_handles_strides_and_edges(isa):
    words = np.arange(19 * 13, dtype=np.int32).reshape(19, 13)[:, 2:]
    out = np.zeros((11, 21), np.int32)
    transpose_words(words, out[:, 1:20])
    np.testing.assert_array_equal(out, np.pad(words.T, [(0, 0), (1, 1)]))
    with pytest.raises(ValueError, match="out must have shape"):
        transpose_words(words, out)


def test_split_nibbles_pairs_codes_16_apart(isa):
    codes, out = np.random.default_rng(0).integers(0, 16, (5, 32), np.uint8), np.zeros((5, 17), np.uint8)
    split_nibbles(pack_fields(codes, 4, np.uint8), out[:, 1:])
    np.testing.assert_array_equal(out, np.pad(codes[:, :16] | codes[:, 16:] << 4, [(0, 0), (1, 0)]))
    with pytest.raises(ValueError, match="out must have shape"):
        split_nibbles(pack_fields(codes, 4, np.uint8), out[1:, 1:])
