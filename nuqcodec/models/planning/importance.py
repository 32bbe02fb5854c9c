"""Finds the importance of each tensor's input columns: from an imatrix, or estimated from the preceding norm."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.files import TensorInfo
from nuqcodec.files.imatrix import ActivationStatistics, Imatrix
from nuqcodec.models.planning.hyperparameters import ModelHyperparameters
from nuqcodec.models.planning.tensor_roles import (
    GEMMA_CPP_EMBEDDING,
    TensorClassification,
    TensorRole,
    classify_tensors,
    find_transposed_experts,
)

# GPT-2's Conv1D weights, and some matrices that belong to no nn.Linear, are stored as (inputs, outputs).
_MAY_BE_TRANSPOSED = re.compile(r"\.c_(attn|proj|fc)\.weight$|(?<!\.weight)$")
_FUSED_GATE_UP = re.compile(r"experts\.gate_up_proj$|\.input_linear\.weight$")
"""The tensors that llama.cpp's converter splits into a gate and an up projection."""
_GGUF_LAYER_INDEX = re.compile(r"blk\.([0-9]{1,6})\.")

# For the feed-forward matrices, an estimate from the norm does not lower the error as weighted by a real imatrix.
_ATTENTION_INPUT_ROLES = (TensorRole.QUERY, TensorRole.KEY, TensorRole.VALUE, TensorRole.QUERY_KEY_VALUE)
_MIN_NORM_WEIGHT_RATIO = 1.5
"""If a norm's absmax weight is at most this multiple of its median, the estimate does not justify the slower search."""

_LLAMA_LIKE_ARCHITECTURES = ("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_NORM_NAMES = {"gpt2": ("ln_1", "ln_f")} | dict.fromkeys(_LLAMA_LIKE_ARCHITECTURES, ("input_layernorm", "norm"))
"""The Hugging Face names of the attention norm and the final norm. Other architectures may store `weight - 1`."""


def _count_layers(gguf_names: Iterable[str]) -> int:
    return max((int(match[1]) + 1 for name in gguf_names if (match := _GGUF_LAYER_INDEX.match(name))), default=0)


def _check_layer_count(
    imatrix: Imatrix, classifications: Mapping[str, TensorClassification], hyperparameters: ModelHyperparameters
) -> None:
    """Reject an imatrix for a model with another layer count.

    Models of one family share their tensor names and often their widths, so only the layer count distinguishes them.
    """
    names = {tensor.gguf_name for tensor in classifications.values() if tensor.role is not TensorRole.COPIED}
    imatrix_layer_count = _count_layers(imatrix)
    model_layer_count = _count_layers(tensor.gguf_name for tensor in classifications.values())
    has_entry = [name in imatrix for name in names if 0 < _count_layers([name]) <= imatrix_layer_count]
    # An imatrix with entries for only a few tensors does not show the layer count of its model.
    is_dense = 2 * sum(has_entry) > len(has_entry)
    has_fewer_layers = is_dense and imatrix_layer_count < model_layer_count - hyperparameters.draft_layer_count
    if has_fewer_layers or 0 < model_layer_count < imatrix_layer_count:
        raise ValueError(
            f"{imatrix.path} is for another model: it has {imatrix_layer_count} layers, "
            f"but this model has {model_layer_count}"
        )


def _find_gguf_entry(imatrix: Imatrix, gguf_name: str) -> str:
    """Return `gguf_name`, or else the entry of the same inputs if the imatrix's model had fused gate and up experts."""
    return gguf_name if gguf_name in imatrix else re.sub("ffn_(gate|up)_exps", "ffn_gate_up_exps", gguf_name)


class ImatrixLookup:
    """Maps a model's tensors to the entries of an importance matrix, by their own names or their GGUF names.

    Args:
        imatrix: The importance matrix.
        infos: The tensors' shapes by name, in the orientation in which they are encoded.
        classifications: The result of `classify_tensors`.
        hyperparameters: The model's hyperparameters.
        transposed_names: The weights that the model holds as (inputs, outputs), but `infos` as (outputs, inputs).
        include_filters: If not empty, only entries whose names contain one of these strings are used.
        exclude_filters: Entries whose names contain one of these strings are ignored.

    Attributes:
        selected_entries: The names of the entries that pass the filters.
        unmatched_filters: The filters that occur in no entry's name.

    Raises:
        ValueError: The imatrix has no entry for any tensor, or is for a model with another layer count.
    """

    def __init__(
        self,
        imatrix: Imatrix,
        infos: Mapping[str, TensorInfo],
        classifications: Mapping[str, TensorClassification],
        hyperparameters: ModelHyperparameters,
        transposed_names: Collection[str],
        include_filters: Collection[str] = (),
        exclude_filters: Collection[str] = (),
    ) -> None:
        self._imatrix, self._infos, self._classifications = imatrix, infos, classifications
        ambiguous_names = {name for name in infos if _MAY_BE_TRANSPOSED.search(name) and len(infos[name].shape) < 3}
        ambiguous_names |= find_transposed_experts(infos, hyperparameters.architecture)
        ambiguous_names -= set(infos if GEMMA_CPP_EMBEDDING in infos else transposed_names)  # gemma.cpp transposes none
        entries = {
            name: name if name in imatrix or name in ambiguous_names else _find_gguf_entry(imatrix, tensor.gguf_name)
            for name, tensor in classifications.items()
        }
        if not any(entry in imatrix for entry in entries.values()):
            raise ValueError(
                f"{imatrix.path} has no entry for any tensor of this model; its first entry is {next(iter(imatrix))!r}"
            )
        _check_layer_count(imatrix, classifications, hyperparameters)
        filters = (*include_filters, *exclude_filters)
        self.unmatched_filters = [text for text in filters if not any(text in entry for entry in imatrix)]
        self.selected_entries = {
            entry
            for entry in imatrix
            if not include_filters or any(text in entry for text in include_filters)
            if not any(text in entry for text in exclude_filters)
        }
        self._entries = {name: entry for name, entry in entries.items() if entry in self.selected_entries}

    def read_importance(self, name: str) -> NDArray[np.float32] | None:
        """Read the importance of a tensor's columns.

        Args:
            name: The tensor's name.

        Returns:
            A float32 array of shape (matrices, columns), or None if no selected entry applies to the tensor.

        Raises:
            ValueError: The entry's size does not match the tensor's shape.
        """
        if name not in self._entries:
            return None
        entry, shape, tensor = self._entries[name], self._infos[name].shape, self._classifications[name]
        size, expected_size = self._imatrix.get_entry_size(entry), math.prod(shape[:-2]) * shape[-1]
        if tensor.expert_index is not None and entry != name:  # the GGUF entry concatenates all experts of the layer
            start = tensor.expert_index * expected_size
            if not size % expected_size and start < size:
                return self._imatrix.read_range(entry, start, start + expected_size).reshape(-1, shape[-1])
        if size == expected_size:
            return self._imatrix[entry].reshape(-1, shape[-1])
        if tensor.role is TensorRole.EMBEDDING:  # older imatrix files have an entry of another size for it
            return None
        raise ValueError(
            f"{self._imatrix.path} is for another model: it has {size} values for {name!r}, expected {expected_size}"
        )

    def make_metadata(self) -> dict[str, Any]:
        """Create llama-quantize's `quantize.imatrix.*` metadata.

        Paths are reduced to file names, so that a published model does not reveal the user's directories.
        """
        values = {
            "file": self._imatrix.path.name,
            "dataset": PureWindowsPath(self._imatrix.dataset).name,
            "entries_count": len(self.selected_entries),
            "chunks_count": max(self._imatrix.chunks, 0),
        }
        return {f"quantize.imatrix.{key}": value for key, value in values.items() if value and self.selected_entries}


def build_imatrix_entries(
    infos: Mapping[str, TensorInfo], measurements: Iterable[tuple[str, int, ActivationStatistics]]
) -> dict[str, list[ActivationStatistics]]:
    """Group measured input statistics into the entries of an imatrix.

    An entry gets its tensor's GGUF name wherever that is unambiguous, so that it also applies to the model's GGUF file.

    Args:
        infos: All stored tensors of the model, by name.
        measurements: For each measured matrix: the stored tensor's name, the matrix's index in the tensor's flattened
            batch dimensions, and the statistics of its inputs.

    Returns:
        For each entry name, the statistics in order of matrix or expert index.
    """
    classifications, entries = classify_tensors(infos), dict[str, dict[int, ActivationStatistics]]()
    name_counts = Counter((tensor.gguf_name, tensor.expert_index) for tensor in classifications.values())
    for name, matrix_index, statistics in measurements:
        tensor, entry_names = classifications[name], [name]
        has_gguf_entry = tensor.gguf_name and (name.endswith(".weight") or len(infos[name].shape) == 3)
        if has_gguf_entry and name_counts[tensor.gguf_name, tensor.expert_index] == 1:
            entry_names, matrix_index = [tensor.gguf_name], tensor.expert_index or matrix_index
            if _FUSED_GATE_UP.search(name):
                entry_names.append(tensor.gguf_name.replace(TensorRole.UP, TensorRole.GATE))
        for entry_name in entry_names:
            entries.setdefault(entry_name, {})[matrix_index] = statistics
    return {name: [by_index[index] for index in sorted(by_index)] for name, by_index in entries.items()}


def _list_norm_names(name: str, tensor: TensorClassification, hyperparameters: ModelHyperparameters) -> list[str]:
    """List the possible names of the norm whose output is the input of matrix `name`."""
    is_tied_embedding = tensor.role is TensorRole.EMBEDDING and hyperparameters.has_tied_embedding
    computes_logits = tensor.role is TensorRole.OUTPUT or is_tied_embedding
    if name in ("output.weight", "token_embd.weight"):
        return ["output_norm.weight"] if computes_logits else []
    if tensor.role in _ATTENTION_INPUT_ROLES and name == f"blk.{tensor.layer}.{tensor.role}.weight":
        return [f"blk.{tensor.layer}.attn_norm.weight"]
    if name == tensor.gguf_name or hyperparameters.architecture not in _NORM_NAMES:
        return []
    attention_norm, final_norm = _NORM_NAMES[hyperparameters.architecture]
    if tensor.role in _ATTENTION_INPUT_ROLES:
        return [f"{tensor.layer_prefix}.{tensor.layer}.{attention_norm}.weight"]
    return [f"{prefix}{final_norm}.weight" for prefix in ("", "model.", "transformer.")] if computes_logits else []


def estimate_importance_from_norm(
    name: str,
    infos: Mapping[str, TensorInfo],
    classification: TensorClassification,
    hyperparameters: ModelHyperparameters,
    read_tensor: Callable[[str], Any],
) -> NDArray[np.float32] | None:
    """Estimate a matrix's importance from the weight w of the norm that precedes it, as `w**2 + median(w**2)`.

    An input's mean square grows with its norm weight's square. The median is a floor, since an input with a small norm
    weight may still be large.

    Args:
        name: The matrix's name.
        infos: All tensors of the model, by name.
        classification: The matrix's classification.
        hyperparameters: The model's hyperparameters.
        read_tensor: Returns the values of a tensor, given its name.

    Returns:
        A float32 array of shape (1, columns), or None if the norm is unknown, or its weights are nearly uniform or
        not finite.
    """
    norm = next((norm for norm in _list_norm_names(name, classification, hyperparameters) if norm in infos), None)
    if norm is None or not infos[norm].is_float or infos[norm].shape != infos[name].shape[-1:]:
        return None
    with np.errstate(all="ignore"):
        squares = np.square(np.asarray(read_tensor(norm), np.float32))
        median = np.median(squares)
        importance: NDArray[np.float32] = (squares + median)[None]
        is_useful = np.isfinite(importance).all() and squares.max() > _MIN_NORM_WEIGHT_RATIO**2 * median
    return importance if is_useful else None
