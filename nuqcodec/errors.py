"""The exceptions that nuqcodec defines. All are subclasses of ValueError."""

from collections.abc import Iterable
from typing import SupportsIndex


class EncodeError(ValueError):
    """A weight is NaN, infinite or too large for the target format.

    Attributes:
        position: The index of the weight, with one integer per dimension.
        value: The value of the weight.
        problem: The reason why the format cannot represent it.
        tensor: The name of the tensor, or "" if it has none.
    """

    def __init__(self, position: Iterable[SupportsIndex], value: float, problem: str, tensor: str = "") -> None:
        self.position = tuple(int(index) for index in position)
        self.value, self.problem, self.tensor = value, problem, tensor
        super().__init__(self.position, value, problem, tensor)

    def __str__(self) -> str:
        tensor_clause = f" of tensor {self.tensor!r}" if self.tensor else ""
        value = "NaN" if self.value != self.value else f"{self.value:g}"
        return f"the weight at {self.position}{tensor_clause} is {value}: {self.problem}"


class RowError(IndexError, ValueError):
    """A row index, an expert index or a range of elements is out of bounds."""


class FileFormatError(ValueError):
    """A file or directory is corrupt, truncated or of an unexpected format."""


class BackendError(ValueError):
    """A backend is not installed, cannot run on this machine, or does not support the operation, format or device."""
