"""Drives GPTQ over a model: computes each matrix's Hessian and target weights, and stores the dequantized result.

For a matrix W of shape (N, K), let X be its inputs in the original model, and X_q its inputs once all earlier matrices
are quantized. Both have shape (tokens, K). With H = X_q.T @ X_q, the weights that minimize |X_q @ W'.T - X @ W.T|^2 are

    W' = W + W @ (X - X_q).T @ X_q @ inverse(H)

and the rest of the objective is GPTQ's own, for W' and H. The correction W' - W is multiplied by a shrinkage factor
below 1, since part of it only fits the calibration text. It is accumulated in one of two forms:

- Input errors, E = X - X_q: the correction is W @ E.T @ X_q @ inverse(H). All matrices of a group share the (K, K)
  factor E.T @ X_q @ inverse(H).
- Output errors, E = (X - X_q) @ W.T: the correction is E.T @ X_q @ inverse(H), of shape (N, K). That is cheaper if
  N < K. If the output is added to the residual stream, E also includes the residual stream's error, so the matrix
  compensates for the errors that earlier layers have added there.

Each chunk of text has two forward passes over one copy of the weights. The original pass runs one group ahead, so it
executes a group before the group's weights are overwritten, and the quantized pass executes it afterwards.

Experts and tied tensors get no correction. An expert's Hessian is X.T @ X, from the original passes.
"""

import functools
from collections import Counter
from collections.abc import Collection, Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from nuqcodec.core.dtypes import Float32Array
from nuqcodec.models.calibration import GptqTask
from nuqcodec.torch.calibration.forward_pass import ForwardPass, interleave_passes
from nuqcodec.torch.calibration.hessian_accumulator import HessianAccumulator
from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec.torch.calibration.matrices import ModelMatrix, RowMapping
from nuqcodec.torch.calibration.tracing import ExecutionTrace, SharedInputGroup

_MAX_CORRECTION_FRACTION = 0.8
"""The fraction of the least-squares correction to apply at an infinite token count, before the Hessian's shrinkage."""

_StoredMatrixKey = tuple[str, int]
"""A stored tensor's name, and a matrix's index within its batch dimensions."""
_Destinations = list[tuple[ModelMatrix, RowMapping]]
"""The model's matrices that hold rows of one stored matrix. transformers may split, fuse or permute those rows."""


def _should_use_output_errors(group: SharedInputGroup) -> bool:
    """Return whether to use output errors. They need one loaded matrix with exactly the rows of one stored matrix."""
    matrix, *others = group.matrices
    if others or len(matrix.row_mappings) > 1 or matrix.weight.is_meta:  # a module outside the layers is not loaded yet
        return False
    if not np.array_equal(matrix.row_mappings[0].stored_rows, np.arange(matrix.row_count)):
        return False
    return group.adds_to_residual or matrix.row_count < matrix.column_count


def _compute_errors(
    group: SharedInputGroup, use_output_errors: bool, original: ForwardPass, quantized: ForwardPass
) -> Tensor:
    """Return E for two passes that are paused at `group`: (tokens, N) for output errors, else (tokens, K)."""
    errors = original.group_input - quantized.group_input
    if use_output_errors:
        weight = group.matrices[0].weight
        errors = errors.to(weight.dtype) @ weight.T
        if group.adds_to_residual:
            errors = errors + (original.residual - quantized.residual)
    return errors


def _overwrite_model_rows(destinations: _Destinations, dequantized: Float32Array, first_row: int) -> None:
    """Copy rows of a stored matrix, from `first_row` on, into those of the model's weights that are loaded."""
    for matrix, mapping in destinations:
        if not (weight := matrix.weight).is_meta:
            in_range = (first_row <= mapping.stored_rows) & (mapping.stored_rows < first_row + len(dequantized))
            values = torch.from_numpy(dequantized).to(weight.device).to(weight.dtype)
            weight[mapping.rows[in_range]] = values[mapping.stored_rows[in_range] - first_row]


class _TaskBuilder:
    """Accumulates Hessians, and creates one GPTQ task for each stored matrix of the requested tensors."""

    def __init__(self, model: LayerwiseModel, requested_names: Collection[str], tied_names: Collection[str]) -> None:
        self._model, self._requested_names, self._tied_names = model, requested_names, tied_names
        self._completed: set[_StoredMatrixKey] = set()
        self._expert_accumulators: dict[ModelMatrix, HessianAccumulator] = {}

    def _create_accumulator(self, matrix: ModelMatrix) -> HessianAccumulator:
        return HessianAccumulator(matrix.column_count, self._model.dtype, self._model.device)

    def _find_pending_matrices(self, matrices: list[ModelMatrix]) -> dict[_StoredMatrixKey, _Destinations]:
        """Find the stored matrices that supply rows of `matrices`, and that are requested and have had no task yet."""
        pending: dict[_StoredMatrixKey, _Destinations] = {}
        for matrix in matrices:
            for mapping in matrix.row_mappings:
                if (
                    mapping.name in self._requested_names
                    and (mapping.name, mapping.matrix_index) not in self._completed
                ):
                    pending.setdefault((mapping.name, mapping.matrix_index), []).append((matrix, mapping))
        return pending

    def _generate_tasks(
        self, matrices: list[ModelMatrix], accumulator: HessianAccumulator, use_output_errors: bool
    ) -> Iterator[GptqTask]:
        pending = self._find_pending_matrices(matrices)
        first_name, _ = next(iter(pending))
        hessian, correction = accumulator.finalize_statistics(first_name)
        if correction is not None:
            correction = hessian.apply_inverse(correction)  # E.T @ X_q @ inverse(H); rebinding frees E.T @ X_q
            # The fewer tokens there are for each of the K inputs, the more the correction overfits.
            correction *= np.float32(
                _MAX_CORRECTION_FRACTION * hessian.trust / (1 + hessian.size / accumulator.token_count)
            )

        def compute_target_weights(is_tied: bool, weights: Float32Array, first_row: int) -> Float32Array:
            if correction is None or is_tied:
                return weights
            rows = slice(first_row, first_row + len(weights))
            return weights + (correction[rows] if use_output_errors else weights @ correction)

        for (name, matrix_index), destinations in pending.items():
            self._completed.add((name, matrix_index))
            yield GptqTask(
                name,
                matrix_index,
                hessian,
                functools.partial(compute_target_weights, name in self._tied_names),
                functools.partial(_overwrite_model_rows, destinations),
            )

    def accumulate_expert_input(self, matrix: ModelMatrix, x: Tensor, y: Tensor) -> None:
        """The original passes' expert hook. It accumulates X.T @ X: routing differs, so X - X_q is undefined."""
        if matrix not in self._expert_accumulators and self._find_pending_matrices([matrix]):
            self._expert_accumulators[matrix] = self._create_accumulator(matrix)
        if matrix in self._expert_accumulators:
            self._expert_accumulators[matrix].add_batch(x.reshape(-1, matrix.column_count))

    def generate_expert_tasks(self) -> Iterator[GptqTask]:
        """Yield tasks for the experts that the original passes have executed since the last call."""
        while self._expert_accumulators:
            matrix, accumulator = self._expert_accumulators.popitem()
            if self._find_pending_matrices([matrix]):
                yield from self._generate_tasks([matrix], accumulator, use_output_errors=False)

    def generate_group_tasks(
        self,
        group: SharedInputGroup,
        next_group: SharedInputGroup | None,
        pass_pairs: list[tuple[ForwardPass, ForwardPass]],
    ) -> Iterator[GptqTask]:
        """Accumulate the statistics of `group`, at which the original passes are paused, and yield its tasks.

        Afterwards the quantized passes are paused at `group`, and the original passes at `next_group`.
        """
        accumulator = (
            self._create_accumulator(group.matrices[0]) if self._find_pending_matrices(group.matrices) else None
        )
        use_output_errors = _should_use_output_errors(group)
        for original, quantized in pass_pairs:
            quantized.advance_to(group)
            if accumulator:
                accumulator.add_batch(
                    quantized.group_input, _compute_errors(group, use_output_errors, original, quantized)
                )
            if next_group:
                original.advance_to(next_group)
        if accumulator:
            yield from self._generate_tasks(group.matrices, accumulator, use_output_errors)


def _find_tied_names(matrices: list[ModelMatrix]) -> set[str]:
    """Find the stored tensors whose rows the model uses twice, such as an embedding that also computes the logits.

    They get no correction, since a correction fitted to one use would add error to the other use.
    """
    use_counts = Counter(
        (mapping.name, mapping.matrix_index, int(mapping.stored_rows.min()))
        for matrix in matrices
        for mapping in matrix.row_mappings
    )
    return {name for (name, _, _), count in use_counts.items() if count > 1}


def generate_gptq_tasks(
    model: LayerwiseModel, matrices: list[ModelMatrix], trace: ExecutionTrace, chunks: Tensor, names: Collection[str]
) -> Generator[GptqTask]:
    """Run the model on `chunks`, and yield a GPTQ task for each stored matrix of the named tensors, in execution order.

    Args:
        model: The model. Its loaded weights are overwritten as the tasks are completed.
        matrices: All its matrices, embeddings included.
        trace: Their execution order.
        chunks: Token IDs, int64 of shape (chunk count, context length).
        names: The stored tensors to quantize. All others keep their original weights.

    Yields:
        Tasks, each with a Hessian, a function that maps rows of W to target weights, and a function that the caller
        must call with the dequantized rows before it requests the next task.

    Raises:
        ValueError: A matrix's inputs are not finite, or the execution order differs from `trace`.
    """
    builder = _TaskBuilder(model, names, _find_tied_names(matrices))
    pass_pairs = [
        (ForwardPass(model, chunk, builder.accumulate_expert_input), ForwardPass(model, chunk)) for chunk in chunks
    ]
    groups = trace.input_groups
    with interleave_passes(model, trace, [forward_pass for pair in pass_pairs for forward_pass in pair]):
        for original, _ in pass_pairs:
            original.advance_to(groups[0])
        for group, next_group in zip(groups, [*groups[1:], None], strict=True):
            yield from builder.generate_group_tasks(group, next_group, pass_pairs)
            yield from builder.generate_expert_tasks()
