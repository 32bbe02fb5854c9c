"""`PackedWeight`, the tensor subclass that lets model code read a quantized `.weight` as a floating-point tensor."""

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from nuqcodec.core.tensors import QuantizedTensor
from nuqcodec.torch import _compat
from nuqcodec.torch.concatenated_storage import wrap_qdata
from nuqcodec.torch.custom_ops import dispatch_decode, dispatch_indexed_linear, dispatch_linear
from nuqcodec.torch.storage import DeviceLike, QuantizedStorage

aten = torch.ops.aten

layers_by_storage = weakref.WeakKeyDictionary[QuantizedStorage, weakref.WeakSet[Any]]()
"""The layers that use each storage. `dequantize_in_place` calls their `handle_dequantization` method."""


class PackedWeight(Tensor):
    """A quantized weight that has the shape and dtype of its decoded values, but occupies only its packed size.

    Matmuls, embedding lookups and selecting one matrix of a batch read the packed data. Any other operation receives
    a decoded copy, and one that would modify the weight raises RuntimeError. Setting `requires_grad` on a parameter
    converts it in place to a floating-point parameter.

    Attributes:
        quantized_storage: The packed data, of shape `(..., N, K)`.
        is_transposed: Whether this tensor is the transpose of the storage, of shape `(..., K, N)`.
    """

    quantized_storage: QuantizedStorage
    is_transposed: bool
    _dtype: torch.dtype
    """`dtype`, without the cost of `__torch_function__`. A compiled model's guards read it on every call."""

    def __new__(cls, storage: QuantizedStorage, dtype: torch.dtype, is_transposed: bool = False) -> Self:
        shape = list(storage.shape)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if is_transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        weight = _compat.make_wrapper_subclass(cls, shape, strides, dtype, storage.qdata.device)
        weight.quantized_storage, weight.is_transposed, weight._dtype = storage, is_transposed, dtype
        return weight

    def __init__(self, *_: object) -> None:
        pass

    @property
    def format(self) -> str:
        """The name of the quantization format, such as `"Q4_K"`, or `"Q4_K+Q6_K"` if gate and up experts differ."""
        return self.quantized_storage.format

    @property
    def qdata(self) -> Tensor:
        """The packed bytes in the layout of the device's backend, as a 1-D uint8 tensor."""
        return self.quantized_storage.qdata

    def quantized(self) -> QuantizedTensor:
        """Copy the weight to host memory in the portable layout.

        Returns:
            A `QuantizedTensor` of this tensor's shape, or of its transpose's if `is_transposed` is set.

        Raises:
            ValueError: The weight is on the meta device, has two formats, or was quantized with permuted columns.
        """
        return self.quantized_storage.to_quantized()

    def dequantize(self) -> Tensor:
        """Return the decoded values as a new tensor of the same shape, dtype and device."""
        values = dispatch_decode(self.quantized_storage, self.dtype)
        return values.mT if self.is_transposed else values

    def as_parameter(self) -> Self:
        """Return a frozen `nn.Parameter` that shares this weight's storage."""
        return cast(Self, nn.Parameter(self, requires_grad=False))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The packed size in bytes."""
        return self.qdata.numel()

    def element_size(self) -> float:  # type: ignore[override]
        """Return the fractional bytes per weight. Libraries compute a model's size as `numel() * element_size()`."""
        return self.nbytes / max(self.numel(), 1)

    @property
    def data(self) -> Tensor:
        """A detached alias. Only another `PackedWeight` can be assigned to it."""
        return self.detach()

    @data.setter
    def data(self, source: Tensor) -> None:
        if not isinstance(source, PackedWeight):
            _reject_mutation("assignment to .data")
        storage = self.quantized_storage
        storage.assign_from(source.quantized_storage)  # in place, because layers also refer to the storage
        is_parameter = isinstance(self, nn.Parameter)
        torch.utils.swap_tensors(self, rebuild_weight(storage, source.dtype, source.is_transposed, is_parameter))

    # torch's implementations of the following methods access the floating-point memory, which does not exist.

    def share_memory_(self) -> Self:
        """Return the weight unchanged."""
        return self

    def numpy(self, *, force: bool = False) -> Any:
        """Return the decoded values as a NumPy array."""
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        """Return the decoded values as nested lists."""
        return self.dequantize().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantize().__dlpack__(**options)

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError("a PackedWeight has no floating-point memory to export")

    def __setitem__(self, *_: object) -> None:
        _reject_mutation("item assignment")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return rebuild_weight(copy.deepcopy(self.quantized_storage, memo), *self._get_rebuild_arguments())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return rebuild_weight, (self.quantized_storage, *self._get_rebuild_arguments())

    def _get_rebuild_arguments(self) -> tuple[torch.dtype, bool, bool]:
        return self.dtype, self.is_transposed, isinstance(self, nn.Parameter)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["qdata"], (self.quantized_storage.descriptor, self._dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner_tensors: dict[str, Tensor], context: tuple[Any, ...], *_: object) -> "PackedWeight":
        descriptor, dtype, is_transposed = context
        return PackedWeight(wrap_qdata(inner_tensors["qdata"], descriptor), dtype, is_transposed)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Intercept `linear` and the setters of `requires_grad`.

        Defining this method also disables torch's fused fast paths, which require floating-point weights.
        """
        with _compat.disable_subclass_torch_function():
            if function is functional.linear and not kwargs and not torch.compiler.is_compiling():
                x, weight, *bias = args
                if _is_packed_matrix(weight, is_transposed=False) and not isinstance(x, PackedWeight):
                    return dispatch_linear(x, weight.quantized_storage, *bias)
            if function in _compat.REQUIRES_GRAD_SETTERS and isinstance(args[0], nn.Parameter):
                requires_grad = args[1] if args[1:] else (kwargs or {}).get("requires_grad", True)
                if requires_grad:
                    dequantize_in_place(cast(PackedWeight, args[0]))
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an ATen operator on the packed data if it has a handler, and otherwise on a decoded copy."""
        kwargs = kwargs or {}
        if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view must be an inference tensor if and only if its base is one.
            with _compat.suspend_inference_mode():
                return cls.__torch_dispatch__(operator, types, args, kwargs)
        # In inference mode, composite operators arrive without having been decomposed.
        for handler in (_OPERATOR_HANDLERS.get(operator), operator.decompose):
            if handler and (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
        for argument in _compat.list_mutated_arguments(operator, args, kwargs):
            _compat.tree_map_only(PackedWeight, lambda _: _reject_mutation(str(operator)), argument)
        args, kwargs = _compat.tree_map_only(PackedWeight, PackedWeight.dequantize, (args, kwargs))
        return operator(*args, **kwargs)


def make_packed_parameter(
    tensor: QuantizedTensor, dtype: torch.dtype, device: DeviceLike, is_transposed: bool = False
) -> PackedWeight:
    """Prepare `tensor` for `device`, and return it, or its transpose, as a frozen parameter that reports `dtype`."""
    return PackedWeight(QuantizedStorage.from_quantized(tensor, device), dtype, is_transposed).as_parameter()


def get_own_packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    """Return the packed parameters of `module` itself, excluding submodules, by attribute name."""
    parameters = _compat.get_parameter_dict(module)
    return {name: weight for name, weight in parameters.items() if isinstance(weight, PackedWeight)}


def find_packed_weights(model: nn.Module) -> dict[str, PackedWeight]:
    """Return all packed parameters of `model` by qualified name. A tied weight appears under each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in parameters if isinstance(weight, PackedWeight)}


def dequantize_in_place(weight: PackedWeight) -> None:
    """Convert a packed parameter to floating point. It keeps its identity, since optimizers and tied layers hold it."""
    layers = list(layers_by_storage.get(weight.quantized_storage, ()))
    with torch.inference_mode(False), torch.no_grad():
        torch.utils.swap_tensors(weight, nn.Parameter(weight.dequantize().contiguous(), requires_grad=False))
        for layer in layers:
            if hasattr(layer, "handle_dequantization"):  # absent once the layer has reverted to its float class
                layer.handle_dequantization(weight)


def rebuild_weight(storage: QuantizedStorage, dtype: torch.dtype, is_transposed: bool, is_parameter: bool) -> Any:
    """Create a `PackedWeight`. Pickles refer to this function by its module and name, and pass these arguments."""
    weight = PackedWeight(storage, dtype, is_transposed)
    return weight.as_parameter() if is_parameter else weight


def _reject_mutation(operation: str) -> NoReturn:
    raise RuntimeError(
        f"packed weights cannot be modified ({operation}); to merge an adapter, load it onto the original weights and "
        "merge it there, and to edit the decoded values, call nuqcodec.torch.dequantize_model first"
    )


def _is_packed_matrix(weight: object, is_transposed: bool) -> bool:
    return isinstance(weight, PackedWeight) and weight.is_transposed == is_transposed and weight.dim() == 2


def _handle_alias(weight: PackedWeight) -> PackedWeight:
    return PackedWeight(weight.quantized_storage, weight.dtype, weight.is_transposed)


def _handle_clone(weight: PackedWeight, memory_format: torch.memory_format | None = None) -> Any:
    if weight.is_transposed and memory_format == torch.contiguous_format:
        return NotImplemented
    storage = wrap_qdata(weight.qdata.clone(), weight.quantized_storage.descriptor)
    return PackedWeight(storage, weight.dtype, weight.is_transposed)


def _handle_to_copy(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    storage = weight.quantized_storage.to(device or weight.device)
    return PackedWeight(storage, dtype or weight.dtype, weight.is_transposed)


def _handle_copy(target: Tensor, source: Tensor, *_: object) -> Any:
    if not (isinstance(target, PackedWeight) and isinstance(source, PackedWeight)):
        return NotImplemented
    if (target.shape, target.is_transposed) != (source.shape, source.is_transposed):
        raise RuntimeError(f"cannot copy {source!r} to {target!r}: their shapes or quantization axes differ")
    target.quantized_storage.copy_from(source.quantized_storage)
    return target


def _handle_equal(*weights: Any) -> Any:
    """Compare bytes, for transformers' check of tied weights. Different bytes may still decode to equal values."""
    encodings = {
        isinstance(weight, PackedWeight)
        and (
            weight.shape,
            weight.is_transposed,
            getattr(weight.quantized_storage, "column_grid", None),
            *((part.format, part.scale) for part in weight.quantized_storage.parts),
        )
        for weight in weights
    }
    if len(encodings) == 1 and torch.equal(*(weight.quantized_storage.get_portable_bytes() for weight in weights)):
        return True
    return NotImplemented


def _handle_transpose(weight: PackedWeight, first_axis: int = 0, second_axis: int = 1) -> Any:
    if {first_axis % weight.dim(), second_axis % weight.dim()} != {weight.dim() - 2, weight.dim() - 1}:
        return NotImplemented
    return PackedWeight(weight.quantized_storage, weight.dtype, not weight.is_transposed)


def _handle_permute(weight: PackedWeight, axes: Sequence[int]) -> Any:
    return _handle_transpose(weight) if list(axes) == [1, 0] else NotImplemented


def _handle_select(weight: PackedWeight, axis: int, index: int) -> Any:
    if axis != 0 or weight.dim() != 3:
        return NotImplemented
    if (matrix := weight.quantized_storage.select_matrix(index)) is None:
        return _handle_index(weight, [torch.tensor([range(len(weight))[index]])])[0]
    return PackedWeight(matrix, weight.dtype, weight.is_transposed)


def _handle_index(weight: PackedWeight, indices: Sequence[Tensor | None]) -> Any:
    rows = indices[0]
    is_integer_index = len(indices) == 1 and rows is not None and rows.dtype in (torch.int32, torch.int64)
    if rows is None or not is_integer_index or _is_packed_matrix(weight, is_transposed=True):
        return NotImplemented
    rows = rows.to(weight.device)
    values = dispatch_decode(weight.quantized_storage, weight.dtype, torch.where(rows < 0, rows + len(weight), rows))
    return values.mT if weight.is_transposed else values


def _handle_embedding(weight: Any, rows: Tensor, *_: object) -> Any:
    if not _is_packed_matrix(weight, is_transposed=False):
        return NotImplemented
    return dispatch_decode(weight.quantized_storage, weight.dtype, rows)


def _handle_mm(x: Tensor, weight: Any) -> Any:
    return _handle_addmm(None, x, weight)


def _handle_addmm(bias: Tensor | None, x: Tensor, weight: Any, **scale_factors: float) -> Any:
    if scale_factors or isinstance(x, PackedWeight) or not _is_packed_matrix(weight, is_transposed=True):
        return NotImplemented
    if bias is None or bias.shape == weight.shape[1:]:
        return dispatch_linear(x, weight.quantized_storage, bias)
    return dispatch_linear(x, weight.quantized_storage) + bias


def _handle_bmm(x: Tensor, weight: Any) -> Any:
    """Multiply each matrix of `x` by its own expert, as Llama 4 does."""
    if isinstance(x, PackedWeight) or not weight.is_transposed or len(x) != len(weight):
        return NotImplemented
    indices = torch.arange(len(x), device=x.device).expand(x.shape[1], -1)
    return dispatch_indexed_linear(x.transpose(0, 1), weight.quantized_storage, indices).transpose(0, 1).contiguous()


_OPERATOR_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _handle_alias,
    aten.alias.default: _handle_alias,
    aten.clone.default: _handle_clone,
    _compat.TO_COPY_OPERATOR: _handle_to_copy,
    aten.copy_.default: _handle_copy,
    aten.equal.default: _handle_equal,
    aten.t.default: _handle_transpose,
    aten.transpose.int: _handle_transpose,
    aten.permute.default: _handle_permute,
    aten.select.int: _handle_select,
    aten.index.Tensor: _handle_index,
    aten.embedding.default: _handle_embedding,
    aten.mm.default: _handle_mm,
    aten.addmm.default: _handle_addmm,
    aten.bmm.default: _handle_bmm,
}
"""The operators that run on packed data. A handler returns NotImplemented for arguments that need decoded values."""
