"""The public operations. Each validates its arguments, selects a backend and calls it.

Shapes are written in matmul terms: weights are (..., N, K), activations (..., M, K) and results (..., M, N), where
`...` stands for batch dimensions.

Each operation collects the `devices` of its device arrays and its stream, from which `resolve_backend` selects the
default backend and detects conflicts. The tuple stays empty for host arrays, which every backend accepts.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nuqcodec import validation
from nuqcodec.backend import Effort, Precision
from nuqcodec.backend.registry import load_backend, resolve_backend, resolve_backend_name
from nuqcodec.core.arrays import Array, copy_to_host, get_float_view
from nuqcodec.core.broadcasting import compute_matmul_shape
from nuqcodec.core.cuda_interop import get_stream_handle
from nuqcodec.core.device_arrays import Blank, DeviceArray
from nuqcodec.core.devices import CPU, Device, Stream, get_stream_device
from nuqcodec.core.dtypes import FLOAT32
from nuqcodec.core.formats import make_shape_error, parse_format
from nuqcodec.core.tensors import PreparedTensor, QuantizedTensor, UnsupportedTensor


def encode(
    weights: Any,
    format: str,
    importance: Any = None,
    effort: Effort = "default",
    backend: str | None = None,
    *,
    hessian: Any = None,
    scale: float | None = None,
    device: int | None = None,
    stream: Any = None,
) -> QuantizedTensor:
    """Quantize float weights to a packed format.

    Args:
        weights: float16, bfloat16, float32 or float64 of shape (..., N, K) or (K,), with any strides: a NumPy array,
            or a host or device array of another library. In ggml's formats, K must be a multiple of the block size.
        format: A name from `formats()`, in upper or lower case.
        importance: The non-negative weight of each column's squared error, as in llama.cpp's imatrix. Its shape is
            (K,), or (..., K) for one vector per matrix.
        effort: "fast", "default" or "best". A higher effort takes longer and gives a lower error.
        backend: A name from `backends()`. The default is the device type of `weights` or `stream`, such as "cuda",
            and otherwise "cpu".
        hessian: Enables GPTQ, in which later columns compensate for the quantization error of earlier ones. It is a
            `Hessian`, or `x.T @ x` for the layer's inputs x, of shape (K, K), or (..., K, K) for one per matrix.
            It cannot be combined with `importance`, Q8_1 or Q8_K.
        scale: The tensor scale of NUQ or SFP, a power of two. By default it is computed from the maximum magnitude.
            Pass it to encode one tensor in several chunks.
        device: The index, within the backend, of the device to run on. The default is the device of `weights` or,
            for host memory, the backend's current device.
        stream: The stream to run on: a CUDA stream object or integer handle, or a stream object of `backend`.

    Returns:
        A tensor of shape `weights.shape`. Its bytes are on the device of `weights`, or in host memory if `weights` is.

    Raises:
        EncodeError: A weight is NaN, infinite or too large for `format`.
        BackendError: The backend is unavailable, or does not support the format, GPTQ or device memory.
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument has an invalid shape or value, or `device` is out of range or differs from the device of
            `weights`.
    """
    format = parse_format(format)
    raw_stream = None if stream is None else get_stream_handle(stream)
    weights = get_float_view(weights, "weights", raw_stream)
    if not format.supports_shape(weights.shape):
        raise make_shape_error(format, weights.shape)
    if effort not in validation.EFFORTS:
        raise validation.make_effort_error(effort)
    if importance is not None:
        importance = validation.validate_importance(copy_to_host(importance, "importance", raw_stream), weights.shape)
    if scale is not None:
        scale = validation.validate_scale(scale, format)
    if device is not None:
        device = validation.validate_device_index(device)
    devices: tuple[Device, ...] = (weights.location,) if type(weights) is DeviceArray else ()
    if stream is not None:
        devices += (get_stream_device(raw_stream),)
    encoder = resolve_backend(backend, "encode", format, devices, device)
    if hessian is not None:
        if importance is not None:
            raise ValueError("pass importance or hessian, not both: the diagonal of hessian is the importance")
        if format.for_activations:
            raise ValueError(f"hessian must be None for {format}, which is a format for activations")
        gptq_encoder = resolve_backend(backend, "feedback", format, devices, device)
        hessians = validation.validate_hessians(hessian, weights.shape)
        if weights.size:
            return gptq_encoder.encode_with_feedback(weights, format, hessians, effort, scale, raw_stream)
    return encoder.encode(weights, format, importance, effort, scale, raw_stream)


def decode(
    tensor: QuantizedTensor | PreparedTensor,
    dtype: DTypeLike | None = None,
    rows: Any = None,
    out: Any = None,
    backend: str | None = None,
    *,
    stream: Any = None,
) -> Any:
    """Dequantize packed weights to floats.

    Args:
        tensor: The packed weights, prepared or not.
        dtype: float32, float16 or bfloat16. The default is `out.dtype`, or float32 without `out`. The 16-bit dtypes
            get the float32 value rounded to nearest.
        rows: A slice, an integer array of any shape or a boolean mask, which indexes the first axis as in NumPy. The
            result equals `decode(tensor)[rows]`, but only those rows are decoded. Indices on a GPU must be int32 or
            int64.
        out: A writable, aligned, C-contiguous host or device array with the shape of the result. It must not overlap
            the packed data.
        backend: A name from `backends()`. The default is the backend that prepared `tensor`, if any; then the device
            type of a device array or of `stream`, such as "cuda"; and otherwise "cpu".
        stream: The stream to run on: a CUDA stream object or integer handle, or a stream object of `backend`.

    Returns:
        `out`, if it is given. Otherwise a new array of the backend (a PyCUDA `GPUArray` for "cuda") if `tensor` or
        `rows` is on a device, and a new NumPy array if not. Its shape is `tensor.shape`, with the first dimension
        replaced by the shape that `rows` selects.

    Raises:
        RowError: A host index in `rows` is out of bounds, or a mask has the wrong shape.
        FileFormatError: `tensor` is an `UnsupportedTensor`.
        BackendError: The backend is unavailable, or does not support the format or device memory.
        TypeError: An argument has the wrong type or dtype.
        ValueError: `out` has the wrong shape or layout or overlaps the packed data, or the arguments are on different
            devices.
    """
    devices: tuple[Device, ...] = ()
    if isinstance(tensor, PreparedTensor):
        owner, runs_on_owner = load_backend(tensor.backend), backend in (None, tensor.backend)
        if runs_on_owner and owner.memory != "host":
            devices = (tensor.device,)
        if devices or (runs_on_owner and hasattr(owner, "adopt")):  # these backends decode their prepared layout
            backend = tensor.backend
        else:
            tensor = unprepare(tensor)
    elif isinstance(tensor, QuantizedTensor):
        if tensor.on_device:
            devices = (tensor.device,)
    elif isinstance(tensor, UnsupportedTensor):
        raise tensor.make_decode_error()
    else:
        raise TypeError(f"tensor must be a QuantizedTensor or a PreparedTensor, got {type(tensor).__name__}")
    raw_stream, shape = None if stream is None else get_stream_handle(stream), tensor.shape
    if rows is not None:
        rows, index_shape = validation.validate_rows(rows, shape[0], raw_stream)
        shape = index_shape + shape[1:]
        if type(rows) is DeviceArray:
            devices += (rows.location,)
    target: Array | Blank
    if out is not None:
        target = validation.validate_out(out, dtype, shape, raw_stream)
        if type(target) is DeviceArray:
            devices += (target.location,)
    elif devices:
        target = Blank(shape, validation.validate_output_dtype(dtype))
    else:
        out = target = np.empty(shape, validation.validate_output_dtype(dtype))
    if stream is not None:
        devices += (get_stream_device(raw_stream),)
    result = resolve_backend(backend, "decode", tensor.format, devices).decode(tensor, rows, target, raw_stream)
    return result if out is None else out


def to_host(tensor: QuantizedTensor) -> QuantizedTensor:
    """Return a tensor with its bytes in host memory.

    Args:
        tensor: A tensor in host or device memory.

    Returns:
        A copy if `tensor` is in device memory, and otherwise `tensor` itself.

    Raises:
        TypeError: `tensor` is not a `QuantizedTensor`.
        BackendError: The backend that is named after `tensor.device.type` is unavailable.
    """
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"tensor must be a QuantizedTensor, got {type(tensor).__name__}")
    if not tensor.on_device:
        return tensor
    return QuantizedTensor(copy_to_host(tensor.data, "packed data"), tensor.format, tensor.shape, tensor.scale)


def _make_weights_error(weights: object) -> TypeError | ValueError:
    """Return the error for a `weights` argument that is not a packed matrix or a batch of them."""
    if isinstance(weights, UnsupportedTensor):
        return weights.make_decode_error()
    if isinstance(weights, QuantizedTensor):
        return ValueError(f"weights must have at least two dimensions, got shape {weights.shape}")
    return TypeError(f"weights must be a QuantizedTensor or a PreparedTensor, got {type(weights).__name__}")


def prepare(
    weights: QuantizedTensor | PreparedTensor,
    backend: str | None = None,
    *,
    device: int | None = None,
    stream: Any = None,
) -> PreparedTensor:
    """Copy packed weights, without loss, into a backend's memory and its fastest layout for `linear`.

    Args:
        weights: Packed weights of shape (..., N, K). Weights that another backend prepared are converted.
        backend: A name from `backends()`. The default is the backend that prepared `weights`, if any; then the device
            type of `weights` or `stream`, such as "cuda"; and otherwise "cpu".
        device: The index, within the backend, of the device to copy to. The default is the device of `weights` or,
            for host memory, the backend's current device.
        stream: The stream to run on: a CUDA stream object or integer handle, or a stream object of `backend`.

    Returns:
        The prepared copy, or `weights` itself if it is already prepared for that backend.

    Raises:
        FileFormatError: `weights` is an `UnsupportedTensor`.
        BackendError: The backend is unavailable, cannot multiply by the format, or does not accept `stream` or
            `device`.
        TypeError: `weights` is not a packed tensor, `device` is not an integer, or `stream` is not a stream.
        ValueError: `weights` has fewer than two dimensions, or `device` is out of range or differs from the device of
            `weights`. To change the device, pass the result of `to_host` or `unprepare`.
    """
    device = validation.validate_device_index(device)
    if isinstance(weights, PreparedTensor):
        if backend in (None, weights.backend):
            if device is not None:  # validates `device` against the device of `weights`
                devices = () if weights.device == CPU else (weights.device,)
                resolve_backend(weights.backend, "linear", weights.format, devices, device)
            return weights
        weights = unprepare(weights)
    if not isinstance(weights, QuantizedTensor) or len(weights.shape) < 2:
        raise _make_weights_error(weights)
    raw_stream = None if stream is None else get_stream_handle(stream)
    data_devices = (weights.device,) if weights.on_device else ()
    stream_devices = () if stream is None else (get_stream_device(raw_stream),)
    name = resolve_backend_name(backend, data_devices + stream_devices)
    if load_backend(name).memory != weights.device.type:
        weights, data_devices = to_host(weights), ()
    implementation = resolve_backend(name, "linear", weights.format, data_devices + stream_devices, device)
    data = implementation.prepare(weights, raw_stream)
    return PreparedTensor(data, weights.format, weights.shape, weights.scale, name)


def unprepare(prepared: PreparedTensor) -> QuantizedTensor:
    """Restore the portable layout of prepared weights.

    Args:
        prepared: A result of `prepare`.

    Returns:
        A tensor in host memory, with exactly the bytes that were passed to `prepare`.

    Raises:
        BackendError: The backend that prepared the weights is unavailable.
        TypeError: `prepared` is not a `PreparedTensor`.
    """
    if not isinstance(prepared, PreparedTensor):
        raise TypeError(f"prepared must be a PreparedTensor, got {type(prepared).__name__}")
    data = resolve_backend(prepared.backend, "linear", prepared.format).unprepare(prepared)
    return QuantizedTensor(data, prepared.format, prepared.shape, prepared.scale)


def _make_backend_error(weights: PreparedTensor, backend: str) -> ValueError:
    return ValueError(f"weights was prepared for the backend {weights.backend!r}, but backend is {backend!r}")


def _resolve_matmul_output(
    out: Any, shape: tuple[int, ...], x_dtype: np.dtype[Any], x_device: Device | None, stream: Stream
) -> tuple[Any, Array | Blank, tuple[Device, ...]]:
    """Validate or allocate the result of a matmul. `x_device` is None if `x` is in host memory.

    Returns:
        The array to return to the caller, or None if the backend allocates it; the backend's `out` argument; and the
        devices of `out`, `x` and `stream`.
    """
    target: Array | Blank
    devices: tuple[Device, ...] = ()
    if out is not None:
        target = validation.validate_out(out, None, shape, stream)
        if type(target) is DeviceArray:
            devices = (target.location,)
    elif x_device is not None:
        target = Blank(shape, x_dtype if x_dtype.itemsize == 2 else FLOAT32)
    else:
        out = target = np.empty(shape, x_dtype.type if x_dtype.itemsize == 2 else np.float32)
    if x_device is not None:
        devices += (x_device,)
    if stream is not None:
        devices += (get_stream_device(stream),)
    return out, target, devices


def linear(
    x: Any,
    weights: QuantizedTensor | PreparedTensor,
    bias: Any = None,
    precision: Precision = "fast",
    out: Any = None,
    backend: str | None = None,
    *,
    stream: Any = None,
) -> Any:
    """Compute `x @ decode(weights).T + bias` directly from the packed weights.

    Batch dimensions broadcast as in `numpy.matmul`. In addition, a batch dimension of `x` may be a multiple r of the
    weights', in which case index i of `x` is multiplied by weight matrix `i // r`.

    Args:
        x: Activations of shape (..., M, K) or (K,): a host or device array of float16, bfloat16, float32 or float64
            with any strides, or a `QuantizedTensor` in Q8_1 or Q8_K, whose codes are used unchanged.
        weights: Packed weights of shape (..., N, K). Prepared weights are faster.
        bias: Floats of shape (N,).
        precision: "fast" may round `x` to 8 bits, and "fine" to about 16 bits. "exact" rounds no operand, and
            accumulates in float32.
        out: A writable, aligned, C-contiguous host or device array of float32, float16 or bfloat16, with the shape
            of the result. It must not overlap the inputs.
        backend: A name from `backends()`. Prepared weights require the backend that prepared them. For other
            weights, the default is the device type of a device array or of `stream`, such as "cuda", and otherwise
            "cpu".
        stream: The stream to run on: a CUDA stream object or integer handle, or a stream object of `backend`.

    Returns:
        The result, of shape (..., M, N), or (..., N) if `x` is 1-D. It is `out`, if that is given. Otherwise it is a
        new array of the backend (a PyCUDA `GPUArray` for "cuda") if `x` is on a device, and a new NumPy array if not.
        A new array has the dtype of `x` if that is float16 or bfloat16, and is otherwise float32.

    Raises:
        FileFormatError: `weights` is an `UnsupportedTensor`.
        BackendError: The backend is unavailable, or does not support the format or device memory.
        TypeError: An argument has the wrong type, dtype or format.
        ValueError: The shapes do not match, `precision` is unknown, `out` has the wrong layout or overlaps an input,
            `weights` was prepared for another backend, or the arguments are on different devices.
    """
    raw_stream = None if stream is None else get_stream_handle(stream)
    devices: tuple[Device, ...] = ()
    if isinstance(weights, PreparedTensor):
        if backend is not None and backend != weights.backend:
            raise _make_backend_error(weights, backend)
        # A backend can skip validation for a call that repeats an earlier one. See LinearBackend.prepare.
        backend, fast_path = weights.backend, getattr(weights.data, "linear_again", None)
        if fast_path and (result := fast_path(x, weights, bias, precision, out, raw_stream)) is not None:
            return result
    elif not isinstance(weights, QuantizedTensor) or len(weights.shape) < 2:
        raise _make_weights_error(weights)
    elif weights.on_device:
        devices = (weights.device,)
    if not isinstance(x, QuantizedTensor):
        x = get_float_view(x, "x", raw_stream)
        x_device, dtype = x.location if type(x) is DeviceArray else None, x.dtype
    elif x.format.for_activations:
        x_device, dtype = x.device if x.on_device else None, FLOAT32
    else:
        raise TypeError(f"a quantized x must have the format Q8_1 or Q8_K, got {x.format}")
    x_shape, weights_shape = x.shape, weights.shape
    if not x_shape or x_shape[-1] != weights_shape[-1]:
        raise ValueError(f"x of shape {x_shape} does not match weights of shape {weights_shape} in its last dimension")
    if precision not in validation.PRECISIONS:
        raise validation.make_precision_error(precision)
    if len(weights_shape) == 2:
        shape = (*x_shape[:-1], weights_shape[0])
    else:
        shape = compute_matmul_shape(x_shape, weights_shape)
    if bias is not None:
        bias = validation.validate_bias(bias, weights_shape[-2:-1], raw_stream)
        if type(bias) is DeviceArray:
            devices += (bias.location,)
    out, target, more_devices = _resolve_matmul_output(out, shape, dtype, x_device, raw_stream)
    implementation = resolve_backend(backend, "linear", weights.format, devices + more_devices)
    result = implementation.linear(x, weights, bias, precision, target, raw_stream)
    return result if out is None else out


def indexed_linear(
    x: Any,
    weights: QuantizedTensor | PreparedTensor,
    indices: Any,
    bias: Any = None,
    precision: Precision = "fast",
    out: Any = None,
    backend: str | None = None,
    *,
    stream: Any = None,
) -> Any:
    """Multiply each token by the experts that it is routed to, directly from their packed weights.

    This is ggml's `mul_mat_id`: `y[t, j] = x[t, j] @ decode(weights)[e].T + bias[e]`, where `e = indices[t, j]`. With
    all arguments on a GPU it never waits for the device, and a captured CUDA graph is valid for any later `indices`.

    Args:
        x: A host or device array of float16, bfloat16, float32 or float64 with any strides. Its shape is (tokens, K)
            or (tokens, 1, K) if all experts of a token read the same row, and otherwise (tokens, top_k, K).
        weights: Packed weights of shape (experts, N, K). Prepared weights are faster.
        indices: Integers in `range(experts)`, of shape (tokens, top_k). They may repeat. On a GPU they must be int32 or
            int64, and one that is out of range gives a row of NaN.
        bias: Floats of shape (experts, N).
        precision: As in `linear`.
        out: A writable, aligned, C-contiguous host or device array of float32, float16 or bfloat16, with the shape
            of the result. It must not overlap the inputs.
        backend: As in `linear`.
        stream: The stream to run on: a CUDA stream object or integer handle, or a stream object of `backend`.

    Returns:
        The result, of shape (tokens, top_k, N). Its memory and dtype are as in `linear`.

    Raises:
        RowError: An index in host memory is negative or too large.
        FileFormatError: `weights` is an `UnsupportedTensor`.
        BackendError: The backend is unavailable, or does not support the operation, the format or device memory.
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes do not match, `precision` is unknown, `out` has the wrong layout or overlaps an input,
            `weights` was prepared for another backend, or the arguments are on different devices.
    """
    raw_stream = None if stream is None else get_stream_handle(stream)
    devices: tuple[Device, ...] = ()
    if isinstance(weights, PreparedTensor):
        if backend is not None and backend != weights.backend:
            raise _make_backend_error(weights, backend)
        backend, fast_path = weights.backend, getattr(weights.data, "indexed_linear_again", None)
        if fast_path and (result := fast_path(x, weights, bias, precision, out, raw_stream, indices)) is not None:
            return result
    elif not isinstance(weights, QuantizedTensor):
        raise _make_weights_error(weights)
    elif weights.on_device:
        devices = (weights.device,)
    if len(weights.shape) != 3:
        raise ValueError(f"weights must have shape (experts, N, K), got {weights.shape}")
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"x must be an array of floats, got a QuantizedTensor in {x.format}")
    expert_count, n, k = weights.shape
    x = get_float_view(x, "x", raw_stream)
    indices = validation.validate_expert_indices(indices, expert_count, raw_stream)
    token_count, top_k = indices.shape
    if x.shape not in ((token_count, k), (token_count, top_k, k), (token_count, 1, k)):
        raise ValueError(
            f"x must have shape {(token_count, k)} or {(token_count, top_k, k)} for indices of shape {indices.shape} "
            f"and weights of shape {weights.shape}, got {x.shape}"
        )
    if precision not in validation.PRECISIONS:
        raise validation.make_precision_error(precision)
    if bias is not None:
        bias = validation.validate_bias(bias, (expert_count, n), raw_stream)
        if type(bias) is DeviceArray:
            devices += (bias.location,)
    if type(indices) is DeviceArray:
        devices += (indices.location,)
    x_device = x.location if type(x) is DeviceArray else None
    out, target, more_devices = _resolve_matmul_output(out, (token_count, top_k, n), x.dtype, x_device, raw_stream)
    implementation = resolve_backend(backend, "indexed_linear", weights.format, devices + more_devices)
    result = implementation.indexed_linear(x, weights, indices, bias, precision, target, raw_stream)
    return result if out is None else out
