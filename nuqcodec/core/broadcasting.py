"""Broadcasting of the batch dimensions of a matmul, for `x` of shape (..., M, K) and weights of shape (..., N, K).

The rules are those of `numpy.matmul`, with one extension, as in ggml: a batch dimension of `x` may be any multiple r
of the weights', in which case r consecutive matrices of `x` are multiplied by the same weight matrix.
"""

import math

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


def _align_batch_dimensions(x_shape: Shape, weights_shape: Shape) -> list[tuple[int, int]]:
    """Return (x length, weights length) for each batch dimension, with the shorter shape padded on the left with 1."""
    ndim = max(len(x_shape), len(weights_shape)) - 2
    x_batch, weights_batch = ((1,) * (ndim - len(batch)) + batch for batch in (x_shape[:-2], weights_shape[:-2]))
    return list(zip(x_batch, weights_batch, strict=True))


def compute_matmul_shape(x_shape: Shape, weights_shape: Shape) -> Shape:
    """Return the shape of the result, (..., M, N), or (..., N) for a 1-D `x`. Raise ValueError if there is none."""
    batch_shape = []
    for x_length, weights_length in _align_batch_dimensions(x_shape, weights_shape):
        if x_length not in (1, weights_length) and (not weights_length or x_length % weights_length):
            raise ValueError(
                f"x of shape {x_shape} does not broadcast over weights of shape {weights_shape}: "
                f"batch dimension {x_length} is not a multiple of {weights_length}"
            )
        batch_shape.append(weights_length if x_length == 1 else x_length)
    return (*batch_shape, *x_shape[-2:-1], weights_shape[-2])


def get_batch_dimensions(x_shape: Shape, weights_shape: Shape) -> list[tuple[int, int, int]]:
    """Return (result length, x length, weights length) for each batch dimension of a matmul, outermost first.

    Args:
        x_shape: The shape of the activations, (..., M, K) or (K,).
        weights_shape: The shape of the weights, (..., N, K).

    Raises:
        ValueError: The batch dimensions do not broadcast.
    """
    result_shape = compute_matmul_shape(x_shape, weights_shape)
    aligned = _align_batch_dimensions(x_shape, weights_shape)
    return [(length, *pair) for length, pair in zip(result_shape, aligned, strict=False)]


def pair_up(x_shape: Shape, weights_shape: Shape) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return which matrix of `x` and which weight matrix produce each matrix of a batched matmul.

    Args:
        x_shape: The shape of the activations, (..., M, K) or (K,).
        weights_shape: The shape of the weights, (..., N, K).

    Returns:
        `(x_indices, weight_indices)`, each of shape (matrix_count,). With all batch dimensions flattened in C order,
        `result[i] = x[x_indices[i]] @ weights[weight_indices[i]].T`.

    Raises:
        ValueError: The batch dimensions do not broadcast.
    """
    dimensions = get_batch_dimensions(x_shape, weights_shape)
    batch_shape = [length for length, _, _ in dimensions]
    x_indices, weight_indices = np.zeros((2, math.prod(batch_shape)), np.intp)
    coordinates = np.indices(batch_shape).reshape(len(batch_shape), x_indices.size)
    for coordinate, (length, x_length, weights_length) in zip(coordinates, dimensions, strict=True):
        x_indices = x_indices * x_length + coordinate * x_length // length
        weight_indices = weight_indices * weights_length + coordinate * weights_length // length
    return x_indices, weight_indices
