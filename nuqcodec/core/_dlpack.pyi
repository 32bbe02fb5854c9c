"""Types and documentation of the DLPack helpers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Values of DLDataTypeCode
UNSIGNED: int
FLOAT: int
BFLOAT: int

def relabel_bfloat16(capsule: object) -> bool:
    """Change the dtype of an unconsumed capsule from bfloat16 to uint16. Return whether it was bfloat16."""

def describe_capsule(capsule: object) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int]:
    """Return a capsule's address, shape, strides in bytes or None, type code and bits per element.

    The address is valid while the capsule is alive. An invalid capsule raises BufferError.
    """

def wrap_host_pointer(owner: object, pointer: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a C-contiguous array over the host memory at `pointer`. The array keeps `owner` alive."""

def export_array(
    owner: object, pointer: int, shape: tuple[int, ...], type_code: int, bits: int, device_type: int, device_index: int
) -> object:
    """Return a DLPack capsule for a C-contiguous array on a device. The capsule keeps `owner` alive."""
