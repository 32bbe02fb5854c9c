"""`Writer`, the base class of the containers' writers: positional, thread-safe writes into a precomputed layout."""

import abc
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.files.atomic import open_for_atomic_write
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import TensorInfo

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

WRITE_CHUNK_BYTES = 1 << 23
"""The maximum size of one write, and so of the temporary copy of a non-contiguous array."""
_BACKGROUND_SYNC_THRESHOLD_BYTES = 1 << 26
_SYNC_INTERVAL_SECONDS = 0.2


def align_up(offset: int, alignment: int) -> int:
    """Round `offset` up to a multiple of `alignment`."""
    return offset + -offset % alignment


def _iterate_byte_chunks(values: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Yield the bytes of `values` in C order and little-endian, at most `WRITE_CHUNK_BYTES` at a time."""
    if values.flags.c_contiguous and values.dtype.isnative:
        data = values.reshape(-1).view(np.uint8)
        yield from (data[start : start + WRITE_CHUNK_BYTES] for start in range(0, data.size, WRITE_CHUNK_BYTES))
    elif values.nbytes <= WRITE_CHUNK_BYTES:
        yield from _iterate_byte_chunks(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))
    elif rows_per_chunk := WRITE_CHUNK_BYTES * len(values) // values.nbytes:
        for start in range(0, len(values), rows_per_chunk):
            yield from _iterate_byte_chunks(values[start : start + rows_per_chunk])
    else:
        for subarray in values:
            yield from _iterate_byte_chunks(subarray)


def submit_task[Result](executor: "Executor", task: Callable[[], Result]) -> "Future[Result]":
    """Submit `task` to `executor`. Raises `OSError` if a limit on threads or memory keeps a thread from starting."""
    try:
        return executor.submit(task)
    except RuntimeError as error:
        raise OSError(f"{error}: lower the thread count, or raise the limit on processes or memory") from error


@contextlib.contextmanager
def _sync_in_background(descriptor: int) -> Iterator[None]:
    """Call fsync periodically during the `with` block, so that the final fsync has few dirty pages to write."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    def sync_until_stopped() -> None:
        while not stop_event.wait(_SYNC_INTERVAL_SECONDS):
            os.fsync(descriptor)

    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        future = submit_task(executor, sync_until_stopped)
        try:
            yield
        finally:
            stop_event.set()
        future.result()  # fsync reports a write error only once, so the final fsync would miss it


class Writer(abc.ABC):
    """Writes one file. The constructor computes the layout, so tensor data may arrive in any order, from any thread.

    Args:
        infos: The type and shape of each tensor, by name.
        metadata: The file's metadata.

    Attributes:
        offsets: The byte offset of each tensor in the file, by name.
        size: The size of the file in bytes.
        warnings: Messages about other programs' limits that the file exceeds, for the caller to report.

    Raises:
        TypeError: A name or key is not a string, or a metadata value cannot be stored.
        ValueError: The container cannot represent the tensors or the metadata.
    """

    offsets: dict[str, int]
    size: int

    def __init__(self, infos: Mapping[str, TensorInfo], metadata: Metadata) -> None:
        for key in (*infos, *metadata):
            if not isinstance(key, str):
                raise TypeError(f"tensor names and metadata keys must be strings, got {key!r}")
        self.infos, self.metadata = dict(infos), metadata
        self.warnings: list[str] = []
        self._descriptor = -1
        self._compute_layout()

    @staticmethod
    @abc.abstractmethod
    def supports_type(type_name: str) -> bool:
        """Return whether the container can store tensors whose `TensorInfo.type` is `type_name`."""

    @abc.abstractmethod
    def _compute_layout(self) -> None:
        """Set `offsets` and `size`, or raise `ValueError` if the container cannot represent the contents."""

    @abc.abstractmethod
    def _serialize_sections(self) -> dict[int, bytes]:
        """Return everything but tensor data and padding, by file offset. It is written last, after any `set_scale`."""

    def set_scale(self, name: str, scale: float) -> None:
        """Set a quantized tensor's scale. May be called until the `open_for_write` block ends."""
        self.infos[name] = self.infos[name]._replace(scale=scale)

    @contextlib.contextmanager
    def open_for_write(self, path: Path) -> Iterator[None]:
        """Allow calls of `write` in the `with` block. If it succeeds, add the header and replace `path` atomically.

        Raises:
            ValueError: `path` exists and is not a regular file.
            OSError: The file cannot be written.
        """
        with open_for_atomic_write(path) as file:
            self._descriptor = file.fileno()
            try:
                os.ftruncate(self._descriptor, self.size)
                is_large = self.size > _BACKGROUND_SYNC_THRESHOLD_BYTES
                with _sync_in_background(self._descriptor) if is_large else contextlib.nullcontext():
                    yield
                for offset, section in self._serialize_sections().items():
                    self._write_at_offset(offset, np.frombuffer(section, np.uint8))
            finally:
                self._descriptor = -1

    def write(self, name: str, values: NDArray[Any], start: int = 0) -> None:
        """Write all or part of a tensor's data. Thread-safe.

        Args:
            name: The tensor's name.
            values: An array of any shape, strides and byte order. It is written in C order, with its dtype unchanged.
            start: The byte offset within the tensor's data.

        Raises:
            ValueError: The data would end beyond the tensor's `nbytes`.
        """
        if (end := start + values.nbytes) > (nbytes := self.infos[name].nbytes):
            raise ValueError(f"cannot write bytes {start}:{end} of tensor {name!r}, which has {nbytes} bytes")
        self._write_at_offset(self.offsets[name] + start, values)

    def _write_at_offset(self, offset: int, values: NDArray[Any]) -> None:
        for chunk in _iterate_byte_chunks(values):
            written = 0
            while written < chunk.size:
                written += os.pwrite(self._descriptor, chunk[written:].data, offset + written)
            offset += written
