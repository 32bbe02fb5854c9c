"""Validates the optional arguments of the operations, and converts them to the forms that backends receive.

Each `validate_*` function returns the converted argument. It raises TypeError for a wrong type or dtype, and
ValueError for a wrong shape or value.
"""

import math
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nuqcodec.backend import Effort, Precision, Rows, Stream
from nuqcodec.core.arrays import (
    Array,
    copy_to_host,
    get_array_view,
    get_float_view,
    has_device_interface,
    validate_non_negative,
)
from nuqcodec.core.device_arrays import DeviceArray
from nuqcodec.core.dtypes import FLOAT32, OUTPUT_DTYPES
from nuqcodec.core.formats import Format
from nuqcodec.core.hessian import Hessian
from nuqcodec.errors import RowError

PRECISIONS: tuple[Precision, ...] = get_args(Precision)
EFFORTS: tuple[Effort, ...] = get_args(Effort)


def make_precision_error(precision: object) -> ValueError:
    """Return the error for a `precision` that is not in `PRECISIONS`."""
    return ValueError(f"precision must be 'fast', 'fine' or 'exact', got {precision!r}")


def make_effort_error(effort: object) -> ValueError:
    """Return the error for an `effort` that is not in `EFFORTS`."""
    return ValueError(f"effort must be one of {', '.join(map(repr, EFFORTS))}, got {effort!r}")


def validate_scale(scale: float, format: Format) -> float:
    """Return the tensor scale for encoding, which must be a power of two in the normal range of float32."""
    if not format.has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale, so scale must be None, got {scale}")
    if not 2.0**-126 <= scale <= 2.0**127 or math.frexp(scale)[0] != 0.5:
        raise ValueError(f"scale must be a power of two from 2**-126 to 2**127, got {scale}")
    return float(scale)


def validate_device_index(device: object) -> int | None:
    """Return the `device` argument as an int or None. Its range depends on the backend, so it is checked later."""
    if device is None:
        return None
    if isinstance(device, bool) or not isinstance(device, int | np.integer):
        raise TypeError(f'device must be an integer index, as in backend="cuda", device=1, got {device!r}')
    return int(device)


def validate_importance(importance: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return `importance` with shape (matrix_count, K), or (1, K) if it is shared, for weights of `shape`."""
    array, maximum = validate_non_negative(importance, "importance")
    k, batch_shape = shape[-1], shape[:-2]
    matrix_count = math.prod(batch_shape)
    if array.shape not in ((k,), (1, k), (*batch_shape, k), (matrix_count, k), (matrix_count * k,)):
        alternative = f" or {(*batch_shape, k)}" if batch_shape else ""
        raise ValueError(
            f"importance must have shape {(k,)}{alternative} for weights of shape {shape}, got {array.shape}"
        )
    if maximum and not 1e-20 < maximum < 1e20:  # only ratios matter, so rescale to avoid float32 overflow and underflow
        array = np.ldexp(array.astype(np.float64), -math.frexp(maximum)[1])
    return np.require(array, np.float32, ["C", "A"]).reshape(-1 if array.size else 1, k)


def validate_hessians(hessian: Any, shape: tuple[int, ...]) -> list[Hessian]:
    """Return one factored Hessian for each matrix of weights of `shape`, or one for all matrices."""
    k, batch_shape = shape[-1], shape[:-2]
    if isinstance(hessian, Hessian):
        if hessian.size != k:
            raise ValueError(f"hessian.size ({hessian.size}) must equal the last dimension of weights ({k})")
        return [hessian]
    moments = copy_to_host(hessian, "hessian")
    if moments.shape not in ((k, k), (*batch_shape, k, k)):
        alternative = f" or {(*batch_shape, k, k)}" if batch_shape else ""
        raise ValueError(
            f"hessian must have shape {(k, k)}{alternative} for weights of shape {shape}, got {moments.shape}"
        )
    return [Hessian(moments[index]) for index in np.ndindex(moments.shape[:-2])]


def validate_rows(rows: Any, row_count: int, stream: Stream) -> tuple[Rows, tuple[int, ...]]:
    """Return the indices that `rows` selects from an axis of length `row_count`, as in NumPy, and their shape.

    A host index that is out of bounds raises RowError. Indices on a device are not read, and so are not checked.
    """
    if isinstance(rows, slice):
        selected = range(row_count)[rows]
        if selected.step == 1:
            return selected, (len(selected),)
        return np.arange(selected.start, selected.stop, selected.step, dtype=np.int64), (len(selected),)
    indices = get_array_view(rows, "rows", stream)
    if isinstance(indices, DeviceArray):
        if indices.dtype not in (np.int32, np.int64):
            raise TypeError(f"rows on a device must be int32 or int64, got {indices.dtype}")
        return indices, indices.shape
    if indices.dtype.kind == "b":
        if indices.shape != (row_count,):
            raise RowError(f"a boolean mask in rows must have shape {(row_count,)}, got {indices.shape}")
        indices = np.flatnonzero(indices)
    if not indices.size:
        return range(0), indices.shape
    if indices.dtype.kind not in "iu":
        raise TypeError(f"rows must be a slice or integers, got {indices.dtype}")
    min_index, max_index = int(indices.min()), int(indices.max())
    if min_index < -row_count or max_index >= row_count:
        raise RowError(f"row {max_index if max_index >= row_count else min_index} is out of range for {row_count} rows")
    flat = indices.astype(np.int64, order="C").reshape(-1)  # a copy, which no other thread can modify
    return (flat % row_count if min_index < 0 else flat), indices.shape


def validate_expert_indices(indices: Any, expert_count: int, stream: Stream) -> Array:
    """Return `indices`, of shape (tokens, top_k), as a device array or as contiguous int64 on the host.

    A host index outside `range(expert_count)` raises RowError. Indices on a device are not read, and so not checked.
    """
    array = get_array_view(indices, "indices", stream)
    if len(array.shape) != 2:
        raise ValueError(f"indices must have shape (tokens, top_k), got {array.shape}")
    if isinstance(array, DeviceArray):
        if array.dtype not in (np.int32, np.int64):
            raise TypeError(f"indices on a device must be int32 or int64, got {array.dtype}")
        if array.size and not expert_count:
            raise RowError("indices must be empty, because weights has 0 experts")
        return array
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {array.dtype}")
    contiguous = array.astype(np.int64, order="C")  # a copy, which no other thread can modify
    unsigned = contiguous.view(np.uint64)  # so that one comparison rejects negative indices too
    if array.size and unsigned.max() >= expert_count:
        token, slot = np.argwhere(unsigned >= expert_count)[0]
        raise RowError(f"indices[{token}, {slot}] is {array[token, slot]}, out of range for {expert_count} experts")
    return contiguous


def validate_output_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """Return `dtype` as one of `OUTPUT_DTYPES`. None means float32."""
    if dtype is None:
        return FLOAT32
    if np.dtype(dtype) not in OUTPUT_DTYPES:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, got {np.dtype(dtype)}")
    return np.dtype(dtype)


def validate_bias(bias: Any, shape: tuple[int, ...], stream: Stream) -> Array:
    """Return `bias`, which must have `shape`, as a device array or as contiguous float32 on the host."""
    array = get_float_view(bias, "bias", stream)
    if array.shape != shape:
        raise ValueError(f"bias must have shape {shape}, got {array.shape}")
    if isinstance(array, DeviceArray) or (array.dtype is FLOAT32 and array.flags.carray):
        return array
    return array.astype(np.float32, order="C")


def validate_out(
    out: Any, dtype: DTypeLike | None, shape: tuple[int, ...] | None = None, stream: Stream = None
) -> Array:
    """Return a view of `out` that a kernel can write to. It must have `dtype` and `shape`, unless they are None."""
    if type(out) is np.ndarray:
        view: Array = out
    elif hasattr(out, "__dlpack__") or has_device_interface(out):
        view = get_array_view(out, "out", stream)
    else:
        raise TypeError(f"out must be an array, got {type(out).__name__}")
    if view.dtype not in OUTPUT_DTYPES:
        raise TypeError(f"out must be float32, float16 or bfloat16, got {view.dtype}")
    if dtype is not None and view.dtype != validate_output_dtype(dtype):
        raise TypeError(f"out is {view.dtype}, but dtype is {np.dtype(dtype)}")
    if shape is not None and view.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {view.shape}")
    if not (view.is_plain if isinstance(view, DeviceArray) else view.flags.carray):
        raise ValueError("out must be writable, aligned and C-contiguous")
    return view
