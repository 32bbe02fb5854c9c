"""An example backend in NumPy. It encodes SFP, and decodes and multiplies by SFP and Q8_0.

The protocols in `nuqcodec.backend` document the arguments and results of its methods.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nuqcodec
from nuqcodec import EncodeError, Format, PreparedTensor, QuantizedTensor
from nuqcodec.backend import Effort, Memory, Operation, Precision, pair_up

Array = NDArray[Any]

_SUPPORTED_FORMATS = {"encode": [Format.SFP], "decode": [Format.SFP, Format.Q8_0], "linear": [Format.SFP, Format.Q8_0]}
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])

# An SFP byte is a sign bit and a 7-bit code. Codes below 64 have 2 mantissa bits, and the others have 3.
_SFP_CODES = np.arange(128)
_SFP_MAGNITUDES = np.where(
    _SFP_CODES < 64,
    np.ldexp(4 + _SFP_CODES % 4, _SFP_CODES // 4 - 25),
    np.ldexp(8 + _SFP_CODES % 8, _SFP_CODES // 8 - 18),
)
_SFP_MAGNITUDES[0] = 0
_SFP_VALUES = np.concatenate([_SFP_MAGNITUDES, -_SFP_MAGNITUDES]).astype(np.float32)
_SFP_MIDPOINTS = (_SFP_VALUES[:127] + _SFP_VALUES[1:128]) / 2


def _compute_scale(absmax: float) -> float:
    """Return the smallest power of two at which SFP can represent the magnitude `absmax`."""
    exponent = math.ceil(math.log2(absmax / _SFP_MAGNITUDES[-1])) if absmax else 0
    return 2.0 ** min(max(exponent, -126), 127)


def _dequantize_tensor(tensor: QuantizedTensor | PreparedTensor) -> Array:
    if tensor.format is Format.SFP:
        values: Array = _SFP_VALUES[tensor.data] * np.float32(tensor.scale)
    else:
        blocks = tensor.data.view(_Q8_0_BLOCK)
        values = blocks["scale"].astype(np.float32)[:, None] * blocks["codes"]
    return values.reshape(tensor.shape)


def _flatten_batch(array: Array) -> Array:
    """Return `array` with shape (matrix_count, rows, columns)."""
    array = np.atleast_2d(array)
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])


class ExampleBackend:
    """Implements `EncodingBackend`, `DecodingBackend` and `LinearBackend` for host memory."""

    protocol_version = 1
    memory: Memory = "host"

    def describe(self) -> str:
        """Return the line that `nuqcodec backends` prints."""
        return f"NumPy {np.__version__}"

    def supports(self, operation: Operation, format: Format) -> bool:
        """Return whether `operation` supports `format`. It is False for operations that later versions add."""
        return format in _SUPPORTED_FORMATS.get(operation, [])

    @np.errstate(all="ignore")
    def encode(
        self,
        weights: Array,
        format: Format,
        importance: Array | None,
        effort: Effort,
        scale: float | None,
        stream: None,
    ) -> QuantizedTensor:
        """Round each weight to the nearest SFP value, which is optimal for any `importance` and `effort`."""
        values = weights.astype(np.float32)
        scale = scale or _compute_scale(float(abs(values).max(initial=0, where=np.isfinite(values))))
        magnitudes = abs(values) / np.float32(scale)
        if not (is_representable := magnitudes <= _SFP_MAGNITUDES[-1]).all():
            position = np.unravel_index(is_representable.argmin(), values.shape)
            raise EncodeError(position, float(weights[position]), f"SFP cannot represent it at a scale of {scale:g}")
        lower = np.searchsorted(_SFP_MIDPOINTS, magnitudes, "left")
        upper = np.searchsorted(_SFP_MIDPOINTS, magnitudes, "right")
        codes = np.where(lower % 2, upper, lower)  # they differ only in a tie, which rounds to the even code
        signs = np.where((values < 0) & (codes > 0), 128, 0)
        return QuantizedTensor((codes + signs).astype(np.uint8, order="C"), format, weights.shape, scale)

    @np.errstate(all="ignore")
    def decode(self, tensor: QuantizedTensor, rows: range | Array | None, out: Array, stream: None) -> None:
        """Dequantize the whole tensor, and copy the selected rows to `out`."""
        values = _dequantize_tensor(tensor)
        out[...] = values if rows is None else values[rows].reshape(out.shape)

    def prepare(self, tensor: QuantizedTensor, stream: None) -> Array:
        """Return a copy of the bytes. This backend has no layout of its own."""
        return np.array(tensor.data)

    def unprepare(self, prepared: PreparedTensor) -> Array:
        """Return a copy of the bytes."""
        return np.array(prepared.data)

    @np.errstate(all="ignore")
    def linear(
        self,
        x: Array | QuantizedTensor,
        weights: QuantizedTensor | PreparedTensor,
        bias: Array | None,
        precision: Precision,
        out: Array,
        stream: None,
    ) -> None:
        """Dequantize the weights and multiply in float32, which satisfies every `precision`."""
        inputs = nuqcodec.decode(x) if isinstance(x, QuantizedTensor) else x.astype(np.float32, order="C")
        x_indices, weight_indices = pair_up(inputs.shape, weights.shape)
        matrices = _flatten_batch(_dequantize_tensor(weights))[weight_indices]
        result = (_flatten_batch(inputs)[x_indices] @ matrices.mT).reshape(out.shape)
        out[...] = result if bias is None else result + bias
