"""The CUDA driver calls that PyCUDA does not bind, through cuda-bindings. Streams are integer handles."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

_LIBC = ctypes.CDLL(None)
_CAPTURE_ACTIVE = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_POINTER_ATTRIBUTES = [
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT,
    cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
]


def _unwrap_result(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


def get_current_device() -> int:
    """Return the index of the calling thread's current device, or 0 if it has none."""
    error, device = cu.cuCtxGetDevice()
    return 0 if error else int(device)


def get_current_context() -> int:
    """Return the handle of the calling thread's current context, or 0 if it has none."""
    return int(cu.cuCtxGetCurrent()[1] or 0)


def get_pointer_owner(pointer: int) -> tuple[int, int]:
    """Return the context handle (0 if none) and the device index (negative if none) of an address."""
    context, device = _unwrap_result(cu.cuPointerGetAttributes(len(_POINTER_ATTRIBUTES), _POINTER_ATTRIBUTES, pointer))
    return int(context), ctypes.c_int(device).value


class StreamDependency:
    """An event that makes a consumer stream wait for a producer stream.

    Threads may share one: if another thread records the event again, the consumer only waits for more work.
    """

    def __init__(self, producer: int, consumer: int) -> None:
        self._producer, self._consumer = cu.CUstream(producer), cu.CUstream(consumer)
        self._event = _unwrap_result(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def enqueue_wait(self, is_capturing: bool | None = None) -> bool:
        """Make the consumer wait for the work that is now enqueued on the producer.

        Args:
            is_capturing: Whether the producer is capturing a graph, or None to query the driver.

        Returns:
            Whether the producer is capturing a graph.
        """
        error = (
            cu.cuEventRecord(self._event, self._producer)[0] or cu.cuStreamWaitEvent(self._consumer, self._event, 0)[0]
        )
        if is_capturing is None and not error:
            error, is_capturing = cu.cuStreamIsCapturing(self._producer)
        if error:
            _unwrap_result((error,))
        # During capture a wait adds to the next node's dependencies, so each node would depend on all earlier ones.
        if is_capturing and (capture := get_capture_info(self._producer)) and (nodes := capture.last_nodes):
            _set_capture_dependencies(self._consumer, nodes, cu.CUgraphEdgeData())
        return bool(is_capturing)


def synchronize_stream(stream: int) -> None:
    """Block until all work on `stream` has finished."""
    _unwrap_result(cu.cuStreamSynchronize(stream))


class CaptureInfo(NamedTuple):
    """An active graph capture. `last_nodes` are the nodes that the stream's next node will depend on."""

    capture_id: int
    graph: Any
    last_nodes: list[Any]


def is_capturing(stream: int) -> bool:
    """Return whether `stream` is capturing a graph."""
    return bool(_unwrap_result(cu.cuStreamIsCapturing(stream)))


def _set_capture_dependencies(stream: int, nodes: list[Any], edge: Any) -> None:
    flags = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    _unwrap_result(cu.cuStreamUpdateCaptureDependencies(stream, nodes, [edge] * len(nodes), len(nodes), flags))


def get_capture_info(stream: int) -> CaptureInfo | None:
    """Return the active graph capture of `stream`, or None."""
    result = cu.cuStreamGetCaptureInfo(stream)
    _unwrap_result(result)
    return CaptureInfo(int(result[2]), result[3], result[4]) if result[1] == _CAPTURE_ACTIVE else None


def enable_pdl_for_next_kernel(stream: int) -> None:
    """During graph capture, give the stream's next kernel a programmatic dependency (PDL) on the previous one.

    The next kernel must follow the rules in kernels/common/pdl.cuh. Does nothing unless it follows exactly one kernel.
    """
    if (capture := get_capture_info(stream)) is None or len(capture.last_nodes) != 1:
        return
    if _unwrap_result(cu.cuGraphNodeGetType(*capture.last_nodes)) == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        edge = cu.CUgraphEdgeData()
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        _set_capture_dependencies(stream, capture.last_nodes, edge)


@contextlib.contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Let this thread allocate, free and load modules during a graph capture, without invalidating the capture."""
    relaxed_mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous_mode = _unwrap_result(cu.cuThreadExchangeStreamCaptureMode(relaxed_mode))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous_mode)


class GraphLifetime:
    """Detects the destruction of a graph and all its clones and executable graphs. This object must outlive them.

    The driver calls the destructor of a graph's user object on its own thread, which must not wait for the GIL. So the
    destructor is libc's `sem_post`.
    """

    def __init__(self, graph: Any) -> None:
        self._semaphore, self._is_destroyed = (ctypes.c_uint64 * 8)(), False
        _LIBC.sem_init(self._semaphore, 0, 0)
        destructor = cu.CUhostFn(ctypes.cast(_LIBC.sem_post, ctypes.c_void_p).value)
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        user_object = _unwrap_result(cu.cuUserObjectCreate(ctypes.addressof(self._semaphore), destructor, 1, flags))
        _unwrap_result(
            cu.cuGraphRetainUserObject(graph, user_object, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        )

    def is_destroyed(self) -> bool:
        """Return whether the driver has released the graph, without blocking."""
        self._is_destroyed = self._is_destroyed or not _LIBC.sem_trywait(self._semaphore)
        return self._is_destroyed
