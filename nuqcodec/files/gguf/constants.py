"""GGUF's constants and type tables, and the size and alignment rules that its reader and writer share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nuqcodec.core.formats import Format
from nuqcodec.files.metadata import ARRAY, STRING
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES, TensorInfo
from nuqcodec.files.type_ids import TypeIdTable

GGUF_SUFFIX = ".gguf"
GGUF_MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
_DEFAULT_ALIGNMENT = 32

# Limits that bound the time and memory which a corrupt header can cost.
MAX_HEADER_BYTES = 1 << 28
MAX_TENSORS = 1 << 20
MAX_KEYS = 1 << 16
MAX_NAME_BYTES = 65535  # the specification's limit for keys
MAX_DIMENSIONS = 16
MAX_ARRAY_STRINGS = 1 << 23  # in all arrays together
MAX_NESTED_ARRAYS = 1 << 16  # in all arrays together
MAX_ARRAY_DEPTH = 8

VALUE_TYPES = (
    "uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool", STRING, ARRAY,
    "uint64", "int64", "float64",
)  # fmt: skip
"""Metadata value types, indexed by `enum gguf_type`."""

GGML_TYPE_IDS = TypeIdTable("GGML", {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0",
})  # fmt: skip
"""Tensor types, as in `enum ggml_type`."""

_UNSUPPORTED_BLOCK_SIZES = {
    "IQ2_XXS": (256, 66), "IQ2_XS": (256, 74), "IQ3_XXS": (256, 98), "IQ1_S": (256, 50), "IQ3_S": (256, 110),
    "IQ2_S": (256, 82), "IQ1_M": (256, 56), "TQ1_0": (256, 54), "TQ2_0": (256, 66), "MXFP4": (32, 17),
    "NVFP4": (64, 36), "Q1_0": (128, 18), "Q2_0": (64, 18),
}  # fmt: skip
"""(elements, bytes) per block, for the ggml types that can be copied but not decoded."""
_BLOCK_SIZES = _UNSUPPORTED_BLOCK_SIZES | {format: (format.block_size, format.block_bytes) for format in Format}


def make_tensor_info(name: str, type_id: int, shape: tuple[int, ...]) -> TensorInfo | None:
    """Compute a tensor's `TensorInfo`, or return None if `type_id` is unknown. `name` is for the error message.

    Raises:
        ValueError: The type is quantized, and `shape[-1]` is not a multiple of its block size.
    """
    if (type_name := GGML_TYPE_IDS.known_names.get(type_id)) is None:
        return None
    if type_name in UNQUANTIZED_DTYPES:
        return TensorInfo.from_type(type_name, shape)
    block_size, block_bytes = _BLOCK_SIZES[type_name]
    if not shape or shape[-1] % block_size:
        raise ValueError(
            f"tensor {name!r} has shape {shape}, but its row length must be a multiple of "
            f"{type_name}'s block size ({block_size})"
        )
    nbytes = math.prod(shape) // block_size * block_bytes
    return TensorInfo(Format.__members__.get(type_name, type_name), shape, nbytes, packed=True)


def get_alignment(metadata: Mapping[str, Any]) -> int:
    """Return the alignment of tensor data, in bytes. Raises `ValueError` unless it is a power of two below 2**32."""
    alignment = metadata.get(ALIGNMENT_KEY, _DEFAULT_ALIGNMENT)
    if not (isinstance(alignment, int | np.integer) and 0 < alignment < 2**32 and int(alignment).bit_count() == 1):
        raise ValueError(f"{ALIGNMENT_KEY} must be a power of two, got {alignment!r:.40}")
    return int(alignment)
