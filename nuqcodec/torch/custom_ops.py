"""The custom operators that expose packed weights to autograd, `torch.compile` and `torch.export`.

An operator cannot take a `QuantizedStorage`, so each takes the storage's `qdata` and `descriptor` as its last two
arguments.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from nuqcodec.errors import RowError
from nuqcodec.torch import _compat
from nuqcodec.torch.concatenated_storage import wrap_qdata
from nuqcodec.torch.storage import QuantizedStorage

_BACKWARD_CHUNK_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
"""The maximum number of weights that a backward pass decodes at a time, by device type."""

_library = torch.library.Library("nuqcodec", "DEF")
_operators = torch.ops.nuqcodec
_storage_cache: dict[int, QuantizedStorage] = {}
"""Keyed by `id(qdata)`. An entry is removed when that tensor is freed."""


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which torch's dense matmul is fastest on `device`: bfloat16 or float32.

    bfloat16 is at least twice as fast with hardware support, and several times slower without it.
    """
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32
    return torch.bfloat16 if _compat.has_avx512_bf16() else torch.float32


def _get_cached_storage(qdata: Tensor, descriptor: str) -> QuantizedStorage:
    """Wrap `qdata`, with a cache: compiled models pass the same tensors on every call, and wrapping them is slow."""
    if (cached := _storage_cache.get(key := id(qdata))) is None:
        weakref.finalize(qdata, _storage_cache.pop, key)
    elif descriptor == cached.descriptor and cached.qdata.data_ptr() == qdata.data_ptr():
        return cached
    _storage_cache[key] = storage = wrap_qdata(qdata.data, descriptor)
    return storage


def _run_linear(x: Tensor, bias: Tensor | None, qdata: Tensor, descriptor: str) -> Tensor:
    return _get_cached_storage(qdata, descriptor).compute_linear(x, bias)


def _make_fake_linear_output(x: Tensor, bias: Tensor | None, qdata: Tensor, descriptor: str) -> Tensor:
    shape = wrap_qdata(qdata, descriptor).shape
    _compat.check_symbolic_condition(
        x.shape[-1] == shape[1], lambda: f"x of shape {x.shape} does not match weights of shape {shape}"
    )
    return x.new_empty((*x.shape[:-1], shape[0]))


def _convert_for_dense_matmul(grad: Tensor) -> Tensor:
    is_slow = grad.is_cpu and grad.element_size() < 4 and grad.dtype != select_matmul_dtype(grad.device)
    return grad.float() if is_slow else grad


def _run_linear_backward(grad_output: Tensor, qdata: Tensor, descriptor: str) -> Tensor:
    """Compute `grad_output @ weights`. It is one operator, so that a compiler cannot retain the decoded weights."""
    n, k = (storage := _get_cached_storage(qdata, descriptor)).shape
    grad = _convert_for_dense_matmul(grad_output.reshape(math.prod(grad_output.shape[:-1]), n))
    grad_input = grad.new_zeros((len(grad), k), dtype=torch.promote_types(grad.dtype, torch.float32))
    chunk_rows = max(_BACKWARD_CHUNK_ELEMENTS[grad.device.type] // max(k, 1), 1)
    with torch.autocast(grad.device.type, enabled=False):
        for start in range(0, n, chunk_rows):
            rows = slice(start, start + chunk_rows)
            grad_input += grad[:, rows] @ storage.decode_rows(grad.dtype, rows)
    return grad_input.to(grad_output.dtype).view(*grad_output.shape[:-1], k)


def _make_fake_linear_backward_output(grad_output: Tensor, qdata: Tensor, descriptor: str) -> Tensor:
    k = wrap_qdata(qdata, descriptor).shape[1]
    return grad_output.new_empty((*grad_output.shape[:-1], k))


def _run_indexed_linear(x: Tensor, bias: Tensor | None, indices: Tensor, qdata: Tensor, descriptor: str) -> Tensor:
    return _get_cached_storage(qdata, descriptor).compute_indexed_linear(x, indices, bias)


def _make_fake_indexed_linear_output(
    x: Tensor, bias: Tensor | None, indices: Tensor, qdata: Tensor, descriptor: str
) -> Tensor:
    shape = wrap_qdata(qdata, descriptor).shape
    _compat.check_symbolic_condition(
        x.shape[-1] == shape[2], lambda: f"x of shape {x.shape} does not match weights of shape {shape}"
    )
    return x.new_empty((*indices.shape, shape[1]))


def _run_indexed_linear_backward(grad_output: Tensor, indices: Tensor, qdata: Tensor, descriptor: str) -> Tensor:
    """Compute `grad_output[t, j] @ weights[indices[t, j]]`. It decodes each selected expert once, a few at a time.

    On a GPU it waits for the device, to read the number of rows of each expert.
    """
    _, n, k = (storage := _get_cached_storage(qdata, descriptor)).shape
    sorted_indices, order = indices.flatten().sort(stable=True)
    experts, row_counts = torch.unique_consecutive(sorted_indices, return_counts=True)
    split_sizes = row_counts.tolist()
    grad = _convert_for_dense_matmul(grad_output.flatten(0, 1)[order])
    sorted_result = grad.new_empty((len(grad), k))
    operands = zip(grad.split(split_sizes), sorted_result.split(split_sizes), strict=True)
    chunk_size = max(_BACKWARD_CHUNK_ELEMENTS[grad.device.type] // max(n * k, 1), 1)
    with torch.autocast(grad.device.type, enabled=False):
        for chunk in experts.split(chunk_size):
            matrices = _decode_embedding_rows(storage, grad.dtype, chunk)
            for matrix, (expert_grad, out) in zip(matrices, operands, strict=False):
                torch.mm(expert_grad, matrix, out=out)
    result = torch.empty_like(sorted_result).index_copy_(0, order, sorted_result)
    return result.to(grad_output.dtype).view(*indices.shape, k)


def _make_fake_indexed_linear_backward_output(
    grad_output: Tensor, indices: Tensor, qdata: Tensor, descriptor: str
) -> Tensor:
    return grad_output.new_empty((*indices.shape, wrap_qdata(qdata, descriptor).shape[2]))


def _run_decode(rows: Tensor | None, dtype: torch.dtype, qdata: Tensor, descriptor: str) -> Tensor:
    return _decode_embedding_rows(_get_cached_storage(qdata, descriptor), dtype, rows)


def _decode_embedding_rows(storage: QuantizedStorage, dtype: torch.dtype, rows: Tensor | None) -> Tensor:
    if rows is not None:
        if rows.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"embedding indices must be int32 or int64, got {rows.dtype}")
        # An embedding rejects negative indices, whereas the codec counts them from the end.
        if rows.is_cuda:
            rows = rows.masked_fill(rows < 0, storage.shape[0])
        elif rows.numel() and (min_index := int(rows.min())) < 0:
            raise RowError(f"row {min_index} is out of range for {storage.shape[0]} rows")
    return storage.decode_rows(dtype, rows)


def _make_fake_decode_output(rows: Tensor | None, dtype: torch.dtype, qdata: Tensor, descriptor: str) -> Tensor:
    shape = wrap_qdata(qdata, descriptor).shape
    return qdata.new_empty(shape if rows is None else (*rows.shape, *shape[1:]), dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[-2])
    ctx.descriptor = inputs[-1]


def _differentiate_linear(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    needs_grad_input, needs_grad_bias = ctx.needs_input_grad[:2]
    weights = (*ctx.saved_tensors, ctx.descriptor)
    grad_input = _operators.linear_backward(grad_output, *weights) if needs_grad_input else None
    grad_bias = grad_output.reshape(-1, grad_output.shape[-1]).sum(0) if needs_grad_bias else None
    return grad_input, grad_bias, None, None


def _differentiate_linear_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return _operators.linear(grad_output, None, *ctx.saved_tensors, ctx.descriptor), None, None


def _setup_indexed_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, indices, qdata, ctx.descriptor = inputs
    ctx.save_for_backward(indices, qdata)
    ctx.operand_shapes = [None if operand is None else operand.shape for operand in operands]


def _differentiate_indexed_linear(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (indices, qdata), (x_shape, bias_shape) = ctx.saved_tensors, ctx.operand_shapes
    grad_input = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_input = _operators.indexed_linear_backward(grad_output, indices, qdata, ctx.descriptor)
        grad_input = grad_input.sum(1) if len(x_shape) == 2 else grad_input
    if ctx.needs_input_grad[1]:
        rows = grad_output.flatten(0, 1).to(torch.promote_types(grad_output.dtype, torch.float32))
        grad_bias = rows.new_zeros(bias_shape).index_add(0, indices.flatten(), rows)
    return grad_input, grad_bias, None, None, None


def _differentiate_indexed_linear_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return _operators.indexed_linear(grad_output, None, *ctx.saved_tensors, ctx.descriptor), None, None, None


def _define_operator(
    name: str,
    leading_arguments: str,
    kernel: Callable[..., Tensor],
    fake_kernel: Callable[..., Tensor],
    backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
    setup_context: Callable[..., None] = _setup_context,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    # `blocks` is `qdata` and `label` is `descriptor`. Programs saved by `torch.export` store these argument names.
    _library.define(f"{name}({leading_arguments}, Tensor blocks, str label) -> Tensor", tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nuqcodec::{name}", fake_kernel, lib=_library)
    if backward:
        torch.library.register_autograd(f"nuqcodec::{name}", backward, setup_context=setup_context, lib=_library)


_define_operator("linear", "Tensor x, Tensor? bias", _run_linear, _make_fake_linear_output, _differentiate_linear)
# This variant skips autograd's Python wrapper, which takes a third of the time of a small call.
_define_operator("linear_without_gradient", "Tensor x, Tensor? bias", _run_linear, _make_fake_linear_output)
_define_operator(
    "linear_backward",
    "Tensor gradient",
    _run_linear_backward,
    _make_fake_linear_backward_output,
    _differentiate_linear_backward,
)
_INDEXED_LINEAR = ("Tensor x, Tensor? bias, Tensor indices", _run_indexed_linear, _make_fake_indexed_linear_output)
_define_operator("indexed_linear", *_INDEXED_LINEAR, _differentiate_indexed_linear, _setup_indexed_context)
_define_operator("indexed_linear_without_gradient", *_INDEXED_LINEAR)
_define_operator(
    "indexed_linear_backward",
    "Tensor gradient, Tensor indices",
    _run_indexed_linear_backward,
    _make_fake_indexed_linear_backward_output,
    _differentiate_indexed_linear_backward,
    _setup_indexed_context,
    tags=(torch.Tag.cudagraph_unsafe,),
)
_define_operator("decode", "Tensor? rows, ScalarType dtype", _run_decode, _make_fake_decode_output)


def apply_autocast(x: Tensor) -> Tensor:
    """Convert `x` as autocast converts the input of a matmul. If autocast is disabled, return `x`."""
    if _compat.is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type) and x.dtype is not torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def dispatch_linear(x: Tensor, storage: QuantizedStorage, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weights.T + bias`, with support for autocast, autograd, `torch.func` and `torch.compile`.

    Eager inference bypasses torch's dispatcher, which takes as long as a small matmul.

    Args:
        x: Floating-point activations of shape `(..., K)`.
        storage: Weights of shape `(N, K)`, on the device of `x`.
        bias: A tensor of shape `(N,)`, or None.

    Returns:
        A tensor of shape `(..., N)`, with the dtype of `x` or that of autocast.
    """
    x = apply_autocast(x)
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    operator = _operators.linear
    if torch.compiler.is_compiling():
        operator = operator if needs_gradient or torch.compiler.is_exporting() else _operators.linear_without_gradient
    elif _compat.is_functorch_active() or _compat.is_forward_ad_active():
        # Both treat the derivative of a custom operator as zero.
        return functional.linear(x, dispatch_decode(storage, x.dtype), bias)
    elif not (needs_gradient or _compat.needs_dispatcher(x)):
        return storage.compute_linear(x, bias)
    return cast(Tensor, operator(x, bias, storage.qdata, storage.descriptor))


def dispatch_indexed_linear(
    x: Tensor, storage: QuantizedStorage, indices: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Compute `nuqcodec.indexed_linear`, with the same support and the same bypass as `dispatch_linear`.

    Args:
        x: Floating-point activations of shape `(tokens, K)` or `(tokens, top_k, K)`.
        storage: Weights of shape `(experts, N, K)`, on the device of `x`.
        indices: The experts of each token, int32 or int64 of shape `(tokens, top_k)`.
        bias: A tensor of shape `(experts, N)`, or None.

    Returns:
        A tensor of shape `(tokens, top_k, N)`, with the dtype of `x` or that of autocast.
    """
    x = apply_autocast(x)
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    operator = _operators.indexed_linear
    if torch.compiler.is_compiling():
        if not (needs_gradient or torch.compiler.is_exporting()):
            operator = _operators.indexed_linear_without_gradient
    elif _compat.is_functorch_active() or _compat.is_forward_ad_active():
        return _compute_masked_indexed_linear(x, dispatch_decode(storage, x.dtype), indices, bias)
    elif not (needs_gradient or _compat.needs_dispatcher(x)):
        return storage.compute_indexed_linear(x, indices, bias)
    return cast(Tensor, operator(x, bias, indices, storage.qdata, storage.descriptor))


def _compute_masked_indexed_linear(x: Tensor, weights: Tensor, indices: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply by every expert and select the results, since `vmap` does not allow data-dependent shapes."""
    x, result = x[:, None] if x.dim() == 2 else x, x.new_zeros((*indices.shape, weights.shape[1]))
    for expert, matrix in enumerate(weights):
        y = functional.linear(x, matrix, None if bias is None else bias[expert])
        result = torch.where(indices[..., None] == expert, y, result)
    return result


def dispatch_decode(storage: QuantizedStorage, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """Decode all weights, or look up rows as an embedding does, with support for `torch.func` and `torch.compile`.

    Args:
        storage: The weights.
        dtype: The dtype of the result.
        rows: int32 or int64 indices of any shape, or None for all rows.

    Returns:
        A tensor of shape `storage.shape`, or `(*rows.shape, *storage.shape[1:])`.

    Raises:
        TypeError: `rows` has another dtype.
        IndexError: An index is negative or too large, on the CPU. On a GPU its row is NaN instead.
    """
    is_traced = torch.compiler.is_compiling() or _compat.is_functorch_active()
    if not (rows is None or is_traced or _compat.needs_dispatcher(rows) or storage.qdata.is_meta):
        return _decode_embedding_rows(storage, dtype, rows)
    return cast(Tensor, _operators.decode(rows, dtype, storage.qdata, storage.descriptor))
