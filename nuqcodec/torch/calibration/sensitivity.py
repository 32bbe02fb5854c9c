"""Estimates how much a quantization error in each tensor increases the KL divergence of the model's predictions.

To second order, an error e[i, j] in a matrix adds `F[i, j] * e[i, j]**2 / 2` to the KL divergence, where F is the
diagonal of the Fisher information. For a matrix with inputs x and output gradients g, F[i, j] is the mean over tokens
of `g[i]**2 * x[j]**2`. The gradients are those of the negative log-likelihood of tokens that are sampled from the
model's own predictions, not of the text's next tokens. Only F's row sums and column sums are kept, whose outer product
gives a rank-1 approximation.

Cross terms between tokens are omitted. They are significant only for an error common to all tokens, which GPTQ reduces.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nuqcodec.models.calibration import Sensitivity
from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec.torch.calibration.matrices import ModelMatrix, hook_matmuls, wrap_forward

_FisherSums = dict[ModelMatrix, tuple[Tensor, Tensor]]
"""For each matrix, the row sums and the column sums of F, not yet divided by the token count."""


def _accumulate_fisher(fisher_sums: _FisherSums, matrix: ModelMatrix, x: Tensor, output_gradient: Tensor) -> None:
    with torch.autocast(output_gradient.device.type, enabled=False):
        squared_gradients = output_gradient.detach().reshape(-1, output_gradient.shape[-1]).float().square()
        if isinstance(matrix.module, nn.Embedding):  # token frequencies vary by text, so all rows get the mean
            row_sums = (squared_gradients.sum() / matrix.row_count).expand(matrix.row_count)
            column_sums = squared_gradients.sum(0)
        else:
            squared_inputs = x.reshape(-1, matrix.column_count).float().square()
            row_sums = squared_inputs.sum(1) @ squared_gradients
            column_sums = squared_gradients.sum(1) @ squared_inputs
    previous = fisher_sums.get(matrix, (0, 0))
    fisher_sums[matrix] = previous[0] + row_sums, previous[1] + column_sums


def _register_gradient_hook(fisher_sums: _FisherSums, matrix: ModelMatrix, x: Tensor, y: Tensor) -> None:
    if y.requires_grad:
        y.register_hook(functools.partial(_accumulate_fisher, fisher_sums, matrix, x.detach()))


def _require_output_gradient(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Start the autograd graph at this module's output, since all weights are frozen."""
    return forward(*args, **kwargs).requires_grad_().clone()


def _run_with_checkpointing(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Save only the layer's inputs. The backward pass recomputes the layer, which loads its weights again."""

    def call_forward(*values: Any) -> Any:  # `checkpoint` propagates gradients only to positional arguments
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return checkpoint(call_forward, *args, *kwargs.values(), use_reentrant=True)


def _aggregate_by_stored_tensor(
    model: LayerwiseModel, fisher_sums: _FisherSums, token_count: int
) -> dict[str, Sensitivity]:
    """Map the sums to the rows of the stored tensors, and scale them so that their outer product approximates F / 2."""
    totals: dict[str, Sensitivity] = {}
    for matrix, matrix_sums in fisher_sums.items():
        row_sums, column_sums = (sums.cpu().numpy() for sums in matrix_sums)
        for mapping in matrix.row_mappings:
            info = model.tensors.info[mapping.name]
            row_count = info.size // matrix.column_count
            zeros = Sensitivity(np.zeros(row_count, np.float32), np.zeros(matrix.column_count, np.float32))
            row_totals, column_totals = totals.setdefault(mapping.name, zeros)
            mapped_row_sums = row_sums[mapping.rows]
            row_totals.reshape(math.prod(info.shape[:-2]), -1)[mapping.matrix_index, mapping.stored_rows] += (
                mapped_row_sums
            )
            # A fused matrix's column sums are divided among its stored tensors in proportion to their row sums.
            column_totals += column_sums * (mapped_row_sums.sum() / max(float(row_sums.sum()), 1e-30))
    return {
        name: Sensitivity(row_totals / np.float32(2 * token_count), column_totals / column_totals.sum())
        for name, (row_totals, column_totals) in totals.items()
        if 0 < column_totals.sum() < math.inf
    }


def estimate_sensitivities(
    model: LayerwiseModel, matrices: list[ModelMatrix], chunks: Tensor
) -> dict[str, Sensitivity]:
    """Run one forward and one backward pass for each chunk, with a fixed seed for the sampled tokens.

    Args:
        model: The unquantized model.
        matrices: The matrices to measure.
        chunks: Token IDs, int64 of shape (chunk count, context length).

    Returns:
        Each stored tensor's sensitivity, by name, except for tensors whose gradients are all zero or not finite.
    """
    fisher_sums: _FisherSums = {}
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as stack, model.share_weights(pass_count=1), torch.enable_grad():
        stack.enter_context(wrap_forward(model.model.get_input_embeddings(), _require_output_gradient))
        stack.enter_context(hook_matmuls(matrices, functools.partial(_register_gradient_hook, fisher_sums)))
        for layer in model.layers:
            stack.enter_context(wrap_forward(layer, _run_with_checkpointing))
        for chunk in chunks:
            with model.enable_autocast():
                logits = model.compute_logits(chunk)
            # The gradient of the negative log-likelihood with respect to the logits is softmax - one_hot(sample).
            gradient = logits.detach().softmax(-1, dtype=torch.float32)
            uniform = torch.rand(len(chunk), 1, generator=generator).to(model.device)
            sampled_tokens = torch.searchsorted(gradient.cumsum(-1), uniform).clamp(max=gradient.shape[1] - 1)
            gradient.scatter_add_(1, sampled_tokens, -torch.ones_like(uniform))
            gradient[0] = 0  # the first prediction has no context and is irrelevant, but could dominate the sums
            logits.backward(gradient.to(logits.dtype))
    return _aggregate_by_stored_tensor(model, fisher_sums, chunks.numel())
