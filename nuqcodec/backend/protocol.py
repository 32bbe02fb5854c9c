"""The interfaces that a backend implements.

Shapes are written in matmul terms: weights are (..., N, K), activations (..., M, K) and results (..., M, N), where
`...` stands for batch dimensions.
"""

from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.arrays import Array
from nuqcodec.core.device_arrays import Blank, DeviceArray
from nuqcodec.core.devices import Stream
from nuqcodec.core.formats import Format
from nuqcodec.core.hessian import Hessian
from nuqcodec.core.tensors import PreparedTensor, QuantizedTensor

PROTOCOL_VERSION = 1
"""Incremented by any change that would break a backend. New operations and formats do not change it."""

Effort = Literal["fast", "default", "best"]
"""How much time an encoder spends on reducing the quantization error."""
Precision = Literal["fast", "fine", "exact"]
"""How far `linear` may round the activations: to 8 bits, to about 16 bits, or not at all."""
Operation = Literal["encode", "feedback", "decode", "linear", "indexed_linear"]
"""An operation's name; "feedback" is GPTQ. A backend implements the protocol of each operation that it supports."""
Memory = str
"""The memory that a backend computes in: "host", "cuda", or the backend's own name, which defines a device type."""
Rows = range | NDArray[np.int64] | DeviceArray
"""Indices into the first axis. A range has step 1 and a NumPy array is flat; both are non-negative and in bounds.
A `DeviceArray` is int32 or int64 of any shape, and its values have not been checked."""


class Backend(Protocol):
    """The members that every backend has.

    An entry point in the group `nuqcodec.backends` names a callable without arguments that returns the backend. If
    the backend cannot run, that callable raises an exception that gives the reason and says what to install.

    Methods receive validated arguments, in the forms that their docstrings give, and only for the operations and
    formats that `supports` accepts. They may be called from several threads at once.

    Attributes:
        protocol_version: The `PROTOCOL_VERSION` that the backend implements.
        memory: A "host" backend receives only NumPy arrays, and `stream` is always None. For any other backend it is a
            `Device.type`. That backend may also receive a `Blank` as `out`, and `DeviceArray`s, tensors that are
            `on_device` and a `Stream`, all of that device type. Their known device indices are equal, but
            `linear` must itself compare them with the device of prepared weights.
    """

    protocol_version: int
    memory: Memory

    def describe(self) -> str:
        """Return one line that names the hardware and the kernels in use."""

    def supports(self, operation: Operation, format: Format) -> bool:
        """Return whether the backend implements `operation` for `format`.

        The result is cached, so it must be constant for the lifetime of the process. It must be False for an
        operation or a format that the backend does not know.
        """


class EncodingBackend(Backend, Protocol):
    """A backend that supports the operation "encode"."""

    def encode(
        self,
        weights: Array,
        format: Format,
        importance: NDArray[np.float32] | None,
        effort: Effort,
        scale: float | None,
        stream: Stream,
    ) -> QuantizedTensor:
        """Quantize `weights` to `format`.

        Args:
            weights: float16, bfloat16, float32 or float64 of shape (..., N, K) or (K,), with any strides and, on
                the host, any byte order. It may be empty.
            format: The target format, which supports the shape of `weights`.
            importance: The finite, non-negative weight of each column's squared error, or None. It is a contiguous
                host array of shape (matrix_count, K), or (1, K) if all matrices share it.
            effort: How much time to spend on reducing the error.
            scale: The tensor scale of NUQ or SFP, a power of two, if the caller fixed it. Otherwise None.
            stream: The caller's stream, or None.

        Returns:
            A tensor of shape `weights.shape`, in the same kind of memory as `weights`.

        Raises:
            EncodeError: A weight is not finite, or is too large for `format`.
        """


class FeedbackBackend(EncodingBackend, Protocol):
    """A backend that supports the operation "feedback", which is GPTQ. `nuqcodec.backend.gptq` lists its steps."""

    def encode_with_feedback(
        self,
        weights: Array,
        format: Format,
        hessians: list[Hessian],
        effort: Effort,
        scale: float | None,
        stream: Stream,
    ) -> QuantizedTensor:
        """Quantize `weights` to `format` with GPTQ.

        Args:
            weights: As in `encode`, but never empty.
            format: The target format, which is never Q8_1 or Q8_K.
            hessians: Hessians of size K: one for each matrix in C order, or one for all matrices.
            effort: As in `encode`.
            scale: As in `encode`.
            stream: The caller's stream, or None.

        Returns:
            A tensor of shape `weights.shape`, in the same kind of memory as `weights`.

        Raises:
            EncodeError: A weight is not finite, or is too large for `format`.
        """


class DecodingBackend(Backend, Protocol):
    """A backend that supports the operation "decode"."""

    def decode(
        self, tensor: QuantizedTensor | PreparedTensor, rows: Rows | None, out: Array | Blank, stream: Stream
    ) -> Any:
        """Dequantize `tensor`, or some of its rows, into `out`.

        Args:
            tensor: The packed weights. Only a device backend or an `OpenBackend` receives a `PreparedTensor`, and
                only one that it prepared itself.
            rows: The indices to decode along the first axis, or None for the whole tensor.
            out: Writable, aligned, C-contiguous float32, float16 or bfloat16. Its shape is `tensor.shape`, with the
                first dimension replaced by the shape of the caller's indices if there are `rows`.
            stream: The caller's stream, or None.

        Returns:
            A new device array if `out` is a `Blank`. Otherwise the return value is ignored.
        """


class LinearBackend(Backend, Protocol):
    """A backend that supports the operation "linear"."""

    def prepare(self, tensor: QuantizedTensor, stream: Stream) -> Any:
        """Copy `tensor`, without loss, into the backend's memory and preferred layout.

        Args:
            tensor: Weights of shape (..., N, K).
            stream: The caller's stream, or None.

        Returns:
            The value for `PreparedTensor.data`: any object that has `nbytes`. If it has an integer `device_index`, that
            is the index in `PreparedTensor.device`.

            The object may also have a method `linear_again(x, weights, bias, precision, out, stream)`, as a fast
            path. `nuqcodec.linear` calls it first, with the caller's arguments not yet validated. It returns the
            result if the arguments match an already validated call, and otherwise None. `nuqcodec.indexed_linear` does
            the same with `indexed_linear_again`, which takes `indices` as a further, last argument.
        """

    def unprepare(self, prepared: PreparedTensor) -> NDArray[np.uint8]:
        """Invert `prepare`.

        Args:
            prepared: A tensor that this backend prepared.

        Returns:
            The bytes of the original tensor, contiguous and in host memory.
        """

    def linear(
        self,
        x: Array | QuantizedTensor,
        weights: QuantizedTensor | PreparedTensor,
        bias: Array | None,
        precision: Precision,
        out: Array | Blank,
        stream: Stream,
    ) -> Any:
        """Compute `x @ weights.T + bias` into `out`.

        Args:
            x: Activations of shape (..., M, K) or (K,): floats with any strides, or a Q8_1 or Q8_K tensor.
            weights: Shape (..., N, K), either unprepared or prepared by this backend. If it has batch dimensions,
                `pair_up` gives the matrix of `x` that each weight matrix multiplies.
            bias: Floats of shape (N,), or None. A host array is contiguous float32.
            precision: How far `x` may be rounded.
            out: Writable, aligned, C-contiguous float32, float16 or bfloat16, of shape (..., M, N), or (..., N) if
                `x` is 1-D. It has not been checked for overlap with the inputs.
            stream: The caller's stream, or None.

        Returns:
            A new device array if `out` is a `Blank`. Otherwise the return value is ignored.
        """


class IndexedLinearBackend(LinearBackend, Protocol):
    """A backend that supports the operation "indexed_linear", the matmul of a mixture of experts."""

    def indexed_linear(
        self,
        x: Array,
        weights: QuantizedTensor | PreparedTensor,
        indices: Array,
        bias: Array | None,
        precision: Precision,
        out: Array | Blank,
        stream: Stream,
    ) -> Any:
        """Compute `out[t, j] = x[t, j] @ weights[e].T + bias[e]`, where `e = indices[t, j]`.

        Args:
            x: Floats of shape (tokens, top_k, K) with any strides; or of shape (tokens, K) or (tokens, 1, K), in which
                case all experts of a token read the same row.
            weights: Shape (experts, N, K), either unprepared or prepared by this backend. There is at least one expert,
                unless `indices` is empty.
            indices: Shape (tokens, top_k). A host array is contiguous int64 in `range(experts)`. A `DeviceArray` is
                int32 or int64 with any strides, and its values have not been checked: one that is negative or too
                large must fill its row of `out` with NaN, and must not cause an access out of bounds.
            bias: Floats of shape (experts, N), or None. A host array is contiguous float32.
            precision: How far `x` may be rounded.
            out: Writable, aligned, C-contiguous float32, float16 or bfloat16, of shape (tokens, top_k, N). It has not
                been checked for overlap with the inputs.
            stream: The caller's stream, or None.

        Returns:
            A new device array if `out` is a `Blank`. Otherwise the return value is ignored.
        """


class DeviceBackend(Backend, Protocol):
    """A backend that defines a device type, by having its own name as `memory`.

    It is the default for the arrays and streams of that type, and makes every copy of such an array to the host. Its
    array class has a method `__nuqcodec_array__()` that returns a `DeviceArray`. Its stream class, if it has one, has
    a `Device` as the attribute `__nuqcodec_device__`.
    """

    def download(self, array: DeviceArray, stream: Stream) -> NDArray[Any]:
        """Copy a device array to the host, and wait for the copy.

        Args:
            array: An array of this backend's device type, with any shape, dtype and strides.
            stream: The stream whose earlier work the copy must follow, or None.

        Returns:
            A C-contiguous array with the shape and dtype of `array`.
        """


class MultiDeviceBackend(Backend, Protocol):
    """A backend that accepts the `device` argument of `encode` and `prepare`.

    Without these methods, a "host" backend accepts only `device=0`, and any other backend only `device=None`. The
    result of this backend's `prepare` must have a `device_index`.
    """

    def count_devices(self) -> int:
        """Return the number of devices, which must be constant for the lifetime of the process."""

    def select_device(self, index: int) -> Self:
        """Return a backend whose `encode`, `encode_with_feedback` and `prepare` run on one device.

        This backend must not change. The result is cached, and its methods raise ValueError for a `DeviceArray` that
        reports no index and is on another device.

        Args:
            index: The index of the device, from 0 to `count_devices() - 1`.
        """


class OpenBackend(LinearBackend, DecodingBackend, Protocol):
    """A backend whose prepared weights are relocatable bytes, so that a library such as torch can own their memory.

    If N * K is a multiple of 256, the bytes of a batch of matrices are the concatenated bytes of each matrix.
    """

    def prepared_bytes(self, prepared: PreparedTensor) -> Any:
        """Return a flat uint8 view of the bytes of `prepared`, in the backend's memory."""

    def adopt(self, data: Array, format: Format, shape: tuple[int, ...]) -> Any:
        """Wrap prepared bytes without copying them.

        Args:
            data: The result of `prepared_bytes`, or a copy of it in the backend's kind of memory.
            format: The format of the weights.
            shape: The shape of the weights, (..., N, K).

        Returns:
            The value for `PreparedTensor.data`.
        """
