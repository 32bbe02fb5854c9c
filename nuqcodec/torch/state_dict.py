"""Hooks that save packed weights in state dicts as portable bytes, and load them again.

The size does not identify the format: four formats use 4.5 bits per weight. So each weight `name` has a second entry,
`name_format`, with its format, shape, scale and precision as JSON in a uint8 tensor. A weight of several
formats lists those of its parts under `parts`, a batch of matrices says whether it is `transposed`, and a matrix
with permuted columns has its `column_grid`.

A pickled module refers to the two hooks by their module and name.
"""

import itertools
import json
import math
from typing import Any

import torch
from torch import Tensor, nn

from nuqcodec.core.formats import Format
from nuqcodec.files.manifest import make_manifest_entry, parse_json_object
from nuqcodec.models.configs import validate_precision
from nuqcodec.torch import _compat
from nuqcodec.torch.concatenated_storage import concatenate_storages
from nuqcodec.torch.permuted_storage import PermutedStorage, permute_storage
from nuqcodec.torch.storage import rebuild_storage
from nuqcodec.torch.tensor_subclass import PackedWeight, get_own_packed_weights

FORMAT_SUFFIX = "_format"


def _save_packed_weights(module: nn.Module, state_dict: dict[str, Any], prefix: str, local_metadata: object) -> None:
    for name, weight in get_own_packed_weights(module).items():
        storage = weight.quantized_storage
        parts = [make_manifest_entry(part.format, part.shape, part.scale) for part in storage.parts]
        entry: dict[str, Any] = ({"parts": parts} if parts[1:] else parts[0]) | {"precision": storage.precision}
        if weight.dim() > 2:
            entry["transposed"] = weight.is_transposed
        if isinstance(storage, PermutedStorage):
            entry["column_grid"] = storage.column_grid
        format_json = bytearray(json.dumps(entry).encode())
        state_dict[prefix + name] = storage.get_portable_bytes()
        state_dict[prefix + name + FORMAT_SUFFIX] = torch.frombuffer(format_json, dtype=torch.uint8)


def _read_orientation(entry: dict[str, Any], module: nn.Module, target: PackedWeight) -> bool:
    """Return whether the parameter is the transpose of the stored weights. For square experts, the shape cannot tell.

    Version 0.1.0 did not record this. It transposed experts only when it loaded a checkpoint that transformers
    transposes, for a module that holds them as (outputs, inputs).
    """
    could_be_transposed = target.dim() == 2 or getattr(module, "is_transposed", None) is False
    return bool(entry.get("transposed", target.is_transposed and could_be_transposed))


def _deserialize_weight(
    module: nn.Module, data: Tensor, format_json: Tensor | None, target: PackedWeight, is_assigning: bool
) -> PackedWeight:
    """Build the weight that `load_state_dict` will copy or assign to `target`, and set the precision of `target`."""
    if format_json is None or data.dtype != torch.uint8:
        raise ValueError(f"the parameter is packed, so it needs uint8 data and an entry that ends in {FORMAT_SUFFIX}")
    if target.is_meta and not is_assigning:
        raise ValueError("the parameter is on the meta device, so it needs assign=True")
    entry = parse_json_object(bytes(format_json.tolist()), f"the {FORMAT_SUFFIX} entry")
    device_marker = data if target.is_meta else target
    validate_precision(precision := entry.get("precision", target.quantized_storage.precision))
    parts = entry.get("parts", [entry])
    boundaries = itertools.accumulate(
        Format(part["format"]).packed_size(math.prod(part["shape"])) for part in parts[:-1]
    )
    storage = concatenate_storages(
        [
            rebuild_storage(part_data, device_marker, part["format"], tuple(part["shape"]), part["scale"], precision)
            for part, part_data in zip(parts, data.flatten().tensor_split(list(boundaries)), strict=True)
        ]
    )
    if "column_grid" in entry:
        storage = permute_storage(storage, entry["column_grid"])
    target.quantized_storage.set_precision(precision)  # `copy_` does not copy the precision
    weight = PackedWeight(storage, target.dtype, _read_orientation(entry, module, target))
    if weight.is_transposed != target.is_transposed and weight.shape == target.shape and not is_assigning:
        target.data = weight  # `copy_` cannot change the quantization axis
    return weight


def _load_packed_weights(
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_messages: list[str],
) -> None:
    for name, weight in get_own_packed_weights(module).items():
        key = prefix + name
        format_json = state_dict.pop(key + FORMAT_SUFFIX, None)
        if key in state_dict and not isinstance(state_dict[key], PackedWeight):
            try:
                is_assigning = _compat.is_assigning_load(local_metadata)
                state_dict[key] = _deserialize_weight(module, state_dict[key], format_json, weight, is_assigning)
            except (ValueError, TypeError, KeyError) as error:
                error_messages.append(f"cannot load {key}: {error}")
                state_dict[key] = weight


def register_state_dict_hooks(module: nn.Module) -> None:
    """Make `state_dict` and `load_state_dict` handle the module's own packed weights. A second call has no effect."""
    if not _compat.has_state_dict_hook(module, _save_packed_weights):
        module.register_state_dict_post_hook(_save_packed_weights)
        module.register_load_state_dict_pre_hook(_load_packed_weights)
