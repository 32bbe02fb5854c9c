"""Runs a matmul: converts its operands to what the kernels read, looks up its plan, and launches it."""

import functools
import math

from nuqcodec import PreparedTensor, QuantizedTensor
from nuqcodec.backend import FLOAT32, Array, DeviceArray, Precision
from nuqcodec_cuda import decoding
from nuqcodec_cuda.layout import WeightLayout, get_layout
from nuqcodec_cuda.matmul import launch_cache
from nuqcodec_cuda.matmul.activations import ActivationDescriptor
from nuqcodec_cuda.matmul.cublas_matmul import run_cublas_matmul
from nuqcodec_cuda.matmul.indexed_plan import IndexedMatmulPlan
from nuqcodec_cuda.matmul.plan import MatmulPlan
from nuqcodec_cuda.prepared import PACKED_ALIGNMENT, PreparedWeights, get_device_bytes, repack_weights
from nuqcodec_cuda.runtime import copies
from nuqcodec_cuda.runtime.streams import StreamContext

_get_plan = functools.lru_cache(maxsize=4096)(MatmulPlan)
_get_indexed_plan = functools.lru_cache(maxsize=4096)(IndexedMatmulPlan)


def clear_plan_caches() -> None:
    """Drop all cached plans and launches, so that later calls select their kernels again."""
    _get_plan.cache_clear()
    _get_indexed_plan.cache_clear()
    launch_cache.clear_cache()


def resolve_float_activations(ctx: StreamContext, x: Array) -> tuple[DeviceArray, ActivationDescriptor]:
    """Return `x` on the device with contiguous rows, copied only if necessary, and its descriptor."""
    values, row_stride = copies.make_rows_contiguous(ctx, x)
    return values, ActivationDescriptor(x.shape, values.dtype, row_stride, math.gcd(values.pointer, 16))


def _resolve_quantized_activations(
    ctx: StreamContext, x: QuantizedTensor, x_data: Array, dequantize: bool
) -> tuple[DeviceArray, ActivationDescriptor]:
    packed = get_device_bytes(ctx, x_data)
    if not dequantize:
        return packed, ActivationDescriptor(x.shape, x.format, x.shape[-1], PACKED_ALIGNMENT)
    values = copies.allocate_scratch(ctx, x.shape, FLOAT32)
    decoding.decode_packed(ctx, packed, x.format, x.shape, 1, None, values)
    return resolve_float_activations(ctx, values)


def _resolve_repacked_weights(
    ctx: StreamContext, layout: WeightLayout, weight_data: PreparedWeights | Array
) -> PreparedWeights | DeviceArray:
    """Return `weight_data` if it is in the prepared layout, and otherwise a repacked copy in scratch memory."""
    if isinstance(weight_data, PreparedWeights) and weight_data.is_repacked:
        return weight_data
    repacked = copies.allocate_scratch(ctx, (layout.nbytes,))
    repack_weights(ctx, layout, get_device_bytes(ctx, weight_data), repacked.pointer)
    return repacked


def run_matmul(
    ctx: StreamContext,
    x: Array | QuantizedTensor,
    x_data: Array,
    weights: QuantizedTensor | PreparedTensor,
    weight_data: PreparedWeights | Array,
    bias: DeviceArray | None,
    precision: Precision,
    out: DeviceArray,
) -> MatmulPlan | None:
    """Enqueue `out = x @ weights.T + bias`.

    Args:
        ctx: The entered stream context.
        x: Float, Q8_1 or Q8_K activations of shape (..., M, K).
        x_data: The packed bytes of `x`, if it is quantized.
        weights: Weights of shape (..., N, K).
        weight_data: Their prepared or packed data.
        bias: Contiguous floats of shape (N,), or None.
        precision: How much the kernel may round its operands.
        out: A non-empty, contiguous float array of shape (..., M, N).

    Returns:
        The plan, for caching, if the call needed no cuBLAS, no repacking and no copy of `x`. Otherwise None.

    Raises:
        ValueError: `out` overlaps `x` or `bias`, or a shape exceeds the kernels' limits.
    """
    if not x.shape[-1]:
        copies.convert_rows(ctx, bias, 0, out) if bias else copies.fill_bytes(ctx, out)
        return None
    if isinstance(x, QuantizedTensor):
        device_x, x_descriptor = _resolve_quantized_activations(
            ctx, x, x_data, dequantize=not weights.format.has_int8_levels
        )
    else:
        device_x, x_descriptor = resolve_float_activations(ctx, x)
    layout = get_layout(weights.format, weights.shape)
    bias_dtype, bias_pointer = (bias.dtype, bias.pointer) if bias else (FLOAT32, 0)
    is_out_pair_aligned = not out.pointer % (2 * out.dtype.itemsize)
    plan = _get_plan(
        ctx.device, layout, weights.shape, x_descriptor, bias_dtype, out.dtype, is_out_pair_aligned, precision
    )
    plan.extents.check_aliasing(device_x.pointer, bias_pointer, out.pointer)

    repacked = _resolve_repacked_weights(ctx, layout, weight_data)
    if plan.uses_cublas:
        run_cublas_matmul(
            ctx,
            device_x,
            x_descriptor.row_stride,
            repacked.pointer,
            layout,
            weights.scale,
            bias,
            out,
            precision == "exact",
        )
        return None
    is_prepared = repacked is weight_data
    plan.launch_kernels(ctx, device_x.pointer, repacked.pointer, is_prepared, weights.scale, bias_pointer, out.pointer)
    return plan if is_prepared and device_x is x else None


def run_indexed_matmul(
    ctx: StreamContext,
    x: Array,
    weights: QuantizedTensor | PreparedTensor,
    weight_data: PreparedWeights | Array,
    indices: DeviceArray,
    bias: DeviceArray | None,
    precision: Precision,
    out: DeviceArray,
) -> IndexedMatmulPlan | None:
    """Enqueue `out[t, j] = x[t, j] @ weights[e].T + bias[e]`, where `e = indices[t, j]`.

    Args:
        ctx: The entered stream context.
        x: Float activations of shape (tokens, top_k, K), (tokens, 1, K) or (tokens, K).
        weights: Weights of shape (experts, N, K).
        weight_data: Their prepared or packed data.
        indices: Contiguous int32 or int64 of shape (tokens, top_k).
        bias: Contiguous floats of shape (experts, N), or None.
        precision: How much the kernel may round its operands.
        out: A non-empty, contiguous float array of shape (tokens, top_k, N).

    Returns:
        The plan, for caching, if the call needed no repacking and no copy of `x`. Otherwise None.

    Raises:
        ValueError: `out` overlaps `x`, `indices` or `bias`, or a shape exceeds the kernels' limits.
    """
    device_x, x_descriptor = resolve_float_activations(ctx, x)
    layout = get_layout(weights.format, weights.shape)
    bias_dtype, bias_pointer = (bias.dtype, bias.pointer) if bias else (FLOAT32, 0)
    plan = _get_indexed_plan(
        ctx.device,
        layout,
        x_descriptor,
        indices.size,
        indices.dtype,
        bias_dtype,
        out.dtype,
        not out.pointer % (2 * out.dtype.itemsize),
        precision,
    )
    plan.extents.check_aliasing(device_x.pointer, bias_pointer, out.pointer, indices.pointer)
    repacked = _resolve_repacked_weights(ctx, layout, weight_data)
    is_prepared = repacked is weight_data
    plan.launch_kernels(
        ctx, device_x.pointer, repacked.pointer, is_prepared, weights.scale, bias_pointer, out.pointer, indices.pointer
    )
    return plan if is_prepared and device_x is x else None
