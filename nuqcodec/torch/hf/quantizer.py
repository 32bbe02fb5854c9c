"""Registers the `nuqcodec` quantization method with transformers: its config class and its `HfQuantizer`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nuqcodec.files.model_directory import WEIGHTS_KEY
from nuqcodec.models.configs import DEQUANTIZED_KEY, MISSING_IMPORT_SENTINEL, QUANTIZATION_METHOD
from nuqcodec.torch.hf import _compat
from nuqcodec.torch.hf.directory_loader import PackedWeightLoader
from nuqcodec.torch.hf.experts import disable_packed_experts, enable_packed_experts
from nuqcodec.torch.hf.saving import build_state_dict_and_metadata, enable_import_guard
from nuqcodec.torch.weight_replacement import dequantize_weights, quantize_weights


@register_quantization_config(QUANTIZATION_METHOD)
class NuqcodecConfig(QuantizationConfigMixin):
    """The `quantization_config` that makes `from_pretrained` quantize a floating-point checkpoint after loading it.

    Newly initialized layers, such as a classifier head, are not quantized.

    Args:
        recipe: The name of a recipe, as in `quantize_model`. It is None in a model whose recipe is unknown.
        allow_requantize: Whether to accept a checkpoint whose weights were dequantized.
    """

    allow_requantize = False

    def __init__(self, recipe: str | None = "Q4_K_M", *, allow_requantize: bool = False, **_: object) -> None:
        self.quant_method, self.recipe = QUANTIZATION_METHOD, recipe  # type: ignore[assignment]
        if allow_requantize:  # every instance attribute is written to config.json
            self.allow_requantize = True


@register_quantizer(QUANTIZATION_METHOD)
class NuqcodecQuantizer(HfQuantizer):
    """The hooks that transformers calls to load, quantize, save and dequantize a model with packed weights."""

    quantization_config: NuqcodecConfig
    is_trainable = is_compileable = True
    _has_explicit_experts_implementation = False

    def is_serializable(self, *_: object, **__: object) -> bool:
        """Return True: `save_pretrained` is supported."""
        return True

    def update_device_map(self, device_map: Any) -> Any:
        """Restrict `device_map` to one device. A strategy such as `"auto"` selects the current GPU, or else the CPU.

        accelerate, which shards and offloads models, identifies weights by data pointers, and packed weights have none.

        Raises:
            ValueError: `device_map` names several devices, or the disk.
        """
        if isinstance(device_map, str):
            return {"": torch.cuda.current_device() if torch.cuda.is_available() else "cpu"}
        if device_map and (len(devices := set(device_map.values())) > 1 or "disk" in devices):
            raise ValueError(
                f"device_map must name one device, got {sorted(map(str, devices))}: "
                "a packed model cannot be sharded or offloaded"
            )
        return device_map

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Remove the import guard, and record whether the user has selected an experts implementation.

        This is the last hook to receive `config` before the weight files are resolved and the model sets its defaults.
        """
        self._has_explicit_experts_implementation = _compat.get_experts_implementation(config) not in (None, "auto")
        if getattr(config, WEIGHTS_KEY, None) == MISSING_IMPORT_SENTINEL:
            delattr(config, WEIGHTS_KEY)
        return config

    update_tp_plan = update_attn_implementation  # the equivalent hook in older versions of transformers

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if self.pre_quantized and (paths := kwargs["checkpoint_files"]):
            device = next(iter((kwargs["device_map"] or {}).values()), "cpu")
            self._loader = PackedWeightLoader(model, paths, device)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        if loader := vars(self).pop("_loader", None):
            loader.finish_loading()
        if not self.pre_quantized:
            recipe, allow_requantize = str(self.quantization_config.recipe), self.quantization_config.allow_requantize
            quantize_weights(model, recipe, allow_requantize=allow_requantize, is_eligible=_compat.is_loaded_weight)
        vars(model.config).pop(DEQUANTIZED_KEY, None)
        if not self._has_explicit_experts_implementation:
            enable_packed_experts(model)
        _compat.disable_conversions_on_save(model)  # the conversions require float weights
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the tensors and metadata for `save_pretrained`, which calls this before it writes the config."""
        enable_import_guard(model.config)
        return build_state_dict_and_metadata(model)

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        dequantize_weights(model)
        disable_packed_experts(model)
        setattr(model.config, DEQUANTIZED_KEY, True)
        return model if dtype in (None, model.dtype) else nn.Module.to(model, dtype)


def _unshare_config(model: PreTrainedModel) -> None:
    """Give `model` its own copy of its config, which other, unquantized models may have been built from."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, memo)


def attach_quantizer(model: PreTrainedModel, recipe: str | None) -> None:
    """Enable `save_pretrained` and `dequantize` on a model that got its packed weights outside `from_pretrained`.

    `model.is_quantized` is not set, since its only effect would be to forbid `.half()`.
    """
    _unshare_config(model)
    _compat.set_quantizer(model, NuqcodecQuantizer(NuqcodecConfig(recipe), pre_quantized=True))
