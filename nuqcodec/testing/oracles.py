"""Reference codecs and error metrics in NumPy, which share no code with the implementation under test."""

from typing import Any

import gguf
import numpy as np

from nuqcodec.testing.samples import AnyArray

F16_SCALE_OFFSETS: dict[str, tuple[int, ...]] = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    **dict.fromkeys(["Q4_K", "Q5_K", "Q4_1", "Q5_1"], (0, 2)),
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "Q8_1", "IQ4_NL", "IQ4_XS"], (0,)),
}
"""The byte offsets of the float16 scales within one block of each format."""
_SFP_MAGNITUDES = [
    0,
    *((4 + code % 4) * 2.0 ** (code // 4 - 25) for code in range(1, 64)),
    *((8 + code % 8) * 2.0 ** (code // 8 - 18) for code in range(64, 128)),
]
SFP_TABLE = np.outer([1, -1], _SFP_MAGNITUDES).astype(np.float32).reshape(-1)
"""The float32 value of each of the 256 SFP codes."""
SFP_VALUES = np.unique(SFP_TABLE).astype(np.float64)
"""The 255 distinct SFP values, in ascending order."""


def decode_bytes(data: AnyArray, format: str, element_count: int) -> Any:
    """Decode without applying the tensor scale.

    Args:
        data: The encoded bytes, as a flat uint8 array.
        format: The format's name.
        element_count: The number of weights in `data`.

    Returns:
        A float32 array of shape (element_count,).
    """
    if format == "SFP" or not element_count:
        return SFP_TABLE[data]
    if format == "NUQ":
        # A group of 256 weights takes 144 bytes: 16 SFP centroids, then a 4-bit centroid index for each weight.
        group_index, element_index = np.divmod(np.arange(element_count), 256)
        centroid_index = data[144 * group_index + 16 + element_index // 2] >> 4 * (element_index % 2) & 15
        return SFP_TABLE[data[144 * group_index + centroid_index]]
    with np.errstate(all="ignore"):
        if format == "Q8_1":
            blocks = data.view([("d", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)])
        elif format == "Q8_K":
            blocks = data.view([("d", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)])
        else:
            return gguf.dequantize(data, gguf.GGMLQuantizationType[str(format)]).reshape(-1)
        return (blocks["d"].astype(np.float32)[:, None] * blocks["codes"]).reshape(-1)


def encode_q8_1(values: AnyArray) -> AnyArray:
    """Return the Q8_1 bytes of `values` as ggml's reference encoder computes them, as a flat uint8 array."""
    blocks = values.astype(np.float32).reshape(-1, 32)
    scale = abs(blocks).max(1, keepdims=True) / np.float32(127)
    scaled = (blocks * (1 / scale)).astype(np.float64)
    codes = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int8)  # ties round away from zero
    sums = scale * codes.sum(1, keepdims=True).astype(np.float32)
    return np.hstack([field.view(np.uint8) for field in (scale.astype("f2"), sums.astype("f2"), codes)]).reshape(-1)


def encode_q8_k(values: AnyArray) -> AnyArray:
    """Return the Q8_K bytes of `values` as ggml's reference encoder computes them, as a flat uint8 array."""
    blocks = values.astype(np.float32).reshape(-1, 256)
    inverse_scale = np.float32(-127) / np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1)
    codes = np.rint(blocks * inverse_scale).astype(np.int8)
    sums = codes.reshape(-1, 16, 16).sum(2).astype("<i2")
    return np.hstack([field.view(np.uint8) for field in (1 / inverse_scale, codes, sums)]).reshape(-1)


def compute_squared_error(values: Any, decoded: Any, error_weights: Any = 1) -> float:
    """Return `sum(error_weights * (decoded - values) ** 2)` in float64. The arguments broadcast."""
    difference = np.asarray(decoded, np.float64) - np.asarray(values, np.float64)
    return float(np.sum(error_weights * difference**2))


def compute_weighted_error(values: AnyArray, decoded: AnyArray, importance: AnyArray | None = None) -> float:
    """Compute the objective that the encoders of ggml's formats minimize.

    Args:
        values: The original weights, of shape (..., K) and with a multiple of 256 elements.
        decoded: The decoded weights, of the same shape.
        importance: The importance of each column, of shape (K,). None means 1.

    Returns:
        The sum of squared errors, each multiplied by `importance * sqrt(2 * mean_square + value ** 2)`, where
        `mean_square` is taken over the value's super-block of 256 weights.
    """
    super_blocks = np.asarray(values, np.float64).reshape(-1, 256)
    magnitude = np.sqrt(2 * (super_blocks**2).mean(1, keepdims=True) + super_blocks**2).reshape(values.shape)
    return compute_squared_error(values, decoded, magnitude * (1 if importance is None else importance))


def compute_min_nuq_error(group: AnyArray, error_weights: AnyArray | None = None) -> float:
    """Compute the exact minimum of the squared error over all tables of 16 SFP centroids, by dynamic programming.

    Args:
        group: The weights of one NUQ group, as a flat array, already divided by the tensor scale.
        error_weights: The factor of each weight's squared error, of the same shape. None means 1.

    Returns:
        The minimum weighted sum of squared errors.
    """
    values = np.asarray(group, np.float64)
    errors = (values - SFP_VALUES[:, None]) ** 2 * (1 if error_weights is None else error_weights)
    is_above = values > SFP_VALUES[:, None]
    # edge_costs[i, j] is the error of the weights that lie between adjacent centroids SFP_VALUES[i] and SFP_VALUES[j].
    edge_costs = np.array(
        [(np.minimum(errors[i], errors) * (is_above[i] & ~is_above)).sum(1) for i in range(len(errors))]
    )
    edge_costs[np.tril_indices(len(errors), -1)] = np.inf
    path_costs = (errors * ~is_above).sum(1)
    for _ in range(15):
        path_costs = (path_costs[:, None] + edge_costs).min(0)
    return float((path_costs + (errors * is_above).sum(1)).min())
