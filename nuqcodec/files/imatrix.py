"""Reads llama.cpp's importance matrices (imatrix) in the GGUF and legacy formats, and writes them in GGUF.

An imatrix has one entry for each weight tensor: the mean square of each input activation over a calibration text. A
tensor of shape (experts, N, K) has experts * K values, and a matrix of shape (N, K) has K.

GGUF stores an entry as two F32 tensors: `NAME.in_sum2`, the sums of squares, and `NAME.counts`, each matrix's token
count. The legacy format has no magic number, and all its integers are int32:

    entry count
    for each entry: name length | name | call count | value count | values: float32 each
    optionally: chunk count | dataset name length | dataset name
"""

import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec.errors import FileFormatError
from nuqcodec.files.binary_reader import BinaryReader, check_limit
from nuqcodec.files.file_access import expand_path, parse_file
from nuqcodec.files.gguf.constants import GGUF_MAGIC, MAX_NAME_BYTES, MAX_TENSORS
from nuqcodec.files.gguf.reader import read_gguf
from nuqcodec.files.gguf.writer import GgufWriter
from nuqcodec.files.metadata import Metadata
from nuqcodec.files.tensor_file import TensorFile, TensorInfo, TensorLocation

_SUMS_SUFFIX, _COUNTS_SUFFIX = ".in_sum2", ".counts"
_DATASETS_KEY, _CHUNK_COUNT_KEY, _CHUNK_SIZE_KEY = "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"


class ActivationStatistics(NamedTuple):
    """The input activations of one (N, K) matrix, accumulated over a text.

    Attributes:
        sum_squares: float64, shape (K,). Each input's squares, summed over the tokens.
        token_count: The number of tokens in that sum.
    """

    sum_squares: NDArray[np.float64]
    token_count: int


class Imatrix(Mapping[str, NDArray[np.float32]]):
    """Maps each tensor name to its entry: flat float32 mean squares, one matrix after another, read on demand.

    Attributes:
        path: The imatrix file.
        dataset: The name of the first calibration text, or "" if the file has none.
        chunks: The number of text chunks that were measured, or 0 if the file does not record it.
    """

    def __init__(self, file: TensorFile, counts: dict[str, NDArray[np.float32]]) -> None:
        self._file, self._counts, self.path = file, counts, file.paths[0]
        datasets, chunk_count = file.metadata.get(_DATASETS_KEY), file.metadata.get(_CHUNK_COUNT_KEY)
        self.dataset = datasets[0] if isinstance(datasets, list) and datasets and isinstance(datasets[0], str) else ""
        self.chunks = chunk_count if isinstance(chunk_count, int) else 0

    def get_entry_size(self, name: str) -> int:
        """Return the number of values in an entry, without reading it."""
        return self._file.info[name + _SUMS_SUFFIX].size

    def read_range(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """Read values `start:stop` of an entry, such as those of one expert.

        Returns:
            float32, shape (stop - start,). The values of an expert to which no token was routed are 1.

        Raises:
            FileFormatError: A value is negative or not finite.
        """
        values_per_matrix = self.get_entry_size(name) // self._counts[name].size
        counts = self._counts[name][np.arange(start, stop) // values_per_matrix]
        sums = self._file.read_bytes(name + _SUMS_SUFFIX, 4 * start, 4 * stop).view(np.float32)
        means = np.ones_like(sums)
        with np.errstate(all="ignore"):
            np.divide(sums, counts, out=means, where=counts > 0)
        self._file.release_pages(name + _SUMS_SUFFIX, 4 * start, 4 * stop)
        if not (np.isfinite(counts).all() and np.isfinite(means).all() and means.min() >= 0):
            raise FileFormatError(f"{self.path}: the importance of {name!r} is negative or not finite")
        return means

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return self.read_range(name, 0, self.get_entry_size(name))

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)


def _parse_gguf_imatrix(file: TensorFile) -> Imatrix:
    counts = {}
    for name in (name.removesuffix(_SUMS_SUFFIX) for name in file if name.endswith(_SUMS_SUFFIX)):
        sums_info, counts_info = file.info[name + _SUMS_SUFFIX], file.info.get(name + _COUNTS_SUFFIX)
        if (
            not (counts_info and counts_info.size and sums_info.size and sums_info.type == counts_info.type == "F32")
            or sums_info.size % counts_info.size
        ):
            raise ValueError(f"the {_SUMS_SUFFIX} and {_COUNTS_SUFFIX} tensors of {name!r} do not match")
        with np.errstate(invalid="ignore"):
            counts[name] = np.rint(file.read_bytes(name + _COUNTS_SUFFIX).view(np.float32))
        file.release_pages(name + _COUNTS_SUFFIX, 0, counts_info.nbytes)
    if not counts:
        raise ValueError("this is a GGUF file, but not an importance matrix")
    return Imatrix(file, counts)


def _read_bounded_int32(reader: BinaryReader, minimum: int, limit: int, quantity: str) -> int:
    (value,) = reader.read_struct("i", quantity)
    if value < minimum:
        raise ValueError(f"{quantity} must be at least {minimum}, got {value}")
    return check_limit(value, limit, quantity)


def _read_legacy_name(reader: BinaryReader) -> str:
    return reader.read_text(_read_bounded_int32(reader, 0, MAX_NAME_BYTES, "the length of a name"), "a name")


def _parse_legacy_imatrix(path: Path, memory: mmap.mmap) -> Imatrix:
    """Present each entry as the `.in_sum2` tensor of a `TensorFile`, with its call count as the divisor."""
    reader, file, counts = BinaryReader(memory), TensorFile(path.suffix, {}, {}, Metadata(), [path]), {}
    for _ in range(_read_bounded_int32(reader, 1, MAX_TENSORS, "the entry count")):
        name, (call_count,) = _read_legacy_name(reader), reader.read_struct("i", "a call count")
        if name in counts:
            raise ValueError(f"duplicate entry {name!r}")
        counts[name] = np.array([max(call_count, 1)], np.float32)
        value_count = _read_bounded_int32(reader, 1, 2**31, "an entry's value count")
        file.info[name + _SUMS_SUFFIX] = info = TensorInfo.from_type("F32", (value_count,))
        file.locations[name + _SUMS_SUFFIX] = TensorLocation(path, memory, reader.position)
        reader.read_bytes(info.nbytes, f"the entry {name!r}")
        file.release_pages(name + _SUMS_SUFFIX, 0, info.nbytes)
    if reader.position < len(memory):
        (file.metadata[_CHUNK_COUNT_KEY],) = reader.read_struct("i", "the chunk count")
    if reader.position < len(memory):
        file.metadata[_DATASETS_KEY] = [_read_legacy_name(reader)]
    return Imatrix(file, counts)


def _parse_imatrix(path: Path, memory: mmap.mmap) -> Imatrix:
    if memory[:4] == GGUF_MAGIC:
        return _parse_gguf_imatrix(read_gguf(path, memory))
    try:
        return _parse_legacy_imatrix(path, memory)
    except ValueError as error:
        raise ValueError(f"not an importance matrix in the GGUF or legacy format: {error}") from None


def read_imatrix(path: str | os.PathLike[str]) -> Imatrix:
    """Open an imatrix file in either format. Entries are memory-mapped, and their values validated when read.

    Raises:
        FileFormatError: The file is corrupt or is not an imatrix.
        OSError: The file does not exist or cannot be read.
    """
    return parse_file(expand_path(path), _parse_imatrix)


def write_imatrix(
    path: Path, entries: Mapping[str, list[ActivationStatistics]], dataset: str, chunk_count: int, chunk_size: int
) -> None:
    """Write an imatrix in the GGUF format, atomically.

    Args:
        path: The output file.
        entries: For each tensor name, the statistics of each of its matrices.
        dataset: The name of the calibration text.
        chunk_count: The number of text chunks that were measured.
        chunk_size: The number of tokens in a chunk.

    Raises:
        ValueError: A sum of squares is not finite in float32.
    """
    tensors = {}
    for name, statistics in entries.items():
        tensors[name + _SUMS_SUFFIX] = np.array([sum_squares for sum_squares, _ in statistics], np.float32)
        tensors[name + _COUNTS_SUFFIX] = np.array([[token_count] for _, token_count in statistics], np.float32)
        if not np.isfinite(tensors[name + _SUMS_SUFFIX]).all():
            raise ValueError(f"the input activations of {name!r} are not finite on the calibration text")
    metadata = Metadata(
        {
            "general.type": "imatrix",
            _DATASETS_KEY: [dataset],
            _CHUNK_COUNT_KEY: chunk_count,
            _CHUNK_SIZE_KEY: chunk_size,
        }
    )
    metadata.types |= dict.fromkeys((_CHUNK_COUNT_KEY, _CHUNK_SIZE_KEY), "uint32")
    writer = GgufWriter({name: TensorInfo.from_tensor(values, name) for name, values in tensors.items()}, metadata)
    with writer.open_for_write(path):
        for name, values in tensors.items():
            writer.write(name, values)
