"""Arithmetic on sizes and address ranges."""

from typing import NamedTuple


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)


def check_no_overlap(out_pointer: int, out_bytes: int, input_pointer: int, input_bytes: int, input_name: str) -> None:
    """Raise ValueError if the output's address range overlaps that of an input."""
    if input_pointer < out_pointer + out_bytes and out_pointer < input_pointer + input_bytes:
        raise ValueError(f"out overlaps {input_name}")


class OperandExtents(NamedTuple):
    """The memory that a matmul's operands occupy, in bytes from the address of their first element."""

    x_start: int
    x_end: int
    bias_bytes: int
    out_bytes: int
    indices_bytes: int = 0

    def check_aliasing(self, x_pointer: int, bias_pointer: int, out_pointer: int, indices_pointer: int = 0) -> None:
        """Raise ValueError if the output overlaps an input. The pointer of an absent input is 0."""
        x_start, x_end, bias_bytes, out_bytes, indices_bytes = self
        check_no_overlap(out_pointer, out_bytes, x_pointer + x_start, x_end - x_start, "x")
        if bias_pointer:
            check_no_overlap(out_pointer, out_bytes, bias_pointer, bias_bytes, "the bias")
        if indices_pointer:
            check_no_overlap(out_pointer, out_bytes, indices_pointer, indices_bytes, "indices")
