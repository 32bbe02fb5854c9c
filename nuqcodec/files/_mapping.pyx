"""Maps files without holding a descriptor for each, as `mmap.mmap(trackfd=False)` does from Python 3.13 on."""

from libc.errno cimport errno
from posix.mman cimport MAP_FAILED, MAP_FIXED, MAP_SHARED, PROT_READ, mmap as map_pages

import mmap
import os


def map_file(int descriptor, size_t size):
    """Map the first `size` bytes of an open file, read-only. `descriptor` may be closed afterwards."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    cdef const unsigned char[::1] view = memory
    # MAP_FIXED replaces the anonymous pages with the file, so `memory` unmaps the file when it is freed.
    if map_pages(<void *>&view[0], size, PROT_READ, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED:
        raise OSError(errno, os.strerror(errno))
    return memory
