"""Tests nuqcodec.nuq: exact clustering, and encoding and decoding of raw NUQ buffers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nuqcodec as nq
from nuqcodec.testing import oracles
from nuqcodec.testing.oracles import compute_squared_error
from nuqcodec.testing.samples import WEIGHT_SAMPLES, make_rng, sample_bytes, sample_normal
from reference_data import GEMMA_VECTORS, NUQ_CASES


def compute_min_kmeans_error(values, k, weights=None):
    """Solve k-means by O(k n^2) dynamic programming, with each cluster's moments taken about its first value."""
    order = np.argsort(values)
    x = np.asarray(values, np.float64)[order]
    w = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)[order]
    cost = np.full((len(x) + 1, len(x) + 1), np.inf)
    for start in range(len(x)):
        shifted, tail_weights = x[start:] - x[start], w[start:]
        cost[start, start] = 0
        sums = np.cumsum(tail_weights * shifted)
        cost[start, start + 1 :] = np.cumsum(tail_weights * shifted**2) - sums**2 / np.maximum(
            np.cumsum(tail_weights), 1e-300
        )
    min_cost = cost[0]
    for _ in range(k - 1):
        min_cost = np.minimum(min_cost, (min_cost[:, None] + cost).min(0))
    return min_cost[-1]


def assert_clustering_is_optimal(values, k, weights=None):
    centroids, labels = nq.nuq.cluster(values, k, weights)
    assert len(centroids) <= k and (np.diff(centroids) > 0).all()
    error = compute_squared_error(values, centroids[labels], 1 if weights is None else weights)
    assert error == pytest.approx(compute_min_kmeans_error(values, k, weights), rel=1e-7, abs=1e-18)


@pytest.mark.parametrize("kind", WEIGHT_SAMPLES)
@pytest.mark.parametrize("k", [1, 2, 16, 100])
def test_cluster_matches_reference_solver(kind, k):
    assert_clustering_is_optimal(WEIGHT_SAMPLES[kind][0, :256], k)
    assert_clustering_is_optimal(WEIGHT_SAMPLES[kind][1, :256], k, make_rng().lognormal(0, 3, 256))


@given(st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 3)), min_size=1, max_size=40), st.integers(1, 8))
def test_cluster_handles_ties_and_zero_weights(pairs, k):
    values, weights = np.array([*pairs, (0, 1)]).T
    assert_clustering_is_optimal(values, k, weights)


def test_cluster_handles_tight_distant_clusters():
    assert_clustering_is_optimal(make_rng().standard_normal(200) + np.resize([0, 1e9, -3e9], 200), 16)


def test_cluster_is_exact_when_split_table_exceeds_memory_limit():
    pairs = np.cumsum(make_rng().uniform(1, 2, 4500))
    centroids, labels = nq.nuq.cluster(np.stack([pairs - 0.1, pairs + 0.1]), 4500)
    np.testing.assert_allclose(centroids, pairs)
    np.testing.assert_array_equal(labels, [np.arange(4500)] * 2)


@pytest.mark.parametrize("factor", [2.0**-1000, 2.0**1000])
def test_cluster_is_scale_invariant(factor):
    values = sample_normal(100).astype(np.float64)
    np.testing.assert_array_equal(nq.nuq.cluster(values * factor)[0], nq.nuq.cluster(values)[0] * factor)


def test_cluster_returns_one_centroid_per_distinct_value():
    centroids, labels = nq.nuq.cluster([3.0, -1.0, 3.0])
    assert (centroids.tolist(), labels.tolist()) == ([-1, 3], [1, 0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], 2), "must not be empty"),
        (([1.0, np.nan], 2), "entry 1 is nan"),
        (([1.0], 0), "k must"),
        (([1.0, 2.0], 1, [1]), "shape"),
        (([1.0, 2.0], 1, [1, -1]), "entry 1 is -1"),
    ],
)
def test_cluster_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        nq.nuq.cluster(*arguments)


@given(st.integers(0, 999), st.integers(0, 999), st.sampled_from(["float32", "float16", "bfloat16"]))
def test_decode_range_reads_any_start_and_zero_pads_out(isa, start, count, dtype):
    stream, count = sample_bytes("NUQ", 999), min(count, 999 - start)
    expected = oracles.decode_bytes(stream, "NUQ", 999)[start : start + count].astype(dtype)
    np.testing.assert_array_equal(nq.nuq.decode_range(stream.tobytes(), start, count, dtype), expected)
    out = nq.nuq.decode_range(stream, start, count, out=np.ones(count + 5, dtype))
    np.testing.assert_array_equal(out, np.concatenate([expected, np.zeros(5, dtype)]))


def test_encode_into_writes_only_target_groups(isa):
    values = sample_normal(1001) * 10
    stream = bytearray(b"\xaa" * (nq.Format.NUQ.packed_size(1001) + 3))
    nq.nuq.encode_into(stream, values[512:], 512)
    assert stream[:288] == b"\xaa" * 288 and stream[-3:] == b"\xaa" * 3
    nq.nuq.encode_into(stream, values[:512], 0)
    assert stream[:-3] == nq.encode(values, "NUQ", scale=1).data.tobytes()


@pytest.mark.parametrize("case", NUQ_CASES)
def test_encode_into_counts_unused_centroids_and_stores_them_as_leading_zeros(isa, case):
    values, stream = GEMMA_VECTORS[f"nuq/{case}/input"], np.zeros_like(GEMMA_VECTORS[f"nuq/{case}/bytes"])
    unused = nq.nuq.encode_into(stream, values, 0)
    decoded = oracles.decode_bytes(stream, "NUQ", values.size)
    groups = [np.unique(decoded[start : start + 256]) for start in range(0, values.size, 256)]
    assert unused == sum(16 - len(group) for group in groups) >= GEMMA_VECTORS[f"nuq/{case}/unused"]
    np.testing.assert_array_equal(oracles.SFP_TABLE[stream[:16]], np.pad(groups[0], (16 - len(groups[0]), 0)))


@pytest.mark.parametrize(
    ("values", "start", "message"),
    [
        (np.array([*sample_normal(300).tolist(), 1.9]), 0, r"\(300,\) is 1.9: NUQ represents magnitudes up to 1.875"),
        (sample_normal(10), 100, "group boundary"),
        (sample_normal(10), -256, "negative"),
        (sample_normal(257), 256, "at least 305 bytes"),
    ],
)
def test_encode_into_leaves_stream_unchanged_on_error(values, start, message):
    stream = np.full(288, 7, np.uint8)
    with pytest.raises(ValueError, match=message):
        nq.nuq.encode_into(stream, values, start)
    assert (stream == 7).all()


def test_stream_functions_reject_read_only_or_small_buffers():
    with pytest.raises(ValueError, match="writable"):
        nq.nuq.encode_into(bytes(144), sample_normal(256), 0)
    with pytest.raises(nq.RowError, match="stream must have at least"):
        nq.nuq.decode_range(bytes(144), 1, 256)
    with pytest.raises(ValueError, match=r"out.size \(3\)"):
        nq.nuq.decode_range(bytes(144), 0, 4, out=np.zeros(3, np.float32))
