"""Inverts a model family's tensor table: finds the exported tensors from which each parameter of a model is built."""

import functools
import math
from collections.abc import Mapping

import numpy as np
import torch
from transformers import PreTrainedModel

from nuqcodec.files import TensorFile
from nuqcodec.models.architectures.tensor_mapping import (
    Config,
    Indices,
    Shape,
    TensorMapping,
    TensorTable,
    map_tensors,
    restore_arrays,
)
from nuqcodec.models.pipeline.transposition import transpose_shape
from nuqcodec.torch.hf.checkpoint_reader import TensorGroup
from nuqcodec.torch.hf.model_builder import make_missing_tensor_error, make_shape_error
from nuqcodec.torch.permuted_storage import ColumnGrid, transpose_column_grid


def _find_column_grid(indices: Indices) -> ColumnGrid | None:
    """Return the grid whose transposition is the permutation `indices`, or None if there is none."""
    slice_size = int(np.argmax(indices != np.arange(len(indices))))  # the first slice does not move
    if not slice_size or (stride := int(indices[slice_size])) % slice_size or len(indices) % stride:
        return None
    grid = (len(indices) // stride, stride // slice_size)
    return grid if np.array_equal(transpose_column_grid(torch.arange(len(indices)), grid).numpy(), indices) else None


def _create_group(mappings: Mapping[str, TensorMapping]) -> TensorGroup:
    """Create the group of `mappings`, which have the same parameters."""
    (name, mapping), *others = mappings.items()
    target, rule, columns = mapping.source_names[0], mapping.rule, mapping.column_indices
    keeps_rows = mapping._replace(rule=rule._replace(columns=None)).is_renaming
    if keeps_rows and not (others or rule.is_source_transposed or rule.is_transposed):
        if columns is None or np.array_equal(columns, np.arange(len(columns))):
            return TensorGroup(target, [name])
        if len(mapping.shape) == 2 and (grid := _find_column_grid(columns)):
            return TensorGroup(target, [name], column_grid=grid)
    transposed = [name for name, mapping in mappings.items() if mapping.rule.is_transposed]
    return TensorGroup(target, list(mappings), functools.partial(restore_arrays, mappings), transposed)


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _check_parameter_sizes(model: PreTrainedModel, tensors: TensorFile, shapes: Mapping[str, Shape]) -> None:
    """Reject the lengths that corrupt metadata implies, before an index array of such a length is allocated."""
    max_length = sum(math.prod(info.shape[:-1]) + sum(info.shape[-1:]) for info in tensors.info.values())
    if name := next((name for name, shape in shapes.items() if max(shape, default=0) > max_length), None):
        raise ValueError(
            f"{tensors.paths[0]}: the metadata implies shape {shapes[name]} for parameter {name!r} of "
            f"{type(model).__name__}, which is larger than any tensor"
        )


def group_exported_tensors(
    table: TensorTable, config: Config, model: PreTrainedModel, tensors: TensorFile
) -> list[TensorGroup]:
    """Group a file's tensors by parameter of `model`. A tensor that `table` maps to no parameter is in no group.

    Args:
        table: The rules by which the tensors were exported.
        config: The settings that the rules read.
        model: The model to load, which may be on the meta device.
        tensors: The exported tensors.

    Raises:
        ValueError: A tensor's shape contradicts the model's, or the tensors have only some rows of a parameter.
    """
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    _check_parameter_sizes(model, tensors, shapes)
    try:
        all_mappings = map_tensors(table, config, shapes, model.config.num_hidden_layers, tensors)
    except (ArithmeticError, KeyError, ValueError) as error:
        cause = f"the metadata for {error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot map the tensors of {tensors.paths[0]}: {cause}") from error
    mappings_by_parameters: dict[tuple[str, ...], dict[str, TensorMapping]] = {}
    for name, mapping in all_mappings.items():
        expected = transpose_shape(mapping.shape) if mapping.rule.is_transposed else mapping.shape
        if _squeeze_shape(shape := tensors.info[name].shape) != _squeeze_shape(expected):
            raise make_shape_error(model, tensors, name, shape, expected)
        mappings_by_parameters.setdefault(mapping.source_names, {})[name] = mapping
    for names, mappings in mappings_by_parameters.items():
        row_indices = np.concatenate([mapping.row_indices.reshape(-1) for mapping in mappings.values()])
        if not np.bincount(row_indices, minlength=sum(next(iter(mappings.values())).row_counts)).all():
            raise make_missing_tensor_error(model, tensors, names[0])
    return list(map(_create_group, mappings_by_parameters.values()))
