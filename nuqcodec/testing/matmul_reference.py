"""Reference operands and tolerances for matmul tests.

The reference is a float64 matmul on the decoded weights, so the comparison excludes the weights' quantization error.
"""

import functools
from typing import Any

import numpy as np

import nuqcodec as nq
from nuqcodec.backend import Precision
from nuqcodec.testing import oracles
from nuqcodec.testing.samples import AnyArray, sample_normal

TOLERANCES: dict[Precision, float] = {"fast": 1e-2, "fine": 1e-3, "exact": 1e-5}
"""The maximum relative RMS error of `linear` for each value of `precision`."""


def decode_to_float64(tensor: nq.QuantizedTensor) -> Any:
    """Decode a host tensor with the reference decoder, to a float64 array of `tensor.shape` that includes its scale."""
    values = oracles.decode_bytes(tensor.data, tensor.format, tensor.size).reshape(tensor.shape)
    return values.astype(np.float64) * tensor.scale


@functools.cache
def get_test_weights(format: str, *shape: int) -> tuple[nq.QuantizedTensor, AnyArray]:
    """Return normally distributed weights of `shape` in `format`, and their decoded float64 values.

    The result is cached, so callers must not modify it.
    """
    # The period, 65,531, is odd, so that rows and blocks do not repeat.
    tensor = nq.encode(np.resize(sample_normal(1 << 16, seed=7)[:-5], shape), format, effort="fast")
    return tensor, decode_to_float64(tensor)


def compute_relative_error(actual: AnyArray, expected: AnyArray) -> Any:
    """Return `norm(actual - expected) / norm(expected)`, after asserting that the shapes are equal."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype(np.float64) - expected) / max(float(np.linalg.norm(expected)), 1e-300)


def assert_matmul_close(actual: AnyArray, x: AnyArray, weights: AnyArray, precision: Precision = "fast") -> None:
    """Assert that `actual` equals `x @ weights.T` within the tolerance of `precision`.

    A result with few elements can be near zero by cancellation. The error is therefore relative to the expected norm
    for independent operands, and the tolerance is tripled below 100 elements.

    Args:
        actual: The result to check, of shape (..., N).
        x: The activations, of shape (..., K).
        weights: The decoded weights, of shape (N, K).
        precision: A key of `TOLERANCES`.
    """
    x = np.asarray(x, np.float64)
    expected_norm = np.linalg.norm(x) * np.linalg.norm(weights) / np.sqrt(max(x.shape[-1], 1))
    tolerance = (3 if actual.size < 100 else 1) * TOLERANCES[precision]
    assert actual.shape == (*x.shape[:-1], len(weights))
    assert np.linalg.norm(actual - x @ weights.T) <= tolerance * expected_norm


def assert_indexed_matmul_close(
    actual: AnyArray, x: AnyArray, weights: AnyArray, indices: AnyArray, precision: Precision = "fast"
) -> None:
    """Assert that `actual[t, j]` equals `x[t, j] @ weights[indices[t, j]].T` within the tolerance of `precision`.

    Errors are relative to the expected magnitude of their own row, as if its operands were independent.

    Args:
        actual: The result to check, of shape (tokens, top_k, N).
        x: The activations, of shape (tokens, top_k, K), (tokens, 1, K) or (tokens, K).
        weights: The decoded weights, of shape (experts, N, K).
        indices: The experts, of shape (tokens, top_k).
        precision: A key of `TOLERANCES`.
    """
    n, k = weights.shape[1:]
    assert actual.shape == (*indices.shape, n)
    x = np.broadcast_to(np.asarray(x, np.float64).reshape(len(x), -1, k), (*indices.shape, k))
    errors = np.empty(actual.shape)
    for expert in np.unique(indices):
        rows, matrix = x[is_routed := indices == expert], weights[expert]
        magnitudes = np.linalg.norm(rows, axis=1, keepdims=True) * np.sqrt(np.mean(matrix**2))
        errors[is_routed] = (actual[is_routed] - rows @ matrix.T) / magnitudes
    assert np.sqrt(np.mean(errors**2)) <= (3 if actual.size < 100 else 1) * TOLERANCES[precision]
    assert abs(errors).max() <= 10 * TOLERANCES[precision]
