"""Stores the precision of each packed weight in a file's metadata, and restores it on loading."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nuqcodec.models.configs import LAYER_PRECISIONS, PRECISION_KEY_PREFIX
from nuqcodec.torch.tensor_subclass import find_packed_weights


def make_precision_metadata(model: nn.Module) -> dict[str, list[str]]:
    """Return metadata with one key for each precision in use, which lists the names of its packed weights."""
    metadata: dict[str, list[str]] = {}
    for name, weight in find_packed_weights(model).items():
        metadata.setdefault(PRECISION_KEY_PREFIX + weight.quantized_storage.precision, []).append(name)
    return metadata


def restore_precisions(model: nn.Module, metadata: Mapping[str, Any], parameter_names: Mapping[str, str]) -> None:
    """Apply the result of `make_precision_metadata`. `parameter_names` maps stored tensor names to the model's."""
    weights = find_packed_weights(model)
    for precision in LAYER_PRECISIONS:
        stored_names = metadata.get(PRECISION_KEY_PREFIX + precision)
        for stored_name in stored_names if isinstance(stored_names, list) else ():
            if (name := parameter_names.get(str(stored_name), str(stored_name))) in weights:
                weights[name].quantized_storage.set_precision(precision)
