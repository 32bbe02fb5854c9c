"""Linear and embedding layers with packed weights, and the in-place conversion of float layers to them."""

import weakref
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nuqcodec.backend import Effort
from nuqcodec.core.devices import CUDA
from nuqcodec.core.tensors import QuantizedTensor
from nuqcodec.ops import encode
from nuqcodec.torch import _compat
from nuqcodec.torch.custom_ops import dispatch_decode, dispatch_linear
from nuqcodec.torch.state_dict import register_state_dict_hooks
from nuqcodec.torch.storage import DeviceLike, QuantizedStorage
from nuqcodec.torch.tensor_subclass import (
    PackedWeight,
    get_own_packed_weights,
    layers_by_storage,
    make_packed_parameter,
)


def _make_layer_weight(weight: QuantizedTensor, dtype: torch.dtype | None, device: DeviceLike | None) -> PackedWeight:
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"weight must be a QuantizedTensor, got {type(weight).__name__}")
    if len(weight.shape) != 2:
        raise ValueError(f"weight must be a matrix, got shape {weight.shape}")
    if device is None:
        device = torch.as_tensor(weight.data).device if weight.device.type == CUDA.type else "cpu"
    return make_packed_parameter(weight, dtype or torch.get_default_dtype(), device)


class _QuantLayer(_compat.ConversionAwareModule):
    """The base of layers whose `weight` is a `PackedWeight`. Assigning a float weight restores the float class."""

    weight: Any
    _float_class: type[nn.Module]
    _quantized_storage: QuantizedStorage
    """The storage of `weight`, for compiled code. Reading `weight` would guard and unwrap the subclass on each call."""

    def _sync_with_weight(self) -> None:
        """Update `_quantized_storage`, or revert to the original float class if `weight` is no longer packed."""
        if isinstance(self.weight, PackedWeight) and not self.weight.is_transposed:
            self._quantized_storage = self.weight.quantized_storage
            layers_by_storage.setdefault(self._quantized_storage, weakref.WeakSet()).add(self)
        else:
            vars(self).pop("_quantized_storage", None)
            self.__class__ = self._float_class  # type: ignore[assignment]
            if vars(self).pop("was_conv1d", False):
                self.__class__ = Conv1D  # type: ignore[assignment]
                self.weight = nn.Parameter(self.weight.detach().T.contiguous())

    def handle_dequantization(self, weight: Tensor) -> None:
        """Revert to the float class after `weight` was dequantized in place, and keep that parameter object."""
        if self.weight is weight:
            self._sync_with_weight()
            if self.weight is not weight:  # a Conv1D has replaced it with its transpose
                weight.data = self.weight.data
                self.weight = weight

    def _handle_conversion(self) -> None:
        self._sync_with_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self).pop("_packed", None)  # the name of `_quantized_storage` in pickles of version 0.1.0
        self._sync_with_weight()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            self._sync_with_weight()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.format}"


class QuantLinear(_QuantLayer, nn.Linear):
    """An `nn.Linear` that multiplies by packed weights. Gradients reach the input and the bias.

    Args:
        weight: The quantized weights, of shape `(out_features, in_features)`.
        bias: A tensor of shape `(out_features,)`, or None.
        device: The layer's device. Defaults to the device of `weight`.
        dtype: The dtype of the bias, which `weight` also reports. Defaults to that of `bias`, or to torch's default.

    Attributes:
        weight: A frozen `PackedWeight` of shape `(out_features, in_features)`.
        was_conv1d: Whether the layer replaces GPT-2's `Conv1D`, whose weight is the transpose of this one.

    Raises:
        TypeError: `weight` is not a `QuantizedTensor`.
        ValueError: `weight` is not 2-D, `bias` has the wrong shape, or `device` is not supported.
    """

    _float_class = nn.Linear
    was_conv1d = False

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.weight = _make_layer_weight(weight, dtype or (None if bias is None else bias.dtype), device)
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias of shape {tuple(bias.shape)} does not match weight of shape {weight.shape}")
        if bias is not None:
            bias = nn.Parameter(bias.detach().to(self.weight.device, self.weight.dtype), bias.requires_grad)
        self.register_parameter("bias", bias)
        register_state_dict_hooks(self)

    @classmethod
    def from_linear(cls, layer: nn.Linear, format: str, importance: Any = None, effort: Effort = "default") -> Self:
        """Quantize a float layer, which is left unchanged.

        Args:
            layer: The layer to quantize.
            format: The name of the quantization format, such as `"Q4_K"`.
            importance: Weights of the squared errors, as in `nuqcodec.encode`: typically of shape `(in_features,)`.
            effort: The search effort, as in `nuqcodec.encode`.

        Returns:
            A new layer with the device and dtype of `layer`.

        Raises:
            ValueError: An argument is invalid, or `in_features` is not a multiple of the format's block size.
            EncodeError: The format cannot represent a weight.
        """
        weight = layer.weight
        return cls(encode(weight, format, importance, effort), layer.bias, weight.device, weight.dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Compute `input @ weight.T + bias`.

        Args:
            input: Floating-point activations of shape `(..., in_features)`, on the layer's device.

        Returns:
            A tensor of shape `(..., out_features)`, with the dtype of `input` or that of autocast.
        """
        if torch.compiler.is_compiling():
            return dispatch_linear(input, self._quantized_storage, self.bias)
        parameters = _compat.get_parameter_dict(self)
        weight = parameters["weight"]
        if type(weight) is not PackedWeight:  # `torch.func.functional_call` has substituted a float tensor
            return super().forward(input)
        return dispatch_linear(input, weight.quantized_storage, parameters["bias"])


class QuantEmbedding(_QuantLayer, nn.Embedding):
    """An `nn.Embedding` that decodes only the rows that it looks up.

    Args:
        weight: The quantized table, of shape `(num_embeddings, embedding_dim)`.
        device: The layer's device. Defaults to the device of `weight`.
        dtype: The dtype of the output. Defaults to torch's default dtype.

    Attributes:
        weight: A frozen `PackedWeight` of shape `(num_embeddings, embedding_dim)`.

    Raises:
        TypeError: `weight` is not a `QuantizedTensor`.
        ValueError: `weight` is not 2-D, or `device` is not supported.
    """

    _float_class = nn.Embedding

    def __init__(
        self, weight: QuantizedTensor, device: DeviceLike | None = None, dtype: torch.dtype | None = None
    ) -> None:
        nn.Module.__init__(self)
        self.weight = _make_layer_weight(weight, dtype, device)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        register_state_dict_hooks(self)

    def _sync_with_weight(self) -> None:
        self._dtype = self.weight.dtype
        super()._sync_with_weight()

    def forward(self, input: Tensor) -> Tensor:
        """Look up and decode rows.

        Args:
            input: int32 or int64 indices of any shape, on the layer's device.

        Returns:
            A tensor of shape `(*input.shape, embedding_dim)` with the dtype of `weight`.

        Raises:
            TypeError: `input` has another dtype.
            IndexError: An index is out of range, on the CPU. On a GPU its row is NaN instead.
        """
        if torch.compiler.is_compiling():
            return dispatch_decode(self._quantized_storage, self._dtype, input)
        weight = _compat.get_parameter_dict(self)["weight"]
        if type(weight) is not PackedWeight or self.max_norm is not None:
            return super().forward(input)
        return dispatch_decode(weight.quantized_storage, weight.dtype, input)


def _set_layer_class(module: Any, layer_class: type[_QuantLayer], weight: PackedWeight) -> None:
    module.__class__ = layer_class
    module.weight = weight


def convert_module(module: nn.Module) -> None:
    """Convert a module whose parameters were replaced by packed weights. Submodules are not converted.

    An `nn.Linear` or `Conv1D` becomes a `QuantLinear`, and an `nn.Embedding` a `QuantEmbedding`. The class changes in
    place, so hooks and references stay valid. A module of any other class, subclasses included, keeps its `forward`,
    which uses the weights through `PackedWeight`. Any module with packed weights gets the state dict hooks.
    """
    weights = get_own_packed_weights(module)
    for packed_weight in weights.values():
        packed_weight.requires_grad_(False)
        register_state_dict_hooks(module)
    if (weight := weights.get("weight")) is None or weight.dim() != 2:
        return
    if type(module) is Conv1D and weight.is_transposed:
        vars(module).update(was_conv1d=True, in_features=weight.shape[0], out_features=weight.shape[1])
        _set_layer_class(module, QuantLinear, PackedWeight(weight.quantized_storage, weight.dtype).as_parameter())
    elif type(module) in (nn.Linear, nn.Embedding) and not weight.is_transposed:
        _set_layer_class(module, QuantLinear if type(module) is nn.Linear else QuantEmbedding, weight)
