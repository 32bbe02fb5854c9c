"""The quantization formats and their storage sizes."""

import enum
import math
from collections.abc import Sequence
from typing import Self

SFP_MAX = 1.875
"""The maximum magnitude that SFP and NUQ represent, in units of the tensor scale."""
TILE = 256
"""The number of weights that an encoder processes at once: ggml's super-block size. Splitting the flattened tensor
at multiples of it does not change the encoded bytes."""


class _Trait(enum.Flag):
    """The properties that distinguish a format from ggml's weight formats. `Format` documents them."""

    NONE = 0
    FLAT = enum.auto()
    TENSOR_SCALE = enum.auto()
    SFP_VALUES = enum.auto()
    ACTIVATIONS = enum.auto()


class Format(enum.StrEnum):
    """A quantization format. A member is a string equal to its name, and `Format("q4_k")` ignores case.

    The byte layout of a block, with its scale type and codebook, is described in `nuqcodec/formats/format.h`.

    Attributes:
        block_size: The number of weights in one block.
        block_bytes: The storage size of one block.
        is_flat: Whether the flattened tensor is encoded, at any length, so that blocks may cross rows (NUQ, SFP).
        has_tensor_scale: Whether one scale, `QuantizedTensor.scale`, multiplies the whole tensor (NUQ, SFP).
        has_int8_levels: Whether a weight is an integer of up to 8 bits times a scale, plus an optional offset, so that
            integer dot products with quantized activations apply (all of ggml's formats).
        max_magnitude: The magnitude, in units of the tensor scale, at which the codes saturate: `SFP_MAX` for NUQ and
            SFP, and infinity for formats whose blocks have scales.
        for_activations: Whether the format is meant for activations, and is only rounded to nearest (Q8_1, Q8_K).
    """

    block_size: int
    block_bytes: int
    is_flat: bool
    has_tensor_scale: bool
    has_int8_levels: bool
    max_magnitude: float
    for_activations: bool

    NUQ = "NUQ", 256, 144, _Trait.FLAT | _Trait.TENSOR_SCALE | _Trait.SFP_VALUES
    SFP = "SFP", 1, 1, _Trait.FLAT | _Trait.TENSOR_SCALE | _Trait.SFP_VALUES
    Q2_K = "Q2_K", 256, 84
    Q3_K = "Q3_K", 256, 110
    Q4_K = "Q4_K", 256, 144
    Q5_K = "Q5_K", 256, 176
    Q6_K = "Q6_K", 256, 210
    Q8_K = "Q8_K", 256, 292, _Trait.ACTIVATIONS
    Q8_0 = "Q8_0", 32, 34
    Q8_1 = "Q8_1", 32, 36, _Trait.ACTIVATIONS
    Q4_0 = "Q4_0", 32, 18
    Q4_1 = "Q4_1", 32, 20
    Q5_0 = "Q5_0", 32, 22
    Q5_1 = "Q5_1", 32, 24
    IQ4_NL = "IQ4_NL", 32, 18
    IQ4_XS = "IQ4_XS", 256, 136

    def __new__(cls, name: str, block_size: int = 0, block_bytes: int = 0, traits: _Trait = _Trait.NONE) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.block_size, member.block_bytes = block_size, block_bytes
        member.is_flat = _Trait.FLAT in traits
        member.has_tensor_scale = _Trait.TENSOR_SCALE in traits
        member.has_int8_levels = _Trait.SFP_VALUES not in traits
        member.max_magnitude = SFP_MAX if _Trait.SFP_VALUES in traits else math.inf
        member.for_activations = _Trait.ACTIVATIONS in traits
        return member

    @classmethod
    def _missing_(cls, value: object) -> "Format":
        return parse_format(value)

    @property
    def bits_per_weight(self) -> float:
        """The storage cost of a weight in a full block, including the block's scales or table."""
        return 8 * self.block_bytes / self.block_size

    def supports_shape(self, shape: Sequence[int]) -> bool:
        """Return whether the format can store a tensor of `shape`.

        A tensor needs at least one dimension. Except in flat formats, `shape[-1]` must be a multiple of `block_size`.
        """
        return len(shape) > 0 and (self.is_flat or shape[-1] % self.block_size == 0)

    def packed_size(self, count: int) -> int:
        """Return the number of bytes that store `count` weights. Unless it is flat, they must be whole blocks."""
        block_count, remainder = divmod(count, self.block_size)
        # Only NUQ has partial blocks: the full 16-byte table, followed by 4 bits per weight.
        return block_count * self.block_bytes + (remainder and 16 + (remainder + 1) // 2)


_FORMATS_BY_NAME: dict[str, Format] = {format.value: format for format in Format}


def formats() -> tuple[Format, ...]:
    """Return all supported formats."""
    return tuple(Format)


def parse_format(name: object) -> Format:
    """Return the format called `name`, ignoring case. Raise TypeError or ValueError if there is none."""
    if not isinstance(name, str):
        raise TypeError(f"format must be a string, got {type(name).__name__}")
    format = _FORMATS_BY_NAME.get(name) or _FORMATS_BY_NAME.get(name.upper())
    if format is None:
        raise ValueError(f"unknown format {name!r}; expected one of {', '.join(Format)}")
    return format


def make_shape_error(format: Format, shape: Sequence[int]) -> ValueError:
    """Return the error for a shape that `format.supports_shape` rejects."""
    if not shape:
        return ValueError("shape must have at least one dimension, got ()")
    alternatives = ", ".join(other for other in Format if other.supports_shape(shape))
    return ValueError(
        f"{format} requires the last dimension to be a multiple of {format.block_size}, got shape {tuple(shape)}; "
        f"the formats that support this shape are {alternatives}"
    )
