"""Calls ggml's encoders and decoders, which run on the calling thread."""

from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asv_benches.baselines.ggml_api import TYPE_IDS, load_library
from asv_benches.support.workloads import ACTIVATION_FORMATS, BLOCK_SIZES
from nuqcodec import Format


def _get_pointer(array: NDArray[Any] | None) -> c_void_p:
    return c_void_p(None if array is None else array.ctypes.data)


def encode_weights(weights: NDArray[Any], format: str, importance: NDArray[Any] | None = None) -> NDArray[np.uint8]:
    """Encode `weights` of shape (..., k), with optional `importance` of shape (k,), and return the flat bytes."""
    weights = np.ascontiguousarray(weights, np.float32)
    column_count = weights.shape[-1]
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32).reshape(column_count)
    if column_count % BLOCK_SIZES[format]:  # ggml would abort the process
        raise ValueError(f"weights.shape[-1] ({column_count}) must be a multiple of {BLOCK_SIZES[format]} for {format}")
    data = np.zeros(Format(format).packed_size(weights.size), np.uint8)
    pointers = _get_pointer(weights), _get_pointer(data)
    if format in ACTIVATION_FORMATS:
        load_library()[f"quantize_row_q{format[1:]}_ref"](*pointers, c_int64(weights.size))
    else:
        start_and_shape = map(c_int64, (0, weights.size // column_count, column_count))
        load_library().ggml_quantize_chunk(TYPE_IDS[format], *pointers, *start_and_shape, _get_pointer(importance))
    return data


def decode_weights(data: NDArray[np.uint8], format: str, out: NDArray[np.float32]) -> NDArray[np.float32]:
    """Decode the bytes `data` into the contiguous float32 array `out`, and return `out`."""
    if out.dtype != np.float32:
        raise ValueError(f"out.dtype must be float32, got {out.dtype}")
    if data.size != (nbytes := Format(format).packed_size(out.size)):
        raise ValueError(f"data.size ({data.size}) must be {nbytes} for {out.size} weights in {format}")
    suffix = format.lower().replace("_k", "_K")
    load_library()[f"dequantize_row_{suffix}"](_get_pointer(data), _get_pointer(out), c_int64(out.size))
    return out
