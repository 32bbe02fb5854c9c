"""The public functions that quantize and dequantize a model in memory, and set the precision of its layers."""

import os
import warnings

from torch import nn
from transformers import PreTrainedModel

from nuqcodec.backend import Effort
from nuqcodec.models.configs import LayerPrecision, validate_precision
from nuqcodec.models.planning.overrides import Overrides, TensorTypes
from nuqcodec.models.planning.recipes import find_recipe
from nuqcodec.torch.hf._compat import dequantize_with_quantizer, get_quantizer
from nuqcodec.torch.hf.experts import enable_packed_experts
from nuqcodec.torch.hf.quantizer import NuqcodecQuantizer, attach_quantizer
from nuqcodec.torch.tensor_subclass import find_packed_weights
from nuqcodec.torch.weight_replacement import dequantize_weights, quantize_weights


def _find_outermost_pretrained_models(module: nn.Module) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _find_outermost_pretrained_models(child)]


def quantize_model[Module: nn.Module](
    model: Module,
    recipe: str = "Q4_K_M",
    *,
    imatrix: str | os.PathLike[str] | None = None,
    pure: bool = False,
    tensor_types: TensorTypes = (),
    effort: Effort = "default",
    allow_requantize: bool = False,
) -> Module:
    """Quantize the weights of a model's linear layers, embeddings and experts, in place and on their own devices.

    The options are those of `nuqcodec quantize`. A weight for which the recipe selects a float type keeps its dtype.
    So do weights that are reserved for training: those of peft adapters, and trainable or newly initialized weights if
    they are under half of all weights. A `UserWarning` is issued if no weight is quantized, if a pattern
    matches no weight, or if `imatrix` lacks an entry that the recipe needs.

    Args:
        model: Any torch module. A transformers model can be saved with `save_pretrained` afterwards.
        recipe: The name of a recipe, such as `"Q4_K_M"`, or of a format.
        imatrix: The path of an importance matrix.
        pure: Whether to give all weights the recipe's default type, without its rules for particular tensors.
        tensor_types: Regular expressions for parameter names, each with the type that overrides the recipe's.
        effort: The search effort, as in `nuqcodec.encode`.
        allow_requantize: Whether to accept weights that were dequantized earlier.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is not a torch module.
        ValueError: An option is invalid, the recipe needs an `imatrix` or is a float type, another library has
            quantized the model, or its weights were dequantized and `allow_requantize` is not set.
        EncodeError: A format cannot represent a weight. The model is left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    pretrained_models = _find_outermost_pretrained_models(model)
    if not all(isinstance(get_quantizer(pretrained), NuqcodecQuantizer | None) for pretrained in pretrained_models):
        raise ValueError("model is already quantized by another library; start from the original weights")
    if quantize_weights(model, recipe, imatrix, Overrides(pure, tensor_types), effort, allow_requantize):
        for pretrained in pretrained_models:
            attach_quantizer(pretrained, find_recipe(recipe).name)
        enable_packed_experts(model)  # `model` may be only a part of a transformers model
    else:
        warnings.warn(f"no weights were quantized: no layer has float weights that {recipe} can encode", stacklevel=2)
    return model


def dequantize_model[Module: nn.Module](model: Module) -> Module:
    """Replace every packed weight with its decoded values, in place, and restore the float layer classes.

    Quantizing the result again requires `allow_requantize`, even after it has been saved and loaded.

    Args:
        model: Any torch module.

    Returns:
        `model`.
    """
    dequantize_weights(model)
    for pretrained in _find_outermost_pretrained_models(model):
        if isinstance(quantizer := get_quantizer(pretrained), NuqcodecQuantizer):
            dequantize_with_quantizer(pretrained, quantizer)  # updates the config
    return model


def set_precision[Module: nn.Module](model: Module, precision: LayerPrecision) -> Module:
    """Set how every packed layer of a model rounds its input. Copies, state dicts and saved models keep the setting.

    Args:
        model: A layer or a whole model.
        precision: `"fast"`, `"fine"` or `"exact"`, as in `nuqcodec.linear`, or `"ggml"`, which rounds as llama.cpp
            does on a CPU.

    Returns:
        `model`.

    Raises:
        ValueError: `precision` is none of these.
    """
    validate_precision(precision)
    for weight in find_packed_weights(model).values():
        weight.quantized_storage.set_precision(precision)
    return model
