"""The experts implementation that transformers' mixtures of experts run when their weights are packed."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from nuqcodec.torch.custom_ops import apply_autocast, dispatch_indexed_linear
from nuqcodec.torch.hf import _compat
from nuqcodec.torch.tensor_subclass import PackedWeight, get_own_packed_weights

EXPERTS_IMPLEMENTATION = "nuqcodec"

_MAX_GATHERED_WEIGHTS = 1 << 28
"""On a GPU, up to this many float weights are copied to avoid a grouped matmul, which may wait for the device."""


def _compute_float_projection(x: Tensor, weight: Tensor, indices: Tensor, is_transposed: bool) -> Tensor:
    """Compute `nuqcodec.indexed_linear` with torch's matmuls. If `is_transposed`, `weight` is (experts, K, N)."""
    x = apply_autocast(x[:, None].expand(*indices.shape, -1) if x.dim() == 2 else x)
    row_count, expert_count = indices.numel(), weight.shape[0]
    if row_count <= expert_count or (x.is_cuda and row_count * weight.shape[1:].numel() <= _MAX_GATHERED_WEIGHTS):
        matrices = weight[indices]
        return (x[..., None, :] @ (matrices if is_transposed else matrices.mT)).squeeze(-2)
    sorted_indices, order = indices.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_indices, torch.arange(expert_count, device=x.device), right=True).int()
    weight = weight.to(x.dtype)
    y = _compat.compute_grouped_matmul(x.flatten(0, 1)[order], weight if is_transposed else weight.mT, offsets)
    return torch.empty_like(y).index_copy(0, order, y).view(*indices.shape, -1)


def _compute_projection(experts: Any, name: str, x: Tensor, indices: Tensor) -> Tensor:
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
    if isinstance(weight, PackedWeight) and weight.is_transposed == experts.is_transposed:
        return dispatch_indexed_linear(x, weight.quantized_storage, indices, bias)
    # The weight is not quantized, is parametrized by an adapter, or is quantized along its output axis.
    y = _compute_float_projection(x, weight, indices, experts.is_transposed)
    return y if bias is None else y + bias[indices].to(y.dtype)


def compute_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Compute the `forward` of one of transformers' experts modules, with one indexed matmul for each projection.

    Args:
        experts: A module with the decorator `use_experts_implementation`. Each projection may be packed or not.
        hidden_states: Activations of shape `(tokens, hidden)`.
        top_k_index: The experts of each token, of shape `(tokens, top_k)`.
        top_k_weights: Their routing weights, of the same shape.

    Returns:
        The weighted sum of each token's experts, with the shape and dtype of `hidden_states`.
    """
    if experts.has_gate:
        gate_up = _compute_projection(experts, "gate_up_proj", hidden_states, top_k_index)
        x = _compat.apply_expert_gate(experts, gate_up.flatten(0, 1))
        x = x.view(*top_k_index.shape, x.shape[-1])
    else:
        x = experts.act_fn(_compute_projection(experts, "up_proj", hidden_states, top_k_index))
    y = _compat.apply_post_expert_norm(experts, _compute_projection(experts, "down_proj", x, top_k_index), top_k_index)
    return (y * top_k_weights.to(y.dtype).unsqueeze(-1)).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(EXPERTS_IMPLEMENTATION, compute_experts)


def enable_packed_experts(model: nn.Module) -> None:
    """Select `compute_experts` in the config of each experts module of `model` that has packed weights."""
    module: Any
    for module in model.modules():
        if _compat.uses_experts_interface(module) and get_own_packed_weights(module):
            _compat.set_experts_implementation(module.config, EXPERTS_IMPLEMENTATION)


def disable_packed_experts(model: nn.Module) -> None:
    """Restore transformers' default implementation wherever `model` uses `compute_experts`."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.get_experts_implementation()[""] == EXPERTS_IMPLEMENTATION:
            module.set_experts_implementation(module.get_correct_experts_implementation(None))
