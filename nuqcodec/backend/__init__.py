"""The plugin API. docs/backends.md shows how to write and register a backend.

A backend imports only from `nuqcodec`, from this package, from `nuqcodec.backend.gptq`, which has what
`encode_with_feedback` needs, and from `nuqcodec.codec`, which has the compiled encoders and decoders for host memory.
"""

from nuqcodec.backend.protocol import (
    PROTOCOL_VERSION,
    Backend,
    DecodingBackend,
    DeviceBackend,
    Effort,
    EncodingBackend,
    FeedbackBackend,
    IndexedLinearBackend,
    LinearBackend,
    Memory,
    MultiDeviceBackend,
    OpenBackend,
    Operation,
    Precision,
    Rows,
)
from nuqcodec.backend.registry import load_backend
from nuqcodec.core._compat import get_torch_stream
from nuqcodec.core.arrays import Array, get_array_view, get_float_view
from nuqcodec.core.broadcasting import get_batch_dimensions, pair_up
from nuqcodec.core.cuda_interop import get_stream_handle
from nuqcodec.core.device_arrays import Blank, DeviceArray, export_dlpack
from nuqcodec.core.devices import Device, Stream
from nuqcodec.core.dtypes import BFLOAT16, FLOAT32, Float32Array
from nuqcodec.core.formats import TILE

__all__ = [
    "BFLOAT16",
    "FLOAT32",
    "PROTOCOL_VERSION",
    "TILE",
    "Array",
    "Backend",
    "Blank",
    "DecodingBackend",
    "Device",
    "DeviceArray",
    "DeviceBackend",
    "Effort",
    "EncodingBackend",
    "FeedbackBackend",
    "Float32Array",
    "IndexedLinearBackend",
    "LinearBackend",
    "Memory",
    "MultiDeviceBackend",
    "OpenBackend",
    "Operation",
    "Precision",
    "Rows",
    "Stream",
    "export_dlpack",
    "get_array_view",
    "get_batch_dimensions",
    "get_float_view",
    "get_stream_handle",
    "get_torch_stream",
    "load_backend",
    "pair_up",
]
