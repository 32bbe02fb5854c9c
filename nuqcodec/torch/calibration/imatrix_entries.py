"""Names an imatrix's entries, and orders their columns, for the GGUF file that a model is exported to."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from nuqcodec.files.imatrix import ActivationStatistics
from nuqcodec.models.architectures.families import find_checkpoint_family
from nuqcodec.models.architectures.mapped_tensors import get_parameter_shapes
from nuqcodec.models.architectures.tensor_mapping import map_tensors
from nuqcodec.models.planning.importance import build_imatrix_entries
from nuqcodec.torch.calibration.language_model import LanguageModel

Entries = dict[str, list[ActivationStatistics]]
Measurement = tuple[str, int, ActivationStatistics]
"""A stored tensor's name, a matrix's index within that tensor, and the statistics of the matrix's inputs."""


def _build_exported_entries(source: LanguageModel, measurements: Iterable[Measurement]) -> Entries:
    """Apply the table of a checkpoint's family to its measurements. The result is empty if there is no table."""
    if source.is_gguf or not (family := find_checkpoint_family(source.config.to_dict())):
        return {}
    config = family.complete_config(source.config.get_text_config().to_dict())
    mappings = map_tensors(family.tensors, config, get_parameter_shapes(source.tensors), config["num_hidden_layers"])
    measured, entries = {(name, index): statistics for name, index, statistics in measurements}, Entries()
    for name, mapping in mappings.items():
        matrix_count = math.prod(mapping.batch_shape) // len(mapping.sources)
        keys = [(names[0], index) for names in mapping.sources for index in range(matrix_count)]
        if not mapping.rule.is_transposed and all(key in measured for key in keys):
            columns = slice(None) if mapping.column_indices is None else mapping.column_indices
            head_count = math.prod(mapping.row_indices.shape[:-1])  # the rule may split a matrix into several
            entries[name] = [
                ActivationStatistics(sum_squares[columns], token_count)
                for sum_squares, token_count in map(measured.__getitem__, keys)
                for _ in range(head_count)
            ]
    return entries


def _accumulate_queries(entries: Entries, name: str, attention: Any, *hook_arguments: Tensor) -> None:
    queries = (
        hook_arguments[-1].unflatten(-1, (attention.num_heads, -1))[..., : attention.qk_nope_head_dim].flatten(0, -3)
    )
    sums = queries.float().square().sum(0).cpu().double().numpy()
    previous = entries.get(name, [ActivationStatistics(np.zeros(1), 0)] * len(sums))
    entries[name] = [
        ActivationStatistics(sum_squares + head_sums, token_count + len(queries))
        for (sum_squares, token_count), head_sums in zip(previous, sums, strict=True)
    ]


def _record_latent_queries(model: PreTrainedModel) -> Entries:
    """Return entries for `attn_k_b` that are updated whenever a DeepSeek `model` runs.

    llama.cpp multiplies that tensor by the unrotated part of each head's queries. transformers has no such matmul.
    """
    entries = Entries()
    layers: Any = model.base_model.layers if model.config.model_type == "deepseek_v3" else ()
    for index, layer in enumerate(layers):
        attention = layer.self_attn
        projection = attention.q_proj if attention.q_lora_rank is None else attention.q_b_proj
        projection.register_forward_hook(
            functools.partial(_accumulate_queries, entries, f"blk.{index}.attn_k_b.weight", attention)
        )
    return entries


def collect_entries(source: LanguageModel, model: PreTrainedModel, measurements: Iterable[Measurement]) -> Entries:
    """Group measurements into entries that apply to `source`, and to the GGUF file that it is exported to.

    Args:
        source: The measured model.
        model: Its transformers model.
        measurements: An iterator that runs `model` when it is first advanced.

    Returns:
        For each entry name, the statistics in order of matrix, expert or head.
    """
    query_entries, measurements = _record_latent_queries(model), list(measurements)
    stored_entries = build_imatrix_entries(source.tensors.info, measurements)
    return stored_entries | _build_exported_entries(source, measurements) | query_entries
