"""Builds a transformers model from a file's tensors without `from_pretrained`. Every parameter must be in the file."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from nuqcodec.files import TensorFile
from nuqcodec.models.architectures.tensor_mapping import Shape
from nuqcodec.torch.hf import _compat
from nuqcodec.torch.hf.checkpoint_reader import (
    TensorGroup,
    get_parameter_dtypes,
    make_weight,
    map_parameter_names,
    read_groups,
    resolve_tied_names,
)
from nuqcodec.torch.hf.precision_metadata import restore_precisions
from nuqcodec.torch.hf.quantizer import attach_quantizer
from nuqcodec.torch.hf.row_tracing import WeightSource
from nuqcodec.torch.storage import DeviceLike
from nuqcodec.torch.tensor_subclass import PackedWeight, find_packed_weights
from nuqcodec.torch.weight_replacement import convert_modules


def build_meta_model(
    model_class: Any, config: PreTrainedConfig, dtype: torch.dtype | None, **options: Any
) -> PreTrainedModel:
    """Create a model on the meta device. `dtype` defaults to float32, and `options` are passed to the constructor.

    Raises:
        ValueError: `config` is not valid for `model_class`.
    """
    try:
        with torch.device("meta"):
            return _compat.instantiate_model(model_class, config, dtype or torch.float32, **options)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"cannot build a {model_class.__name__} from the config of {config.name_or_path}: {error}"
        ) from error


def read_parameters(
    model: PreTrainedModel, expected_state: Mapping[str, Tensor], tensors: TensorFile, groups: Iterable[TensorGroup]
) -> Iterator[tuple[str, WeightSource]]:
    """Yield the name and values of each parameter of `groups` that is in `expected_state`, the state dict of `model`.

    Raises:
        ValueError: A tensor's shape differs from its parameter's, or its type is unsupported.
    """
    for group, name, source in read_groups(tensors, (group for group in groups if group.target in expected_state)):
        expected = expected_state[name]
        if isinstance(source, np.ndarray) and source.squeeze().shape == expected.squeeze().shape:
            source = source.reshape(expected.shape)  # GGUF writers differ in whether they keep axes of length 1
        if source.shape != expected.shape:
            raise make_shape_error(model, tensors, group.sources[0], source.shape, tuple(expected.shape))
        yield name, source


def make_shape_error(
    model: PreTrainedModel, tensors: TensorFile, name: str, shape: Shape, expected: Shape
) -> ValueError:
    """Return the error for the stored tensor `name`, which has `shape` where `model` needs `expected`."""
    return ValueError(
        f"{tensors.paths[0]}: tensor {name!r} has shape {shape}, but {type(model).__name__} expects {expected}"
    )


def make_missing_tensor_error(model: PreTrainedModel, tensors: TensorFile, name: str) -> ValueError:
    """Return the error for a parameter `name` of `model` that `tensors` has no values for."""
    return ValueError(f"{tensors.paths[0]} has no tensor for parameter {name!r} of {type(model).__name__}")


def compute_buffers(model: PreTrainedModel, device: DeviceLike) -> None:
    """Allocate and initialize a meta model's buffers on `device`. Files do not store some, such as RoPE frequencies."""
    for name, buffer in model.named_buffers():
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, torch.empty_like(buffer, device=device))
    _compat.initialize_buffers(model)


def _read_state_dict(
    model: PreTrainedModel,
    tensors: TensorFile,
    groups: Collection[TensorGroup],
    dtype: torch.dtype | None,
    device: DeviceLike,
) -> dict[str, Tensor]:
    expected_state, dtypes, weights = model.state_dict(), get_parameter_dtypes(model), dict[str, Tensor]()
    column_grids = {group.target: group.column_grid for group in groups}
    for name, source in read_parameters(model, expected_state, tensors, groups):
        weight = make_weight(source, dtype and dtypes[name], device, column_grids.get(name))
        is_parameter = isinstance(model.get_parameter_or_buffer(name), nn.Parameter)
        weights[name] = nn.Parameter(weight) if is_parameter and not isinstance(weight, PackedWeight) else weight
    weights = {name: weights[stored_name] for name, stored_name in resolve_tied_names(model, weights).items()}
    if missing_name := next((name for name in expected_state if name not in weights), None):
        raise make_missing_tensor_error(model, tensors, missing_name)
    return weights


def materialize_model(
    model: PreTrainedModel,
    tensors: TensorFile,
    groups: Collection[TensorGroup],
    dtype: torch.dtype | None,
    device: DeviceLike,
    recipe: str | None = None,
) -> PreTrainedModel:
    """Load all weights into a meta model. Quantized tensors stay packed.

    Args:
        model: A model on the meta device.
        tensors: The file to read.
        groups: The mapping from the file's tensors to the model's parameters.
        dtype: The dtype that `model` was built with, or None to keep each float tensor in its stored dtype.
        device: The device to load onto.
        recipe: The recipe to record in the model's quantization config, if it is known.

    Returns:
        `model`, in evaluation mode.

    Raises:
        ValueError: A tensor is missing, or has the wrong shape or an unsupported type.
    """
    weights = _read_state_dict(model, tensors, groups, dtype, device)
    compute_buffers(model, device)
    for name, weight in weights.items():
        if isinstance(weight, PackedWeight):  # inheriting `requires_grad=True` would dequantize `weight`
            model.get_parameter_or_buffer(name).requires_grad_(False)
    model.load_state_dict(weights, assign=True)
    if packed_weights := find_packed_weights(model):
        convert_modules(model, packed_weights.values())
        restore_precisions(model, tensors.lazy_metadata, map_parameter_names(groups))
        attach_quantizer(model, recipe)
    model.eval()
    return model
