"""Zero-copy views of the caller's arrays: NumPy arrays for host memory, and `DeviceArray`s for device memory.

`argument_name` is the name by which a function's error messages refer to the array.
"""

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core._dlpack import relabel_bfloat16, wrap_host_pointer
from nuqcodec.core.cuda_interop import (
    DLPACK_CUDA_DEVICE_TYPES,
    describe_cuda_interface,
    describe_dlpack_array,
    describe_torch_tensor,
)
from nuqcodec.core.device_arrays import DeviceArray
from nuqcodec.core.devices import CUDA, Device, Stream, get_stream_device, intern_device
from nuqcodec.core.dtypes import BFLOAT16, FLOAT_SCALAR_TYPES
from nuqcodec.core.plugins import load_plugin

Array = NDArray[Any] | DeviceArray
"""An array in host or device memory."""

_DLPACK_HOST_DEVICE_TYPES = (1, 3, 11)  # CPU memory, and host memory pinned by CUDA or ROCm


class _DlpackAdapter:
    """Forwards an array's DLPack capsule to NumPy, with bfloat16, which NumPy rejects, relabelled as uint16."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        self.was_bfloat16 = relabel_bfloat16(capsule)
        return capsule


@functools.cache
def _get_fast_path_types(torch: Any) -> tuple[tuple[type, ...], dict[Any, np.dtype[Any]]]:
    """Return the tensor classes whose storage holds their values directly, and a map of common dtypes to NumPy's."""
    dtypes = {getattr(torch, dtype.name): dtype for dtype in map(np.dtype, (*FLOAT_SCALAR_TYPES, np.uint8, np.int64))}
    return (torch.Tensor, torch.nn.Parameter), dtypes


def _get_torch_view(tensor: Any, torch: Any) -> NDArray[Any] | None:
    """Return a view of a dense, contiguous CPU tensor, or None. This is ten times faster than DLPack."""
    classes, dtypes = _get_fast_path_types(torch)
    if type(tensor) not in classes or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    dtype, pointer = dtypes.get(tensor.dtype), tensor.data_ptr()
    if dtype is None or not pointer or tensor.is_neg() or not tensor.is_contiguous():
        return None
    return wrap_host_pointer(tensor.untyped_storage(), pointer, tensor.shape, dtype)


def has_device_interface(array: Any) -> bool:
    """Return whether `array` declares that it is in device memory, other than through DLPack."""
    return hasattr(array, "__cuda_array_interface__") or hasattr(array, "__nuqcodec_array__")


def get_host_view(array: Any, argument_name: str) -> NDArray[Any]:
    """Return an array-like or DLPack object as a NumPy array. Raise TypeError if it is not readable host memory."""
    if (torch := sys.modules.get("torch")) and (torch_view := _get_torch_view(array, torch)) is not None:
        return torch_view
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        if isinstance(array, DeviceArray) or has_device_interface(array):
            raise TypeError(f"{argument_name} must be in host memory, not on a GPU")
        return np.asarray(array)
    if array.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICE_TYPES:
        raise TypeError(f"{argument_name} must be in host memory, not on {getattr(array, 'device', 'a device')}")
    adapter = _DlpackAdapter(array.detach() if getattr(array, "requires_grad", False) else array)
    try:
        view = np.from_dlpack(adapter)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{argument_name} cannot be read through DLPack: {error}") from error
    return view.view(BFLOAT16) if adapter.was_bfloat16 else view


def get_device_view(array: Any, argument_name: str, stream: Stream = None) -> DeviceArray | None:
    """Return a view of `array` if it is in device memory, and None otherwise.

    Raises:
        TypeError: `array` is on a device, but its dtype or memory layout is not supported.
    """
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return describe_torch_tensor(array, torch, argument_name) if array.is_cuda else None
    if isinstance(array, np.ndarray):
        return None
    if hasattr(array, "__nuqcodec_array__"):
        view: DeviceArray = array.__nuqcodec_array__()
        return view
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return describe_cuda_interface(array, interface, argument_name)
    if hasattr(array, "__dlpack_device__") and (device := array.__dlpack_device__())[0] in DLPACK_CUDA_DEVICE_TYPES:
        return describe_dlpack_array(array, device[1], stream, argument_name)
    return None


def get_array_device(array: Any) -> Device:
    """Return the device of an array that `get_device_view` accepts. Unlike a DLPack view, this never synchronizes."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return intern_device(CUDA.type, array.get_device())
    if hasattr(array, "__nuqcodec_array__"):
        view: DeviceArray = array.__nuqcodec_array__()
        return view.location
    return intern_device(CUDA.type, array.__dlpack_device__()[1]) if hasattr(array, "__dlpack_device__") else CUDA


def get_array_view(array: Any, argument_name: str, stream: Stream = None) -> Array:
    """Return a view of the caller's array, without copying it.

    Args:
        array: An array-like in host memory; a CUDA array of torch, or with `__cuda_array_interface__` or DLPack; or
            a backend's own array, which has `__nuqcodec_array__`.
        argument_name: The name of `array` in error messages.
        stream: The stream that will access the array, for a DLPack producer to synchronize with.

    Returns:
        A NumPy array for host memory, and a `DeviceArray` for device memory.

    Raises:
        TypeError: The array's device, dtype or memory layout is not supported.
    """
    if type(array) is np.ndarray:
        return array
    return get_device_view(array, argument_name, stream) or get_host_view(array, argument_name)


def get_float_view(array: Any, argument_name: str, stream: Stream = None) -> Array:
    """Return `get_array_view(array)`. Raise TypeError unless its dtype is float16, bfloat16, float32 or float64."""
    view: Array = array
    if type(array) is not np.ndarray:  # get_array_view is inlined, since every `linear` call runs this
        view = get_device_view(array, argument_name, stream) or get_host_view(array, argument_name)
    if view.dtype.type not in FLOAT_SCALAR_TYPES:
        raise TypeError(f"{argument_name} must be float16, bfloat16, float32 or float64, got {view.dtype}")
    return view


def get_host_float_view(array: Any, argument_name: str) -> NDArray[Any]:
    """Return `get_host_view(array)`. Raise TypeError unless its dtype is float16, bfloat16, float32 or float64."""
    view = get_host_view(array, argument_name)
    get_float_view(view, argument_name)
    return view


def get_device_byte_view(data: Any, argument_name: str) -> DeviceArray | None:
    """Return a view of contiguous uint8 device memory, or None if `data` is not on a device."""
    if (view := get_device_view(data, argument_name)) is not None:
        if view.dtype.char != "B":
            raise TypeError(f"{argument_name} must be bytes or uint8, got {view.dtype}")
        if view.strides is not None:
            raise ValueError(f"{argument_name} must be contiguous")
    return view


def get_host_byte_view(data: Any, argument_name: str) -> NDArray[np.uint8]:
    """Return a flat view of a bytes-like object or of a contiguous uint8 array in host memory."""
    if type(data) is not np.ndarray:
        data = np.asarray(memoryview(data)) if isinstance(data, bytes) else get_host_view(data, argument_name)
    if data.dtype.char != "B":
        raise TypeError(f"{argument_name} must be bytes or uint8, got {data.dtype}")
    if not data.flags.c_contiguous:
        raise ValueError(f"{argument_name} must be contiguous")
    flat: NDArray[np.uint8] = data if data.ndim == 1 else data.reshape(-1)
    return flat


def copy_to_host(array: Any, argument_name: str, stream: Stream = None) -> NDArray[Any]:
    """Return a host copy of a device array, made on `stream` if that has the same device type, or a host array's view.

    Raises:
        BackendError: The backend that is named after the array's device type is unavailable.
    """
    view = get_array_view(array, argument_name, stream)
    if not isinstance(view, DeviceArray):
        return view
    if stream is not None and get_stream_device(stream).type != view.device_type:
        stream = None
    host_copy: NDArray[Any] = load_plugin(view.device_type).download(view, stream)
    return host_copy


def validate_non_negative(values: Any, argument_name: str) -> tuple[NDArray[Any], float]:
    """Return `values` as a host array of at least 32 bits per element, and their maximum, which is 0 if it is empty.

    Raises:
        TypeError: The values are not real numbers in host memory.
        ValueError: A value is negative or not finite.
    """
    array = get_host_view(values, argument_name)
    if array.dtype.type not in FLOAT_SCALAR_TYPES and array.dtype.kind not in "biu":
        raise TypeError(f"{argument_name} must be real numbers, got {array.dtype}")
    if array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    maximum = float(array.max(initial=0))
    if not (maximum < math.inf and array.min(initial=0) >= 0):
        index = int(np.argmin(np.isfinite(array) & (array >= 0)))
        raise ValueError(f"{argument_name} must be finite and non-negative, but entry {index} is {array.flat[index]}")
    return array, maximum
