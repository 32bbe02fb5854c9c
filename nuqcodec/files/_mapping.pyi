"""Type stub for _mapping.pyx."""

import mmap

def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Map the first `size` bytes of an open file, read-only. `descriptor` may be closed afterwards."""
