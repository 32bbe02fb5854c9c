"""The tensor classes: packed weights in portable layout, in a backend's layout, and of unsupported types."""

import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.arrays import get_array_device, get_device_byte_view, get_host_byte_view
from nuqcodec.core.devices import CPU, Device, intern_device
from nuqcodec.core.dtypes import FLOAT32_MAX
from nuqcodec.core.formats import Format, make_shape_error, parse_format
from nuqcodec.core.plugins import load_plugin
from nuqcodec.errors import FileFormatError


class QuantizedTensor:
    """Weights in a quantization format, as exactly the bytes that ggml or gemma.cpp stores.

    Attributes:
        data: The packed bytes, as uint8 of shape (nbytes,). It is a NumPy array in host memory, and may be an array
            of any library on a GPU.
        format: The format of `data`.
        shape: The shape of the decoded weights.
        scale: The float32 factor that multiplies the decoded values of NUQ and SFP. It is 1 for other formats.
    """

    __slots__ = ("data", "format", "scale", "shape")

    data: Any
    format: Format
    shape: tuple[int, ...]
    scale: float

    def __init__(self, data: Any, format: str, shape: Iterable[int], scale: float = 1.0) -> None:
        """Wrap existing packed bytes without copying them.

        Args:
            data: A bytes-like object, or a contiguous uint8 array of any shape in host or GPU memory.
            format: A format name, in upper or lower case.
            shape: The shape of the decoded weights, with at least one dimension.
            scale: The tensor scale of NUQ and SFP, which is rounded to float32.

        Raises:
            TypeError: `data` is not bytes or uint8, `format` is not a string, or `shape` does not contain integers.
            ValueError: `format` is unknown or does not support `shape`; `data` is not contiguous or has the wrong
                size; or `scale` is not a finite float32, or is not 1 in a format without a tensor scale.
        """
        if device_view := get_device_byte_view(data, "packed data"):
            self.data, nbytes = data if len(device_view.shape) == 1 else data.reshape(-1), device_view.size
        else:
            self.data = get_host_byte_view(data, "packed data")
            nbytes = self.data.size
        self.format = format = parse_format(format)
        self.shape = shape = tuple(map(operator.index, shape))
        self.scale = 1.0 if scale == 1 else _validate_stored_scale(scale, format)
        if not format.supports_shape(shape):
            raise make_shape_error(format, shape)
        if min(shape) < 0:
            raise ValueError(f"shape {shape} has a negative dimension")
        if nbytes != (expected_nbytes := format.packed_size(math.prod(shape))):
            raise ValueError(f"data for {format} of shape {shape} must have {expected_nbytes} bytes, got {nbytes}")

    @classmethod
    def create_unchecked(cls, data: Any, format: Format, shape: tuple[int, ...], scale: float) -> "QuantizedTensor":
        """Return a tensor with the given attributes, without validating them.

        This is for backends, whose results are valid by construction. Validation costs as much as encoding a block.
        """
        tensor = object.__new__(cls)
        tensor.data, tensor.format, tensor.shape, tensor.scale = data, format, shape, scale
        return tensor

    @property
    def nbytes(self) -> int:
        """The size of `data` in bytes."""
        return self.format.packed_size(self.size)

    @property
    def device(self) -> Device:
        """The device that stores `data`."""
        return CPU if type(self.data) is np.ndarray else get_array_device(self.data)

    @property
    def on_device(self) -> bool:
        """Whether `data` is outside host memory."""
        return type(self.data) is not np.ndarray

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    def __repr__(self) -> str:
        scale = f", scale={self.scale:g}" if self.format.has_tensor_scale else ""
        return f"<QuantizedTensor {self.format} {self.shape}{scale}, {self.nbytes} bytes>"


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class PreparedTensor:
    """Weights in one backend's memory and layout, as `prepare` returns them. `unprepare` restores the portable bytes.

    Attributes:
        data: An object with `nbytes` that only the backend can interpret.
        format: The format of the weights.
        shape: The shape of the decoded weights, (..., N, K).
        scale: The tensor scale, as in `QuantizedTensor`.
        backend: The name of the backend that prepared the weights.
    """

    data: Any
    format: Format
    shape: tuple[int, ...]
    scale: float
    backend: str

    @property
    def nbytes(self) -> int:
        """The size of `data` in bytes, which may differ from that of the original tensor."""
        return int(self.data.nbytes)

    @property
    def device(self) -> Device:
        """The device that stores `data`. Its index is None if the backend does not report it."""
        memory = load_plugin(self.backend).memory
        return CPU if memory == "host" else intern_device(memory, getattr(self.data, "device_index", None))

    def __repr__(self) -> str:
        return f"<PreparedTensor {self.format} {self.shape}, {self.nbytes} bytes for {self.backend}>"


@dataclasses.dataclass(frozen=True, eq=False)
class UnsupportedTensor:
    """A tensor from a file, of a type that nuqcodec can save again but cannot decode.

    Decoding it, multiplying by it or converting it to an array raises `FileFormatError`.

    Attributes:
        data: The stored bytes, as uint8.
        format: The name of the stored type.
        shape: The shape that the file declares.
        scale: The tensor scale that the file declares, or 1.
        packed: Whether the type is a quantization format, as opposed to a scalar dtype.
        name: The name of the tensor in its file.
    """

    data: NDArray[np.uint8] = dataclasses.field(repr=False)
    format: str
    shape: tuple[int, ...]
    scale: float
    packed: bool
    name: str

    @property
    def nbytes(self) -> int:
        """The size of `data` in bytes."""
        return self.data.size

    def make_decode_error(self) -> FileFormatError:
        """Return the error to raise when an operation needs the values of this tensor."""
        return FileFormatError(f"tensor {self.name!r} has the unsupported type {self.format}, which can only be copied")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise self.make_decode_error()


def _validate_stored_scale(scale: float, format: Format) -> float:
    if not format.has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale, so scale must be 1, got {scale}")
    if not abs(scale) <= FLOAT32_MAX:
        raise ValueError(f"scale must be a finite float32, got {scale}")
    return float(np.float32(scale))
