"""Keeps peft's wrappers consistent with the packed layers inside them. It does not import peft."""

import weakref

from torch import nn
from transformers.pytorch_utils import Conv1D

from nuqcodec.torch.tensor_subclass import PackedWeight, dequantize_in_place

_SAVED_MODULES_NAME = "modules_to_save"

_saved_module_containers = weakref.WeakSet[nn.Module]()


def is_adapter_weight(name: str) -> bool:
    """Return whether the parameter `name` belongs to a LoRA adapter or to peft's `modules_to_save`."""
    return "lora_" in name or _SAVED_MODULES_NAME in name


def update_adapter_orientation(model: nn.Module) -> None:
    """Update peft's `fan_in_fan_out` flags after a `Conv1D` has become a `QuantLinear`, or the reverse.

    peft sets the flag once, when it wraps the layer, and transposes the adapter by it when merging.
    """
    for wrapper in model.modules():
        base_layer = getattr(wrapper, "base_layer", None)
        if isinstance(base_layer, Conv1D) or getattr(base_layer, "was_conv1d", False):
            for module in wrapper.modules():
                if hasattr(module, "fan_in_fan_out"):
                    vars(module)["fan_in_fan_out"] = isinstance(base_layer, Conv1D)


def _dequantize_saved_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Dequantize a module that peft adds to `modules_to_save`, which holds copies that are trained in full.

    For inference, peft loads float weights into such a copy without making it trainable, and it offers no hook. So
    this is a global registration hook of torch's. It changes only modules that have packed weights.
    """
    if name == _SAVED_MODULES_NAME and isinstance(module, nn.ModuleDict):
        _saved_module_containers.add(module)
    elif isinstance(parent, nn.ModuleDict) and parent in _saved_module_containers and module is not None:
        for weight in list(module.parameters()):
            if isinstance(weight, PackedWeight):
                dequantize_in_place(weight)


nn.modules.module.register_module_module_registration_hook(_dequantize_saved_module)
