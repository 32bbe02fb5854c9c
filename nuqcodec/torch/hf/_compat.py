"""Every use of a private API of transformers, so that a new release is checked in one module and its tests.

Private here means a name with a leading underscore, or a module, attribute or behavior that transformers
does not document.
The underscored methods of `HfQuantizer` are its documented extension points, and are not wrapped.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_gguf_pytorch_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.integrations import moe
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer

_LOADED_FLAG = "_is_hf_initialized"


def instantiate_model(
    model_class: Any, config: PreTrainedConfig, dtype: torch.dtype, **options: Any
) -> PreTrainedModel:
    """Create a model of `model_class` from `config` and its constructor's `options`, without loading weights."""
    model: PreTrainedModel = model_class._from_config(config, dtype=dtype, **options)
    return model


def set_attention_implementation(config: PreTrainedConfig, implementation: str) -> None:
    """Apply the `attn_implementation` option of `from_pretrained` to a config."""
    config._attn_implementation = implementation


def get_experts_implementation(config: PreTrainedConfig) -> str | None:
    """Return the `experts_implementation` option of a config. It is None until the user or a model sets it."""
    implementation: str | None = config._experts_implementation
    return implementation


def set_experts_implementation(config: PreTrainedConfig, implementation: str) -> None:
    """Apply the `experts_implementation` option of `from_pretrained` to a config. It is not saved in config.json."""
    config._experts_implementation = implementation


def uses_experts_interface(module: nn.Module) -> bool:
    """Return whether `module` has the decorator `use_experts_implementation`, and so runs what its config selects."""
    return {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def has_transposed_matrices(module: nn.Module) -> bool:
    """Return whether `module` declares that it holds its matrices as (inputs, outputs)."""
    return bool(module.is_transposed) if uses_experts_interface(module) else isinstance(module, Conv1D)


def apply_expert_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """Apply a model's activation and gating to the result of `gate_up_proj`, of shape `(rows, 2 * intermediate)`."""
    result: Tensor = experts._apply_gate(gate_up)
    return result


def apply_post_expert_norm(experts: Any, y: Tensor, indices: Tensor) -> Tensor:
    """Normalize the result of `down_proj`, of shape `(tokens, top_k, hidden)`, if the model does so."""
    if not getattr(experts, "has_post_expert_norm", False):  # older versions of transformers lack the attribute
        return y
    result: Tensor = experts._apply_post_expert_norm(y.flatten(0, 1), indices.flatten())
    return result.view_as(y)


def compute_grouped_matmul(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Multiply the rows of `x` from `offsets[e - 1]` to `offsets[e]` by `weights[e]`, of shape `(K, N)`.

    It is differentiable and can be compiled. On a GPU it waits for the device unless torch has a kernel for the dtype.
    """
    has_kernel = x.dtype is not torch.float64 and not (weights.shape[1] % 8 or weights.shape[2] % 8)
    result: Tensor = (moe._grouped_mm if has_kernel else torch.ops.transformers.grouped_mm_fallback)(
        x, weights, offsets
    )
    return result


def list_float32_patterns(model: PreTrainedModel) -> list[str]:
    """Return regular expressions for the names of the parameters that `model` keeps in float32 at its dtype."""
    return list(model._get_dtype_plan(model.dtype))


def is_loaded_weight(weight: Tensor) -> bool:
    """Return whether transformers read `weight` from a checkpoint, as opposed to initializing it randomly."""
    return bool(getattr(weight, _LOADED_FLAG, False))


def mark_weight_loaded(weight: Tensor) -> None:
    """Mark `weight` as read from a checkpoint, so that transformers does not initialize it."""
    setattr(weight, _LOADED_FLAG, True)


def initialize_buffers(model: PreTrainedModel) -> None:
    """Compute the values of the allocated buffers of a model whose parameters are on the meta device."""
    model.initialize_weights()


def get_tied_weight_names(model: PreTrainedModel) -> Mapping[str, str]:
    """Map the name of each tied parameter of `model` and its submodels to the name of the parameter that it shares."""
    names: Mapping[str, str] = model.all_tied_weights_keys
    return names


def get_quantizer(model: PreTrainedModel) -> HfQuantizer | None:
    """Return the quantizer that saves and dequantizes `model`, or None if the model is not quantized."""
    return getattr(model, "hf_quantizer", None)


def set_quantizer(model: PreTrainedModel, quantizer: HfQuantizer) -> None:
    """Attach `quantizer` to a loaded model, as `from_pretrained` does, except that `is_quantized` is not set.

    This runs the quantizer's hook for a loaded model, and stores its quantization config in the model's config.
    """
    vars(model).update(hf_quantizer=quantizer, quantization_method=quantizer.quantization_config.quant_method)
    quantizer.postprocess_model(model)


def dequantize_with_quantizer(model: PreTrainedModel, quantizer: HfQuantizer) -> None:
    """Run the dequantization hook of `quantizer`, and remove the quantizer and its config from `model`."""
    # Without a dtype, transformers would cast the model to the one in its config.
    quantizer.dequantize(model, model.dtype)


@contextlib.contextmanager
def ignore_unexpected_keys(model: PreTrainedModel, names: Iterable[str]) -> Iterator[None]:
    """Keep transformers from reporting the checkpoint tensors `names` as unexpected, inside the context."""
    original_patterns = model._keys_to_ignore_on_load_unexpected
    patterns = (f"^{re.escape(name)}$" for name in names)
    model._keys_to_ignore_on_load_unexpected = {*(original_patterns or ()), *patterns}
    try:
        yield
    finally:
        model._keys_to_ignore_on_load_unexpected = original_patterns


def disable_conversions_on_save(model: PreTrainedModel) -> None:
    """Make `save_pretrained` write weights under the model's own names, without reversing any weight transform."""
    vars(model)["_weight_conversions"] = []


def get_weight_transforms(model: PreTrainedModel) -> list[Any]:
    """Return the renamings and converters that map the tensors of a safetensors checkpoint to `model`."""
    return get_model_conversion_mapping(model)


def list_unfused_names(model: PreTrainedModel, name: str) -> list[str]:
    """Return the names of the stored tensors that transformers concatenates into the parameter `name`, in order.

    In a name, `*` stands for the index of an expert. The list is empty unless one converter produces only `name`.
    """
    for transform in get_weight_transforms(model):
        if isinstance(transform, WeightConverter) and len(transform.target_patterns) == 1:
            prefix, target, suffix = name.rpartition(transform.target_patterns[0])
            if target and not suffix:
                return [prefix + re.sub(r"[\\$]", "", pattern) for pattern in transform.source_patterns]
    return []


def get_gguf_transforms(architecture: str, config: PreTrainedConfig) -> list[Any] | None:
    """Return the renamings and converters for a GGUF architecture, or None if it needs a `GgufProcessor`."""
    return GGUF_ARCHS[architecture](config) if architecture in GGUF_ARCHS else None


TensorConverter = Callable[[Mapping[str, Callable[[], Tensor]]], dict[str, Tensor]]
"""Takes a loader function for each stored tensor by name, and returns the converted tensors by parameter name."""


def _run_weight_converter(
    converter: Any,
    patterns: Mapping[str, str],
    target: str,
    model: PreTrainedModel,
    loaders: Mapping[str, Callable[[], Tensor]],
) -> dict[str, Tensor]:
    if [getattr(operation, "check_dims", False) for operation in converter.operations] == [True]:
        # This `Transpose` compares the whole shape with the parameter's, but an index tensor has one axis shortened.
        [tensor], expected_shape = [loader() for loader in loaders.values()], model.get_parameter(target).shape
        is_oriented = tensor.shape[-2] == expected_shape[-2] or tensor.shape[-1] == expected_shape[-1]
        return {target: tensor if is_oriented else tensor.mT}
    converter = copy.deepcopy(converter)  # it accumulates the tensors that are added
    for name, loader in loaders.items():
        converter.add_tensor(target, name, patterns[name], loader)
    results = converter.convert(target, model=model, config=model.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def resolve_transforms(
    names: Iterable[str], transforms: list[Any], model: PreTrainedModel
) -> Iterator[tuple[str, str, TensorConverter | None]]:
    """Match stored tensor names against weight transforms, as `from_pretrained` does.

    Yields:
        Each stored name, the name of its parameter, and its converter or None if it is only renamed. The names are in
        natural order (2 before 10), in which converters expect their inputs.
    """
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    converters_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected_state, patterns = model.state_dict(), dict[str, str]()
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, expected_state)
        if target not in expected_state and name in expected_state:
            target, pattern = name, None
        converter = None
        if pattern is not None:
            patterns[name] = pattern
            converter = functools.partial(
                _run_weight_converter, converters_by_pattern[pattern], patterns, target, model
            )
        yield name, target, converter


class GgufProcessor:
    """transformers' older mechanism for GGUF tensors, which covers the architectures without weight transforms.

    Args:
        architecture: The file's `general.architecture`.
        model: The model to load, which may be on the meta device.
        stored_names: The names of the file's tensors.
    """

    def __init__(self, architecture: str, model: PreTrainedModel, stored_names: Collection[str]) -> None:
        utilities: Any = modeling_gguf_pytorch_utils
        config = model.config
        settings = config.to_dict() | {alias: getattr(config, alias) for alias in config.attribute_map}
        self._processor = utilities.TENSOR_PROCESSORS.get(architecture, utilities.TensorProcessor)(settings)
        # Given the model itself, the function recurses into each submodule, which takes seconds and is seldom needed.
        childless_model = SimpleNamespace(config=config, state_dict=model.state_dict, named_children=list)
        self._name_map: dict[str, str] = utilities.get_gguf_hf_weights_map(childless_model, self._processor)
        if not all(map(self.get_parameter_name, stored_names)):
            self._name_map = utilities.get_gguf_hf_weights_map(model, self._processor)

    def get_parameter_name(self, stored_name: str) -> str | None:
        """Return the name of the parameter that a GGUF tensor maps to, or None if there is none."""
        return self._name_map.get(stored_name) or self._name_map.get(stored_name.removesuffix(".weight"))

    def convert_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Convert arrays by GGUF tensor name to arrays by parameter name, in the layout that transformers uses."""
        results: dict[str, Any] = {}
        for name, array in arrays.items():
            processed = self._processor.process(
                array, name, tensor_key_mapping=self._name_map, parsed_parameters={"tensors": results}
            )
            if processed.name and (target := self.get_parameter_name(processed.name)):
                results[target] = processed.weights
        return {name: np.asarray(values) for name, values in results.items()}
