"""Views of a `TensorFile` whose tensors are renamed, or are computed from stored ones as they are read."""

import abc
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import TensorFile, TensorInfo


class DerivedTensor(abc.ABC):
    """A tensor that is computed by rows, from any thread. Its leading axes are flattened into the rows.

    Attributes:
        info: The type and shape of the computed tensor. A packed type's rows must be whole blocks.
        stored_info: The type and size of the data from which it is computed, with the shape of `info`.
    """

    info: TensorInfo
    stored_info: TensorInfo

    @abc.abstractmethod
    def read_rows(self, first: int, end: int) -> NDArray[np.generic]:
        """Return the bytes of rows `first:end`, which is not empty, as a C-contiguous array of any dtype and shape."""

    @abc.abstractmethod
    def prefetch_rows(self, first: int, end: int) -> None:
        """Start readahead of the stored data of rows `first:end`."""

    @abc.abstractmethod
    def release_rows(self, first: int, end: int) -> None:
        """Drop the stored data of rows `first:end` from the process's resident set."""

    def transpose(self) -> "DerivedTensor | None":
        """Return the tensor with its last two axes swapped, if that can be computed directly, and otherwise None."""
        return None


def _find_rows(info: TensorInfo, start: int, stop: int) -> tuple[int, int, int]:
    """Return the first and end row that contain the non-empty bytes `start:stop`, and `start` within the first row."""
    row_bytes = info.nbytes // math.prod(info.shape[:-1])
    return start // row_bytes, -(-stop // row_bytes), start % row_bytes


class TensorFileView(TensorFile):
    """A `TensorFile` that reads from another one. It has no `locations`, and its derived tensors read as copies.

    Args:
        source: The underlying tensors.
        tensors: Each tensor of the view by name: the name of a tensor of `source`, or a `DerivedTensor`.
        container: The container whose conventions the view follows. The default is that of `source`.
        metadata: The view's metadata. The default is that of `source`.

    Attributes:
        source: As given.
    """

    def __init__(
        self,
        source: TensorFile,
        tensors: Mapping[str, str | DerivedTensor],
        *,
        container: str | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        self.source, self._tensors = source, tensors
        info = {name: source.info[item] if isinstance(item, str) else item.info for name, item in tensors.items()}
        metadata = source.lazy_metadata if metadata is None else metadata
        super().__init__(container or source.container, info, {}, metadata, source.paths)

    def get_stored_info(self, name: str) -> TensorInfo:
        tensor = self._tensors[name]
        return self.source.get_stored_info(tensor) if isinstance(tensor, str) else tensor.stored_info

    def find_transpose(self, name: str) -> DerivedTensor | None:
        """Return the result of `DerivedTensor.transpose` for tensor `name`, or None if it is not derived."""
        tensor = self._tensors.get(name)
        return tensor.transpose() if isinstance(tensor, DerivedTensor) else None

    def read_bytes(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        if isinstance(tensor := self._tensors[name], str):
            return self.source.read_bytes(tensor, start, stop)
        start, stop, _ = slice(start, stop).indices(tensor.info.nbytes)
        if start >= stop:
            return np.empty(0, np.uint8)
        first, end, offset = _find_rows(tensor.info, start, stop)
        return tensor.read_rows(first, end).reshape(-1).view(np.uint8)[offset : offset + stop - start]

    def prefetch_pages(self, name: str, start: int, stop: int) -> None:
        if isinstance(tensor := self._tensors[name], str):
            self.source.prefetch_pages(tensor, start, stop)
        elif start < stop:
            tensor.prefetch_rows(*_find_rows(tensor.info, start, stop)[:2])

    def release_pages(self, name: str, start: int, stop: int) -> None:
        if isinstance(tensor := self._tensors[name], str):
            self.source.release_pages(tensor, start, stop)
        elif start < stop:
            tensor.release_rows(*_find_rows(tensor.info, start, stop)[:2])
