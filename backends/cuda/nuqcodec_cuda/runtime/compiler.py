"""Compiles kernels with NVRTC, which needs no GPU, and caches the cubins on disk."""

import contextlib
import enum
import functools
import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import nvrtc
from platformdirs import user_cache_path

from nuqcodec import get_include

_KERNEL_DIRECTORY = Path(__file__).parent.with_name("kernels")
_INCLUDE_DIRECTORY = Path(get_include())
# FMA contraction would change encoded bytes, so it is disabled, and kernels call fmaf explicitly.
_NVRTC_OPTIONS = ("--std=c++20", "--fmad=false", "--device-as-default-execution-space", "--no-cache")


class KernelVariant(NamedTuple):
    """A kernel's source file and the macros that it is compiled with.

    Attributes:
        path: The file's path under kernels/, without ".cu".
        macros: (name, value) pairs.
    """

    path: str
    macros: tuple[tuple[str, str], ...]

    @property
    def symbol(self) -> str:
        """The name of the kernel function, which must be its file's stem."""
        return self.path.rpartition("/")[2]


def _format_macro_value(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"nq_{value}"
    if isinstance(value, np.dtype):
        return f"NQ_{value.name.upper()}"
    return str(int(value) if isinstance(value, bool) else value)


def make_variant(path: str, **macros: object) -> KernelVariant:
    """Describe a variant of kernels/`path`.cu.

    Enum members and dtypes become the C constants for them, such as `nq_Q4_K` and `NQ_FLOAT16`, and bools 0 or 1.
    """
    return KernelVariant(path, tuple((name, _format_macro_value(value)) for name, value in macros.items()))


def _unwrap_result(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def get_nvrtc_version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    major, minor = _unwrap_result(nvrtc.nvrtcVersion())
    return major, minor


def list_supported_architectures() -> list[int]:
    """Return the architectures that NVRTC can compile for, such as 86 for sm_86."""
    return list(_unwrap_result(nvrtc.nvrtcGetSupportedArchs()))


@functools.cache
def _hash_sources() -> str:
    paths = sorted([*_KERNEL_DIRECTORY.rglob("*.cu*"), *_INCLUDE_DIRECTORY.rglob("*.h")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _run_nvrtc(source: Path, options: list[str]) -> bytes:
    program = _unwrap_result(nvrtc.nvrtcCreateProgram(source.read_bytes(), bytes(source), 0, [], []))
    try:
        encoded = [os.fsencode(option) for option in (*options, f"-I{_INCLUDE_DIRECTORY}", f"-I{source.parent}")]
        if nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)[0]:
            log = bytearray(_unwrap_result(nvrtc.nvrtcGetProgramLogSize(program)))
            _unwrap_result(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"cannot compile {source.name} with {' '.join(options)}:\n{log[:-1].decode()}")
        cubin = bytearray(_unwrap_result(nvrtc.nvrtcGetCUBINSize(program)))
        _unwrap_result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_kernel(variant: KernelVariant, architecture: int, target_arch: int) -> bytes:
    """Compile a kernel, or read it from the disk cache.

    Args:
        variant: The source file and its macros.
        architecture: The architecture to generate code for, such as 86 for sm_86.
        target_arch: The macro TARGET_ARCH: the architecture whose code paths the kernel takes.

    Returns:
        The cubin.

    Raises:
        RuntimeError: Compilation failed. The message includes NVRTC's log.
    """
    gpu_architecture = f"sm_{architecture}{'a' * (architecture == 90)}"
    options = [*_NVRTC_OPTIONS, f"--gpu-architecture={gpu_architecture}", f"-DTARGET_ARCH={target_arch}"]
    options += [f"-D{name}={value}" for name, value in variant.macros]
    key = hashlib.sha256(repr((variant.path, options, get_nvrtc_version(), _hash_sources())).encode()).hexdigest()
    cache_directory = Path(os.environ.get("NUQCODEC_CACHE") or user_cache_path("nuqcodec"))
    cache_path = cache_directory / f"{variant.symbol}-{key[:32]}.cubin"
    with contextlib.suppress(OSError):
        entry = cache_path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:  # the driver can crash on a corrupt cubin
            return entry[32:]
    cubin = _run_nvrtc(_KERNEL_DIRECTORY / f"{variant.path}.cu", options)
    with contextlib.suppress(OSError):  # an unwritable cache only costs recompilation
        cache_directory.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(hashlib.sha256(cubin).digest() + cubin)  # a partial write fails the checksum above
    return cubin
