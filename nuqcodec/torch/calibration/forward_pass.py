"""Interleaves the forward passes of many text chunks, pausing each pass before every group of matrices.

So each layer is loaded once, and a matrix can be overwritten after all chunks have reached it and before they execute
it. Each pass is a greenlet (a coroutine with its own stack) that runs the model's unmodified `forward`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import greenlet
import torch
from torch import Tensor

from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec.torch.calibration.matrices import MatmulHook, ModelMatrix, hook_matmuls, wrap_forward
from nuqcodec.torch.calibration.tracing import ExecutionTrace, SharedInputGroup


class ForwardPass(greenlet.greenlet):
    """One chunk's resumable forward pass. Use it inside `interleave_passes`.

    Args:
        model: The model to run.
        token_ids: int64, shape (tokens,).
        expert_hook: Called with the matrix, the input and the output of each expert matmul in this pass.

    Attributes:
        paused_at: The group that the pass will execute next, or None before it starts.
        group_input: That group's input, shape (tokens, K).
        residual: The residual stream, shape (tokens, hidden size): the current layer's input, plus the outputs of the
            groups with `adds_to_residual` that the layer has executed so far.
    """

    paused_at: SharedInputGroup | None = None
    group_input: Tensor
    residual: Tensor

    def __init__(self, model: LayerwiseModel, token_ids: Tensor, expert_hook: MatmulHook | None = None) -> None:
        super().__init__(functools.partial(model.compute_logits, token_ids))
        self._enable_autocast, self.expert_hook = model.enable_autocast, expert_hook

    def advance_to(self, group: SharedInputGroup) -> None:
        """Resume the pass until its next pause. Raises `ValueError` unless that is at `group`."""
        with torch.no_grad(), self._enable_autocast():
            self.switch()
        if self.paused_at is not group:
            raise ValueError("this model cannot be calibrated: the execution order of its matrices depends on the text")


def _get_current_pass() -> ForwardPass:
    current = greenlet.getcurrent()
    assert isinstance(current, ForwardPass)
    return current


def _pause_before_group(
    group: SharedInputGroup, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Wraps the `forward` of the group's first module."""
    current = _get_current_pass()
    current.paused_at, current.group_input = group, x.reshape(-1, x.shape[-1])
    assert current.parent is not None
    # Only Python frames may be suspended: torch's C++ frames keep pointers into the C stack, which greenlet swaps out.
    current.parent.switch()
    del current.group_input
    y = forward(x, *args, **kwargs)
    if group.adds_to_residual:
        current.residual = current.residual + y.reshape(current.residual.shape)
    return y


def _record_layer_input(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    _get_current_pass().residual = hidden_states.reshape(-1, hidden_states.shape[-1])
    return forward(hidden_states, *args, **kwargs)


def _call_expert_hook(matrix: ModelMatrix, x: Tensor, y: Tensor) -> None:
    if expert_hook := _get_current_pass().expert_hook:
        expert_hook(matrix, x, y)


@contextlib.contextmanager
def interleave_passes(model: LayerwiseModel, trace: ExecutionTrace, passes: list[ForwardPass]) -> Iterator[None]:
    """Within the `with` block, make `passes` pause before each group of `trace`, and share each layer's weights.

    On exit, every pass is terminated and all weights are unloaded.
    """
    with (
        contextlib.ExitStack() as stack,
        model.share_weights(len(passes)),
        hook_matmuls(trace.experts, _call_expert_hook),
    ):
        for group in trace.input_groups:
            stack.enter_context(wrap_forward(group.matrices[0].module, functools.partial(_pause_before_group, group)))
        for layer in model.layers:
            stack.enter_context(wrap_forward(layer, _record_layer_input))
        try:
            yield
        finally:
            for forward_pass in passes:
                forward_pass.throw()  # raises GreenletExit in the pass, which unwinds its stack
