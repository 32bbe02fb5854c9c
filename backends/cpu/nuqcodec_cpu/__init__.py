"""The `cpu` backend, which encodes, decodes and multiplies tensors in host memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec import Format, Hessian, PreparedTensor, QuantizedTensor, codec
from nuqcodec.backend import Effort, Operation, Precision, pair_up
from nuqcodec.backend.gptq import get_initial_options
from nuqcodec_cpu import _matmul, gptq
from nuqcodec_cpu.memory import allocate_aligned_bytes
from nuqcodec_cpu.unprepare import HostRowSelection, unprepare_bytes, unprepare_rows


class CpuBackend:
    """Implements the protocols of `nuqcodec.backend` with the codec and the matmul kernels in `kernels/`.

    All arrays are NumPy arrays, every call is synchronous, and `stream` is always None. The public operations validate
    the arguments before they call a backend.

    Attributes:
        protocol_version: The version of the backend protocol that this class implements.
        memory: Where its arrays are stored: "host".
    """

    protocol_version = 1
    memory = "host"

    def describe(self) -> str:
        """Return one line with the ISA of the kernels and the thread count."""
        codec_isa, matmul_isa = codec.get_isa(), _matmul.get_kernel_isa()
        # The AVX-512 matmul kernels need VNNI, which the codec's do not.
        same_isa = matmul_isa.startswith(codec_isa)
        kernels = f"{matmul_isa} kernels" if same_isa else f"{codec_isa} kernels ({matmul_isa} for matmul)"
        return f"{kernels}, threads: {codec.get_num_threads()}"

    def supports(self, operation: Operation, format: Format) -> bool:
        """Report whether this backend implements an operation for a format.

        Args:
            operation: The operation's name; "feedback" is GPTQ.
            format: The format of the weights.

        Returns:
            Whether the kernel tables have the kernels for it. It is False for an unknown operation.
        """
        match operation:
            case "decode":
                return True
            case "encode":
                return codec.has_encoder(format)
            case "feedback":
                return codec.has_encoder(format) and codec.has_gptq_kernel(format)
            case "linear" | "indexed_linear":
                return _matmul.has_matmul_kernel(format)
        return False

    def encode(
        self,
        weights: NDArray[Any],
        format: Format,
        importance: NDArray[np.float32] | None,
        effort: Effort,
        scale: float | None,
        stream: None,
    ) -> QuantizedTensor:
        """Quantize an array.

        Args:
            weights: Shape (..., K), of float16, bfloat16, float32 or float64, with any strides.
            format: The format to encode in.
            importance: The error weight of each column, of shape (matrix_count, K) or (1, K); None for equal weights.
            effort: How thoroughly to search for scales.
            scale: The tensor scale of NUQ or SFP, or None to derive it from the absmax of `weights`.
            stream: Unused.

        Returns:
            A new tensor with the shape of `weights`.

        Raises:
            EncodeError: If `format` cannot represent one of the weights.
        """
        if scale is None:
            scale = codec.compute_tensor_scale(codec.compute_absmax(weights)) if format.has_tensor_scale else 1.0
        packed = np.empty(format.packed_size(weights.size), np.uint8)
        codec.encode_into(packed, weights, format, importance, effort, scale)
        return QuantizedTensor.create_unchecked(packed, format, weights.shape, scale)

    def encode_with_feedback(
        self,
        weights: NDArray[Any],
        format: Format,
        hessians: list[Hessian],
        effort: Effort,
        scale: float | None,
        stream: None,
    ) -> QuantizedTensor:
        """Quantize an array with GPTQ.

        Args:
            weights: Shape (..., K), not empty, of float16, bfloat16, float32 or float64.
            format: The format to encode in.
            hessians: Factored (K, K) Hessians: one for each matrix of `weights`, or a single one for all.
            effort: How thoroughly to search for scales.
            scale: The tensor scale of NUQ or SFP, or None to derive it from the absmax of `weights`.
            stream: Unused.

        Returns:
            A new tensor with the shape of `weights`.

        Raises:
            EncodeError: If `format` cannot represent one of the weights.
        """
        tensor = self.encode(weights, format, *get_initial_options(format, hessians, effort), scale, None)
        gptq.requantize_tensor(weights, tensor, hessians, effort)
        return tensor

    def decode(
        self, tensor: QuantizedTensor | PreparedTensor, rows: HostRowSelection, out: NDArray[Any], stream: None
    ) -> None:
        """Dequantize a tensor, or some of its rows, into `out`.

        Args:
            tensor: A quantized tensor, or one that this backend prepared.
            rows: Valid indices along the first axis, as a range of step 1 or a flat int64 array; None for all.
            out: A C-contiguous float32, float16 or bfloat16 array with the size of the selected rows.
            stream: Unused.
        """
        if isinstance(tensor, PreparedTensor):
            tensor, rows = unprepare_rows(tensor, rows)
        element_offset = 0
        if isinstance(rows, range):
            element_offset, rows = rows.start * math.prod(tensor.shape[1:]), None
        codec.decode_into(tensor.data, tensor.format, tensor.scale, out, element_offset, rows)

    def prepare(self, tensor: QuantizedTensor, stream: None) -> NDArray[np.uint8]:
        """Copy weights into the layout that `linear` reads fastest.

        ggml's weight formats are repacked into panels of eight interleaved rows. Other formats keep their layout.

        Args:
            tensor: Weights of shape (..., N, K).
            stream: Unused.

        Returns:
            The `data` of a `PreparedTensor`: a flat, aligned array of `tensor.nbytes` bytes.
        """
        target = allocate_aligned_bytes(tensor.nbytes)
        return _matmul.repack_weights(tensor.data, target, tensor.format, tensor.shape, to_row_major=False)

    def unprepare(self, prepared: PreparedTensor) -> NDArray[np.uint8]:
        """Invert `prepare`.

        Args:
            prepared: A tensor that this backend prepared.

        Returns:
            A new flat array with the bytes of the original tensor.
        """
        return unprepare_bytes(prepared.data, prepared.format, prepared.shape)

    def prepared_bytes(self, prepared: PreparedTensor) -> Any:
        """Expose the storage of prepared weights.

        Args:
            prepared: A tensor that this backend prepared.

        Returns:
            Its flat uint8 array, without a copy.
        """
        return prepared.data

    def adopt(self, data: NDArray[np.uint8], format: Format, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Use bytes that are already in the prepared layout, without a copy.

        Args:
            data: A flat array with the contents that `prepared_bytes` returned.
            format: The format of the weights.
            shape: The shape of the weights, (..., N, K).

        Returns:
            The `data` of a `PreparedTensor`, which for this backend is `data` itself.
        """
        return data

    def linear(
        self,
        x: NDArray[Any] | QuantizedTensor,
        weights: QuantizedTensor | PreparedTensor,
        bias: NDArray[np.float32] | None,
        precision: Precision,
        out: NDArray[Any],
        stream: None,
    ) -> None:
        """Compute `x @ weights.T + bias` into `out`.

        Args:
            x: Shape (..., M, K): a float array with any strides, or a tensor in Q8_1 or Q8_K.
            weights: Shape (..., N, K). Batch dimensions broadcast against those of `x`.
            bias: A contiguous array of shape (N,), or None.
            precision: How far `x` may be rounded: "fast", "fine" or "exact".
            out: Shape (..., M, N), C-contiguous, of float32, float16 or bfloat16.
            stream: Unused.

        Raises:
            ValueError: If `out` overlaps `x`, `weights` or `bias`.
            MemoryError: If the workspace for the packed activations cannot be allocated.
        """
        x_data, x_format = (x.data, x.format) if isinstance(x, QuantizedTensor) else (x, None)
        batch_indices = pair_up(x.shape, weights.shape) if len(weights.shape) > 2 else None
        is_prepared = isinstance(weights, PreparedTensor)
        if not _matmul.run_matmul(x_data, x_format, weights, is_prepared, bias, str(precision), out, batch_indices):
            # No int8 kernel takes this quantized x. It was rounded once, and must not be rounded to 8 bits again.
            assert isinstance(x, QuantizedTensor)
            x_f32 = np.empty(x.shape, np.float32)
            self.decode(x, None, x_f32, None)
            self.linear(x_f32, weights, bias, "exact" if weights.format.has_int8_levels else precision, out, None)

    def indexed_linear(
        self,
        x: NDArray[Any],
        weights: QuantizedTensor | PreparedTensor,
        indices: NDArray[np.int64],
        bias: NDArray[np.float32] | None,
        precision: Precision,
        out: NDArray[Any],
        stream: None,
    ) -> None:
        """Compute `out[t, j] = x[t, j] @ weights[e].T + bias[e]`, where `e = indices[t, j]`.

        Args:
            x: Floats of shape (tokens, top_k, K), (tokens, 1, K) or (tokens, K), with any strides.
            weights: Shape (experts, N, K).
            indices: A contiguous array of shape (tokens, top_k), with values in `range(experts)`.
            bias: A contiguous array of shape (experts, N), or None.
            precision: How far `x` may be rounded: "fast", "fine" or "exact".
            out: Shape (tokens, top_k, N), C-contiguous, of float32, float16 or bfloat16.
            stream: Unused.

        Raises:
            ValueError: If `out` overlaps `x`, `weights`, `indices` or `bias`.
            MemoryError: If the workspace for the packed activations cannot be allocated.
        """
        _matmul.run_indexed_matmul(x, weights, isinstance(weights, PreparedTensor), indices, bias, str(precision), out)
