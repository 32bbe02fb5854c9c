"""Low-level NUQ functions: exact 1-D k-means, and access to raw NUQ byte buffers.

A raw buffer is called `stream`, as in gemma.cpp, and is unrelated to CUDA streams. It is a sequence of groups of 256
values, each stored as a table of 16 SFP centroids followed by 4-bit indices. It has no tensor scale.
"""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nuqcodec import codec, validation
from nuqcodec.backend import Effort
from nuqcodec.codec._native import find_cluster_starts
from nuqcodec.core.arrays import get_host_byte_view, get_host_float_view, get_host_view, validate_non_negative
from nuqcodec.core.formats import Format
from nuqcodec.errors import RowError

__all__ = ["cluster", "decode_range", "encode_into"]

_GROUP_SIZE = Format.NUQ.block_size


def cluster(values: Any, k: int = 16, weights: Any = None) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Solve weighted 1-D k-means exactly, in O(k n log n) time and O(n) memory for n values.

    Args:
        values: Finite integers or floats of any shape, in host memory.
        k: The maximum number of clusters.
        weights: The non-negative weight of each value's squared error, with the shape of `values`. A value of weight
            0 does not affect the centroids, and is assigned to the nearest one. If `weights` is None or all zero,
            the values are weighted equally.

    Returns:
        `(centroids, labels)`. `centroids` is ascending float64, and minimizes the weighted squared error. It has `k`
        entries, or one for each distinct value of positive weight if there are fewer. `labels` has the shape of
        `values`, and holds the index of each value's centroid.

    Raises:
        TypeError: `values` or `weights` does not contain real numbers in host memory, or `k` is not an integer.
        ValueError: `k` is less than 1; `values` is empty or not finite; or `weights` has the wrong shape, or is
            negative or not finite.
    """
    if operator.index(k) < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    view = get_host_view(values, "values")
    points = (view if view.dtype.kind in "iu" else get_host_float_view(view, "values")).astype(np.float64)
    if not points.size:
        raise ValueError("values must not be empty")
    if not np.isfinite(points).all():
        index = int(np.isfinite(points).argmin())
        raise ValueError(f"values must be finite, but entry {index} is {points.flat[index]}")
    distinct, inverse = np.unique(points.reshape(-1), return_inverse=True)
    total_weights = np.bincount(inverse, _normalize_weights(weights, points.shape)).astype(np.float64)
    centroids = _compute_centroids(distinct[total_weights > 0], total_weights[total_weights > 0], k)
    labels = np.searchsorted(centroids[:-1] / 2 + centroids[1:] / 2, distinct)
    return centroids, labels[inverse].reshape(points.shape)


def _normalize_weights(weights: Any, shape: tuple[int, ...]) -> NDArray[np.float64] | None:
    """Return the flattened `weights` divided by their maximum, or None for equal weights."""
    if weights is None:
        return None
    array, maximum = validate_non_negative(weights, "weights")
    if array.shape != shape:
        raise ValueError(f"weights must have the shape of values, {shape}, got {array.shape}")
    return array.astype(np.float64).reshape(-1) / maximum if maximum else None


def _compute_centroids(values: NDArray[np.float64], weights: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """Return the optimal centroids of distinct, ascending `values` with positive `weights`."""
    if len(values) <= k:
        return values
    exponent = math.frexp(max(-values[0], values[-1]))[1]
    scaled = np.ldexp(values, -exponent)  # so that squares neither overflow nor underflow
    starts = find_cluster_starts(scaled, weights, k)
    offsets = scaled - np.repeat(scaled[starts], np.diff(starts, append=len(scaled)))  # from each cluster's minimum
    means = scaled[starts] + np.add.reduceat(offsets * weights, starts) / np.add.reduceat(weights, starts)
    return np.asarray(np.ldexp(means, exponent))


def _check_range(stream: NDArray[np.uint8], start: int, count: int) -> None:
    if operator.index(start) < 0 or operator.index(count) < 0:
        raise RowError(f"start ({start}) and count ({count}) must be non-negative")
    if (min_nbytes := Format.NUQ.packed_size(int(start) + int(count))) > stream.size:
        raise RowError(
            f"stream must have at least {min_nbytes} bytes for {count} values at start={start}, got {stream.size}"
        )


def encode_into(stream: Any, values: Any, start: int = 0, *, importance: Any = None, effort: Effort = "default") -> int:
    """Encode `values` into part of a raw NUQ buffer. If an exception is raised, the buffer is unchanged.

    Args:
        stream: A writable, contiguous byte buffer in host memory, of at least
            `Format.NUQ.packed_size(start + values.size)` bytes.
        values: Host floats of any shape, read in C order, with magnitudes of at most 1.875. A final group of fewer
            than 256 values gets a table for those values only, so it must be the last group in the buffer.
        start: The index in the buffer, counted in values, of the first value. It must be a multiple of 256.
        importance: The weight of each column's squared error, as in `nuqcodec.encode`.
        effort: "fast", "default" or "best", as in `nuqcodec.encode`.

    Returns:
        The total number of unused centroids in the groups that were written.

    Raises:
        EncodeError: A value is not finite, or its magnitude exceeds 1.875.
        RowError: `start` is negative, or `stream` is too small.
        TypeError: `stream` is not bytes, `values` is not floats, or either is not in host memory.
        ValueError: `stream` is read-only or not contiguous, or `start`, `importance` or `effort` is invalid.
    """
    packed = get_host_byte_view(stream, "stream")
    if not packed.flags.writeable:
        raise ValueError("stream must be writable")
    values = np.atleast_1d(get_host_float_view(values, "values"))
    _check_range(packed, start, values.size)
    if start % _GROUP_SIZE:
        raise ValueError(f"start must be on a group boundary, a multiple of {_GROUP_SIZE}, got {start}")
    if effort not in validation.EFFORTS:
        raise validation.make_effort_error(effort)
    if importance is not None:
        importance = validation.validate_importance(importance, values.shape)
    encoded = np.empty(Format.NUQ.packed_size(values.size), np.uint8)  # so that a failure leaves `stream` unchanged
    unused_centroid_count = codec.encode_into(encoded, values, Format.NUQ, importance, effort, 1.0)
    offset = Format.NUQ.packed_size(int(start))
    packed[offset : offset + encoded.size] = encoded
    return unused_centroid_count


def decode_range(stream: Any, start: int, count: int, dtype: DTypeLike | None = None, out: Any = None) -> NDArray[Any]:
    """Decode a range of values from a raw NUQ buffer.

    Args:
        stream: A contiguous byte buffer in host memory.
        start: The index of the first value. It need not be on a group boundary.
        count: The number of values to decode.
        dtype: float32, float16 or bfloat16. The default is `out.dtype`, or float32 without `out`.
        out: A writable, aligned, C-contiguous host array of at least `count` elements. Any further elements are set
            to zero.

    Returns:
        `out`, or a new array of shape (count,).

    Raises:
        RowError: `start` or `count` is negative, or the range extends past the end of `stream`.
        TypeError: `stream` is not bytes, `dtype` or `out.dtype` is invalid, or an array is not in host memory.
        ValueError: `out` is too small, has the wrong layout or overlaps `stream`.
    """
    packed = get_host_byte_view(stream, "stream")
    _check_range(packed, start, count)
    if out is None:
        out = np.empty(count, validation.validate_output_dtype(dtype))
    target = get_host_view(validation.validate_out(out, dtype), "out").reshape(-1)
    if target.size < count:
        raise ValueError(f"out.size ({target.size}) must be at least count ({count})")
    if np.may_share_memory(target, packed):
        raise ValueError("out overlaps stream")
    codec.decode_into(packed, Format.NUQ, 1.0, target[:count], start, None)
    target[count:] = 0
    result: NDArray[Any] = out
    return result
