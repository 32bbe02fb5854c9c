"""ctypes bindings to ggml's shared libraries in the directory GGML_LIB_DIR."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

GGML_TYPE_F32, GGML_TYPE_I32 = 0, 26
TYPE_IDS = {
    "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "IQ4_NL": 20, "IQ4_XS": 23,
    "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8,
}  # fmt: skip
"""The `ggml_type` of each weight format that both ggml and nuqcodec implement."""

_NULL_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def is_available() -> bool:
    """Return whether GGML_LIB_DIR is set."""
    return "GGML_LIB_DIR" in os.environ


@functools.cache
def load_library(name: str = "ggml-base") -> ctypes.CDLL:
    """Load `lib{name}` from GGML_LIB_DIR, or raise FileNotFoundError."""
    directory = Path(os.environ["GGML_LIB_DIR"])
    paths = [*directory.glob(f"lib{name}.so"), *directory.glob(f"lib{name}.dylib")]
    if not paths:
        raise FileNotFoundError(f"GGML_LIB_DIR ({directory}) contains neither lib{name}.so nor lib{name}.dylib")
    return ctypes.CDLL(str(paths[0]))


def get_version() -> str:
    """Return ggml's version string."""
    function = load_library().ggml_version
    function.restype = c_char_p
    return str(function().decode())


@functools.cache
def _get_function(name: str, restype: Any) -> Callable[..., Any]:
    function = load_library("ggml-cpu")[f"ggml_{name}"]
    function.restype = restype
    return function


def call_ggml(name: str, *args: Any, restype: Any = None) -> Any:
    """Call `ggml_{name}` of libggml-cpu or libggml-base. `restype` is its ctypes return type, or None for void."""
    return _get_function(name, restype)(*args)


def call_ggml_pointer(name: str, *args: Any) -> c_void_p:
    """Call a function that returns a pointer. The result is wrapped, since ctypes passes a plain int as 32 bits."""
    return c_void_p(call_ggml(name, *args, restype=c_void_p))


def create_context(tensor_count: int) -> c_void_p:
    """Create a context for `tensor_count` tensors whose data a backend allocates. This also disables ggml's logging."""
    call_ggml("log_set", _NULL_LOG_CALLBACK, None)
    return call_ggml_pointer("init", _InitParams((tensor_count + 1) * 4096, None, True))


def create_tensor(context: c_void_p, type_id: int, shape: tuple[int, ...]) -> c_void_p:
    """Create a tensor without data. `shape` is in NumPy's order, which is the reverse of ggml's."""
    return call_ggml_pointer("new_tensor", context, type_id, len(shape), (c_int64 * len(shape))(*shape[::-1]))


def write_tensor(tensor: c_void_p, array: NDArray[Any]) -> None:
    """Copy the bytes of the contiguous `array` into a ggml tensor."""
    call_ggml("backend_tensor_set", tensor, c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes))


def read_tensor(tensor: c_void_p, out: NDArray[Any]) -> None:
    """Copy the bytes of a ggml tensor into the contiguous array `out`."""
    call_ggml("backend_tensor_get", tensor, c_void_p(out.ctypes.data), c_size_t(0), c_size_t(out.nbytes))
