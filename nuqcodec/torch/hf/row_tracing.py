"""Applies a conversion that was written for float arrays, such as merging experts or permuting heads, to packed ones.

The conversion runs on index tensors, in which each element holds its own flat index. If it moves only whole rows, its
output gives the source of each row, and the packed rows are gathered without being decoded.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.tensors import QuantizedTensor
from nuqcodec.models.pipeline.transposition import transpose_shape
from nuqcodec.ops import decode

_INDEX_TENSOR_COLUMNS = 8
"""The preferred row length of an index tensor: short for speed, but long enough to reveal a permutation of columns."""


class PackedSource(NamedTuple):
    """The packed values of a parameter.

    Attributes:
        parts: The values, quantized along the last axis. Experts whose gate and up projections differ in format or
            scale have two parts of one shape, to be concatenated along the rows. All other parameters have one.
        is_transposed: Whether the parameter has the last two axes of those values swapped.
    """

    parts: tuple[QuantizedTensor, ...]
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter."""
        shape = self.parts[0].shape
        shape = (shape[0], len(self.parts) * shape[1], shape[2]) if self.parts[1:] else shape
        return transpose_shape(shape) if self.is_transposed else shape


class RowLayout(NamedTuple):
    """The shape of a stored tensor, and whether a conversion receives it with its last two axes swapped."""

    shape: tuple[int, ...]
    is_transposed: bool


class RowOrigins(NamedTuple):
    """The sources of the rows of one output of a conversion.

    Attributes:
        row_indices: For each row, its index in the concatenated rows of all inputs. The shape is that of the output,
            after any transposition, without the last axis.
        is_transposed: Whether the output is the transpose of those rows.
    """

    row_indices: NDArray[np.int64]
    is_transposed: bool


WeightSource = PackedSource | NDArray[Any]
ArrayConverter = Callable[[dict[str, NDArray[Any]]], Mapping[str, NDArray[Any]]]
"""Takes arrays by stored tensor name, and returns arrays by parameter name."""


def dequantize_source(source: WeightSource) -> NDArray[Any]:
    """Return `source` as an array in the shape of its parameter. Packed values are decoded to float32."""
    if not isinstance(source, PackedSource):
        return source
    parts = [decode(part) for part in source.parts]
    values: NDArray[Any] = np.concatenate(parts, -2) if parts[1:] else parts[0]
    return values.swapaxes(-1, -2) if source.is_transposed else values


def _make_index_tensors(layouts: Mapping[str, RowLayout], column_count: int) -> dict[str, NDArray[Any]]:
    index_tensors, offset = {}, 0
    for name, (shape, is_transposed) in layouts.items():
        element_count = math.prod(shape[:-1]) * column_count
        indices = np.arange(offset, offset + element_count, dtype=np.float64).reshape(*shape[:-1], column_count)
        index_tensors[name] = indices.swapaxes(-1, -2) if is_transposed else indices
        offset += element_count
    return index_tensors


def _extract_row_indices(indices: NDArray[Any], column_count: int) -> NDArray[np.int64] | None:
    """Return the source of each row of a converted index tensor, or None unless all are unmodified source rows."""
    if indices.ndim < 2 or indices.shape[-1] != column_count:
        return None
    row_indices = (indices[..., 0] // column_count).astype(np.int64)
    expected = row_indices[..., None] * column_count + np.arange(column_count)
    return row_indices if np.array_equal(indices, expected) else None


def _gather_rows(tensors: list[QuantizedTensor], row_indices: NDArray[np.int64]) -> QuantizedTensor | None:
    """Gather from the concatenated rows of `tensors`. Return None if those differ in encoding, or share blocks."""
    row_counts = np.array([math.prod(tensor.shape[:-1]) for tensor in tensors])
    tensor_indices = np.searchsorted(row_counts.cumsum(), row_indices.reshape(-1), side="right")
    is_used = np.isin(np.arange(len(tensors)), tensor_indices)
    flat_indices = row_indices.reshape(-1) - (row_counts * ~is_used).cumsum()[tensor_indices]
    tensors = list(itertools.compress(tensors, is_used)) or tensors
    first = tensors[0]
    format, column_count = first.format, first.shape[-1]
    shape = (*row_indices.shape, column_count)
    if len(tensors) == 1 and np.array_equal(flat_indices, np.arange(first.size // column_count)):
        return QuantizedTensor(first.data, format, shape, first.scale)
    encodings = {(tensor.format, tensor.shape[-1], tensor.scale) for tensor in tensors}
    if len(encodings) > 1 or column_count % format.block_size:
        return None
    rows = np.concatenate([tensor.data for tensor in tensors]).reshape(-1, format.packed_size(column_count))
    return QuantizedTensor(rows[flat_indices], format, shape, first.scale)


def _gather_parameter(name: str, tensors: list[QuantizedTensor], origins: RowOrigins) -> PackedSource | None:
    row_indices, is_transposed = origins
    if (tensor := _gather_rows(tensors, row_indices)) is not None:
        return PackedSource((tensor,), is_transposed)
    if name.endswith("gate_up_proj") and row_indices.ndim == 2 and not is_transposed:
        gate, up = (_gather_rows(tensors, half) for half in np.array_split(row_indices, 2, axis=1))
        if gate is not None and up is not None and gate.shape == up.shape:
            return PackedSource((gate, up))
    return None


def _convert_index_tensors(
    layouts: Mapping[str, RowLayout], conversion: ArrayConverter, column_count: int
) -> dict[str, RowOrigins] | None:
    try:
        outputs = conversion(_make_index_tensors(layouts, column_count))
    except (ValueError, IndexError, RuntimeError):  # the conversion requires the real number of columns
        return None
    origins = {}
    for name, indices in outputs.items():
        row_indices = _extract_row_indices(indices, column_count)
        if is_transposed := row_indices is None and indices.ndim > 1:
            row_indices = _extract_row_indices(indices.swapaxes(-1, -2), column_count)
        if row_indices is None:
            return None
        origins[name] = RowOrigins(row_indices, is_transposed)
    return origins


def trace_rows(layouts: Mapping[str, RowLayout], conversion: ArrayConverter) -> dict[str, RowOrigins] | None:
    """Find the source of each output row of `conversion`, given the `layouts` of its inputs by name.

    Returns:
        The origins by output name, or None if the conversion does anything other than move whole rows.
    """
    if any(len(shape) < 2 for shape, _ in layouts.values()):
        return None
    real_column_count = next(iter(layouts.values())).shape[-1]
    for column_count in (min(_INDEX_TENSOR_COLUMNS, real_column_count), real_column_count):
        if column_count and (origins := _convert_index_tensors(layouts, conversion, column_count)) is not None:
            return origins
    return None


def convert_sources(sources: Mapping[str, WeightSource], conversion: ArrayConverter) -> Mapping[str, WeightSource]:
    """Apply `conversion`. The outputs are packed if all can be gathered from packed rows, and arrays otherwise."""
    packed = {name: source for name, source in sources.items() if isinstance(source, PackedSource)}
    tensors = {name: tensor for name, source in packed.items() for tensor in source.parts}  # a stored tensor has one
    layouts = {name: RowLayout(tensor.shape, packed[name].is_transposed) for name, tensor in tensors.items()}
    if len(packed) == len(sources) and (origins := trace_rows(layouts, conversion)) is not None:
        outputs = {
            name: output
            for name, output_origins in origins.items()
            if (output := _gather_parameter(name, list(tensors.values()), output_origins))
        }
        if len(outputs) == len(origins):
            return outputs
    return conversion({name: dequantize_source(source) for name, source in sources.items()})
