"""A fast path for matmuls on torch tensors whose metadata matches that of an earlier, validated and planned call.

A model repeats the same few calls, and converting and validating their arguments takes longer than their kernels.
"""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nuqcodec import PreparedTensor
from nuqcodec.backend import DeviceArray, get_torch_stream
from nuqcodec_cuda.runtime.driver import get_current_context
from nuqcodec_cuda.runtime.result_array import allocate_result
from nuqcodec_cuda.runtime.streams import DeviceState

if TYPE_CHECKING:
    from nuqcodec_cuda.matmul.indexed_plan import IndexedMatmulPlan
    from nuqcodec_cuda.matmul.plan import MatmulPlan

_MAX_ENTRIES = 4096


class _CachedLaunch(NamedTuple):
    plan: "MatmulPlan | IndexedMatmulPlan"
    device_state: DeviceState
    out_shape: tuple[int, ...]
    out_dtype: np.dtype[Any]


_cached_launches: dict[tuple[Any, ...], _CachedLaunch] = {}
clear_cache = _cached_launches.clear


def _make_key_and_pointers(
    torch: Any, weights: PreparedTensor, precision: str, *tensors: Any
) -> tuple[tuple[Any, ...], list[int]] | None:
    """Return everything that validation and planning depend on, and the tensors' addresses.

    Returns None unless each of `tensors` is a torch CUDA tensor or None.
    """
    prepared, pointers = weights.data, []
    key = [weights.format, weights.shape, prepared.format, prepared.shape, prepared.device_index, precision]
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            pointers.append(0)
        elif isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            pointers.append(pointer := tensor.data_ptr())
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.is_neg(), pointer % 16)
        else:
            return None
    return tuple(key), pointers


def cache_plan(
    plan: "MatmulPlan | IndexedMatmulPlan",
    device_state: DeviceState,
    weights: PreparedTensor,
    precision: str,
    output: DeviceArray,
    *arrays: Any,
) -> None:
    """Cache the plan of a successful call, if each of `arrays` is a view of a torch tensor or is None.

    `arrays` are `x`, `bias` and the caller's `out` and then, for `indexed_linear`, its `indices`.
    """
    torch, tensors = sys.modules.get("torch"), [getattr(array, "owner", array) for array in arrays]
    if torch and (key_and_pointers := _make_key_and_pointers(torch, weights, precision, *tensors)):
        if len(_cached_launches) >= _MAX_ENTRIES:
            clear_cache()
        _cached_launches[key_and_pointers[0]] = _CachedLaunch(plan, device_state, output.shape, output.dtype)


def try_cached_launch(
    x: Any, weights: PreparedTensor, bias: Any, precision: str, out: Any, stream: int | None, *indices: Any
) -> Any:
    """Run `linear` or, with `indices`, `indexed_linear` from the cache, given the caller's unvalidated arguments.

    Returns:
        `out` or a new device array, or None on a cache miss, in which case nothing was launched.

    Raises:
        ValueError: `out` overlaps an input.
    """
    torch = sys.modules.get("torch")
    if not (
        torch
        and (key_and_pointers := _make_key_and_pointers(torch, weights, precision, x, bias, out, *indices))
        and (cached_launch := _cached_launches.get(key_and_pointers[0]))
    ):
        return None
    plan, device_state, out_shape, out_dtype = cached_launch
    (x_pointer, bias_pointer, out_pointer, *indices_pointer), prepared = key_and_pointers[1], weights.data
    handle = get_torch_stream(torch, prepared.device_index) if stream is None else stream
    if (ctx := device_state.stream_contexts.get(handle)) is None:
        if type(handle) is not int:  # a stream of another device type, which validation rejects
            return None
        ctx = device_state.get_stream_context(handle)
    # torch has nearly always made the CUDA context current, so this path omits the push and pop of `with ctx`.
    if get_current_context() != ctx.context_handle:
        return None
    ctx.fork_from_caller()
    try:
        if out is None:
            out = allocate_result(ctx, out_shape, out_dtype)
            out_pointer = out.gpudata
        else:
            plan.extents.check_aliasing(x_pointer, bias_pointer, out_pointer, *indices_pointer)
        plan.launch_kernels(
            ctx, x_pointer, prepared.pointer, True, weights.scale, bias_pointer, out_pointer, *indices_pointer
        )
    finally:
        ctx.join_to_caller()
    return out
