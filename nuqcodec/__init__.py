"""Compress neural-network weights into llama.cpp's and gemma.cpp's formats, decode them, and multiply by them."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

import ml_dtypes  # noqa: F401  # registers "bfloat16" with NumPy, which a caller may use before any operation

from nuqcodec import _pickle_migrations
from nuqcodec.codec import get_num_threads, set_num_threads
from nuqcodec.core.formats import Format, formats
from nuqcodec.errors import BackendError, EncodeError, FileFormatError, RowError

if TYPE_CHECKING:
    from nuqcodec import nuq
    from nuqcodec.backend.registry import backends
    from nuqcodec.core.devices import Device
    from nuqcodec.core.hessian import Hessian
    from nuqcodec.core.tensors import PreparedTensor, QuantizedTensor, UnsupportedTensor
    from nuqcodec.files import Metadata, TensorFile, TensorInfo, load, save
    from nuqcodec.ops import decode, encode, indexed_linear, linear, prepare, to_host, unprepare
else:  # hidden from type checkers, for which a module with __getattr__ has every attribute
    _LAZY_NAMES_BY_MODULE = {
        "nuq": ("nuq",),
        "backend": ("backend",),
        "backend.registry": ("backends",),
        "core.devices": ("Device",),
        "core.hessian": ("Hessian",),
        "core.tensors": ("PreparedTensor", "QuantizedTensor", "UnsupportedTensor"),
        "files": ("Metadata", "TensorFile", "TensorInfo", "load", "save"),
        "ops": ("decode", "encode", "indexed_linear", "linear", "prepare", "to_host", "unprepare"),
    }

    def __getattr__(name: str) -> object:
        """Import a public name on its first use, which keeps `import nuqcodec` fast."""
        for module_name, names in _LAZY_NAMES_BY_MODULE.items():
            if name in names:
                # Threads that import a package and its submodule at once can see either one partially initialized.
                importlib.import_module("nuqcodec.backend")
                module = importlib.import_module(f"nuqcodec.{module_name}")
                value = globals()[name] = module if name == module_name else getattr(module, name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_pickle_migrations.register_pickled_modules()

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Device",
    "EncodeError",
    "FileFormatError",
    "Format",
    "Hessian",
    "Metadata",
    "PreparedTensor",
    "QuantizedTensor",
    "RowError",
    "TensorFile",
    "TensorInfo",
    "UnsupportedTensor",
    "backends",
    "decode",
    "encode",
    "formats",
    "get_include",
    "get_num_threads",
    "indexed_linear",
    "linear",
    "load",
    "nuq",
    "prepare",
    "save",
    "set_num_threads",
    "to_host",
    "unprepare",
]


def get_include() -> str:
    """Return the directory of the C headers, to pass to a compiler for `#include <nuqcodec/...>`."""
    return str(Path(__file__).with_name("include"))
