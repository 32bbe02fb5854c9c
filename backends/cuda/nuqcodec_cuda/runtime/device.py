"""One GPU: its properties, its primary context and its loaded kernels."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from pycuda import driver as pycuda

from nuqcodec import BackendError
from nuqcodec_cuda.runtime import compiler, driver
from nuqcodec_cuda.runtime.compiler import KernelVariant

_MIN_ARCHITECTURE = 61  # the first with dp4a


class Kernel(NamedTuple):
    """A loaded kernel.

    Attributes:
        launch: Takes the grid size, the block size, the packed arguments, the bytes of dynamic shared memory and a
            PyCUDA stream.
        pack_arguments: Packs the kernel's arguments into bytes.
        spilled_bytes: The local memory per thread.
    """

    launch: Callable[[tuple[int], tuple[int], bytes, int, Any], None]
    pack_arguments: Callable[..., bytes]
    spilled_bytes: int


class CudaDevice:
    """A GPU, whose primary context is current inside `with device:`.

    PyCUDA aborts when a thread exits with a current context, so the context is never left current.

    Attributes:
        index: The device ordinal.
        name: The product name.
        architecture: The compute capability, such as 86 for sm_86.
        target_arch: The architecture whose code paths the kernels take: `architecture`, unless NUQCODEC_CUDA_ARCH is
            lower.
        sm_count: The number of multiprocessors.
    """

    def __init__(self, index: int) -> None:
        pycuda_device = pycuda.Device(index)
        major, minor = pycuda_device.compute_capability()
        self.index, self.name, self.architecture = index, pycuda_device.name(), 10 * major + minor
        if self.architecture < _MIN_ARCHITECTURE or self.architecture not in compiler.list_supported_architectures():
            version = "{}.{}".format(*compiler.get_nvrtc_version())
            raise BackendError(f"NVRTC {version} cannot compile for the {self.name}, which is sm_{self.architecture}")
        limit = _read_architecture_limit()
        # The sm_90 paths use sm_90a instructions, which later architectures lack.
        self.target_arch = self.architecture if self.architecture <= limit else 89 if limit == 90 else limit
        self.sm_count = pycuda_device.get_attribute(pycuda.device_attribute.MULTIPROCESSOR_COUNT)
        self._pycuda_device = pycuda_device
        self._context: Any = None
        self._kernels: dict[tuple[KernelVariant, int], Kernel] = {}
        self._kernel_locks: dict[tuple[KernelVariant, int], threading.Lock] = {}
        self._context_lock = threading.Lock()

    @property
    def context(self) -> Any:
        """The primary context. It is retained on first use, because it takes device memory."""
        with self._context_lock:
            if self._context is None:
                try:
                    self._context = self._pycuda_device.retain_primary_context()
                except pycuda.MemoryError as error:
                    raise MemoryError(f"the {self.name} has too little free memory for a CUDA context") from error
        return self._context

    def __enter__(self) -> None:
        (self._context or self.context).push()

    def __exit__(self, *_: object) -> None:
        self._context.pop()

    def get_kernel(self, variant: KernelVariant, argument_format: str, shared_memory_bytes: int = 0) -> Kernel:
        """Return a kernel, compiling and loading it on first use. The context must be current.

        Args:
            variant: The source file and its macros.
            argument_format: The layout of the kernel's parameters, as a `struct` format string.
            shared_memory_bytes: The maximum dynamic shared memory that it will be launched with.
        """
        if (key := (variant, self.target_arch)) not in self._kernels:
            with self._kernel_locks.setdefault(key, threading.Lock()):  # so that only one thread compiles it
                if key not in self._kernels:
                    self._kernels[key] = self._load_kernel(variant, argument_format, shared_memory_bytes)
        return self._kernels[key]

    def _load_kernel(self, variant: KernelVariant, argument_format: str, shared_memory_bytes: int) -> Kernel:
        cubin = compiler.compile_kernel(variant, self.architecture, self.target_arch)
        with driver.relax_capture_mode():
            function = pycuda.module_from_buffer(cubin).get_function(variant.symbol)
        if shared_memory_bytes:
            function.set_attribute(pycuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory_bytes)
        spilled_bytes = function.get_attribute(pycuda.function_attribute.LOCAL_SIZE_BYTES)
        # The public prepared_async_call wraps _launch_kernel, but imports a module on every call.
        return Kernel(function._launch_kernel, struct.Struct(argument_format).pack, spilled_bytes)

    def make_out_of_memory_error(self, requested_bytes: int) -> MemoryError:
        """Return the error for a failed allocation, with the device's free and total memory."""
        free, total = pycuda.mem_get_info()
        return MemoryError(
            f"the {self.name} is out of memory: {requested_bytes / 1e6:,.0f} MB are needed, "
            f"and {free / 1e6:,.0f} of {total / 1e6:,.0f} MB are free"
        )


def _read_architecture_limit() -> int:
    text = os.environ.get("NUQCODEC_CUDA_ARCH") or "9999"
    if not text.isdecimal() or int(text) < _MIN_ARCHITECTURE:
        raise ValueError(
            f"NUQCODEC_CUDA_ARCH must be an integer of at least {_MIN_ARCHITECTURE}, such as 75, got {text!r}"
        )
    return int(text)


def leak_reference(value: object) -> None:
    """Prevent `value` from ever being finalized.

    PyCUDA warns about resources that it cannot free at interpreter shutdown, although the driver frees them at exit.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
