"""Estimates the increase in a model's KL divergence for each tensor and candidate type, by encoding sampled rows."""

import math
import statistics
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.dtypes import Float32Array
from nuqcodec.core.formats import Format
from nuqcodec.errors import EncodeError
from nuqcodec.files import TensorFile
from nuqcodec.models.calibration import Sensitivity
from nuqcodec.models.pipeline.chunking import MAX_CHUNK_SIZE, TensorChunk
from nuqcodec.models.planning.bit_allocation import CandidateTypes, KlIncreases
from nuqcodec.models.planning.tensor_roles import TensorClassification, TensorRole
from nuqcodec.ops import decode, encode

_SAMPLED_WEIGHT_COUNT = 1 << 18
_MIN_SAMPLED_ROWS = 32
_MAX_COLUMNS = 1 << 14
"""The maximum number of columns that are encoded at once, so that memory does not grow with the row length."""

_DEFAULT_ROLE_COSTS = {
    TensorRole.VALUE: 4.0,
    TensorRole.OUTPUT: 4.0,
    TensorRole.DOWN: 1.5,
    TensorRole.ATTENTION_OUTPUT: 1.5,
    TensorRole.QUERY: 0.7,
}
"""The cost per weight of a relative squared error, for tensors without a measured sensitivity. Other roles cost 1."""


def _sample_row_indices(column_count: int, row_costs: Float32Array) -> NDArray[np.intp]:
    """Sample rows at equal steps of cumulative cost, so that their mean estimates the cost-weighted mean of all."""
    cumulative_costs = np.cumsum(row_costs, dtype=np.float64)
    sample_count = min(max(_SAMPLED_WEIGHT_COUNT // column_count, _MIN_SAMPLED_ROWS), len(row_costs))
    return np.searchsorted(cumulative_costs, (np.arange(sample_count) + 0.5) / sample_count * cumulative_costs[-1])


def _read_sample(tensors: TensorFile, name: str, row_indices: NDArray[np.intp], columns: slice) -> Float32Array:
    info = tensors.info[name]
    if info.size <= MAX_CHUNK_SIZE:
        with TensorChunk(tensors, name, 0, info.size).read_values() as values:
            return np.asarray(values.reshape(-1, info.shape[-1])[row_indices, columns], np.float32)
    rows = np.empty((len(row_indices), columns.stop - columns.start), np.float32)
    block_size = Format(info.type).block_size if info.packed else 1
    for row, start in zip(rows, map(int, row_indices * info.shape[-1] + columns.start), strict=True):
        stop = min(-(-(start + len(row)) // block_size) * block_size, info.size)
        with TensorChunk(tensors, name, start - start % block_size, stop).read_values() as values:
            row[:] = values[start % block_size :][: len(row)]
    return rows


def _estimate_tensor_kl(
    tensors: TensorFile, name: str, types: tuple[str, ...], sensitivity: Sensitivity
) -> tuple[dict[str, float], float]:
    """Return the KL increase for each of `types`, and the KL increase from setting the tensor to zero."""
    column_count, total_row_cost = tensors.info[name].shape[-1], float(sensitivity.rows.sum())
    row_indices = _sample_row_indices(column_count, sensitivity.rows)
    kl_by_type, zeroing_kl = dict.fromkeys(types, 0.0), 0.0

    def compute_kl(errors: Float32Array, importance: Float32Array) -> float:
        return float(np.square(errors, dtype=np.float64).mean(axis=0) @ importance) * total_row_cost

    for start in range(0, column_count, _MAX_COLUMNS):
        columns = slice(start, min(start + _MAX_COLUMNS, column_count))
        rows, importance = _read_sample(tensors, name, row_indices, columns), sensitivity.columns[columns]
        zeroing_kl += compute_kl(rows, importance)
        try:
            for type in kl_by_type.keys() & Format.__members__:
                kl_by_type[type] += compute_kl(rows - decode(encode(rows, type, importance)), importance)
        except EncodeError as error:
            raise ValueError(f"tensor {name!r} has the weight {error.value}: {error.problem}") from None
    return kl_by_type, zeroing_kl


def estimate_kl_increases(
    tensors: TensorFile,
    candidates: CandidateTypes,
    classifications: Mapping[str, TensorClassification],
    has_tied_embedding: bool,
    sensitivities: Mapping[str, Sensitivity],
    get_importance: Callable[[str], Float32Array | None],
) -> KlIncreases:
    """Estimate how much each candidate type of each tensor would increase the model's KL divergence.

    For a tensor without a sensitivity, the estimate is its relative squared error times a default cost for its role and
    size. That cost is scaled by the median ratio of measured to default cost among the other tensors.

    Args:
        tensors: The source tensors, in the orientation in which they are encoded.
        candidates: The types to estimate for each tensor. Float types count as lossless.
        classifications: The role of each tensor.
        has_tied_embedding: Whether the token embedding is also the output matrix.
        sensitivities: The measured sensitivities by tensor name; empty without calibration.
        get_importance: Maps a tensor's name to its importance, of shape (matrices, columns), or to None.

    Returns:
        The estimates by tensor name and type. If no sensitivity was measured, only their ratios are meaningful.

    Raises:
        ValueError: A candidate type cannot represent a sampled weight.
    """

    def get_default_cost(name: str) -> float:
        role = classifications[name].role
        role = TensorRole.OUTPUT if role is TensorRole.EMBEDDING and has_tied_embedding else role
        return _DEFAULT_ROLE_COSTS.get(role, 1.0) * tensors.info[name].size

    def make_default_sensitivity(name: str) -> Sensitivity:
        shape, importance = tensors.info[name].shape, get_importance(name)
        columns = np.broadcast_to(np.float32(1), shape[-1]) if importance is None else importance.mean(axis=0)
        return Sensitivity(np.ones(math.prod(shape[:-1]), np.float32), columns)

    estimates = {
        name: _estimate_tensor_kl(tensors, name, types, sensitivities.get(name) or make_default_sensitivity(name))
        for name, types in candidates.items()
    }
    ratios = [estimates[name][1] / get_default_cost(name) for name in estimates if name in sensitivities]
    cost_scale = statistics.median(ratios or [1.0])
    return {
        name: kl_by_type
        if name in sensitivities or not zeroing_kl
        else {type: kl / zeroing_kl * get_default_cost(name) * cost_scale for type, kl in kl_by_type.items()}
        for name, (kl_by_type, zeroing_kl) in estimates.items()
    }
