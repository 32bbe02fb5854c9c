"""Stores gate and up projections of different formats as the one parameter that transformers' experts expect."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from nuqcodec.models.configs import LayerPrecision
from nuqcodec.torch.permuted_storage import permute_storage
from nuqcodec.torch.storage import QuantizedStorage

_PART_ALIGNMENT = 256


class _PartLayout(NamedTuple):
    """The encoding of one part, and its range of bytes in `qdata`."""

    format: str
    scale: float
    start: int
    stop: int


@dataclasses.dataclass(eq=False, repr=False)
class ConcatenatedStorage(QuantizedStorage):
    """Equally shaped batches of matrices, each with its own format and scale, concatenated along N.

    The parts share one `qdata`, so the custom operators and `PackedWeight` treat them as one tensor.

    Attributes:
        format: The parts' formats, joined by `+`.
        layouts: The encoding and position of each part.
    """

    layouts: tuple[_PartLayout, ...] = ()

    def set_precision(self, precision: LayerPrecision) -> None:
        """Set `precision` and update `descriptor`, which also holds `layouts`."""
        self.precision = precision
        self.descriptor = json.dumps((self.format, self.shape, self.scale, precision, *self.layouts))
        vars(self).pop("parts", None)

    @functools.cached_property
    def parts(self) -> tuple[QuantizedStorage, ...]:
        """Views of the parts, in order."""
        shape = (self.shape[0], self.shape[1] // len(self.layouts), self.shape[2])
        return tuple(
            QuantizedStorage(self.qdata[start:stop], format, shape, scale, self.precision)
            for format, scale, start, stop in self.layouts
        )

    def to_quantized(self) -> NoReturn:
        """Raise `ValueError`, since a `QuantizedTensor` has one format."""
        raise ValueError(f"weights of the concatenated formats {self.format} cannot be one QuantizedTensor")

    def get_portable_bytes(self) -> Tensor:
        """Return the portable bytes of one part after another."""
        return torch.cat([part.get_portable_bytes() for part in self.parts])

    def _copy_to_device(self, device: torch.device) -> QuantizedStorage:
        return concatenate_storages([part.to(device) for part in self.parts])

    def select_matrix(self, index: int) -> None:
        """Return None, since the bytes of one matrix are not contiguous."""

    def compute_indexed_linear(self, x: Tensor, indices: Tensor, bias: Tensor | None) -> Tensor:
        """Compute `QuantizedStorage.compute_indexed_linear` with one matmul for each part."""
        y = torch.cat([part.compute_indexed_linear(x, indices, None) for part in self.parts], -1)
        return y if bias is None else y.add_(bias[indices])

    def decode_rows(self, dtype: torch.dtype, rows: Tensor | slice | None = None) -> Tensor:
        """Decode the matrices that `rows` selects, as `QuantizedStorage.decode_rows` does."""
        return torch.cat([part.decode_rows(dtype, rows) for part in self.parts], -2)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return dataclasses.replace(self, qdata=nn.Parameter(self.qdata.clone(), requires_grad=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return concatenate_storages, (self.parts,)


def concatenate_storages(parts: Sequence[QuantizedStorage]) -> QuantizedStorage:
    """Concatenate storages of one shape `(batch, N, K)`, device and precision along N. A single one is not copied.

    Pickles refer to this function by its module and name.
    """
    first, layouts, start = parts[0], [], 0
    if len(parts) == 1:
        return first
    for part in parts:
        layouts.append(_PartLayout(part.format, part.scale, start, start + len(part.qdata)))
        start += len(part.qdata) + -len(part.qdata) % _PART_ALIGNMENT
    with torch.inference_mode(False):
        qdata = first.qdata.new_zeros(layouts[-1].stop)
        for part, layout in zip(parts, layouts, strict=True):
            qdata[layout.start : layout.stop] = part.qdata
        qdata = nn.Parameter(qdata, requires_grad=False)
    (batch, n, k), format = first.shape, "+".join(part.format for part in parts)
    return ConcatenatedStorage(qdata, format, (batch, n * len(parts), k), 1.0, first.precision, tuple(layouts))


def wrap_qdata(qdata: Tensor, descriptor: str) -> QuantizedStorage:
    """Wrap prepared bytes without copying them, given the `descriptor` of the storage that they belong to."""
    format, shape, scale, precision, *layouts = json.loads(descriptor)
    fields = (qdata, format, tuple(shape), scale, precision)
    if layouts and isinstance(layouts[0], dict):
        return permute_storage(QuantizedStorage(*fields), **layouts[0])
    return (
        ConcatenatedStorage(*fields, tuple(map(_PartLayout._make, layouts))) if layouts else QuantizedStorage(*fields)
    )
