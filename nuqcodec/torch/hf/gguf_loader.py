"""Builds a transformers model from a GGUF file, keeping the quantized tensors packed."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import BertConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from nuqcodec.core.dtypes import BFLOAT16
from nuqcodec.files import TensorFile
from nuqcodec.models.architectures.families import find_gguf_family
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.rope import ROPE_TENSORS
from nuqcodec.models.architectures.tokenizer.vocabulary import TOKENIZER_PREFIX
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.models.planning.recipes import RECIPES
from nuqcodec.torch.hf import _compat, gguf_fallback
from nuqcodec.torch.hf.checkpoint_reader import TensorGroup, map_parameter_names
from nuqcodec.torch.hf.gguf_config import read_gguf_config
from nuqcodec.torch.hf.gguf_tokenizer import list_end_token_ids
from nuqcodec.torch.hf.model_builder import build_meta_model, materialize_model
from nuqcodec.torch.hf.table_groups import group_exported_tensors
from nuqcodec.torch.storage import DeviceLike, validate_device


def _get_model_class(config: PreTrainedConfig) -> Any:
    if config.architectures:
        return getattr(transformers, config.architectures[0])
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _make_zeros(name: str, shape: torch.Size, _: object) -> dict[str, NDArray[Any]]:
    return {name: np.zeros(shape, np.float32)}


def _make_zero_biases(groups: list[TensorGroup], expected_state: Mapping[str, torch.Tensor]) -> list[TensorGroup]:
    """Return groups that fill missing biases with zeros, if the file has any bias.

    In llama.cpp each bias is optional, whereas one setting of transformers enables several.
    """
    stored_biases = {group.target: group for group in groups if group.target.endswith(".bias")}
    if not stored_biases:
        return []
    unused_sources = next(iter(stored_biases.values())).sources  # TensorGroup.sources must not be empty
    return [
        TensorGroup(name, unused_sources, functools.partial(_make_zeros, name, expected.shape))
        for name, expected in expected_state.items()
        if name.endswith(".bias") and name not in stored_biases
    ]


def _match_unused_names(file: GgufModel) -> str:
    """Return a regular expression for the tensors that llama.cpp's files may have, and transformers' models lack."""
    end = file["block_count"]
    mtp_layers = range(end - file.get("nextn_predict_layers", 0), end)
    shared_layers = range(max(end - file.get("attention.shared_kv_layers", 0), 0), end)
    mtp, shared = ("|".join(map(str, layers)) for layers in (mtp_layers, shared_layers))
    return rf"blk\.({mtp})\.|blk\.({shared})\.attn_(k|v|k_norm)\."


def _group_gguf_tensors(tensors: TensorFile, model: PreTrainedModel) -> list[TensorGroup]:
    file, names = GgufModel(tensors), [name for name in tensors if name not in ROPE_TENSORS]
    if family := find_gguf_family(file):
        groups = group_exported_tensors(family.tensors, family.read_config(file), model, tensors)
        unused_pattern = _match_unused_names(file)
        names = [name for name in names if not re.match(unused_pattern, name)]
    else:
        groups = gguf_fallback.group_stored_tensors(file.architecture, model, names)
    if name := min(names - map_parameter_names(groups).keys(), default=None):
        raise ValueError(
            f"{tensors.paths[0]}: unexpected tensor {name!r}: {type(model).__name__} has no matching parameter"
        )
    has_optional_biases = family and "attention_bias" in family.inferred
    return groups + (_make_zero_biases(groups, model.state_dict()) if has_optional_biases else [])


def _add_generation_settings(generation_config: GenerationConfig, tensors: TensorFile) -> None:
    if end_ids := list_end_token_ids(tensors.metadata):
        generation_config.eos_token_id = end_ids if end_ids[1:] else end_ids[0]
    if (suppressed_ids := tensors.metadata.get(f"{TOKENIZER_PREFIX}suppress_tokens")) is not None:
        generation_config.suppress_tokens = list(map(int, suppressed_ids))


def build_gguf_meta_model(
    tensors: TensorFile, dtype: torch.dtype | None, settings: Mapping[str, Any]
) -> tuple[PreTrainedModel, list[TensorGroup]]:
    """Create the model that a GGUF file describes, on the meta device.

    Args:
        tensors: The GGUF file.
        dtype: The model's dtype. Defaults to float32.
        settings: Config attributes to override, and optionally `attn_implementation`.

    Returns:
        The model, and the mapping from the file's tensors to its parameters.

    Raises:
        TypeError: The config has no attribute for a key of `settings`.
        ValueError: The metadata is invalid or unsupported, or a tensor has no matching parameter.
    """
    config = read_gguf_config(tensors)
    for key, value in settings.items():
        if key == "attn_implementation":
            _compat.set_attention_implementation(config, value)
        elif hasattr(config, key):
            setattr(config, key, value)
        else:
            raise TypeError(f"{type(config).__name__} has no setting {key!r}")
    if isinstance(config, BertConfig):  # the file has neither a pooler nor a head
        model = build_meta_model(transformers.BertModel, config, dtype, add_pooling_layer=False)
    else:
        model = build_meta_model(_get_model_class(config), config, dtype)
    return model, _group_gguf_tensors(tensors, model)


def _infer_original_dtype(tensors: TensorFile) -> torch.dtype:
    """Return bfloat16 if it represents all 1-D tensors exactly. llama.cpp's converter upcasts those to float32."""
    names = [name for name, info in tensors.info.items() if len(info.shape) == 1 and name not in ROPE_TENSORS]
    vectors = [np.asarray(tensors[name]) for name in names if tensors.info[name].type in ("F32", "BF16")]
    is_bfloat16 = vectors and all(np.array_equal(vector.astype(BFLOAT16), vector) for vector in vectors)
    return torch.bfloat16 if is_bfloat16 else torch.float32


def from_gguf(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    device: DeviceLike = "cpu",
    **settings: Any,
) -> PreTrainedModel:
    """Load a GGUF model of a family that can be exported or that transformers maps, keeping quantized tensors packed.

    Args:
        path: A GGUF file, any shard of a split one, or a hub name: `owner/repo:FILE.gguf` or `owner/repo:Q4_K_M`.
        revision: The branch, tag or commit of a hub name.
        dtype: The dtype of the activations and the unquantized weights. Defaults to bfloat16 on a GPU or if the
            original model was bfloat16, and otherwise to float32.
        device: A CPU or CUDA device.
        **settings: Config attributes to override, as in `from_pretrained`, and optionally `attn_implementation` and
            `experts_implementation`.

    Returns:
        A transformers model in evaluation mode, which `save_pretrained` can save. For BERT it is a `BertModel`
        without a pooler.

    Raises:
        OSError: The file cannot be found, downloaded or read.
        TypeError: The config has no attribute for a key of `settings`.
        ValueError: `device` cannot be used, the file is not a GGUF file of a supported architecture, or a tensor is
            missing, unexpected, of the wrong shape or of an unsupported type.
    """
    device, source = validate_device(device), open_source(path, revision)
    if not source.is_gguf():
        raise ValueError(f"{source.name} is not a GGUF file; load a model directory with from_pretrained")
    tensors = source.load_tensors()
    dtype = dtype or (_infer_original_dtype(tensors) if device.type == "cpu" else torch.bfloat16)
    experts_implementation = settings.pop("experts_implementation", None)
    model, groups = build_gguf_meta_model(tensors, dtype, settings)
    if model.can_generate() and "eos_token_id" not in settings:
        _add_generation_settings(model.generation_config, tensors)
    file_type = tensors.lazy_metadata.get("general.file_type", -1)
    recipe_name = next((name for name, recipe in RECIPES.items() if recipe.file_type == file_type), None)
    materialize_model(model, tensors, groups, dtype, device, recipe_name)
    if experts_implementation not in (None, "auto"):
        model.set_experts_implementation(experts_implementation)
    return model
