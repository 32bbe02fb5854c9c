"""Tests argument validation of linear and indexed_linear, and the handling of prepared tensors."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.samples import sample_normal

X = sample_normal(2, 256)
PACKED = nq.encode(sample_normal(9, 256), "Q4_K")


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"weights": X}, TypeError, "QuantizedTensor or a PreparedTensor"),
        ({"weights": nq.encode(X[0], "Q4_K")}, ValueError, "two dimensions"),
        (
            {"weights": nq.encode(sample_normal(2, 9, 256), "Q4_K"), "x": sample_normal(3, 1, 256)},
            ValueError,
            "3 is not a multiple of 2",
        ),
        ({"weights": nq.prepare(PACKED), "backend": "other"}, ValueError, "prepared for the backend 'cpu'"),
        ({"x": X[:, 1:]}, ValueError, "last dimension"),
        ({"x": np.float32(1)}, ValueError, "last dimension"),
        ({"x": X.astype(int)}, TypeError, "x must be float"),
        ({"x": nq.encode(X, "Q8_0")}, TypeError, "Q8_1 or Q8_K"),
        ({"bias": np.ones(8)}, ValueError, r"bias must have shape \(9,\)"),
        ({"precision": "high"}, ValueError, "precision must be"),
        ({"out": np.empty((9, 2), "f4")}, ValueError, r"shape \(2, 9\)"),
        ({"out": np.empty((2, 9), "f8")}, TypeError, "out must be float32"),
        ({"out": X.reshape(-1)[:18].reshape(2, 9)}, ValueError, "overlaps"),
        ({"weights": dataclasses.replace(nq.prepare(PACKED), shape=(900, 256))}, ValueError, "is too small for"),
    ],
)
def test_linear_rejects_invalid_arguments(overrides, error, message):
    with pytest.raises(error, match=message):
        nq.linear(**{"x": X, "weights": PACKED} | overrides)


EXPERTS = nq.encode(sample_normal(3, 9, 256), "Q4_K")


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"weights": X}, TypeError, "QuantizedTensor or a PreparedTensor"),
        ({"weights": PACKED}, ValueError, r"shape \(experts, N, K\), got \(9, 256\)"),
        ({"weights": nq.prepare(EXPERTS), "backend": "other"}, ValueError, "prepared for the backend 'cpu'"),
        ({"weights": dataclasses.replace(nq.prepare(EXPERTS), shape=(3, 900, 256))}, ValueError, "is too small for"),
        ({"indices": [[0, 1], [3, 2]]}, nq.RowError, r"indices\[1, 0\] is 3, out of range for 3 experts"),
        ({"indices": [[0, -1], [1, 2]]}, IndexError, r"indices\[0, 1\] is -1"),
        ({"indices": np.full((2, 2), 2**64 - 1, np.uint64)}, nq.RowError, "is 18446744073709551615"),
        ({"indices": [0, 1]}, ValueError, r"shape \(tokens, top_k\), got \(2,\)"),
        ({"indices": np.zeros((2, 2))}, TypeError, "indices must be integers, got float64"),
        ({"indices": np.zeros((2, 2), bool)}, TypeError, "indices must be integers, got bool"),
        ({"x": X[:1]}, ValueError, r"x must have shape \(2, 256\) or \(2, 2, 256\)"),
        ({"x": sample_normal(2, 3, 256)}, ValueError, r"got \(2, 3, 256\)"),
        ({"x": nq.encode(X, "Q8_1")}, TypeError, "x must be an array of floats"),
        ({"bias": np.ones(9)}, ValueError, r"bias must have shape \(3, 9\)"),
        ({"precision": "high"}, ValueError, "precision must be"),
        ({"out": np.empty((4, 9), "f4")}, ValueError, r"shape \(2, 2, 9\)"),
        ({"out": X.reshape(-1)[:36].reshape(2, 2, 9)}, ValueError, "overlaps"),
    ],
)
def test_indexed_linear_rejects_invalid_arguments(overrides, error, message):
    with pytest.raises(error, match=message):
        nq.indexed_linear(**{"x": X, "weights": EXPERTS, "indices": [[0, 1], [2, 2]]} | overrides)


def test_linear_broadcasts_vector_over_batched_weights():
    batched = nq.encode(sample_normal(3, 9, 256), "Q4_K")
    np.testing.assert_array_equal(nq.linear(X[0], batched), nq.linear(X[:1], batched)[:, 0])


def test_prepared_tensor_supports_decode_deepcopy_and_pickle():
    prepared = nq.prepare(PACKED)
    assert nq.prepare(prepared) is prepared and not np.shares_memory(prepared.data, PACKED.data)
    np.testing.assert_array_equal(nq.decode(prepared, rows=[8, 1]), nq.decode(PACKED)[[8, 1]])
    for duplicate in (copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        np.testing.assert_array_equal(nq.linear(X, duplicate), nq.linear(X, PACKED))
