"""The device arrays that operations return, which other libraries can import without a copy."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycuda.gpuarray import GPUArray

from nuqcodec.backend import DeviceArray, export_dlpack, get_stream_handle
from nuqcodec_cuda.runtime import copies
from nuqcodec_cuda.runtime.device import CudaDevice
from nuqcodec_cuda.runtime.streams import StreamContext, select_stream_context

_DLPACK_CUDA_DEVICE_TYPE = 2
_DLPACK_NO_SYNC_STREAM = -1


class ResultArray(GPUArray):  # type: ignore[misc]
    """A `GPUArray` that records its stream, can be copied to the host from any thread, and supports DLPack.

    Attributes:
        stream_context: The context that wrote the array; None in arrays that PyCUDA derives from it, such as slices.
    """

    stream_context: StreamContext | None = None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Declare the launch stream, which is never destroyed. The caller may destroy its stream before this array.
        stream = self.stream_context.launch_handle if self.stream_context else 0
        return {**super().__cuda_array_interface__, "stream": stream or 1}

    def __nuqcodec_array__(self) -> DeviceArray:
        """Return a view with the fields of `__cuda_array_interface__`, plus the device index, which that omits."""
        ctx = self.stream_context
        device_index, stream = (ctx.device.index, ctx.launch_handle) if ctx else (None, 0)
        pointer = int(self.gpudata or 0)  # PyCUDA gives an empty array no memory
        return DeviceArray(
            self, pointer, self.shape, self.dtype, self.strides, device_index, stream, declares_stream=True
        )

    def get(self, *arguments: Any, **options: Any) -> Any:
        """Synchronize the array's stream and return a host copy. Takes the arguments of `GPUArray.get`."""
        if self.stream_context is None:
            return super().get(*arguments, **options)
        with self.stream_context.device:
            self.stream_context.synchronize()
            return super().get(*arguments, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA_DEVICE_TYPE, self._require_stream_context().device.index

    def __dlpack__(self, *, stream: Any = None, copy: bool | None = None, dl_device: Any = None, **_: Any) -> object:
        ctx = self._require_stream_context()
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                f"DLPack export cannot copy (copy={copy}, dl_device={dl_device}); call get() for a host copy"
            )
        if stream != _DLPACK_NO_SYNC_STREAM:
            ctx.device_state.order_streams(ctx.launch_handle, get_stream_handle(stream or 0))
        return export_dlpack(self.__nuqcodec_array__(), self.__dlpack_device__())

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle through host memory."""
        return _rebuild_result_array, (self.get(),)

    def _require_stream_context(self) -> StreamContext:
        if self.stream_context is None:
            raise BufferError(
                "an array that PyCUDA derived from a result does not support DLPack; use __cuda_array_interface__"
            )
        return self.stream_context


@functools.lru_cache(maxsize=1024)
def _get_template_attributes(device: CudaDevice, shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Cache the attributes that GPUArray's constructor sets, because it is slow and needs a current context."""
    with device:
        return dict(vars(GPUArray(shape, dtype, gpudata=0)), stream_context=None)


def allocate_result(ctx: StreamContext, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ResultArray:
    """Return an uninitialized, C-contiguous array from the stream's pool."""
    result = ResultArray.__new__(ResultArray)
    result.__dict__ = _get_template_attributes(ctx.device, shape, dtype).copy()
    result.base = buffer = ctx.allocate_buffer(result.nbytes)
    result.gpudata, result.stream_context = buffer.pointer, ctx
    return result


def allocate_result_with_view(
    ctx: StreamContext, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[ResultArray, DeviceArray]:
    """Return a new array as `allocate_result` does, and a `DeviceArray` view of it."""
    result = allocate_result(ctx, shape, dtype)
    return result, DeviceArray(result, result.gpudata, shape, dtype)


def _rebuild_result_array(values: NDArray[Any]) -> ResultArray:
    """Unpickle a `ResultArray`. Pickles store this function's module and name."""
    with select_stream_context(None, None) as ctx:
        result, view = allocate_result_with_view(ctx, values.shape, values.dtype)
        copies.copy_host_to_device(ctx, view.pointer, values)
    return result
