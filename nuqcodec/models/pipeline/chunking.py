"""Processes tensors in chunks on a thread pool, so that memory use does not depend on model or tensor size."""

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec import codec
from nuqcodec.backend import Effort
from nuqcodec.core.dtypes import FLOAT32
from nuqcodec.core.formats import TILE, Format
from nuqcodec.core.hessian import Hessian
from nuqcodec.core.tensors import QuantizedTensor
from nuqcodec.errors import EncodeError
from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES
from nuqcodec.files.writer import submit_task
from nuqcodec.ops import decode, encode

MAX_CHUNK_SIZE = 1 << 20
"""The maximum number of weights in a chunk."""
_MAX_CONCURRENT_WEIGHTS = 1 << 24
"""The maximum number of weights in the current chunks of all threads together."""
_MIN_THREADED_CHUNK_SIZE = 1 << 15
"""Smaller chunks run on the calling thread, since contention for the GIL would cost more than the work."""
_MAX_THREADS = 128
_PENDING_CHUNKS_PER_THREAD = 4
"""The number of chunks for each thread that are being prefetched or processed."""

ProgressCallback = Callable[[int, int], None]
"""Receives the number of items, such as weights, that have been processed, and their total."""

_scratch_buffers = threading.local()


def get_scratch_buffer(key: str, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialized array of shape (size,) in the calling thread's buffer named `key`.

    The next call with the same `key` reuses the memory. A new allocation would cost a page fault per 1,024 weights.
    """
    buffer = getattr(_scratch_buffers, key, None)
    if buffer is None or buffer.size < size * dtype.itemsize:
        setattr(_scratch_buffers, key, buffer := np.empty(size * dtype.itemsize, np.uint8))
    view: NDArray[Any] = buffer[: size * dtype.itemsize].view(dtype)
    return view


class TensorChunk(NamedTuple):
    """A contiguous range of a flattened tensor.

    Attributes:
        tensors: The file that contains the tensor.
        name: The tensor's name.
        start: The index of the first element. In a packed tensor it is the start of a block.
        stop: The index after the last element.
        is_raw: Whether `start` and `stop` count bytes instead of elements.
    """

    tensors: TensorFile
    name: str
    start: int
    stop: int
    is_raw: bool = False

    @property
    def element_count(self) -> int:
        """The number of elements. For a raw chunk it is prorated, so that a tensor's chunks sum to its size."""
        info = self.tensors.info[self.name]
        length = info.nbytes if self.is_raw else info.size
        return self.stop * info.size // length - self.start * info.size // length

    @property
    def byte_range(self) -> tuple[int, int]:
        """The chunk's start and stop as byte offsets within the tensor."""
        info = self.tensors.info[self.name]
        return (
            (self.start, self.stop)
            if self.is_raw
            else (info.get_byte_offset(self.start), info.get_byte_offset(self.stop))
        )

    @contextlib.contextmanager
    def read_values(self, scratch_key: str = "values") -> Iterator[NDArray[Any]]:
        """Read the chunk, and release its memory-mapped pages when the `with` block ends.

        Args:
            scratch_key: The scratch buffer into which packed weights are decoded.

        Yields:
            An array of shape (stop - start,): uint8 for a raw chunk, float32 for a packed tensor, and otherwise a
            read-only view in the stored dtype.
        """
        info, size, byte_range = self.tensors.info[self.name], self.stop - self.start, self.byte_range
        data = self.tensors.read_bytes(self.name, *byte_range)
        if self.is_raw:
            yield data
        elif info.packed:
            packed = QuantizedTensor(data, info.type, (size,), info.scale)
            yield decode(packed, out=get_scratch_buffer(scratch_key, size, FLOAT32))
        else:
            yield data.view(UNQUANTIZED_DTYPES[info.type])
        self.tensors.release_pages(self.name, *byte_range)


def make_encode_error(chunk: TensorChunk, index: int, value: float, problem: str) -> EncodeError:
    """Create the error for element `index` of `chunk`, with the tensor's name and the position in the whole tensor."""
    position = np.unravel_index(chunk.start + index, chunk.tensors.info[chunk.name].shape)
    return EncodeError(position, value, problem, chunk.name)


class EncoderSettings(NamedTuple):
    """The arguments of `nuqcodec.encode` that are the same for all tensors of a model.

    Attributes:
        effort: The search effort.
        backend: The name of the backend, or None for the default.
        device_index: The index of the device within the backend, or None for its current device.
    """

    effort: Effort = "default"
    backend: str | None = None
    device_index: int | None = None


def encode_chunk(
    chunk: TensorChunk,
    values: NDArray[Any],
    target: TensorInfo,
    settings: EncoderSettings,
    *,
    importance: NDArray[np.float32] | None = None,
    hessian: Hessian | None = None,
) -> QuantizedTensor:
    """Encode `values`, the weights for `chunk`, with the type and tensor scale of `target`.

    `importance` and `hessian` are passed to `nuqcodec.encode`.

    Raises:
        EncodeError: The format cannot represent a weight. The position refers to the whole tensor.
    """
    effort, backend, device_index = settings
    scale = target.scale if Format(target.type).has_tensor_scale else None
    try:
        return encode(
            values, target.type, importance, effort, backend, hessian=hessian, scale=scale, device=device_index
        )
    except EncodeError as error:
        index = int(np.ravel_multi_index(error.position, values.shape))
        raise make_encode_error(chunk, index, error.value, error.problem) from None


class ChunkExecutor:
    """Splits tensors into chunks, and runs one task per chunk on a thread pool.

    Each task reads, converts and writes its own chunk, so one thread's disk I/O overlaps the others' computation.
    """

    def __init__(self, thread_pool: ThreadPoolExecutor, thread_count: int) -> None:
        self._thread_pool, self._thread_count = thread_pool, thread_count
        self._chunk_size = min(MAX_CHUNK_SIZE, _MAX_CONCURRENT_WEIGHTS // thread_count // TILE * TILE)

    def split_tensor(self, tensors: TensorFile, name: str, *, is_raw: bool = False) -> Iterator[TensorChunk]:
        """Yield the chunks of tensor `name` in order, and start prefetching each.

        Unless `is_raw` is set, chunks start at multiples of 256 weights, so the encoded bytes do not depend on the
        chunk size. Where the shape allows, they also start at row boundaries and do not cross matrix boundaries.
        """
        info = tensors.info[name]
        size = segment_size = info.nbytes if is_raw else info.size
        step = 4 * self._chunk_size if is_raw else self._chunk_size
        if size and not is_raw:
            if (row_alignment := math.lcm(*info.shape[-1:], TILE)) <= step:
                step -= step % row_alignment
            if (matrix_size := math.prod(info.shape[-2:])) >= step // 16 and not matrix_size % TILE:
                segment_size = matrix_size
        for segment_start in range(0, size, segment_size or 1):
            segment_stop = segment_start + segment_size
            for start in range(segment_start, segment_stop, step):
                chunk = TensorChunk(tensors, name, start, min(start + step, segment_stop), is_raw)
                tensors.prefetch_pages(name, *chunk.byte_range)
                yield chunk

    def run_tasks[Result](
        self, tasks: Iterable[tuple[Callable[[TensorChunk], Result], TensorChunk]]
    ) -> Iterator[Result]:
        """Yield `operation(chunk)` for each pair in `tasks`, which is consumed lazily.

        Small chunks run on the calling thread, so their results can precede those of earlier tasks.
        """
        pending = collections.deque[Future[Result]]()
        for operation, chunk in tasks:
            if chunk.stop - chunk.start < _MIN_THREADED_CHUNK_SIZE:
                yield operation(chunk)
            else:
                pending.append(submit_task(self._thread_pool, functools.partial(operation, chunk)))
            if len(pending) > _PENDING_CHUNKS_PER_THREAD * self._thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextlib.contextmanager
def open_chunk_executor() -> Iterator[ChunkExecutor]:
    """Yield an executor with the codec's thread count. On exit, cancel pending tasks and wait for running ones."""
    thread_count = min(codec.get_num_threads(), _MAX_THREADS)
    thread_pool = ThreadPoolExecutor(thread_count, "nuqcodec", codec.disable_nested_parallelism)
    try:
        yield ChunkExecutor(thread_pool, thread_count)
    finally:
        thread_pool.shutdown(cancel_futures=True)
