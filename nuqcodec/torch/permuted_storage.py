"""Keeps a matrix packed whose file has its columns in another order, by permuting the input of each matmul."""

import copy
import dataclasses
import json
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from nuqcodec.models.configs import LayerPrecision
from nuqcodec.torch.storage import QuantizedStorage

ColumnGrid = tuple[int, int]
"""`(a, b)`: the K columns form a grid of a by b equal slices, such as heads, which is stored transposed."""


def transpose_column_grid(x: Tensor, grid: ColumnGrid) -> Tensor:
    """Permute the last axis of `x` from the model's order to the stored one."""
    return torch.unflatten(x, -1, (*grid, -1)).transpose(-3, -2).flatten(-3)


def restore_column_order(x: Tensor, grid: ColumnGrid) -> Tensor:
    """Permute the last axis of `x` from the stored order to the model's."""
    return transpose_column_grid(x, (grid[1], grid[0]))


@dataclasses.dataclass(eq=False, repr=False)
class PermutedStorage(QuantizedStorage):
    """An `(N, K)` matrix that was quantized with permuted columns. Its matmuls and decoded values hide that order.

    Attributes:
        column_grid: The permutation.
    """

    column_grid: ColumnGrid = (1, 1)

    def set_precision(self, precision: LayerPrecision) -> None:
        """Set `precision` and update `descriptor`, which also holds `column_grid`."""
        self.precision = precision
        fields = (self.format, self.shape, self.scale, precision)
        self.descriptor = json.dumps((*fields, {"column_grid": self.column_grid}))

    @property
    def _stored(self) -> QuantizedStorage:
        return QuantizedStorage(self.qdata, self.format, self.shape, self.scale, self.precision)

    def to_quantized(self) -> NoReturn:
        """Raise `ValueError`, since a `QuantizedTensor` cannot describe the permutation."""
        raise ValueError("a weight that was quantized with permuted columns cannot be a QuantizedTensor")

    def get_portable_bytes(self) -> Tensor:
        """Return the portable bytes, with the columns in their stored order."""
        return self._stored.get_portable_bytes()

    def _copy_to_device(self, device: torch.device) -> QuantizedStorage:
        return permute_storage(self._stored.to(device), self.column_grid)

    def compute_linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `QuantizedStorage.compute_linear`, for `x` in the model's order."""
        if x.dtype is torch.float64:  # the base class would convert it and call this method again
            return self.compute_linear(x.float(), bias).double()
        return super().compute_linear(transpose_column_grid(x, self.column_grid), bias)

    def decode_rows(self, dtype: torch.dtype, rows: Tensor | slice | None = None) -> Tensor:
        """Decode as `QuantizedStorage.decode_rows` does, with the columns in the model's order."""
        return restore_column_order(self._stored.decode_rows(dtype, rows), self.column_grid)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return dataclasses.replace(self, qdata=copy.deepcopy(self._stored).qdata)

    def __reduce__(self) -> tuple[Any, ...]:
        return permute_storage, (self._stored, self.column_grid)


def permute_storage(stored: QuantizedStorage, column_grid: ColumnGrid) -> QuantizedStorage:
    """Wrap a matrix whose columns are in the stored order of `column_grid`, without copying it.

    Pickles refer to this function by its module and name.

    Raises:
        ValueError: `stored` is not a matrix, or the grid does not divide its columns.
    """
    a, b = column_grid
    if len(stored.shape) != 2 or min(a, b) < 1 or stored.shape[1] % (a * b):
        raise ValueError(f"column_grid {column_grid} does not match weights of shape {stored.shape}")
    return PermutedStorage(stored.qdata, stored.format, stored.shape, stored.scale, stored.precision, (a, b))
