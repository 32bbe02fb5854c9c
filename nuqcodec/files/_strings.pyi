"""Type stub for _strings.pyx."""

from collections.abc import Iterable

def read_strings(data: memoryview, position: int, count: int, decode: bool) -> tuple[list[str], int]:
    """Read `count` strings at byte offset `position`, each a uint64 length followed by that many bytes.

    Returns the strings (an empty list unless `decode`) and the offset of their end. An offset above `len(data)` means
    that `data` is truncated and the list is incomplete.
    """

def pack_strings(strings: Iterable[str]) -> bytearray:
    """Serialize each string as a uint64 length followed by its UTF-8 bytes."""
