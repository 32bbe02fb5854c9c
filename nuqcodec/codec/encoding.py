"""The Python side of encoding: selects the tensor scale, and builds the error for an invalid weight."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.codec import _native
from nuqcodec.core.formats import SFP_MAX, TILE, Format
from nuqcodec.errors import EncodeError

_MAX_Q8_1_MAGNITUDE = 127 * 65504
"""The maximum code times the maximum float16 scale."""


def compute_tensor_scale(absmax: float) -> float:
    """Return the smallest power of two `scale` with `absmax / scale <= SFP_MAX`, or 1 if `absmax` is 0.

    The result is clamped to the range of normal float32 values.
    """
    if not absmax:
        return 1.0
    # An infinite absmax gives the maximum scale, so that the encoder rejects only the weights that are not finite.
    fraction, exponent = math.frexp(min(absmax, 2.0**128))
    exponent -= 2 * fraction <= SFP_MAX
    return math.ldexp(1, min(max(exponent, -126), 127))


def encode_into(
    packed: NDArray[np.uint8],
    weights: NDArray[Any],
    format: Format,
    importance: NDArray[np.float32] | None,
    effort: str,
    scale: float,
) -> int:
    """Encode `weights / scale` into the start of `packed`.

    Args:
        packed: A writable, contiguous buffer of at least `format.packed_size(weights.size)` bytes.
        weights: Floats of shape (..., K), with any strides and byte order.
        format: The target format.
        importance: Contiguous, of shape (matrix_count, K) or (1, K), or None.
        effort: "fast", "default" or "best".
        scale: The tensor scale for NUQ and SFP, and 1 for other formats.

    Returns:
        The number of unused NUQ centroids, or 0 for other formats.

    Raises:
        EncodeError: `format` cannot represent a weight. `packed` may have been partly written.
    """
    unused_centroid_count, invalid_start = _native.encode_tiles(weights, format, importance, effort, scale, packed)
    if invalid_start is not None:
        tile = weights.flat[invalid_start : invalid_start + TILE]
        raise make_encode_error(tile, invalid_start, weights.shape, format, scale)
    return unused_centroid_count


def make_encode_error(
    tile: NDArray[Any], start: int, shape: tuple[int, ...], format: Format, scale: float
) -> EncodeError:
    """Return the error for a tile that an encoder rejected, with the position of the weight that caused it.

    Args:
        tile: The flat weights of the tile, at most `TILE` of them.
        start: The flat index of `tile[0]` in the tensor.
        shape: The shape of the tensor.
        format: The target format.
        scale: The tensor scale.
    """
    with np.errstate(invalid="ignore"):
        tile = tile.astype(np.float64)
    index = int(np.abs(tile).argmax())  # the first NaN, if there is one
    if not np.isfinite(tile[index]):
        reason = "only finite weights can be encoded"
    elif math.isfinite(format.max_magnitude):
        reason = f"{format} represents magnitudes up to {format.max_magnitude * scale:g} at a scale of {scale:g}"
    else:
        reason = f"its magnitude is too large for the scales of {format}"
        if format is Format.Q8_1 and abs(tile[index]) <= _MAX_Q8_1_MAGNITUDE:
            blocks = tile.reshape(-1, format.block_size)
            block_index = int(np.abs(blocks.sum(1)).argmax())
            index = block_index * format.block_size + int(np.abs(blocks[block_index]).argmax())
            reason = f"its block sums to {blocks[block_index].sum():g}, which overflows the float16 sum of {format}"
    return EncodeError(np.unravel_index(start + index, shape), float(tile[index]), reason)
