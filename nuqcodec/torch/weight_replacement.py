"""Replaces the float parameters of a module and its submodules with packed weights, and the reverse."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nuqcodec.backend import Effort
from nuqcodec.core.formats import Format
from nuqcodec.errors import EncodeError
from nuqcodec.files import TensorInfo
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.models.configs import DEQUANTIZED_KEY, REQUANTIZING_ADVICE
from nuqcodec.models.formatting import abbreviate_names
from nuqcodec.models.pipeline.transposition import transpose_shape
from nuqcodec.models.planning.overrides import Overrides
from nuqcodec.models.planning.plan import plan_quantization
from nuqcodec.models.planning.recipes import find_recipe
from nuqcodec.models.planning.tensor_roles import find_transposed_experts, is_output_layer_name
from nuqcodec.ops import encode
from nuqcodec.torch._compat import get_parameter_dict
from nuqcodec.torch.hf._compat import has_transposed_matrices, is_loaded_weight, mark_weight_loaded
from nuqcodec.torch.hf.peft_support import is_adapter_weight, update_adapter_orientation
from nuqcodec.torch.modules import convert_module
from nuqcodec.torch.storage import QuantizedStorage
from nuqcodec.torch.tensor_subclass import PackedWeight, make_packed_parameter
from nuqcodec.validation import EFFORTS, make_effort_error


class _ParameterOwner(NamedTuple):
    """A module that holds a parameter, and the attribute that it is held in. A tied parameter has several."""

    module: nn.Module
    attribute: str


def _is_quantizable(name: str, weight: Tensor, owner: _ParameterOwner) -> bool:
    """Return whether `owner` could use the weight without decoding all of it. Adapter weights must stay trainable."""
    if isinstance(weight, PackedWeight) or is_adapter_weight(name):
        return False
    if isinstance(owner.module, nn.Linear | nn.Embedding | Conv1D):
        return owner.attribute == "weight" and weight.dim() == 2 and getattr(owner.module, "max_norm", None) is None
    is_experts_module = name.rpartition(".")[0].endswith("experts") or type(owner.module).__name__.endswith("Experts")
    return weight.dim() == 3 and is_experts_module


def _iterate_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor, list[_ParameterOwner]]]:
    """Yield each distinct parameter with its first name and all its owners."""
    parameters: dict[int, tuple[str, Tensor, list[_ParameterOwner]]] = {}
    for prefix, module in model.named_modules():
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            name = f"{prefix}.{attribute}".removeprefix(".")
            parameters.setdefault(id(weight), (name, weight, []))[2].append(_ParameterOwner(module, attribute))
    return iter(parameters.values())


def _find_training_weights(weights: Mapping[str, Tensor]) -> set[str]:
    """Return the trainable weights and the newly initialized ones, each only if under half of `weights`."""
    trainable = {name for name, weight in weights.items() if weight.requires_grad}
    newly_initialized = {name for name, weight in weights.items() if not is_loaded_weight(weight)}
    return {name for names in (trainable, newly_initialized) if 2 * len(names) < len(weights) for name in names}


def _check_not_dequantized(model: nn.Module, owners: Iterable[_ParameterOwner]) -> None:
    configs = (getattr(module, "config", None) for module in model.modules())
    if any(getattr(holder, DEQUANTIZED_KEY, False) is True for holder in (*configs, *(o.module for o in owners))):
        raise ValueError(
            f"the model's weights were dequantized: {REQUANTIZING_ADVICE}, "
            "or accept the loss with allow_requantize=True"
        )


def _quantize_weight(
    name: str, weight: Tensor, format: str, is_transposed: bool, importance: object, effort: Effort
) -> PackedWeight:
    values = weight.detach().mT if is_transposed else weight.detach()
    if weight.is_meta:
        storage = QuantizedStorage.make_meta(format, tuple(values.shape))
        return PackedWeight(storage, weight.dtype, is_transposed).as_parameter()
    try:
        tensor = encode(values, format, importance, effort)
    except EncodeError as error:
        position = transpose_shape(error.position) if is_transposed else error.position
        raise EncodeError(position, error.value, error.problem, name) from None
    return make_packed_parameter(tensor, weight.dtype, weight.device, is_transposed)


def quantize_weights(
    model: nn.Module,
    recipe_name: str,
    imatrix: str | os.PathLike[str] | None = None,
    overrides: Overrides | None = None,
    effort: Effort = "default",
    allow_requantize: bool = False,
    is_eligible: Callable[[Tensor], bool] = lambda weight: True,
) -> bool:
    """Quantize a model's weights in place, without changing its config. If an error occurs, nothing is replaced.

    `quantize_model` documents the other arguments and the exceptions.

    Args:
        overrides: Options that take precedence over the recipe's choice of types.
        is_eligible: A predicate that returns False for further weights to leave in floating point.

    Returns:
        Whether any weight was quantized.
    """
    recipe, overrides = find_recipe(recipe_name), overrides or Overrides()
    if recipe.default not in Format.__members__:
        raise ValueError(f"recipe {recipe.name} is a float type, not a quantization; use model.to(dtype) instead")
    if recipe.needs_imatrix and imatrix is None:
        raise ValueError(f"recipe {recipe.name} needs an imatrix")
    if effort not in EFFORTS:
        raise make_effort_error(effort)

    weights, owners = dict[str, Tensor](), dict[str, list[_ParameterOwner]]()
    for name, weight, weight_owners in _iterate_parameters(model):
        if weight.is_floating_point():
            weights[name], owners[name] = weight, weight_owners
    config = model.config.to_dict() if isinstance(model, PreTrainedModel) else {}
    infos = {name: TensorInfo.from_type("F32", tuple(weight.shape)) for name, weight in weights.items()}
    transposed = {
        name for name in weights if has_transposed_matrices(owners[name][0].module) and not name.endswith("bias")
    }
    transposed |= find_transposed_experts(infos, config.get("model_type", ""))
    infos |= {name: TensorInfo.from_type("F32", transpose_shape(infos[name].shape)) for name in transposed}
    plan = plan_quantization(
        infos,
        recipe,
        overrides,
        metadata={},
        config=config,
        imatrix=None if imatrix is None else read_imatrix(imatrix),
        transposed_names=transposed,
    )
    for option in plan.unused_options:
        warnings.warn(f"{option} does not determine the type of any tensor", stacklevel=3)

    def read_weight(name: str) -> NDArray[np.float32]:
        return weights[name].float().numpy(force=True)

    candidates = {
        name: weight
        for name, weight in weights.items()
        if plan.selections[name].type in Format.__members__
        and all(_is_quantizable(name, weight, owner) for owner in owners[name])
    }
    excluded = _find_training_weights(candidates)
    selected = {name: weight for name, weight in candidates.items() if name not in excluded and is_eligible(weight)}
    if selected and not allow_requantize:
        _check_not_dequantized(model, (owner for name in selected for owner in owners[name]))

    formats = {name: str(plan.selections[name].type) for name in selected}
    if names_missing_importance := plan.list_missing_importance(formats):
        message = f"recipe {recipe.name} needs an imatrix entry for {abbreviate_names(names_missing_importance)}"
        warnings.warn(message, stacklevel=3)

    packed_weights = {}
    for name, weight in selected.items():
        importance = None if weight.is_meta else plan.get_importance(name, read_weight)
        importance = None if importance is None else importance.reshape(*infos[name].shape[:-2], -1)
        packed_weights[name] = _quantize_weight(name, weight, formats[name], name in transposed, importance, effort)
    for name, weight in packed_weights.items():
        for module, attribute in owners[name]:
            setattr(module, attribute, weight)
    convert_modules(model, packed_weights.values())
    return bool(packed_weights)


def convert_modules(model: nn.Module, new_weights: Iterable[Tensor]) -> None:
    """Apply `convert_module` throughout `model`, and give an output layer among `new_weights` the precision "fine"."""
    new_weight_ids = set(map(id, new_weights))
    for name, module in model.named_modules():
        # An output layer's input often has outliers. In GPT-2, 8-bit inputs add many times the error of Q4_K_M.
        if id(weight := get_parameter_dict(module).get("weight")) in new_weight_ids and is_output_layer_name(name):
            cast(PackedWeight, weight).quantized_storage.set_precision("fine")
        convert_module(module)
    update_adapter_orientation(model)


def dequantize_weights(model: nn.Module) -> None:
    """Replace each packed weight with a trainable float parameter, and mark its modules as dequantized."""
    for _, weight, owners in _iterate_parameters(model):
        if isinstance(weight, PackedWeight):
            with torch.no_grad():
                parameter = nn.Parameter(weight.dequantize().contiguous())
            mark_weight_loaded(parameter)
            for module, attribute in owners:
                setattr(module, attribute, parameter)
                setattr(module, DEQUANTIZED_KEY, True)
    update_adapter_orientation(model)
