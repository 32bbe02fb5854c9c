"""Checks that the encoders' results do not depend on the vector width, or on the tile that shares a vector.

The expected bytes come from the portable kernels, which have one lane and encode one tile at a time.
"""

import functools
import itertools
import platform
import shutil
import subprocess

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec.testing.samples import EFFORTS, GGML_WEIGHT_FORMATS, WEIGHT_SAMPLES, make_rng, sample_normal

TILE_SIZE = 256
SMALL_BLOCK_FORMATS = [format for format in GGML_WEIGHT_FORMATS if nq.Format(format).block_size < TILE_SIZE]


@pytest.fixture(params=[isa for isa in codec.get_supported_isas() if isa != "portable"])
def vector_isa(request):
    previous = codec.get_isa()
    codec.set_isa(request.param)
    nq.set_num_threads(1)  # one task, so that tiles 2i and 2i + 1 form a pair
    yield request.param
    codec.set_isa(previous)


def encode_bytes(weights, format, **options):
    return nq.encode(weights, format, backend="cpu", **options).data


def encode_portable_bytes(weights, format, **options):
    previous = codec.get_isa()
    codec.set_isa("portable")
    try:
        return encode_bytes(weights, format, **options)
    finally:
        codec.set_isa(previous)


def sample_importance(*shape):
    importance = make_rng(1).lognormal(0, 2, shape).astype(np.float32)
    importance[..., 16:32] = 0
    return importance


@functools.cache
def make_distinct_tiles():
    """Return tiles of very different magnitudes, of which some need the extended search and some do not."""
    signed_zeros = np.copysign(np.float32(0), sample_normal(TILE_SIZE))
    return np.stack([*(sample[0, :TILE_SIZE] for sample in WEIGHT_SAMPLES.values()), signed_zeros])


@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_tile_bytes_are_independent_of_adjacent_tile(vector_isa, format, effort, has_importance):
    tiles = make_distinct_tiles()
    importance = sample_importance(*tiles.shape) * np.logspace(-6, 6, len(tiles), dtype=np.float32)[:, None]
    order = np.ravel(list(itertools.product(range(len(tiles)), repeat=2)))

    def encode_tiles(encode, indices):
        tile_importance = importance[indices].ravel() if has_importance else None
        packed = encode(tiles[indices].reshape(1, -1), format, effort=effort, importance=tile_importance)
        return packed.reshape(len(indices), -1)

    expected = encode_tiles(encode_portable_bytes, np.arange(len(tiles)))[order]
    np.testing.assert_array_equal(encode_tiles(encode_bytes, order), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        *itertools.product(GGML_WEIGHT_FORMATS, [(1, 256), (3, 256), (3, 768)]),
        *itertools.product(SMALL_BLOCK_FORMATS, [(1, 32), (1, 288), (5, 96), (1, 544), (7, 352)]),
    ],
)
def test_odd_tile_counts_and_partial_tiles_match_portable_kernels(vector_isa, format, shape, dtype):
    weights = sample_normal(*shape).astype(dtype)
    for importance in (None, sample_importance(shape[1])):
        expected = encode_portable_bytes(weights, format, importance=importance)
        np.testing.assert_array_equal(encode_bytes(weights, format, importance=importance), expected)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e12, -1e12, 3e38])
@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_invalid_weight_is_reported_in_either_tile_of_pair(vector_isa, format, value):
    for row, column in itertools.product(range(5), (0, TILE_SIZE - 1)):
        weights = sample_normal(5, TILE_SIZE)
        weights[row, column] = value
        with pytest.raises(ValueError) as expected:
            encode_portable_bytes(weights, format)
        with pytest.raises(ValueError) as actual:
            encode_bytes(weights, format)
        assert str(actual.value) == str(expected.value)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("cc"), reason="needs a C compiler for x86-64")
@pytest.mark.parametrize(
    ("header", "supports_16_lanes"),
    [("block/encoder.h", True), ("round_to_nearest.h", False), ("nuq/encoder.h", False), ("gptq.h", False)],
)
def test_8_lane_kernels_fail_to_compile_at_16_lanes(header, supports_16_lanes):
    source = f'#include "nuqcodec/simd/avx512.h"\n#include "nuqcodec/quantize/{header}"\n'
    command = ["cc", "-fsyntax-only", "-march=skylake-avx512", f"-I{nq.get_include()}", "-xc", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)
    assert (result.returncode == 0) == supports_16_lanes, result.stderr
    assert ("NQ_LANES <= 8" in result.stderr) != supports_16_lanes, result.stderr
