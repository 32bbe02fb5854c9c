"""Infers the model-wide hyperparameters on which the recipes' rules depend."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nuqcodec.files import TensorInfo
from nuqcodec.models.planning.tensor_roles import TensorClassification, TensorRole

_70B_LAYER_COUNTS = {"llama": 80, "mistral": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


class ModelHyperparameters(NamedTuple):
    """The properties of a model that affect type selection.

    Attributes:
        architecture: GGUF's `general.architecture` or the config's `model_type`; empty if neither is given.
        layer_counts: The number of layers for each `TensorClassification.layer_prefix`.
        gqa_ratio: The number of query heads for each key/value head.
        expert_count: The number of experts in a layer; 0 for a dense model.
        has_tied_embedding: Whether the token embedding is also the output matrix.
        draft_layer_count: The number of trailing layers for multi-token prediction, which a normal forward pass skips.
    """

    architecture: str
    layer_counts: dict[str, int]
    gqa_ratio: int
    expert_count: int
    has_tied_embedding: bool
    draft_layer_count: int = 0

    @property
    def is_70b(self) -> bool:
        """Whether llama.cpp classifies the model as 70B."""
        is_65b = self.architecture == "llama" and self.gqa_ratio == 1
        return _70B_LAYER_COUNTS.get(self.architecture) == max(self.layer_counts.values(), default=0) and not is_65b


def _get_integer_setting(settings: Mapping[str, Any], *keys: str, default: int = 0) -> int:
    """Return the first integer value among `keys`. For a per-layer list, use the first layer's value."""
    for key in keys:
        value = settings.get(key)
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, numbers.Integral) or (
            isinstance(value, float | np.floating) and float(value).is_integer()
        ):
            return int(value)
    return default


def infer_hyperparameters(
    infos: Mapping[str, TensorInfo],
    classifications: Mapping[str, TensorClassification],
    metadata: Mapping[str, Any],
    config: Mapping[str, Any],
) -> ModelHyperparameters:
    """Read the hyperparameters from the metadata or the config, and infer missing ones from the tensors.

    Args:
        infos: The tensors' shapes, by name.
        classifications: The result of `classify_tensors`.
        metadata: The GGUF metadata; may be empty.
        config: The contents of config.json; may be empty. Values in its `text_config` take precedence.

    Returns:
        The hyperparameters.
    """
    if isinstance(text_config := config.get("text_config"), dict):
        config = {**config, **text_config}
    architecture = str(metadata.get("general.architecture") or config.get("model_type") or "")
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()} | dict(config)

    layer_counts: dict[str, int] = {}
    row_counts: dict[TensorRole, int] = {}
    expert_count = 0
    for name, tensor in classifications.items():
        if tensor.layer is not None:
            layer_counts[tensor.layer_prefix] = max(layer_counts.get(tensor.layer_prefix, 0), tensor.layer + 1)
        if tensor.gguf_name and tensor.role is not TensorRole.COPIED:
            row_counts.setdefault(tensor.role, infos[name].shape[-2])
            if "_exps" in tensor.gguf_name:
                count = math.prod(infos[name].shape[:-2]) if tensor.expert_index is None else tensor.expert_index + 1
                expert_count = max(expert_count, count)
    if block_count := _get_integer_setting(settings, "block_count"):
        layer_counts[""] = block_count

    if query_count := _get_integer_setting(settings, "attention.head_count", "num_attention_heads", "n_head"):
        key_count = _get_integer_setting(
            settings, "attention.head_count_kv", "num_key_value_heads", "num_kv_heads", default=query_count
        )
        if settings.get("multi_query") is True and not settings.get("new_decoder_architecture"):
            key_count = 1
    else:  # the row counts of the projections have the same ratio as the head counts
        query_count = row_counts.get(TensorRole.QUERY, 1)
        key_count = row_counts.get(TensorRole.KEY, query_count)
    return ModelHyperparameters(
        architecture=architecture,
        layer_counts=layer_counts,
        gqa_ratio=query_count // key_count if key_count else 0,
        expert_count=_get_integer_setting(
            settings, "expert_count", "num_local_experts", "num_experts", "n_routed_experts", default=expert_count
        ),
        has_tied_embedding=TensorRole.OUTPUT not in row_counts or config.get("tie_word_embeddings") is True,
        draft_layer_count=_get_integer_setting(settings, "nextn_predict_layers", "num_nextn_predict_layers"),
    )
