"""The backend protocol's operations. Each selects a stream, copies host arguments to the GPU, and launches kernels."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pycuda import driver as pycuda

from nuqcodec import BackendError, Format, Hessian, PreparedTensor, QuantizedTensor
from nuqcodec.backend import Array, Blank, DeviceArray, Effort, Operation, Precision, Rows
from nuqcodec.backend.gptq import get_initial_options
from nuqcodec_cuda import decoding, encoding, gptq
from nuqcodec_cuda.matmul import activations, dispatch, launch_cache
from nuqcodec_cuda.prepared import (
    PreparedWeights,
    adopt_weights,
    get_device_bytes,
    get_packed_data,
    prepare_weights,
    unprepare_weights,
)
from nuqcodec_cuda.runtime import copies, cublas, streams
from nuqcodec_cuda.runtime.extents import check_no_overlap
from nuqcodec_cuda.runtime.result_array import ResultArray, allocate_result_with_view
from nuqcodec_cuda.runtime.streams import StreamContext, select_stream_context


def _resolve_output(ctx: StreamContext, out: Array | Blank) -> tuple[ResultArray | None, DeviceArray]:
    """Return the new array to give the caller, if any, and the device array that kernels write."""
    if type(out) is DeviceArray:
        return None, out
    if isinstance(out, Blank):
        return allocate_result_with_view(ctx, *out)
    return None, copies.allocate_scratch(ctx, out.shape, out.dtype)


def _resolve_weights(
    tensor: QuantizedTensor | PreparedTensor, stream: int | None
) -> tuple[PreparedWeights | Array, int | None]:
    """Return a tensor's data and, if it is prepared, the index of its device."""
    if isinstance(tensor, PreparedTensor):
        if (tensor.format, tensor.shape) != (tensor.data.format, tensor.data.shape):
            raise ValueError(f"the data of {tensor} was prepared as {tensor.data.format} {tensor.data.shape}")
        return tensor.data, tensor.data.device_index
    return get_packed_data(tensor, stream), None


def _encode_tensor(
    device_index: int | None,
    values: Array,
    format: Format,
    stream: int | None,
    importance: NDArray[np.float32] | None,
    effort: Effort,
    scale: float | None,
    gptq_arguments: tuple[list[Hessian], Effort] | None = None,
) -> QuantizedTensor:
    with select_stream_context(stream, device_index, values) as ctx:
        ctx.check_not_capturing("encode, which synchronizes the stream,")
        result, packed = allocate_result_with_view(ctx, (format.packed_size(values.size),), copies.UINT8)
        source = copies.make_contiguous(ctx, values, 16)
        scale = encoding.encode_weights(ctx, source, format, importance, effort, scale, packed)
        if gptq_arguments:
            gptq.apply_gptq(ctx, source, format, *gptq_arguments, scale, packed)
    return QuantizedTensor.create_unchecked(
        result if isinstance(values, DeviceArray) else result.get(), format, values.shape, scale
    )


class CudaBackend:
    """Implements all protocols of `nuqcodec.backend`, which specifies the arguments and results of their methods.

    Every `stream` is a CUDA stream handle, or None for the one that `select_stream_context` selects. Work is
    asynchronous unless a method says otherwise or has an argument in host memory. Methods raise `MemoryError` if the
    GPU is out of memory, and `ValueError` if arguments are on different GPUs or if they would have to synchronize
    during CUDA graph capture.
    """

    protocol_version = 1
    memory = "cuda"

    def __init__(self, device_index: int | None = None) -> None:
        """`device_index` is the GPU for `encode` and `prepare`. None means that of the data, or the current one."""
        self._device_index = device_index
        streams.get_device_state(device_index)  # raises now if the device is unsupported

    def count_devices(self) -> int:
        """Return the number of GPUs that the process can use."""
        return int(pycuda.Device.count())

    def select_device(self, index: int) -> Self:
        """Return a backend that encodes and prepares on the GPU with ordinal `index`."""
        return type(self)(index)

    def describe(self) -> str:
        """Return the name and architecture of the selected device, or else the current one."""
        device = streams.get_device_state(self._device_index).device
        suffix = (
            f", using the code paths of sm_{device.target_arch}" if device.target_arch != device.architecture else ""
        )
        return f"{device.name}, sm_{device.architecture}{suffix}"

    def supports(self, operation: Operation, format: Format) -> bool:
        """Return True for all operations and formats, except GPTQ ("feedback") in the activation formats."""
        if operation == "feedback":
            return not format.for_activations
        return operation in ("encode", "decode", "linear", "indexed_linear")

    def download(self, array: DeviceArray, stream: int | None) -> NDArray[Any]:
        """Return a C-contiguous host copy of `array`, with its shape and dtype. Synchronizes the stream."""
        with select_stream_context(stream, None, array) as ctx:
            source = copies.make_contiguous(ctx, array)
            return copies.copy_device_to_host(ctx, np.empty(array.shape, array.dtype), source.pointer)

    def encode(
        self,
        values: Array,
        format: Format,
        importance: NDArray[np.float32] | None,
        effort: Effort,
        scale: float | None,
        stream: int | None,
    ) -> QuantizedTensor:
        """Quantize weights to the same bytes as the CPU backend. Synchronizes the stream.

        Args:
            values: Float weights of shape (..., K).
            format: The target format.
            importance: Error weights of shape (matrices, K) or (1, K), or None.
            effort: How thoroughly to search for scales.
            scale: A fixed tensor scale for NUQ or SFP, or None to compute it.
            stream: A stream handle, or None.

        Returns:
            A tensor of the same shape, whose data is on the GPU if `values` is.

        Raises:
            EncodeError: The format cannot represent one of the weights.
        """
        return _encode_tensor(self._device_index, values, format, stream, importance, effort, scale)

    def encode_with_feedback(
        self,
        values: Array,
        format: Format,
        hessians: list[Hessian],
        effort: Effort,
        scale: float | None,
        stream: int | None,
    ) -> QuantizedTensor:
        """Quantize weights with GPTQ. Synchronizes the stream.

        Args:
            values: Non-empty float weights of shape (..., K).
            format: The target format.
            hessians: One (K, K) Hessian per matrix, or one for all matrices.
            effort: How thoroughly to search for scales.
            scale: A fixed tensor scale for NUQ or SFP, or None to compute it.
            stream: A stream handle, or None.

        Returns:
            A tensor of the same shape, whose data is on the GPU if `values` is.

        Raises:
            BackendError: cuBLAS is not installed.
            EncodeError: The format cannot represent one of the weights.
        """
        if not cublas.is_installed():
            raise BackendError("GPTQ (hessian=) on a GPU needs cuBLAS; install nuqcodec with its `cublas` extra")
        first_pass_arguments = get_initial_options(format, hessians, effort)
        return _encode_tensor(
            self._device_index, values, format, stream, *first_pass_arguments, scale, (hessians, effort)
        )

    def decode(
        self, tensor: QuantizedTensor | PreparedTensor, rows: Rows | None, out: Array | Blank, stream: int | None
    ) -> ResultArray | None:
        """Dequantize a tensor, or some of its rows, to the same bits as the CPU backend.

        Args:
            tensor: A packed tensor, or one that this backend prepared.
            rows: Indices along the first axis, or None for all. A device index that is out of range yields NaN.
            out: A contiguous float32, float16 or bfloat16 array, or the shape and dtype of a new one.
            stream: A stream handle, or None.

        Returns:
            The new device array, or None if `out` is an array.

        Raises:
            ValueError: `out` overlaps the packed data, or `rows` indexes an empty axis.
        """
        source, device_index = _resolve_weights(tensor, stream)
        with select_stream_context(stream, device_index, out, rows, source) as ctx:
            result, target = _resolve_output(ctx, out)
            if not target.size:
                return result
            if not tensor.shape[0]:
                raise ValueError(f"rows must be empty for a tensor of shape {tensor.shape}")
            packed = get_device_bytes(ctx, source)
            check_no_overlap(target.pointer, target.nbytes, packed.pointer, packed.nbytes, "the packed data")
            if isinstance(source, PreparedWeights) and source.is_repacked:
                decoding.decode_prepared(
                    ctx, packed.pointer, source.layout, tensor.shape[0], tensor.scale, rows, target
                )
            else:
                decoding.decode_packed(ctx, packed, tensor.format, tensor.shape, tensor.scale, rows, target)
            if isinstance(out, np.ndarray):
                copies.copy_device_to_host(ctx, out, target.pointer)
        return result

    def prepare(self, tensor: QuantizedTensor, stream: int | None) -> PreparedWeights:
        """Copy weights to the GPU, in the layout that the matmul kernels read.

        Args:
            tensor: Weights of shape (..., N, K).
            stream: A stream handle, or None.

        Returns:
            The `data` of a `PreparedTensor`.

        Raises:
            ValueError: The weights have over 2**30 rows or 2**26 columns, or the stream is capturing a graph.
        """
        packed = get_packed_data(tensor, stream)
        with select_stream_context(stream, self._device_index, packed) as ctx:
            return prepare_weights(ctx, tensor, packed)

    def unprepare(self, prepared: PreparedTensor) -> NDArray[np.uint8]:
        """Return the packed bytes from which `prepared` was made, as a flat host array. Synchronizes the stream."""
        return unprepare_weights(prepared.data)

    def prepared_bytes(self, prepared: PreparedTensor) -> Any:
        """Return an object whose `__cuda_array_interface__` exposes the device memory of `prepared` as flat uint8."""
        return prepared.data

    def adopt(self, data: DeviceArray, format: Format, shape: tuple[int, ...]) -> PreparedWeights:
        """Wrap a copy of `prepared_bytes` that another library owns, without copying it.

        Args:
            data: The bytes, contiguous and aligned to 16 bytes.
            format: The format of the weights.
            shape: Their shape, (..., N, K).

        Returns:
            The `data` of a `PreparedTensor`.

        Raises:
            ValueError: `data` has the wrong size, or is strided or misaligned.
        """
        return adopt_weights(data, format, shape)

    def linear(
        self,
        x: Array | QuantizedTensor,
        tensor: QuantizedTensor | PreparedTensor,
        bias: Array | None,
        precision: Precision,
        out: Array | Blank,
        stream: int | None,
    ) -> ResultArray | None:
        """Compute `x @ tensor.T + bias`.

        Args:
            x: Activations of shape (..., M, K): floats of any strides, or Q8_1 or Q8_K.
            tensor: Weights of shape (..., N, K). Unless they are prepared, every call repacks them.
            bias: Floats of shape (N,), or None.
            precision: How much the kernel may round its operands.
            out: A contiguous float32, float16 or bfloat16 array of shape (..., M, N), or the shape and dtype of a new
                one.
            stream: A stream handle, or None.

        Returns:
            The new device array, or None if `out` is an array.

        Raises:
            ValueError: `out` overlaps `x` or `bias`, or a shape exceeds the limits in docs/gpu.md.
        """
        source, device_index = _resolve_weights(tensor, stream)
        x_data = get_packed_data(x, stream) if isinstance(x, QuantizedTensor) else x
        with select_stream_context(stream, device_index, x_data, out, bias, source) as ctx:
            result, target = _resolve_output(ctx, out)
            if 0 in target.shape:
                return result
            device_bias = None if bias is None else copies.make_contiguous(ctx, bias)
            plan = dispatch.run_matmul(ctx, x, x_data, tensor, source, device_bias, precision, target)
            if plan and device_bias is bias and isinstance(tensor, PreparedTensor):
                arrays = (x, bias, None if result is not None else out)
                launch_cache.cache_plan(plan, ctx.device_state, tensor, precision, target, *arrays)
            if type(out) is np.ndarray:
                copies.copy_device_to_host(ctx, out, target.pointer)
        return result

    def indexed_linear(
        self,
        x: Array,
        tensor: QuantizedTensor | PreparedTensor,
        indices: Array,
        bias: Array | None,
        precision: Precision,
        out: Array | Blank,
        stream: int | None,
    ) -> ResultArray | None:
        """Compute `out[t, j] = x[t, j] @ tensor[e].T + bias[e]`, where `e = indices[t, j]`.

        Args:
            x: Floats of shape (tokens, top_k, K), (tokens, 1, K) or (tokens, K), with any strides.
            tensor: Weights of shape (experts, N, K). Unless they are prepared, every call repacks all of them.
            indices: Shape (tokens, top_k). A device index that is out of range yields a row of NaN.
            bias: Floats of shape (experts, N), or None.
            precision: How much the kernel may round its operands.
            out: A contiguous float32, float16 or bfloat16 array of shape (tokens, top_k, N), or the shape and dtype of
                a new one.
            stream: A stream handle, or None.

        Returns:
            The new device array, or None if `out` is an array.

        Raises:
            ValueError: `out` overlaps `x`, `indices` or `bias`, or a shape exceeds the limits in docs/gpu.md.
        """
        source, device_index = _resolve_weights(tensor, stream)
        with select_stream_context(stream, device_index, x, indices, out, bias, source) as ctx:
            result, target = _resolve_output(ctx, out)
            if 0 in target.shape:
                return result
            device_indices = copies.make_contiguous(ctx, indices)
            device_bias = None if bias is None else copies.make_contiguous(ctx, bias)
            plan = dispatch.run_indexed_matmul(ctx, x, tensor, source, device_indices, device_bias, precision, target)
            if plan and device_bias is bias and device_indices is indices and isinstance(tensor, PreparedTensor):
                arrays = (x, bias, None if result is not None else out, indices)
                launch_cache.cache_plan(plan, ctx.device_state, tensor, precision, target, *arrays)
            if type(out) is np.ndarray:
                copies.copy_device_to_host(ctx, out, target.pointer)
        return result

    def quantize_q8_1(
        self, x: Array, mmq_layout: bool, with_sums: bool, padded_k: int, stream: int | None
    ) -> ResultArray:
        """Implement `nuqcodec_cuda.quantize_q8_1`, which validates and documents the arguments."""
        with select_stream_context(stream, None, x) as ctx:
            values, x_descriptor = dispatch.resolve_float_activations(ctx, x)
            packing = activations.plan_q8_1_packing(
                ctx.device, x_descriptor, padded_k, mmq_layout=mmq_layout, with_sums=with_sums
            )
            result, target = allocate_result_with_view(ctx, (packing.output_bytes,), copies.UINT8)
            if target.size:
                packing.launch_kernel(ctx, values.pointer, target.pointer)
        return result

    def release_memory(self) -> None:
        """Free the cached device memory of every GPU that has been used."""
        for device_state in streams.list_device_states():
            device_state.release_memory()
