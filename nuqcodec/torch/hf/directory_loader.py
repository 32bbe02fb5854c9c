"""Loads the packed tensors of a model directory during `from_pretrained`. transformers loads the other tensors."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nuqcodec.files import TensorFile
from nuqcodec.files.model_directory import read_shards
from nuqcodec.torch._compat import has_buffer
from nuqcodec.torch.hf import _compat
from nuqcodec.torch.hf.checkpoint_reader import (
    get_parameter_dtypes,
    group_tensors,
    make_weight,
    map_parameter_names,
    read_groups,
)
from nuqcodec.torch.hf.precision_metadata import restore_precisions
from nuqcodec.torch.storage import DeviceLike
from nuqcodec.torch.tensor_subclass import PackedWeight, find_packed_weights
from nuqcodec.torch.weight_replacement import convert_modules


def _set_weight(model: nn.Module, name: str, weight: Tensor) -> None:
    parameter = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    _compat.mark_weight_loaded(parameter)
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    setattr(module, attribute, weight.detach() if has_buffer(module, attribute) else parameter)


class PackedWeightLoader:
    """Loads a model's packed parameters, and hides them from transformers' float loader until `finish_loading`.

    Args:
        model: The model that `from_pretrained` has created on the meta device.
        paths: The checkpoint's safetensors files.
        device: The device for the packed parameters.
    """

    def __init__(self, model: PreTrainedModel, paths: Iterable[str], device: DeviceLike) -> None:
        self._model, self._dtypes, self._loaded_parameters = model, get_parameter_dtypes(model), set[str]()
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        with torch.device("cpu"):
            consumed_names = self._load_packed_tensors(read_shards([Path(path) for path in paths]), device)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(
            model.register_state_dict_post_hook(lambda _, state_dict, *__: self._hide_loaded_parameters(state_dict))
        )
        self._cleanup.enter_context(_compat.ignore_unexpected_keys(model, consumed_names))

    def _load_packed_tensors(self, tensors: TensorFile, device: DeviceLike) -> set[str]:
        """Set the packed parameters, and return their names both before and after transformers' renaming."""
        groups = group_tensors(tensors, _compat.get_weight_transforms(self._model), self._model)
        self._metadata, self._parameter_names = tensors.lazy_metadata, map_parameter_names(groups)
        packed_groups = (
            group
            for group in groups
            if group.target in self._shapes and any(tensors.info[name].packed for name in group.sources)
        )
        consumed_names = set[str]()
        for group, name, source in read_groups(tensors, packed_groups):
            if source.shape == self._shapes.get(name):  # transformers reports a mismatch, or reinitializes the weight
                _set_weight(self._model, name, make_weight(source, self._dtypes[name], device))
                self._loaded_parameters.add(name)
                consumed_names |= {name, *group.sources}
        return consumed_names

    def _hide_loaded_parameters(self, state_dict: dict[str, Any]) -> None:
        for name in self._loaded_parameters:
            state_dict.pop(name, None)

    def finish_loading(self) -> None:
        """Convert the modules that have packed weights, after transformers has loaded the other tensors.

        Raises:
            ValueError: The shape of a loaded parameter differs from the model's.
        """
        self._cleanup.close()
        # Older versions of transformers neither check shapes nor cast dtypes in a quantized model.
        for name, weight in self._model.named_parameters():
            if weight.shape != self._shapes[name]:
                raise ValueError(
                    f"stored tensor {name!r} has shape {tuple(weight.shape)}, "
                    f"but the model expects {tuple(self._shapes[name])}"
                )
            if weight.dtype != self._dtypes[name] and not isinstance(weight, PackedWeight):
                weight.data = weight.data.to(self._dtypes[name])
        convert_modules(self._model, find_packed_weights(self._model).values())
        restore_precisions(self._model, self._metadata, self._parameter_names)
