"""Stores prepared weights in a torch tensor, so that `torch.compile`, CUDA graphs and memory statistics include them.

Weights have two byte layouts. The portable layout is that of `QuantizedTensor` and of files. The prepared layout is
the one that a device's backend multiplies by.
"""

import contextlib
import copy
import dataclasses
import functools
import json
import math
import weakref
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nuqcodec import codec, ops
from nuqcodec.backend import OpenBackend, load_backend
from nuqcodec.core.arrays import get_array_view, get_host_view
from nuqcodec.core.devices import CPU, CUDA
from nuqcodec.core.dtypes import BFLOAT16
from nuqcodec.core.formats import TILE, Format
from nuqcodec.core.tensors import PreparedTensor, QuantizedTensor
from nuqcodec.errors import EncodeError
from nuqcodec.models.configs import LayerPrecision
from nuqcodec.torch import _compat

DeviceLike = torch.device | str | int

BACKEND_BY_DEVICE_TYPE = {"cpu": CPU.type, "cuda": CUDA.type}
"""The device types of torch that packed weights support, and the backend for each."""
_DECODER_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_QDATA_ALIGNMENT = 16
_OPENMP_PARALLEL_ADDRESS = _compat.get_openmp_parallel_address()


class _TorchThreadScope:
    """A context manager that runs the codec's tasks on torch's OpenMP threads, to avoid CPU oversubscription."""

    def __enter__(self) -> None:
        codec.set_openmp_runtime(_OPENMP_PARALLEL_ADDRESS, torch.get_num_threads())

    def __exit__(self, *_: object) -> None:
        codec.set_openmp_runtime(0, 0)


_torch_thread_scope = _TorchThreadScope()


def to_tensor(array: NDArray[Any]) -> Tensor:
    """Return a CPU tensor that shares the memory of `array`, which may be bfloat16.

    A read-only array is copied: torch has no read-only tensors, and writing to a read-only mapping would crash.
    """
    array = array if array.flags.writeable else array.copy()
    if array.dtype.type is BFLOAT16.type:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _resolve_backend(device: torch.device) -> tuple[str, OpenBackend]:
    if device.type not in BACKEND_BY_DEVICE_TYPE:
        raise ValueError(f"packed weights support CPU and CUDA devices, got {device}")
    backend_name = BACKEND_BY_DEVICE_TYPE[device.type]
    return backend_name, cast(OpenBackend, load_backend(backend_name))


def validate_device(device: DeviceLike) -> torch.device:
    """Check that packed weights can be used on `device`, so that a caller fails before it reads any.

    Returns:
        The device, with its index resolved: `"cuda"` becomes the current CUDA device.

    Raises:
        ValueError: `device` is malformed, unavailable, or neither a CPU nor a CUDA device.
    """
    try:
        parsed_device = torch.device(device)
        _resolve_backend(parsed_device)
        return torch.empty(0, device=parsed_device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {device!r} cannot be used: {error}") from error


def _prepare_qdata(tensor: QuantizedTensor, device: torch.device) -> Tensor:
    backend_name, backend = _resolve_backend(device)
    if device.type == CPU.type:
        return to_tensor(backend.prepared_bytes(ops.prepare(tensor, backend_name)))
    # The backend infers the device and the stream from `data`.
    if tensor.device.type == device.type:
        data = torch.as_tensor(tensor.data, device=device)
    else:
        data = to_tensor(ops.to_host(tensor).data).to(device)
    prepared = ops.prepare(QuantizedTensor(data, tensor.format, tensor.shape, tensor.scale), backend_name)
    return torch.as_tensor(backend.prepared_bytes(prepared), device=data.device).clone()


@dataclasses.dataclass(eq=False, repr=False)
class QuantizedStorage:
    """A quantized matrix, or a batch of matrices, in the prepared layout of its device's backend.

    Attributes:
        qdata: The prepared bytes, as a 1-D uint8 tensor.
        format: The name of the quantization format.
        shape: The shape of the decoded weights, `(N, K)` or `(..., N, K)`.
        scale: The tensor scale, which is 1 for formats that have none.
        precision: How a matmul rounds its input. Change it with `set_precision`.
        descriptor: `format`, `shape`, `scale` and `precision` as one JSON string. A compiled model checks a guard on
            every call for each value that it read, so it reads one value instead of four.
    """

    qdata: Tensor
    format: str
    shape: tuple[int, ...]
    scale: float
    precision: LayerPrecision = "fast"
    descriptor: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.set_precision(self.precision)

    def set_precision(self, precision: LayerPrecision) -> None:
        """Set `precision` and update `descriptor`."""
        self.precision, self.descriptor = precision, json.dumps((self.format, self.shape, self.scale, precision))

    @property
    def parts(self) -> "tuple[QuantizedStorage, ...]":
        """The storages of one format each that this one consists of. Only a `ConcatenatedStorage` has several."""
        return (self,)

    @classmethod
    def from_quantized(cls, tensor: QuantizedTensor, device: DeviceLike, precision: LayerPrecision = "fast") -> Self:
        """Prepare `tensor` for a CPU, CUDA or meta `device`."""
        if torch.device(device).type == "meta":
            return cls.make_meta(tensor.format, tensor.shape, precision)
        with torch.inference_mode(False):  # an inference tensor cannot be saved for a backward pass
            # CUDA graphs read a parameter in place, but copy any other input on every replay.
            qdata = torch.nn.Parameter(_prepare_qdata(tensor, torch.device(device)), requires_grad=False)
        return cls(qdata, tensor.format.value, tensor.shape, tensor.scale, precision)

    @classmethod
    def make_meta(cls, format: str, shape: tuple[int, ...], precision: LayerPrecision = "fast") -> Self:
        """Create a storage without values on the meta device."""
        byte_count = Format(format).packed_size(math.prod(shape))
        return cls(torch.empty(byte_count, dtype=torch.uint8, device="meta"), str(format), shape, 1.0, precision)

    @functools.cached_property
    def _prepared(self) -> PreparedTensor:
        (backend_name, backend), format = _resolve_backend(self.qdata.device), Format(self.format)
        data = backend.adopt(get_array_view(self.qdata, "packed data"), format, self.shape)
        return PreparedTensor(data, format, self.shape, self.scale, backend_name)

    def to_quantized(self) -> QuantizedTensor:
        """Return a copy in the portable layout, in host memory.

        Raises:
            ValueError: The storage is on the meta device.
        """
        if self.qdata.is_meta:
            raise ValueError("packed weights on the meta device have no values")
        return ops.unprepare(self._prepared)

    def get_portable_bytes(self) -> Tensor:
        """Return a copy of the portable bytes as a 1-D uint8 CPU tensor, or a meta tensor for a meta storage.

        Calls return the same tensor while it is alive and unmodified, because serializers detect tied weights by
        their shared memory.
        """
        if self.qdata.is_meta:
            return self.qdata.detach()
        data: Tensor | None = vars(self).get("_portable_bytes_reference", lambda: None)()
        if data is None or _compat.was_modified_in_place(data):
            with torch.inference_mode(False):
                data = to_tensor(self.to_quantized().data)
            self._portable_bytes_reference = weakref.ref(data)
        return data

    def to(self, device: torch.device) -> "QuantizedStorage":
        """Return a new storage on `device`. It shares `qdata` if the device is the same."""
        if self.qdata.new_empty(0, device=device).device == self.qdata.device:  # resolves "cuda" to an index
            return dataclasses.replace(self)
        return self._copy_to_device(device)

    def _copy_to_device(self, device: torch.device) -> "QuantizedStorage":
        if device.type == "meta":
            return self.make_meta(self.format, self.shape, self.precision)
        return self.from_quantized(self.to_quantized(), device, self.precision)

    def copy_from(self, source: "QuantizedStorage") -> None:
        """Copy the values, format and scale of `source`, which has the same shape. Keep the device and precision.

        If the formats match, `qdata` is overwritten in place, so that captured CUDA graphs stay valid.
        """
        moved = source.to(self.qdata.device)
        qdata = self.qdata.copy_(moved.qdata) if moved.format == self.format else moved.qdata
        self.assign_from(dataclasses.replace(moved, qdata=qdata, precision=self.precision))

    def assign_from(self, source: "QuantizedStorage") -> None:
        """Replace every field with that of `source`, sharing its `qdata`, and discard cached values."""
        self.__class__, self.__dict__ = type(source), vars(dataclasses.replace(source))

    def select_matrix(self, index: int) -> "QuantizedStorage | None":
        """Return a view of one matrix of a `(batch, N, K)` storage.

        Returns:
            The view, or None if the storage is not 3-D or its matrices do not start on aligned tile boundaries.
        """
        matrix_bytes = len(self.qdata) // self.shape[0]
        if len(self.shape) != 3 or math.prod(self.shape[1:]) % TILE or matrix_bytes % _QDATA_ALIGNMENT:
            return None
        return dataclasses.replace(self, qdata=self.qdata.view(-1, matrix_bytes)[index], shape=self.shape[1:])

    def _check_device(self, tensor: Tensor, argument_name: str) -> None:
        if tensor.device != self.qdata.device:
            raise RuntimeError(
                f"{argument_name} is on {tensor.device}, but the packed weights are on {self.qdata.device}"
            )

    def _quantize_activations_as_ggml(self, x: Tensor) -> Tensor | QuantizedTensor:
        """Encode `x` in the 8-bit format that ggml pairs with these weights, if there is one that can represent `x`."""
        if (format := Format(self.format)).has_int8_levels:
            with contextlib.suppress(EncodeError):
                return ops.encode(x, Format.Q8_K if format.block_size == TILE else Format.Q8_1)
        return x

    def compute_linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `x @ weights.T + bias`, outside autograd.

        Args:
            x: Floating-point activations of shape `(..., K)`. float64 is computed in float32.
            bias: A tensor of shape `(N,)`, or None.

        Returns:
            A tensor of shape `(..., N)` with the dtype of `x`.

        Raises:
            RuntimeError: `x` is on another device than the weights.
        """
        self._check_device(x, "the input")
        if x.dtype is torch.float64:
            return self.compute_linear(x.float(), bias).double()
        out = x.new_empty((*x.shape[:-1], self.shape[0]))
        if self.precision == "ggml":
            with _torch_thread_scope:
                ops.linear(self._quantize_activations_as_ggml(x), self._prepared, bias, "fast", out)
            return out
        if x.is_cuda:
            ops.linear(x, self._prepared, bias, self.precision, out)
            return out
        host_bias = None if bias is None else get_host_view(bias, "bias")
        with _torch_thread_scope:
            ops.linear(get_host_view(x, "x"), self._prepared, host_bias, self.precision, get_host_view(out, "out"))
        return out

    def compute_indexed_linear(self, x: Tensor, indices: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `nuqcodec.indexed_linear` with weights of shape `(experts, N, K)`, outside autograd.

        Args:
            x: Activations of shape `(tokens, K)` or `(tokens, top_k, K)`. float64 is computed in float32.
            indices: The experts of each token, int32 or int64 of shape `(tokens, top_k)`.
            bias: A tensor of shape `(experts, N)`, or None.

        Returns:
            A tensor of shape `(tokens, top_k, N)` with the dtype of `x`.

        Raises:
            RuntimeError: `x` is on another device than the weights.
        """
        self._check_device(x, "the input")
        if x.dtype is torch.float64:
            return self.compute_indexed_linear(x.float(), indices, bias).double()
        out, precision = x.new_empty((*indices.shape, self.shape[1])), self.precision
        if precision == "ggml":
            # `indexed_linear` takes only floats, and the rounding of "fine" is negligible beside that to 8 bits.
            with _torch_thread_scope:
                if isinstance(quantized := self._quantize_activations_as_ggml(x), QuantizedTensor):
                    x = ops.decode(quantized, out=x.new_empty(x.shape, dtype=torch.float32))
            precision = "fine"
        if x.is_cuda:
            ops.indexed_linear(x, self._prepared, indices, bias, precision, out)
            return out
        with _torch_thread_scope:
            ops.indexed_linear(x, self._prepared, indices, bias, precision, out)
        return out

    def decode_rows(self, dtype: torch.dtype, rows: Tensor | slice | None = None) -> Tensor:
        """Decode the weights, or the entries that `rows` selects along the first axis.

        Args:
            dtype: The dtype of the result.
            rows: Integer indices of any shape, a slice, or None for all rows.

        Returns:
            A tensor of shape `(*rows.shape, *shape[1:])` for indices, and `(row_count, *shape[1:])` otherwise.

        Raises:
            RuntimeError: `rows` is on another device than the weights.
        """
        if dtype not in _DECODER_DTYPES:
            return self.decode_rows(torch.float32, rows).to(dtype)
        if isinstance(rows, Tensor):
            self._check_device(rows, "the index")
        leading_shape = rows.shape if isinstance(rows, Tensor) else (len(range(self.shape[0])[rows or slice(None)]),)
        out = self.qdata.new_empty((*leading_shape, *self.shape[1:]), dtype=dtype)
        with _torch_thread_scope:
            ops.decode(self._prepared, rows=rows, out=out)
        return out

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self.qdata.is_cpu:  # the backend allocates huge pages when it prepares; a plain copy would not use them
            return self.from_quantized(self.to_quantized(), self.qdata.device, self.precision)
        return dataclasses.replace(self, qdata=copy.deepcopy(self.qdata))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the portable bytes. An empty tensor records the device, so that `map_location` applies to it."""
        device_marker = self.qdata.new_empty(0)
        fields = (self.format, self.shape, self.scale, self.precision)
        return rebuild_storage, (self.get_portable_bytes(), device_marker, *fields)


def rebuild_storage(
    data: Tensor,
    device_marker: Tensor,
    format: str,
    shape: tuple[int, ...],
    scale: float,
    precision: LayerPrecision = "fast",
) -> QuantizedStorage:
    """Create a storage from the portable bytes `data`, on the device of `device_marker`.

    Pickles refer to this function by its module and name, and pass these arguments by position.
    """
    if data.is_meta:
        return QuantizedStorage.make_meta(format, shape, precision)
    tensor = QuantizedTensor(data.contiguous(), format, shape, scale)
    return QuantizedStorage.from_quantized(tensor, device_marker.device, precision)
