"""Allocates aligned host memory for prepared weights."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20


def allocate_aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Allocate an uninitialized array that is aligned to a cache line, in huge pages if it has at least 2 MiB.

    A matmul reads every weight once, so with small pages it spends a fifth of its time on TLB misses.

    Args:
        size: The number of bytes.

    Returns:
        A writable array of shape (size,).
    """
    if size < _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        padded = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
        return padded[-padded.ctypes.data % _CACHE_LINE_BYTES :][:size]
    mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)  # the padding is never touched, so uses no RAM
    padded = np.frombuffer(mapping, np.uint8)
    start = -padded.ctypes.data % _HUGE_PAGE_BYTES
    with contextlib.suppress(OSError):  # the operating system may lack transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return padded[start : start + size]
