"""The types that gemma.cpp accepts for each tensor of a model."""

import re
from collections.abc import Mapping

from nuqcodec.files import Metadata, TensorInfo
from nuqcodec.files.gemma_config import CONFIG_KEY, find_weight_type_offset
from nuqcodec.files.sbs import SBS_SUFFIX

_TYPES_BY_WIDTH = ("NUQ", "SFP", "BF16", "F32")
_NARROWEST_TYPES = {
    "NUQ": re.compile(r"(qkv[12]_w|gating[12]_w|linear_w|att_w)_\d+"),
    # gemma.cpp splits or reshapes these by row pointer while loading, and NUQ rows are not byte-addressable.
    "SFP": re.compile(r"(qkv|q|k|v|gating|att)_ein_\d+"),
    "F32": re.compile(r"(attn_ob|\w+_b|img_\w+_bias|img_pos_emb)(_\d+)?"),
}
"""All other tensors, such as the embedding and the vision encoder's matrices, need at least BF16."""


def is_gemma_model(container: str, metadata: Metadata) -> bool:
    """Return whether `container` is .sbs and `metadata` has a gemma.cpp model config."""
    if container != SBS_SUFFIX or not isinstance(config := metadata.get(CONFIG_KEY), bytes | list):
        return False
    is_bytes = isinstance(config, bytes) or metadata.types.get(CONFIG_KEY) == "array[uint8]"
    return is_bytes and find_weight_type_offset(bytes(config)) is not None


def _select_wider_type(first: str, second: str) -> str:
    """Return `first`, unless both are gemma.cpp's float or packed types, and `second` is wider."""
    return max(first, second, key=_TYPES_BY_WIDTH.index) if {first, second} <= set(_TYPES_BY_WIDTH) else first


def select_accepted_type(name: str, requested_type: str) -> str:
    """Return `requested_type`, or the narrowest wider one that gemma.cpp accepts for tensor `name`."""
    narrowest = next((type for type, pattern in _NARROWEST_TYPES.items() if pattern.fullmatch(name)), "BF16")
    return _select_wider_type(requested_type, narrowest)


def select_accepted_types(infos: Mapping[str, TensorInfo], types: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return `types`, with a wider type wherever gemma.cpp requires one. None denotes a tensor that is copied."""
    accepted = {name: type and select_accepted_type(name, type) for name, type in types.items()}
    for name, type in accepted.items():
        # One kernel multiplies by both gating matrices of a layer, so they need the same type.
        if type and (match := re.fullmatch(r"gating([12])(_w_\d+)", name)):
            sibling_name = f"gating{3 - int(match[1])}{match[2]}"
            if sibling_name in accepted:
                accepted[name] = _select_wider_type(type, accepted[sibling_name] or infos[sibling_name].type)
    return accepted
