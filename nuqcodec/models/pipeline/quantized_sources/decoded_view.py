"""Presents a quantized checkpoint as the unquantized model from which it was made."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.files.tensor_view import DerivedTensor, TensorFileView
from nuqcodec.models.pipeline.quantization_schemes import QuantizationScheme
from nuqcodec.models.pipeline.quantized_sources.derived_tensors import (
    DecodedWeight,
    RepackedWeight,
    TransposedWeight,
    is_exact_in_type,
)
from nuqcodec.models.pipeline.quantized_sources.layouts import find_scaled_weights
from nuqcodec.models.pipeline.quantized_sources.scaled_weight import ScaledWeight
from nuqcodec.models.pipeline.transposition import TRANSPOSED_KEY, find_weights_to_transpose

_ACTIVATION_PARAMETER = re.compile(
    r"(\.|_proj_)(input_(scale|scale_ub|global_scale|zero_point)|activation_scale|qscale_act)$"
    r"|(attn|attention|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$|_proj\.(output_(scale|zero_point)|[kv]_bias)$"
)
"""Matches the parameters with which activations and the KV cache are quantized. The weights do not depend on them."""
_LAYER_PREFIX = re.compile(r".*?\.\d+\.|.*")


def _restore_conv1d_orientation(weights: list[ScaledWeight], config: Mapping[str, Any]) -> list[ScaledWeight]:
    """Mark GPT-2's weights as transposed. GPTQ and AWQ store them like those of any linear layer."""
    infos = {weight.name: TensorInfo.from_type("F32", weight.shape) for weight in weights}
    names = find_weights_to_transpose(infos, config)
    return [dataclasses.replace(weight, is_transposed=weight.name in names) for weight in weights]


def _find_placeholder_biases(tensors: TensorFile, weights: list[ScaledWeight]) -> set[str]:
    """Find the biases that the model lacks. Early GPTQ checkpoints have one for every weight, filled with zeros."""
    names = [weight.name.removesuffix("weight") + "bias" for weight in weights]
    if not all(name in tensors for name in names):
        return set()
    placeholder_names = set()
    for name in names:
        if not tensors.read_bytes(name).any():
            placeholder_names.add(name)
        tensors.release_pages(name, 0, tensors.info[name].nbytes)
    return placeholder_names


def _check_no_unknown_tensors(other_names: Collection[str], weights: list[ScaledWeight], method: str) -> None:
    """Raise `ValueError` if a tensor may change the result of a quantized layer, as a scale on its inputs would."""
    modules = {weight.name.removesuffix(".weight") for weight in weights}
    for name in other_names:
        module, _, attribute = name.rpartition(".")
        is_in_layer = name in modules or (module in modules and not attribute.endswith("bias"))
        # For some architectures, AWQ scales an activation function's output, and the next weight by the inverse.
        if is_in_layer or (method, attribute) == ("awq", "scales"):
            raise ValueError(f"tensor {name!r} is not part of a known layout")


def _select_packed_types(weights: list[ScaledWeight], packed_types: Collection[str]) -> dict[str, str]:
    """Select the weights to repack. A layer's are repacked together, since an export may stack or concatenate them."""
    groups = collections.defaultdict[tuple[str, str], list[ScaledWeight]](list)
    for weight in weights:
        if weight.is_4_bit and (type := "MXFP4" if weight.method == "MXFP4" else "Q4_0") in packed_types:
            groups[_LAYER_PREFIX.findall(weight.name)[0], type].append(weight)
    return {
        weight.name: type
        for (_, type), group in groups.items()
        if all(is_exact_in_type(weight, type) for weight in group)
        for weight in group
    }


def make_decoded_view(
    tensors: TensorFile, scheme: QuantizationScheme, config: Mapping[str, Any], packed_types: Collection[str]
) -> TensorFileView:
    """Make the view that `load_weights` describes. A weight that one of `packed_types` represents has that type.

    Raises:
        ValueError: A weight's tensors do not have the layout of `scheme`.
    """
    weights = list(find_scaled_weights(tensors, scheme))
    omitted_names = {name for weight in weights for name in weight.list_stored_names()}
    omitted_names.update(filter(_ACTIVATION_PARAMETER.search, tensors))
    if scheme.method in ("gptq", "awq"):
        weights = _restore_conv1d_orientation(weights, config)
    if scheme.method == "gptq":
        omitted_names |= _find_placeholder_biases(tensors, weights)
    _check_no_unknown_tensors([name for name in tensors if name not in omitted_names], weights, scheme.method)

    types, weights_by_codes = _select_packed_types(weights, packed_types), {w.codes.name: w for w in weights}
    view_tensors: dict[str, str | DerivedTensor] = {}
    for name in tensors:
        if not (weight := weights_by_codes.get(name)):
            view_tensors |= {} if name in omitted_names else {name: name}
        elif weight.name in types:
            view_tensors[weight.name] = RepackedWeight(weight, types[weight.name])
        else:
            view_tensors[weight.name] = TransposedWeight(weight) if weight.is_transposed else DecodedWeight(weight)
    metadata = tensors.lazy_metadata.copy()
    if transposed_names := [weight.name for weight in weights if weight.is_transposed and weight.name in types]:
        metadata[TRANSPOSED_KEY] = transposed_names
    return TensorFileView(tensors, view_tensors, metadata=metadata)
