"""Describes the CUDA arrays and streams of other libraries, without copying them or calling CUDA.

This is not part of the "cuda" backend, because every backend whose `memory` is "cuda" receives these descriptions.
"""

import functools
import sys
from typing import Any

import numpy as np

from nuqcodec.core import _dlpack
from nuqcodec.core._compat import get_torch_stream
from nuqcodec.core.device_arrays import DeviceArray
from nuqcodec.core.devices import Stream
from nuqcodec.core.dtypes import BFLOAT16

DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # device and managed memory
_NUMPY_KINDS_BY_DLPACK_CODE = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_LEGACY_STREAM = 1
"""The value by which DLPack and `__cuda_array_interface__` denote CUDA's default stream, whose handle is 0."""


@functools.cache
def _get_numpy_dtype(torch_dtype: object) -> np.dtype[Any]:
    return np.dtype(str(torch_dtype).removeprefix("torch."))


def describe_torch_tensor(tensor: Any, torch: Any, argument_name: str) -> DeviceArray:
    """Return a view of a torch CUDA tensor, on torch's current stream."""
    if tensor.is_neg():
        raise TypeError(f"{argument_name} is a negated view; call resolve_neg() on it")
    if not (pointer := tensor.data_ptr()) and tensor.numel():
        raise TypeError(f"{argument_name} is a {type(tensor).__name__} that has no data pointer")
    device, dtype = tensor.get_device(), _get_numpy_dtype(tensor.dtype)
    strides = None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride())
    return DeviceArray(
        tensor, pointer, tuple(tensor.shape), dtype, strides, device, get_torch_stream(torch, device), True
    )


def describe_cuda_interface(array: Any, interface: dict[str, Any], argument_name: str) -> DeviceArray:
    """Return a view of `array`, whose `__cuda_array_interface__` is `interface`."""
    dtype = getattr(array, "dtype", None)  # typestr cannot express bfloat16
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
    if interface.get("mask") is not None or not dtype.isnative:
        raise TypeError(f"{argument_name} is a masked or big-endian device array, which is not supported")
    (pointer, read_only), stream = interface["data"], interface.get("stream")
    handle = 0 if stream in (None, _LEGACY_STREAM) else get_stream_handle(stream)
    shape, is_cupy = tuple(interface["shape"]), (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray)
    strides, declares_stream = interface.get("strides"), stream is not None
    return DeviceArray(
        array, pointer, shape, dtype, strides, None, handle, bool(is_cupy), not read_only, declares_stream
    )


def describe_dlpack_array(array: Any, device: int, stream: Stream, argument_name: str) -> DeviceArray:
    """Return a view of a DLPack array on the CUDA device with index `device`, which `stream` may then read."""
    stream = stream if type(stream) is int else 0  # the producer must never receive a stream of another device type
    try:
        capsule = array.__dlpack__(stream=stream or _LEGACY_STREAM)
        pointer, shape, strides, code, bits = _dlpack.describe_capsule(capsule)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{argument_name} cannot be read through DLPack: {error}") from error
    if code != _dlpack.BFLOAT and code not in _NUMPY_KINDS_BY_DLPACK_CODE:
        raise TypeError(f"{argument_name} has DLPack type code {code}, which has no NumPy dtype")
    dtype = BFLOAT16 if code == _dlpack.BFLOAT else np.dtype(f"{_NUMPY_KINDS_BY_DLPACK_CODE[code]}{bits // 8}")
    return DeviceArray(capsule, pointer, shape, dtype, strides, device, stream)


def get_stream_handle(stream: Any) -> Stream:
    """Return the caller's `stream` argument in the form that a backend receives.

    Args:
        stream: A CUDA stream handle; a stream object of torch, CuPy, PyCUDA or cuda-python; or a stream object of a
            backend for another device type, which has the attribute `__nuqcodec_device__`.

    Returns:
        The integer handle of a CUDA stream, which is 0 for the default stream. Any other stream is returned unchanged.

    Raises:
        TypeError: `stream` is none of these.
    """
    if not isinstance(stream, int):
        if hasattr(stream, "__cuda_stream__"):
            stream = stream.__cuda_stream__()[1]
        elif hasattr(stream, "__nuqcodec_device__"):
            return stream
        elif name := next((name for name in ("cuda_stream", "ptr", "handle") if hasattr(stream, name)), None):
            stream = int(getattr(stream, name))
        else:
            raise TypeError(f"stream must be a stream object or a CUDA stream handle, got {type(stream).__name__}")
    return 0 if stream == _LEGACY_STREAM else int(stream)
