"""`TensorFile`, the lazy mapping of tensors that every reader returns, and the records that describe its tensors."""

import functools
import itertools
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.formats import Format
from nuqcodec.core.tensors import QuantizedTensor, UnsupportedTensor
from nuqcodec.errors import FileFormatError
from nuqcodec.files.metadata import Metadata

Tensor = QuantizedTensor | UnsupportedTensor | NDArray[Any]

UNQUANTIZED_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"I{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
"""The NumPy dtype of each unquantized type, by its safetensors name."""
_TYPE_NAMES_BY_DTYPE = {dtype: name for name, dtype in UNQUANTIZED_DTYPES.items()}
_FAULT_AROUND_BYTES = 1 << 21
"""One page fault can map this many surrounding bytes, including pages that were already released."""


class TensorInfo(NamedTuple):
    """The type, shape and size of a stored tensor, which are known without reading its data.

    Attributes:
        type: A `Format`, an unquantized type such as "F16" or "I32", or the name of a type that can only be copied.
        shape: The shape of the decoded tensor, in NumPy's order.
        nbytes: The size of its data.
        scale: The factor by which decoded values are multiplied. It is 1 for formats without a tensor scale.
        packed: Whether the type is a quantized one.
    """

    type: str
    shape: tuple[int, ...]
    nbytes: int
    scale: float = 1.0
    packed: bool = False

    @classmethod
    def from_tensor(cls, tensor: Tensor, name: str) -> "TensorInfo":
        """Describe a tensor in host memory. Raises a `TypeError` that cites `name` if its dtype cannot be stored."""
        if isinstance(tensor, QuantizedTensor):
            return cls(tensor.format, tensor.shape, tensor.nbytes, tensor.scale, packed=True)
        if isinstance(tensor, UnsupportedTensor):
            return cls(tensor.format, tensor.shape, tensor.nbytes, tensor.scale, tensor.packed)
        dtype = tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder()
        if dtype not in _TYPE_NAMES_BY_DTYPE:
            raise TypeError(f"tensor {name!r} has dtype {tensor.dtype}, which cannot be stored")
        return cls(_TYPE_NAMES_BY_DTYPE[dtype], tensor.shape, tensor.nbytes)

    @classmethod
    def from_type(cls, type_name: str, shape: tuple[int, ...]) -> "TensorInfo":
        """Describe a tensor of a `Format` or an unquantized type. Raises `ValueError` for any other `type_name`."""
        if type_name in UNQUANTIZED_DTYPES:
            return cls(type_name, shape, math.prod(shape) * UNQUANTIZED_DTYPES[type_name].itemsize)
        return cls(Format(type_name), shape, Format(type_name).packed_size(math.prod(shape)), packed=True)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_supported(self) -> bool:
        """Whether the type is a `Format` or has a NumPy dtype. Other tensors open as `UnsupportedTensor`."""
        return self.type in (Format.__members__ if self.packed else UNQUANTIZED_DTYPES)

    @property
    def is_float(self) -> bool:
        """Whether the type is F16, BF16, F32 or F64, which the encoder reads without conversion."""
        return self.type in ("F16", "BF16", "F32", "F64") and not self.packed

    @property
    def is_readable_as_float(self) -> bool:
        """Whether `is_float` is true, or the type is a `Format`, which can be decoded to floats."""
        return self.is_float or (self.packed and self.is_supported)

    def get_byte_offset(self, element_index: int) -> int:
        """Return the byte offset of a flat index, which must be the start of a block or the end of the tensor."""
        return self.from_type(self.type, (element_index,)).nbytes


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    """Raise `ValueError` if the shape of tensor `name` is too large for NumPy, even if the array is empty."""
    if math.prod(filter(None, shape)) >= 2**59:
        raise ValueError(f"the shape {shape} of tensor {name!r} is too large")


def check_no_overlap(byte_ranges: Iterable[tuple[int, int, str]]) -> None:
    """Raise `ValueError` if two non-empty ranges, each given as (start, end, tensor name), overlap."""
    ordered = sorted((start, end, name) for start, end, name in byte_ranges if start < end)
    for (_, previous_end, previous_name), (start, _, name) in itertools.pairwise(ordered):
        if start < previous_end:
            raise ValueError(f"tensors {previous_name!r} and {name!r} overlap")


class TensorLocation(NamedTuple):
    """Where a tensor's data is stored.

    Attributes:
        path: The file.
        memory: The mapping of the whole file.
        offset: The byte offset of the data in `memory`.
        stored_info: For an unquantized tensor that is stored with a scale, its stored type and that scale. Such a
            tensor reads as float32, with the scale applied. None for all others.
    """

    path: Path
    memory: mmap.mmap
    offset: int
    stored_info: TensorInfo | None = None


class TensorFile(Mapping[str, Tensor]):
    """A read-only mapping from names to the tensors of one file, or of all shards of a model.

    Values are `QuantizedTensor`s, `UnsupportedTensor`s and NumPy arrays. They are read-only views of the mapped file,
    and stay valid after this object is freed.

    Attributes:
        container: The container's suffix: ".gguf", ".safetensors" or ".sbs".
        info: Each tensor's `TensorInfo`, by name.
        locations: Each tensor's `TensorLocation`, by name.
        lazy_metadata: Like `metadata`, but a value that is slow to decode, such as a vocabulary, is a function that
            returns it.
        paths: The files, in shard order.
    """

    def __init__(
        self,
        container: str,
        info: dict[str, TensorInfo],
        locations: dict[str, TensorLocation],
        metadata: Metadata,
        paths: list[Path],
    ) -> None:
        self.container = container
        self.info = info
        self.locations = locations
        self.lazy_metadata = metadata
        self.paths = paths

    @functools.cached_property
    def metadata(self) -> Metadata:
        """The file's metadata, fully decoded on first access."""
        return self.lazy_metadata | {key: value() for key, value in self.lazy_metadata.items() if callable(value)}

    def get_stored_info(self, name: str) -> TensorInfo:
        """Return a tensor's type and size on disk. They differ from `info` only for a tensor that a view computes."""
        return self.info[name]

    def read_bytes(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Return bytes `start:stop` of a tensor of any type, as a flat, read-only uint8 view of the file.

        An unquantized tensor that is stored with a scale gives a copy instead: the bytes of its scaled float32 values.
        `start` and `stop` must then be multiples of 4.
        """
        location = self.locations[name]
        data = np.frombuffer(location.memory, np.uint8)[location.offset :]
        if stored_info := location.stored_info:
            values = data[: stored_info.nbytes].view(UNQUANTIZED_DTYPES[stored_info.type])
            with np.errstate(all="ignore"):
                scaled = values[start // 4 : stop and stop // 4].astype(np.float32) * np.float32(stored_info.scale)
            return scaled.view(np.uint8)
        return data[: self.info[name].nbytes][start:stop]

    def prefetch_pages(self, name: str, start: int, stop: int) -> None:
        """Start asynchronous readahead (MADV_WILLNEED) of bytes `start:stop` of a tensor."""
        self._advise_pages(mmap.MADV_WILLNEED, name, start, stop, mmap.PAGESIZE)

    def release_pages(self, name: str, start: int, stop: int) -> None:
        """Drop bytes `start:stop` of a tensor from the process's resident set. Reading them maps them again."""
        self._advise_pages(mmap.MADV_DONTNEED, name, start, stop, _FAULT_AROUND_BYTES)

    def _advise_pages(self, advice: int, name: str, start: int, stop: int, alignment: int) -> None:
        """Call `madvise` on bytes `start:stop` of a tensor, rounded outwards to multiples of `alignment`."""
        location, nbytes = self.locations[name], self.info[name].nbytes
        if location.stored_info and nbytes:
            start, stop = (offset * location.stored_info.nbytes // nbytes for offset in (start, stop))
        if start < stop:
            file_start, file_stop = location.offset + start, location.offset + stop
            file_start -= file_start % alignment
            file_stop = min(file_stop + -file_stop % alignment, len(location.memory))
            location.memory.madvise(advice, file_start, file_stop - file_start)

    def add_shard(self, shard: "TensorFile") -> None:
        """Add the tensors and paths of `shard`, but not its metadata. Raises `FileFormatError` on a duplicate name."""
        if (duplicate := next((name for name in shard if name in self), None)) is not None:
            raise FileFormatError(
                f"tensor {duplicate!r} is in both {self.locations[duplicate].path} and {shard.paths[0]}"
            )
        self.info |= shard.info
        self.locations |= shard.locations
        self.paths += shard.paths

    def __getitem__(self, name: str) -> Tensor:
        info = self.info[name]
        if not info.is_supported:
            return UnsupportedTensor(self.read_bytes(name), info.type, info.shape, info.scale, info.packed, name)
        if info.packed:
            return QuantizedTensor(self.read_bytes(name), info.type, info.shape, info.scale)
        return self.read_bytes(name).view(UNQUANTIZED_DTYPES[info.type]).reshape(info.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.info

    def __iter__(self) -> Iterator[str]:
        return iter(self.info)

    def __len__(self) -> int:
        return len(self.info)

    def __repr__(self) -> str:
        return f"<TensorFile of {len(self)} tensors in {', '.join(map(str, self.paths))}>"
