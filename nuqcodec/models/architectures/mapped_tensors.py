"""Presents a checkpoint as the tensors of an export, each gathered by rows as it is read."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.formats import Format
from nuqcodec.files import Metadata, TensorFile, TensorInfo
from nuqcodec.files.tensor_view import DerivedTensor, TensorFileView
from nuqcodec.models.architectures.tensor_mapping import Indices, Shape, TensorMapping
from nuqcodec.models.pipeline.transposition import (
    TransposedTensorFile,
    get_row_byte_range,
    read_submatrix,
    read_transposed_names,
    transpose_shape,
)

_MAX_ROW_GAP = 1024
"""Source rows that are further apart are read separately, since a derived source computes all the rows between."""


class _SourceRows(NamedTuple):
    """The rows `first:end` of tensor `name`, of which `indices`, relative to `first`, are selected; None means all."""

    name: str
    first: int
    end: int
    indices: Indices | None


class _Run(NamedTuple):
    """The rows of an exported matrix from `start` on that are the nearby `rows` of source number `part`."""

    start: int
    part: int
    rows: range | Indices


def _split_into_runs(mapping: TensorMapping) -> list[_Run]:
    indices, part_starts = mapping.row_indices.reshape(-1), np.cumsum([0, *mapping.row_counts])
    parts = np.searchsorted(part_starts, indices, side="right") - 1
    breaks = np.flatnonzero((np.diff(parts) != 0) | (abs(np.diff(indices)) > _MAX_ROW_GAP)) + 1
    runs = []
    for start, stop in itertools.pairwise([0, *breaks.tolist(), len(indices)]):
        rows = indices[start:stop] - part_starts[parts[start]]
        runs.append(
            _Run(start, int(parts[start]), range(rows[0], rows[-1] + 1) if np.all(np.diff(rows) == 1) else rows)
        )
    return runs


def _has_whole_blocks(info: TensorInfo) -> bool:
    return not (info.packed and info.is_supported and info.shape[-1] % Format(info.type).block_size)


def _prorate_stored_info(tensors: TensorFile, mapping: TensorMapping) -> TensorInfo:
    infos = [tensors.get_stored_info(name) for name in mapping.source_names]
    nbytes = sum(info.nbytes for info in infos) * math.prod(mapping.shape) // sum(info.size for info in infos)
    return max(infos, key=lambda info: info.packed)._replace(shape=mapping.shape, nbytes=nbytes)


class _MappedMatrices(DerivedTensor):
    """A matrix, or a batch of them, whose rows are rows of other tensors. Packed rows stay packed where possible."""

    def __init__(self, tensors: TensorFile, mapping: TensorMapping, is_float32: bool) -> None:
        self._tensors, self._mapping, self._runs = tensors, mapping, _split_into_runs(mapping)
        infos = [tensors.info[name] for name in mapping.source_names]
        first, has_one_encoding = infos[0], len({(info.type, info.scale) for info in infos}) == 1
        changes_values = is_float32 or mapping.rule.values or (first.packed and mapping.rule.columns)
        self._copies_bytes = has_one_encoding and _has_whole_blocks(first) and not changes_values
        self.stored_info = _prorate_stored_info(tensors, mapping)
        if self._copies_bytes:
            self.info = first._replace(
                shape=mapping.shape, nbytes=first.nbytes * math.prod(mapping.shape) // first.size
            )
        elif all(info.is_supported for info in infos):
            self.info = TensorInfo.from_type("F32", mapping.shape)
        else:
            raise ValueError(f"tensor {mapping.sources[0][0]!r} must be rearranged, but {first.type} cannot be decoded")

    def _iterate_source_rows(self, first: int, end: int) -> Iterator[_SourceRows]:
        mapping, row_count = self._mapping, self._mapping.row_indices.size
        for matrix in range(first // row_count, -(-end // row_count)):
            names, batch_index = (
                (mapping.sources[matrix], 0) if len(mapping.sources) > 1 else (mapping.sources[0], matrix)
            )
            for run_start, part, source_rows in self._runs:
                offset = matrix * row_count + run_start
                rows = source_rows[max(first - offset, 0) : max(end - offset, 0)]
                name, batch_start = names[part], batch_index * mapping.row_counts[part]
                if isinstance(rows, range) and rows:
                    yield _SourceRows(name, batch_start + rows.start, batch_start + rows.stop, None)
                elif isinstance(rows, np.ndarray) and rows.size:
                    low, high = int(rows.min()), int(rows.max())
                    yield _SourceRows(name, batch_start + low, batch_start + high + 1, rows - low)

    def _get_byte_range(self, rows: _SourceRows) -> tuple[int, int]:
        return get_row_byte_range(self._tensors.info[rows.name], rows.first, rows.end)

    def _read_source_rows(self, rows: _SourceRows) -> NDArray[Any]:
        if self._copies_bytes and self.info.packed:
            values = self._tensors.read_bytes(rows.name, *self._get_byte_range(rows)).reshape(rows.end - rows.first, -1)
        else:
            values = read_submatrix(self._tensors, rows.name, range(rows.first, rows.end), range(self.info.shape[-1]))
        values = values if rows.indices is None else values[rows.indices]
        return values if self._copies_bytes else values.astype(np.float32, copy=False)

    def read_rows(self, first: int, end: int) -> NDArray[np.generic]:
        parts = list(map(self._read_source_rows, self._iterate_source_rows(first, end)))
        values = np.concatenate(parts) if parts[1:] else parts[0]
        if self._mapping.column_indices is not None:
            values = values.take(self._mapping.column_indices, axis=1)
        return np.ascontiguousarray(self._mapping.rule.values.apply(values) if self._mapping.rule.values else values)

    def prefetch_rows(self, first: int, end: int) -> None:
        for rows in self._iterate_source_rows(first, end):
            self._tensors.prefetch_pages(rows.name, *self._get_byte_range(rows))

    def release_rows(self, first: int, end: int) -> None:
        for rows in self._iterate_source_rows(first, end):
            self._tensors.release_pages(rows.name, *self._get_byte_range(rows))


class _SmallTensor(DerivedTensor):
    """A float32 tensor that is small enough to be computed whole on each read."""

    def __init__(self, stored_info: TensorInfo, compute_values: Callable[[], NDArray[np.float32]]) -> None:
        self.info, self.stored_info = TensorInfo.from_type("F32", stored_info.shape), stored_info
        self._compute_values = compute_values

    def read_rows(self, first: int, end: int) -> NDArray[np.generic]:
        return np.ascontiguousarray(self._compute_values().reshape(-1, self.info.shape[-1])[first:end])

    def prefetch_rows(self, first: int, end: int) -> None:
        pass

    def release_rows(self, first: int, end: int) -> None:
        pass


def _read_floats(tensors: TensorFile, name: str) -> NDArray[np.float32]:
    info = tensors.info[name]
    column_count = math.prod(info.shape[-1:])
    values = read_submatrix(tensors, name, range(info.size // column_count), range(column_count)).astype(np.float32)
    tensors.release_pages(name, 0, info.nbytes)
    return values


def _map_vector(tensors: TensorFile, mapping: TensorMapping) -> DerivedTensor:
    def compute_values() -> NDArray[np.float32]:
        values = np.stack([np.hstack([_read_floats(tensors, name) for name in names]) for names in mapping.sources])
        values = values[..., mapping.row_indices]
        return mapping.rule.values.apply(values) if mapping.rule.values else values

    return _SmallTensor(_prorate_stored_info(tensors, mapping), compute_values)


def get_parameter_shapes(weights: TensorFile) -> dict[str, Shape]:
    """Return the shape of each tensor as transformers holds it. A packed weight may be stored transposed."""
    transposed = read_transposed_names(weights)
    return {
        name: transpose_shape(info.shape) if name in transposed else info.shape for name, info in weights.info.items()
    }


def create_mapped_view(
    weights: TensorFile,
    mappings: Mapping[str, TensorMapping],
    container: str,
    metadata: Metadata,
    is_float32: Callable[[str], object] = lambda name: False,
    constants: Mapping[str, NDArray[np.float32]] | None = None,
) -> TensorFile:
    """Create the view of a checkpoint that has an export's tensors. Vectors and transformed values are float32.

    Args:
        weights: The checkpoint.
        mappings: The mapping of each exported tensor by name, for the shapes that `get_parameter_shapes` gives.
        container: The container of the export.
        metadata: Its metadata.
        is_float32: Returns a true value for the name of a matrix that must be float32.
        constants: Further tensors by name, which precede the others.

    Raises:
        ValueError: A source tensor does not hold floats, or must be decoded and cannot be.
    """
    for name in (name for mapping in mappings.values() for name in mapping.source_names):
        if not ((info := weights.info[name]).is_float or info.packed):
            raise ValueError(f"tensor {name!r} has type {info.type}, expected floats")
    transposed = {
        name for mapping in mappings.values() if mapping.rule.is_source_transposed for name in mapping.source_names
    }
    oriented = TransposedTensorFile(weights, transposed ^ read_transposed_names(weights))
    tensors: dict[str, str | DerivedTensor] = {
        name: _SmallTensor(TensorInfo.from_tensor(values, name), values.copy)
        for name, values in (constants or {}).items()
    }
    for name, mapping in mappings.items():
        if mapping.column_count is None:
            tensors[name] = _map_vector(oriented, mapping)
        elif mapping.is_renaming and not is_float32(name):
            tensors[name] = mapping.sources[0][0]
        else:
            tensors[name] = _MappedMatrices(oriented, mapping, bool(is_float32(name)))
    view = TensorFileView(oriented, tensors, container=container, metadata=metadata)
    return TransposedTensorFile(view, [name for name, mapping in mappings.items() if mapping.rule.is_transposed])
