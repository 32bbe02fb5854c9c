"""Every use of a private API of torch, so that a new torch release is checked in one module and its tests.

Functions that each layer call uses are bound directly, to avoid the cost of a Python frame.
"""

import contextlib
import ctypes
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

REQUIRES_GRAD_SETTERS = (Tensor.requires_grad_, torch._C.TensorBase.requires_grad.__set__)  # type: ignore[attr-defined]
"""The functions that `__torch_function__` receives for `x.requires_grad_(flag)` and `x.requires_grad = flag`."""

TO_COPY_OPERATOR = torch.ops.aten._to_copy.default
"""The operator that `__torch_dispatch__` receives for `x.to(...)`."""

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
"""Return whether autocast is enabled for any device type."""

is_functorch_active = torch._C._are_functorch_transforms_active
"""Return whether the caller runs under a `torch.func` transform."""

check_symbolic_condition = torch._check
"""Raise RuntimeError unless a condition holds. The condition may depend on symbolic shapes."""

disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
"""Return a context manager inside which the `__torch_function__` of tensor subclasses is not called."""

tree_map_only = _pytree.tree_map_only
"""Apply a function to the leaves of one type in nested containers: `tree_map_only(type, function, tree)`."""

get_parameter_dict: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
"""Return a module's own parameters by name. Indexing the result is faster than `nn.Module.__getattr__`."""


def get_openmp_parallel_address() -> int:
    """Return the address of `GOMP_parallel` in torch's OpenMP runtime, or 0 if torch was built without OpenMP."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0


def has_avx512_bf16() -> bool:
    """Return whether the CPU has the AVX-512 bfloat16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


def is_forward_ad_active() -> bool:
    """Return whether the caller runs inside `forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0


def needs_dispatcher(tensor: Tensor) -> bool:
    """Return whether an operation on `tensor` must go through torch's dispatcher.

    It must for a tensor subclass or a meta tensor, and under a dispatch mode, the JIT tracer or the profiler.
    """
    return (
        type(tensor) is not Tensor
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def was_modified_in_place(tensor: Tensor) -> bool:
    """Return whether an in-place operation has been applied to `tensor`, which must not be an inference tensor."""
    return tensor._version > 0


def make_wrapper_subclass[Subclass: Tensor](
    subclass: type[Subclass], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """Create an instance of a tensor subclass that has this metadata and no memory of its own."""
    return Tensor._make_wrapper_subclass(subclass, shape, strides, dtype=dtype, device=device)


@contextlib.contextmanager
def suspend_inference_mode() -> Iterator[None]:
    """Leave inference mode inside `__torch_dispatch__`, without enabling view and version tracking again."""
    with torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def list_mutated_arguments(aten_operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of a call that the operator's schema marks as written."""
    schema_arguments = aten_operator._schema.arguments
    values = dict(zip((argument.name for argument in schema_arguments), args, strict=False)) | dict(kwargs)
    return [values.get(argument.name) for argument in schema_arguments if argument.is_write]


def has_buffer(module: nn.Module, name: str) -> bool:
    """Return whether `name` is registered as a buffer of `module` itself, even if its value is None."""
    return name in module._buffers


def has_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> bool:
    """Return whether `hook` was registered with `module.register_state_dict_post_hook`."""
    return hook in module._state_dict_hooks.values()


def is_assigning_load(local_metadata: Mapping[str, Any]) -> bool:
    """Return whether `load_state_dict` was called with `assign=True`, given the metadata that its hooks receive."""
    return bool(local_metadata.get("assign_to_params_buffers", False))


class ConversionAwareModule(nn.Module):
    """A module that is notified after `.to()`, `.cuda()`, `.half()` and similar calls, for which torch has no hook."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._handle_conversion()
        return self

    def _handle_conversion(self) -> None:
        """Called after the module's parameters and buffers have been converted or replaced."""
