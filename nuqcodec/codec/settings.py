"""The process-wide thread count and ISA, and their defaults from the environment."""

import operator
import os

from nuqcodec.codec import _native

_ALLOWED_ISAS = {"avx512": ("avx512", "avx2"), "avx2": ("avx2",), "neon": ("neon",), "portable": ()}
"""The ISAs that each value of NUQCODEC_ISA allows. The portable kernels are always allowed."""


def set_num_threads(count: int) -> None:
    """Set the number of CPU threads that each later operation uses, for the whole process.

    Args:
        count: The thread count, from 1 to 1024. It includes the calling thread.

    Raises:
        TypeError: `count` is not an integer.
        ValueError: `count` is out of range.
    """
    if not 1 <= operator.index(count) <= _native.MAX_THREADS:
        raise ValueError(f"the thread count must be from 1 to {_native.MAX_THREADS}, got {count}")
    _native.set_num_threads(count)


def get_num_threads() -> int:
    """Return the number of CPU threads that each operation uses.

    The default is OMP_NUM_THREADS or, if that is not set, the number of cores that the process may use.
    """
    return _native.get_num_threads()


def _get_default_thread_count() -> int:
    # OpenMP accepts a list with one count per nesting level, and ignores invalid values.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return min(int(outermost), _native.MAX_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def configure_from_environment() -> None:
    """Apply OMP_NUM_THREADS and NUQCODEC_ISA. Raise ValueError if NUQCODEC_ISA is not a known ISA."""
    _native.set_num_threads(_get_default_thread_count())
    if max_isa := os.environ.get("NUQCODEC_ISA", "").lower():
        if max_isa not in _ALLOWED_ISAS:
            raise ValueError(f"NUQCODEC_ISA must be one of {', '.join(_ALLOWED_ISAS)}, got {max_isa!r}")
        allowed = [name for name in _native.get_supported_isas() if name in _ALLOWED_ISAS[max_isa]]
        _native.set_isa(allowed[0] if allowed else "portable")
