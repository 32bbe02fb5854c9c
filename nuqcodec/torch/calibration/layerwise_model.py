"""A language model that holds a layer's weights in memory only while that layer is in use."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nuqcodec.torch.calibration.language_model import LanguageModel
from nuqcodec.torch.custom_ops import select_matmul_dtype
from nuqcodec.torch.hf.checkpoint_reader import resolve_tied_names
from nuqcodec.torch.hf.model_builder import compute_buffers, make_missing_tensor_error, read_parameters
from nuqcodec.torch.hf.row_tracing import dequantize_source
from nuqcodec.torch.permuted_storage import ColumnGrid, transpose_column_grid
from nuqcodec.torch.storage import to_tensor


def _iterate_load_units(
    module: nn.Module, prefix: str = "", is_layer: bool = False
) -> Iterator[tuple[str, nn.Module, bool]]:
    """Yield (name prefix, module, is_layer) for each layer, and for each module that is not inside a layer.

    A layer is an element of an outermost `nn.ModuleList`.
    """
    yield prefix, module, is_layer
    if not is_layer:
        for name, child in module.named_children():
            yield from _iterate_load_units(child, f"{prefix}{name}.", isinstance(module, nn.ModuleList))


def _permute_input(grid: ColumnGrid, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return transpose_column_grid(inputs[0], grid)


class LayerwiseModel:
    """A transformers model on the meta device, whose modules load their weights from the file when they are called.

    A layer loads the weights of all its submodules together, and any other module loads only its own. Quantized tensors
    are dequantized on loading. The weights return to the meta device once every pass has called the module (see
    `share_weights`), which discards any changes to them. A matrix keeps its stored column order, and its layer permutes
    its input instead, so that the statistics of that input are in the file's order.

    Args:
        source: The model's config and stored tensors.
        device: Where the model runs.

    Attributes:
        tensors: The stored tensors.
        device: As given.
        dtype: The dtype of matmul weights and of autocast: bfloat16 where that is fast, and otherwise float32.
        model: The transformers model, frozen and in evaluation mode.
        layers: Its layers, in order.
        groups: The stored tensors from which each parameter is built, by parameter name.
        source_names: For each name in the state dict, the name of the parameter that supplies its values. The two
            differ for a tied weight.
    """

    def __init__(self, source: LanguageModel, device: torch.device) -> None:
        self.tensors, self.device, self.dtype = source.tensors, device, select_matmul_dtype(device)
        self.model, groups = source.build_meta_model()
        self.model.requires_grad_(False).eval().set_experts_implementation("eager")
        compute_buffers(self.model, device)
        self._meta_state = self.model.state_dict(keep_vars=True)
        self.groups = {group.target: group for group in groups if group.target in self._meta_state}
        self.source_names = {name: name for name in self._meta_state} | resolve_tied_names(self.model, self.groups)
        for name, group in self.groups.items():
            if group.column_grid:
                layer = self.model.get_submodule(name.removesuffix(".weight"))
                layer.register_forward_pre_hook(functools.partial(_permute_input, group.column_grid))
        self.layers: list[nn.Module] = []
        self._pass_count = 1
        self._call_counts: dict[tuple[str, ...], int] = {}
        """The completed calls of each loaded module, keyed by the names of its weights."""
        for prefix, module, is_layer in _iterate_load_units(self.model):
            weight_names = tuple(prefix + name for name in module.state_dict() if is_layer or "." not in name)
            if is_layer:
                self.layers.append(module)
            if weight_names:
                module.forward = functools.partial(self._call_with_weights, weight_names, module.forward)

    def _set_weight(self, name: str, weight: Tensor) -> None:
        module_name, _, attribute = name.rpartition(".")
        if isinstance(self._meta_state[name], nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=False)
        setattr(self.model.get_submodule(module_name), attribute, weight)

    def _get_weight_dtype(self, name: str) -> torch.dtype:
        meta_weight, module_name = self._meta_state[name], name.rpartition(".")[0]
        module = self.model.get_submodule(module_name)
        is_matmul = isinstance(module, nn.Linear | Conv1D) or module_name.endswith("experts")
        return self.dtype if is_matmul and meta_weight.dim() > 1 else meta_weight.dtype

    def _load_weights(self, weight_names: tuple[str, ...]) -> None:
        required_names = {self.source_names[name] for name in weight_names}
        groups = [self.groups[name] for name in required_names & self.groups.keys()]
        remaining = set(weight_names)
        for source_name, source in read_parameters(self.model, self._meta_state, self.tensors, groups):
            for name in [name for name in remaining if self.source_names[name] == source_name]:
                dtype = self._get_weight_dtype(name)
                self._set_weight(name, to_tensor(dequantize_source(source)).to(self.device, dtype).contiguous())
                remaining.remove(name)
        if remaining:
            raise make_missing_tensor_error(self.model, self.tensors, min(remaining))

    def _unload_weights(self, weight_names: tuple[str, ...]) -> None:
        del self._call_counts[weight_names]
        for name in weight_names:
            self._set_weight(name, self._meta_state[name])

    def _call_with_weights(
        self, weight_names: tuple[str, ...], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if weight_names not in self._call_counts:
            self._load_weights(weight_names)
            self._call_counts[weight_names] = 0
        result = forward(*args, **kwargs)
        self._call_counts[weight_names] += 1
        if self._call_counts[weight_names] == self._pass_count:
            self._unload_weights(weight_names)
        return result

    @contextlib.contextmanager
    def share_weights(self, pass_count: int) -> Iterator[None]:
        """Within the `with` block, keep each module loaded until `pass_count` interleaved passes have called it.

        On exit, unload whatever is still loaded.
        """
        self._pass_count = pass_count
        try:
            yield
        finally:
            self._pass_count = 1
            for weight_names in list(self._call_counts):
                self._unload_weights(weight_names)

    def enable_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to run the model: autocast to `dtype`, or a no-op for float32."""
        if self.dtype == torch.bfloat16:
            return torch.autocast(self.device.type, self.dtype, cache_enabled=False)
        return contextlib.nullcontext()

    def compute_logits(self, token_ids: Tensor) -> Tensor:
        """Run the model on int64 `token_ids` of shape (tokens,). Returns logits of shape (tokens, vocabulary size)."""
        logits: Tensor = self.model(token_ids[None].to(self.device), use_cache=False).logits[0]
        return logits
