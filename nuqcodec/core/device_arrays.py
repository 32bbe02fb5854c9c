"""The forms in which a backend receives arrays in device memory."""

import math
from typing import Any, NamedTuple

import numpy as np

from nuqcodec.core import _dlpack
from nuqcodec.core.devices import CUDA, Device, Stream, intern_device
from nuqcodec.core.dtypes import BFLOAT16


class DeviceArray:
    """A view of an array in device memory. It is valid for the duration of the call that receives it.

    The operations accept any object whose method `__nuqcodec_array__()` returns such a view. That is how a backend
    exposes its own array class. The CUDA arrays of other libraries need no such method.

    Attributes:
        owner: The object that keeps the memory alive.
        pointer: The device address of the first element or, on a device without addresses, its byte offset in `owner`.
        shape: The length of each dimension.
        dtype: The NumPy dtype of the elements.
        strides: The strides in bytes, or None if the array is C-contiguous.
        device: The device index, or None if the array's library does not report it.
        stream: The stream that produced the array. For CUDA it is a handle, and 0 is the default stream.
        is_current: Whether `stream` is the current stream of the array's library. If so, a call that has no `stream`
            argument runs on it.
        writable: Whether kernels may write to the array.
        declares_stream: Whether `__cuda_array_interface__` specified `stream`. If so, work on any other stream must
            wait for it.
        device_type: The `Device.type` of the memory. A backend receives only arrays for which this equals its `memory`.
    """

    __slots__ = (
        "declares_stream", "device", "device_type", "dtype", "is_current", "owner", "pointer", "shape", "stream",
        "strides", "writable",
    )  # fmt: skip

    def __init__(
        self,
        owner: Any,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
        device: int | None = None,
        stream: Stream = 0,
        is_current: bool = False,
        writable: bool = True,
        declares_stream: bool = False,
        device_type: str = CUDA.type,
    ) -> None:
        self.owner, self.pointer, self.shape, self.dtype, self.writable = owner, pointer, shape, dtype, writable
        self.strides = None if strides is None or _is_contiguous(shape, strides, dtype.itemsize) else strides
        self.device, self.device_type = device, device_type
        self.stream, self.is_current = stream, is_current
        self.declares_stream = declares_stream

    @property
    def location(self) -> Device:
        """`device_type` and `device` as one value."""
        return intern_device(self.device_type, self.device)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether the array is writable, aligned and C-contiguous, as an output must be."""
        return self.writable and self.strides is None and not self.pointer % self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The total size of the elements in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


class Blank(NamedTuple):
    """A placeholder for `out`, for which a device backend allocates the result and returns it.

    Attributes:
        shape: The shape of the result.
        dtype: The dtype of the result: float32, float16 or bfloat16.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    expected_stride = itemsize
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected_stride:
            return 0 in shape
        expected_stride *= length
    return True


def export_dlpack(array: DeviceArray, dlpack_device: tuple[int, int]) -> object:
    """Return a DLPack capsule for a backend's array class to return from `__dlpack__`. It does not synchronize.

    Args:
        array: A C-contiguous array of floats or unsigned integers. The capsule keeps it and its `owner` alive.
        dlpack_device: The `DLDeviceType` and the device index, as `__dlpack_device__` returns them.
    """
    dtype = array.dtype
    type_code = _dlpack.BFLOAT if dtype == BFLOAT16 else _dlpack.FLOAT if dtype.kind == "f" else _dlpack.UNSIGNED
    return _dlpack.export_array(array, array.pointer, array.shape, type_code, 8 * dtype.itemsize, *dlpack_device)
