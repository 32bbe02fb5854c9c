"""Device allocations and a caching allocator.

PyCUDA's own allocations leak, and its pool aborts, when they are finalized while their context is not current.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pycuda import driver as pycuda

from nuqcodec_cuda.runtime import driver
from nuqcodec_cuda.runtime.device import CudaDevice


class Allocation:
    """Device memory at `pointer` that is freed on finalization, on any thread. Freeing synchronizes the GPU."""

    def __init__(self, device: CudaDevice, size: int) -> None:
        self.device = device
        with device, driver.relax_capture_mode():
            self._memory = pycuda.mem_alloc(max(size, 1))
        self.pointer = int(self._memory)

    def __del__(self, relax_capture_mode: Any = driver.relax_capture_mode) -> None:
        if hasattr(self, "_memory"):
            with self.device, relax_capture_mode():
                self._memory.free()


class PooledBuffer:
    """Device memory at `pointer` that returns to its pool's free list when this object is finalized."""

    __slots__ = ("_free_list", "_pool", "pointer")

    def __init__(self, pool: "MemoryPool", free_list: list[int], pointer: int) -> None:
        self._pool, self._free_list, self.pointer = pool, free_list, pointer

    def __del__(self) -> None:
        self._free_list.append(self.pointer)


def round_up_to_size_class(size: int) -> int:
    """Round a byte count up to one of four sizes per power of two or, below 4096, to a multiple of 512."""
    return size + -size % (512 if size < 4096 else 1 << size.bit_length() - 3)


class MemoryPool:
    """Caches device memory for later work on one stream, because cuMemAlloc is slow and cuMemFree synchronizes.

    Attributes:
        free_lists: The unused addresses of each size class.
    """

    def __init__(self, allocate_memory: Callable[[int], Allocation]) -> None:
        self._allocate_memory = allocate_memory
        # Buffers do not own their allocations: for a buffer in a reference cycle, the GC would free the memory.
        self._allocations: dict[int, Allocation] = {}
        self.free_lists: defaultdict[int, list[int]] = defaultdict(list)

    def acquire_pointer(self, free_list: list[int], size_class: int) -> int:
        """Pop an address from `free_list`, or allocate one. The caller must append it to `free_list` after use."""
        try:
            return free_list.pop()
        except IndexError:
            allocation = self._allocate_memory(size_class)
        self._allocations[allocation.pointer] = allocation
        return allocation.pointer

    def allocate_buffer(self, size: int) -> PooledBuffer:
        """Return a buffer of at least `size` bytes."""
        free_list = self.free_lists[size_class := round_up_to_size_class(size)]
        return PooledBuffer(self, free_list, self.acquire_pointer(free_list, size_class))

    def count_unused_bytes(self) -> int:
        """Return the total size of the free lists."""
        return sum(size_class * len(free_list) for size_class, free_list in list(self.free_lists.items()))

    def release_unused(self) -> None:
        """Return the memory in the free lists to the driver."""
        for free_list in list(self.free_lists.values()):
            with contextlib.suppress(IndexError):  # other threads may pop concurrently
                while True:
                    del self._allocations[free_list.pop()]
