"""Selects the stream of a call, orders our kernels with the caller's work on it, and pools memory per stream."""

import sys
import threading
from typing import Any, Self

from pycuda import driver as pycuda

from nuqcodec.backend import DeviceArray, get_stream_handle, get_torch_stream
from nuqcodec_cuda.runtime import driver
from nuqcodec_cuda.runtime.device import CudaDevice, Kernel, leak_reference
from nuqcodec_cuda.runtime.memory import Allocation, MemoryPool, PooledBuffer

_CU_STREAM_NON_BLOCKING = 1
_CU_STREAM_PER_THREAD = 2
_MAX_UNUSED_POOL_BYTES = 1 << 29


class StreamContext:
    """The launch stream and memory pool for one of the caller's streams. Work is enqueued inside `with ctx:`.

    PyCUDA cannot launch on another library's stream. So every caller stream except the default one has a launch stream
    that waits for the caller stream on entry; the caller stream waits for it on exit. Memory is reused only by
    later work on the same launch stream, and memory allocated during graph capture only by that graph.

    Attributes:
        device_state: The state that the device's stream contexts share.
        device: The device.
        context_handle: The handle of the device's primary CUDA context.
        caller_handle: The handle of the caller's stream.
        launch_stream: The PyCUDA stream that kernels are launched on, or None for the default stream.
        launch_handle: The handle of that stream.
        pool: The memory pool, except during graph capture.
        is_capturing: Whether the caller's stream was capturing a graph at the last entry.
    """

    def __init__(self, device_state: "DeviceState", caller_handle: int, parent: "StreamContext | None" = None) -> None:
        """`parent` is the context whose launch stream is `caller_handle`, as when a result is passed back as input."""
        self.device_state, self.device = device_state, device_state.device
        self.caller_handle, self.is_capturing = caller_handle, False
        self._push_context, self._pop_context = self.device.context.push, self.device.context.pop
        self.context_handle: int = self.device.context.handle
        self.pool: MemoryPool = parent.pool if parent else MemoryPool(device_state.allocate_memory)
        self.launch_stream: Any = parent.launch_stream if parent else None
        self.launch_handle, self._entry_dependency, self._exit_dependency = caller_handle, None, None
        if caller_handle and not parent:
            with self.device:
                self.launch_stream = pycuda.Stream(_CU_STREAM_NON_BLOCKING)
                self.launch_handle = self.launch_stream.handle
                self._entry_dependency = driver.StreamDependency(caller_handle, self.launch_handle)
                self._exit_dependency = driver.StreamDependency(self.launch_handle, caller_handle)

    def __enter__(self) -> Self:
        self._push_context()
        try:
            self.fork_from_caller()
        except BaseException:
            self._pop_context()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.join_to_caller()
        finally:
            self._pop_context()

    def fork_from_caller(self) -> None:
        """Make the launch stream wait for the caller's stream, and update `is_capturing`."""
        if self.caller_handle:
            dependency = self._entry_dependency
            self.is_capturing = dependency.enqueue_wait() if dependency else driver.is_capturing(self.caller_handle)

    def join_to_caller(self) -> None:
        """Make the caller's stream wait for the launch stream."""
        if self._exit_dependency:
            self._exit_dependency.enqueue_wait(self.is_capturing)

    def launch_kernel(self, kernel: Kernel, block_count: int, thread_count: int, *arguments: object) -> None:
        """Launch a one-dimensional grid with `thread_count` threads per block, unless `block_count` is 0."""
        if block_count:
            kernel.launch((block_count,), (thread_count,), kernel.pack_arguments(*arguments), 0, self.launch_stream)

    def allocate_buffer(self, size: int) -> PooledBuffer:
        """Return at least `size` bytes, which may be dropped as soon as the work that uses them is enqueued."""
        return (self.get_capture_pool() if self.is_capturing else self.pool).allocate_buffer(size)

    def get_capture_pool(self) -> MemoryPool:
        """Return the pool of the graph that is being captured, or the stream's pool if there is none."""
        capture = driver.get_capture_info(self.launch_handle)
        return self.device_state.get_graph_pool(capture) if capture else self.pool

    def check_not_capturing(self, operation_description: str) -> None:
        """Raise ValueError if the stream is capturing a graph."""
        if self.is_capturing:
            raise ValueError(f"{operation_description} cannot be captured in a CUDA graph")

    def synchronize(self) -> None:
        """Block until the launch stream is idle, then free the pool's unused memory if it exceeds the limit."""
        driver.synchronize_stream(self.launch_handle)
        if self.pool.count_unused_bytes() > _MAX_UNUSED_POOL_BYTES:
            self.pool.release_unused()


class DeviceState:
    """A device's stream contexts, and the memory pools of the graphs that were captured on them.

    Attributes:
        device: The device.
        stream_contexts: The contexts by caller stream handle or, for the per-thread stream, by (handle, thread id).
    """

    def __init__(self, device_index: int) -> None:
        self.device = CudaDevice(device_index)
        self.stream_contexts: dict[int | tuple[int, int], StreamContext] = {}
        self._graph_pools: dict[int, tuple[MemoryPool, driver.GraphLifetime]] = {}
        self._dependencies: dict[tuple[int, int], driver.StreamDependency] = {}
        self._lock = threading.RLock()
        leak_reference(self)

    def get_stream_context(self, handle: int) -> StreamContext:
        """Return the context for a caller's stream, creating it on first use."""
        key = (handle, threading.get_ident()) if handle == _CU_STREAM_PER_THREAD else handle
        if (ctx := self.stream_contexts.get(key)) is None:
            with self._lock:
                ctx = self.stream_contexts[key] = self.stream_contexts.get(key) or self._create_stream_context(handle)
        return ctx

    def _create_stream_context(self, handle: int) -> StreamContext:
        parent = next((ctx for ctx in self.stream_contexts.values() if ctx.launch_handle == handle), None)
        return StreamContext(self, handle, parent)

    def order_streams(self, producer: int, consumer: int) -> None:
        """Make `consumer` wait for `producer`, unless it is capturing: a graph cannot wait for uncaptured work."""
        with self.device:
            if producer != consumer and not (consumer and driver.is_capturing(consumer)):
                if (producer, consumer) not in self._dependencies:
                    self._dependencies[producer, consumer] = driver.StreamDependency(producer, consumer)
                self._dependencies[producer, consumer].enqueue_wait(False)

    def get_graph_pool(self, capture: driver.CaptureInfo) -> MemoryPool:
        """Return the memory pool of a captured graph, which is kept until the graph is destroyed."""
        with self._lock:
            if capture.capture_id not in self._graph_pools:
                self._drop_destroyed_graph_pools()
                self._graph_pools[capture.capture_id] = (
                    MemoryPool(self.allocate_memory),
                    driver.GraphLifetime(capture.graph),
                )
            return self._graph_pools[capture.capture_id][0]

    def _drop_destroyed_graph_pools(self) -> None:
        self._graph_pools = {
            capture_id: (pool, lifetime)
            for capture_id, (pool, lifetime) in self._graph_pools.items()
            if not lifetime.is_destroyed()
        }

    def release_memory(self) -> None:
        """Free the pools of destroyed graphs, and the unused memory of every stream's pool."""
        with self._lock:
            self._drop_destroyed_graph_pools()
            for ctx in self.stream_contexts.values():
                ctx.pool.release_unused()

    def allocate_memory(self, size: int) -> Allocation:
        """Allocate `size` bytes outside the pools. Raises MemoryError if releasing cached memory does not suffice."""
        try:
            return Allocation(self.device, size)
        except pycuda.MemoryError:
            self.release_memory()
        try:
            return Allocation(self.device, size)
        except pycuda.MemoryError:
            raise self.device.make_out_of_memory_error(size) from None


_device_states: dict[int | None, DeviceState] = {}
_device_states_lock = threading.Lock()


def get_device_state(device_index: int | None = None) -> DeviceState:
    """Return the state of a device, by default the calling thread's current one, creating it on first use."""
    device_index = driver.get_current_device() if device_index is None else device_index
    if device_index not in _device_states:
        with _device_states_lock:
            if device_index not in _device_states:
                _device_states[device_index] = DeviceState(device_index)
    return _device_states[device_index]


def list_device_states() -> list[DeviceState]:
    """Return the states of the devices that have been used."""
    return list(_device_states.values())


def _query_device_index(array: DeviceArray) -> int | None:
    if not array.size:
        return None
    context_handle, device_index = driver.get_pointer_owner(array.pointer)
    if device_index < 0:
        raise ValueError(f"the address of a device array, {array.pointer:#x}, is not a CUDA device pointer")
    if context_handle and context_handle != get_device_state(device_index).device.context.handle:
        raise ValueError(
            "an array belongs to a CUDA context other than the primary one; with PyCUDA, import "
            "pycuda.autoprimaryctx in place of pycuda.autoinit"
        )
    return device_index


def _get_current_library_stream(device_index: int) -> int:
    """Return the current stream of torch or, failing that, of CuPy; 0 if neither uses a non-default stream."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and (stream := get_torch_stream(torch, device_index)):
        return stream
    cupy = sys.modules.get("cupy")
    return get_stream_handle(cupy.cuda.get_current_stream(device_index)) if cupy else 0


def select_stream_context(stream: int | None, device_index: int | None, *arrays: object) -> StreamContext:
    """Select the device and the stream of a call, and make that stream wait for the streams that wrote its arrays.

    The stream is the first of these that applies:

    1. `stream`;
    2. the current stream of the first torch or CuPy array;
    3. the current stream of torch or CuPy, if they are imported and it is not the default stream;
    4. the stream that wrote the first array.

    It always waits for a stream that an array declares, as version 3 of `__cuda_array_interface__` requires.

    Args:
        stream: The handle that the caller passed, or None.
        device_index: The device that the caller selected or that holds the call's prepared weights, or None.
        *arrays: The call's arguments. Only `DeviceArray`s are considered.

    Returns:
        The stream's context, not yet entered.

    Raises:
        ValueError: The arguments are on different devices, or one is not device memory of the primary context.
    """
    is_explicit, producer_streams = stream is not None, []
    for array in arrays:
        if type(array) is DeviceArray:
            array_device = array.device if array.device is not None else _query_device_index(array)
            if device_index is None:
                device_index = array_device
            elif array_device != device_index and array_device is not None:
                raise ValueError(
                    f"all arguments must be on one device, got cuda:{device_index} and cuda:{array_device}"
                )
            if array.declares_stream or not (is_explicit or array.is_current):
                producer_streams.append(array.stream)
            if array.is_current and stream is None:
                stream = array.stream
    state = _device_states.get(device_index) or get_device_state(device_index)
    if stream is None:
        stream = _get_current_library_stream(state.device.index) or (producer_streams[0] if producer_streams else 0)
    ctx = state.stream_contexts.get(stream) or state.get_stream_context(stream)
    for producer in producer_streams:
        if producer != ctx.launch_handle:
            state.order_streams(producer, stream)
    return ctx
