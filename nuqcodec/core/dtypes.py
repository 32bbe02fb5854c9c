"""The floating-point dtypes that the operations accept and produce."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]
"""A host array of float32."""

FLOAT32: np.dtype[Any] = np.dtype(np.float32)
"""The dtype of accumulators, and the default dtype of results."""
FLOAT32_MAX = float(np.finfo(np.float32).max)
BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
"""The dtype of bfloat16 arrays, which NumPy itself lacks."""
FLOAT_SCALAR_TYPES = frozenset({np.float16, ml_dtypes.bfloat16, np.float32, np.float64})
"""The values of `dtype.type` that float inputs may have. Unlike dtypes, they match either byte order."""
OUTPUT_DTYPES = (FLOAT32, np.dtype(np.float16), BFLOAT16)
"""The dtypes that `decode` and `linear` can write."""
