"""Loads the GGUF architectures that have no table in `nuqcodec.models.architectures`, with transformers' own reader."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from nuqcodec.files import save
from nuqcodec.files.gguf import splits
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.rope import read_rope
from nuqcodec.models.architectures.tokenizer.vocabulary import TOKENIZER_PREFIX
from nuqcodec.torch.hf import _compat
from nuqcodec.torch.hf.checkpoint_reader import TensorGroup, group_tensors

_HEADER_FILE_NAME = "header.gguf"
_EPSILON_SETTINGS = {"falcon": "layer_norm_epsilon", "nemotron": "norm_eps"}


def _parse_metadata(file: GgufModel) -> dict[str, Any]:
    """Run transformers' reader on a temporary file that has placeholder tensors and no vocabulary.

    The reader takes seconds to parse a vocabulary, and supports neither split files nor all nuqcodec formats.
    """
    metadata = splits.strip_split_keys(file.tensors.lazy_metadata)
    for key, value in list(metadata.items()):
        if key.startswith(TOKENIZER_PREFIX):
            del metadata[key]
        elif callable(value):
            metadata[key] = value()
    with tempfile.TemporaryDirectory() as directory:
        placeholders = dict.fromkeys(file.tensors, np.zeros(1, np.float32))
        save(Path(directory, _HEADER_FILE_NAME), placeholders, metadata | {f"{TOKENIZER_PREFIX}tokens": ["", ""]})
        settings: dict[str, Any] = PreTrainedConfig.get_config_dict(directory, gguf_file=_HEADER_FILE_NAME)[0]
    return settings


def _read_omitted_settings(file: GgufModel, parsed: dict[str, Any]) -> dict[str, Any]:
    """Read the settings that the reader omits from `parsed`. With their defaults, the logits would be wrong."""
    model_type, settings = parsed["model_type"], dict[str, Any](vocab_size=file.get_length("token_embd.weight", 0))
    if model_type in _EPSILON_SETTINGS and (epsilon := file.get("attention.layer_norm_epsilon")) is not None:
        settings[_EPSILON_SETTINGS[model_type]] = epsilon
    if model_type in ("nemotron", "stablelm"):
        head_size = parsed["hidden_size"] // parsed["num_attention_heads"]
        settings["partial_rotary_factor"] = file.get("rope.dimension_count", head_size) / head_size
    if model_type in ("t5", "umt5"):
        is_gated = "enc.blk.0.ffn_gate.weight" in file.tensors
        settings |= {"feed_forward_proj": "gated-gelu" if is_gated else "relu", "is_gated_act": is_gated}
    return settings


def read_config(file: GgufModel, token_ids: dict[str, Any]) -> PreTrainedConfig:
    """Create the config of `file`, with the settings `token_ids`. Invalid metadata can raise any exception type."""
    parsed = _parse_metadata(file)
    config: PreTrainedConfig = AutoConfig.for_model(**parsed | _read_omitted_settings(file, parsed) | token_ids)
    if rope := getattr(config, "rope_parameters", None):
        rope |= read_rope(file, config.max_position_embeddings)
    return config


def group_stored_tensors(architecture: str, model: PreTrainedModel, names: Collection[str]) -> list[TensorGroup]:
    """Group the tensors `names` by parameter of `model`. A tensor that has no parameter is in no group."""
    if (transforms := _compat.get_gguf_transforms(architecture, model.config)) is not None:
        groups = {group.target: group for group in group_tensors(names, transforms, model)}
    else:
        processor, groups = _compat.GgufProcessor(architecture, model, names), {}
        for name in names:
            target = processor.get_parameter_name(name) or name
            groups.setdefault(target, TensorGroup(target, [], processor.convert_arrays)).sources.append(name)
    return [groups[target] for target in model.state_dict() if target in groups]
