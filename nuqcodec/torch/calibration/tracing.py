"""Traces one short forward pass, to find the execution order of a model's matrices and which of them share an input."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec.torch.calibration.matrices import ModelMatrix, hook_matmuls, wrap_forward

_RESIDUAL_TOLERANCE = 0.05
"""The relative error up to which matrix outputs are taken to sum to a layer's update of the residual stream."""


class SharedInputGroup(NamedTuple):
    """Matrices that are executed consecutively on the same input tensor, and so share one Hessian.

    Attributes:
        matrices: In execution order, such as the Q, K and V projections.
        adds_to_residual: Whether the output is added unchanged to the residual stream. Such a group has one matrix.
    """

    matrices: list[ModelMatrix]
    adds_to_residual: bool


class ExecutionTrace(NamedTuple):
    """The matrices that can be calibrated. Embeddings and matrices that run more than once per pass are excluded.

    Attributes:
        input_groups: In execution order. The last one computes the logits.
        experts: The matrices of mixture-of-experts modules, each of which receives only the tokens routed to it.
    """

    input_groups: list[SharedInputGroup]
    experts: list[ModelMatrix]

    @property
    def matrices(self) -> list[ModelMatrix]:
        """The matrices of all groups, then the experts."""
        return [*(matrix for group in self.input_groups for matrix in group.matrices), *self.experts]


class _MatmulCall(NamedTuple):
    traced_matrix: ModelMatrix
    x: Tensor
    y: Tensor


class _MetaWeightGuard(TorchFunctionMode):
    """Rejects the use of an unloaded (meta) weight, for which some operations return arbitrary values and no error."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        has_meta_argument = any(isinstance(argument, Tensor) and argument.is_meta for argument in args)
        if has_meta_argument and isinstance(result, Tensor) and not result.is_meta:
            raise ValueError("it uses a weight outside the module that owns it")
        return result


def _find_residual_matrices(calls: list[_MatmulCall], layer_input: Tensor, layer_output: Tensor) -> set[ModelMatrix]:
    """Find the matrices whose outputs sum to `layer_output - layer_input`. The set is empty if there are none.

    That difference is regressed on the outputs by least squares, and those with a coefficient near 1 are selected.
    """
    calls = [call for call in calls if call.y.shape == layer_input.shape == layer_output.shape]
    if not calls:
        return set()
    outputs = torch.stack([call.y.flatten() for call in calls], dim=1).cpu().double()
    update = (layer_output.double() - layer_input).flatten().cpu()
    if not (outputs.isfinite().all() and update.isfinite().all()):
        return set()
    coefficients = torch.linalg.lstsq(outputs, update[:, None]).solution[:, 0]
    is_added = (coefficients - 1).abs() < _RESIDUAL_TOLERANCE
    is_complete = (outputs[:, is_added].sum(1) - update).norm() < _RESIDUAL_TOLERANCE * update.norm()
    return {call.traced_matrix for call, added in zip(calls, is_added, strict=True) if added and is_complete}


def _group_by_shared_input(calls: list[_MatmulCall], residual_matrices: set[ModelMatrix]) -> list[SharedInputGroup]:
    call_counts = Counter(call.traced_matrix for call in calls)
    groups, previous_input = list[SharedInputGroup](), None
    for matrix, x, _ in (call for call in calls if call_counts[call.traced_matrix] == 1):
        if x is previous_input and matrix not in residual_matrices and not groups[-1].adds_to_residual:
            groups[-1].matrices.append(matrix)
        else:
            groups.append(SharedInputGroup([matrix], matrix in residual_matrices))
        previous_input = x
    return groups


@torch.no_grad()
def trace_execution(model: LayerwiseModel, matrices: list[ModelMatrix], token_ids: Tensor) -> ExecutionTrace:
    """Run one forward pass, and record how it uses `matrices`.

    Args:
        model: The model.
        matrices: Its matrices whose input dimension is the last dimension of a stored tensor.
        token_ids: int64, shape (tokens,). A few tokens suffice.

    Raises:
        ValueError: The model uses a weight while it is unloaded, its logits are not finite, or it has no matrix to
            calibrate other than the output matrix.
    """
    calls, residual_matrices, expert_modules = list[_MatmulCall](), set[ModelMatrix](), set[nn.Module]()

    def record_call(matrix: ModelMatrix, x: Tensor, y: Tensor) -> None:
        if matrix.expert is not None:
            expert_modules.add(matrix.module)
        elif not isinstance(matrix.module, nn.Embedding):
            calls.append(_MatmulCall(matrix, x, y.clone()))  # some models modify y in place

    def trace_layer(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        first_call_index, layer_input = len(calls), hidden_states.clone()
        result = forward(hidden_states, *args, **kwargs)
        layer_output = result if isinstance(result, Tensor) else result[0]
        residual_matrices.update(_find_residual_matrices(calls[first_call_index:], layer_input, layer_output))
        return result

    with (
        contextlib.ExitStack() as stack,
        model.share_weights(pass_count=1),
        model.enable_autocast(),
        hook_matmuls(matrices, record_call),
    ):
        for layer in model.layers:
            stack.enter_context(wrap_forward(layer, trace_layer))
        with _MetaWeightGuard():
            logits = model.compute_logits(token_ids)
        if not logits.isfinite().any(-1).all():
            raise ValueError("its logits are not finite")
    groups = _group_by_shared_input(calls, residual_matrices)
    if len(groups) < 2:
        raise ValueError("the input dimension of its layers is not the last dimension of its stored matrices")
    return ExecutionTrace(groups, [matrix for matrix in matrices if matrix.module in expert_modules])
