"""Selects each tensor's type from a recipe and the user's overrides."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nuqcodec.core.formats import Format
from nuqcodec.files import TensorInfo
from nuqcodec.models.formatting import format_count
from nuqcodec.models.planning.hyperparameters import ModelHyperparameters
from nuqcodec.models.planning.overrides import EMBEDDING_OPTION, LEAVE_OUTPUT_OPTION, OUTPUT_OPTION, Overrides
from nuqcodec.models.planning.recipes import (
    COPIED_PATTERNS,
    FALLBACK_TYPES,
    FLOAT_WEIGHT_TYPES,
    Q8_0_PATTERNS,
    Recipe,
    RuleContext,
)
from nuqcodec.models.planning.tensor_roles import TensorClassification, TensorRole

_VALUE_ROLES = (TensorRole.VALUE, TensorRole.QUERY_KEY_VALUE, TensorRole.KEY_VALUE)
"""The roles that follow a recipe's rules for the value projection."""


class TypeSelection(NamedTuple):
    """The type that was selected for one tensor.

    Attributes:
        requested_type: The type that the recipe or an override requests, or None if the tensor is copied.
        type: `requested_type`, or its fallback if the row length is not a multiple of its block size.
        is_forced: Whether the user set the type with an override.
    """

    requested_type: str | None = None
    type: str | None = None
    is_forced: bool = False


def _apply_fallback(requested_type: str | None, shape: tuple[int, ...]) -> str | None:
    if requested_type is None or requested_type in FLOAT_WEIGHT_TYPES:
        return requested_type
    types = (requested_type, FALLBACK_TYPES.get(requested_type))
    return next((type for type in types if type and Format(type).supports_shape(shape)), "F16")


def select_types(
    infos: Mapping[str, TensorInfo],
    classifications: Mapping[str, TensorClassification],
    hyperparameters: ModelHyperparameters,
    recipe: Recipe,
    overrides: Overrides,
    has_imatrix: bool,
) -> tuple[dict[str, TypeSelection], list[str]]:
    """Select a type for each tensor, as llama-quantize does.

    Args:
        infos: The tensors' shapes, by name.
        classifications: The result of `classify_tensors`. Its order matters: as in llama-quantize, a rule takes the
            number of preceding tensors with the same role as a tensor's layer index.
        hyperparameters: The model's hyperparameters.
        recipe: The default type and the rules.
        overrides: The user's overrides.
        has_imatrix: Whether an imatrix or a calibration is used, on which some rules depend.

    Returns:
        The selection for each tensor, in the order of `classifications`, and the entries of `overrides.options` that
        apply to no tensor.
    """
    value_counts = Counter(tensor.layer_prefix for tensor in classifications.values() if tensor.role in _VALUE_ROLES)
    preceding_counts = Counter[tuple[str, TensorRole]]()
    used_options = set[str]()

    def matches_architecture_pattern(patterns: Mapping[str, str], name: str) -> bool:
        pattern = patterns.get(hyperparameters.architecture)
        return bool(pattern and re.search(pattern, name))

    def apply_recipe_rules(name: str, tensor: TensorClassification) -> str | None:
        if recipe.default not in FLOAT_WEIGHT_TYPES and matches_architecture_pattern(Q8_0_PATTERNS, name):
            return "Q8_0"
        role = TensorRole.VALUE if tensor.role in _VALUE_ROLES else tensor.role
        if role is TensorRole.EMBEDDING and hyperparameters.has_tied_embedding:
            if overrides.output_type:
                used_options.add(OUTPUT_OPTION)
                return overrides.output_type
            role = TensorRole.OUTPUT
        prefix = tensor.layer_prefix
        layer = preceding_counts[prefix, role]
        preceding_counts[prefix, role] += 1
        is_count_unreliable = hyperparameters.expert_count > 1 or name != tensor.gguf_name
        if role is TensorRole.DOWN and tensor.layer is not None and is_count_unreliable:
            layer = tensor.layer
        layer_count = value_counts[prefix] if role is TensorRole.VALUE else hyperparameters.layer_counts.get(prefix, 0)
        return recipe.select_type(role, RuleContext(layer, layer_count, hyperparameters, has_imatrix))

    def select_tensor_type(name: str, tensor: TensorClassification) -> TypeSelection:
        role = tensor.role
        if role is TensorRole.OUTPUT and overrides.leave_output:
            used_options.add(LEAVE_OUTPUT_OPTION)
            return TypeSelection()
        if role is TensorRole.COPIED or recipe.default is None or matches_architecture_pattern(COPIED_PATTERNS, name):
            return TypeSelection()
        role_type = {TensorRole.EMBEDDING: overrides.embedding_type, TensorRole.OUTPUT: overrides.output_type}.get(role)
        if role_type:
            used_options.add(EMBEDDING_OPTION if role is TensorRole.EMBEDDING else OUTPUT_OPTION)
        pattern_type = None
        if pattern_match := overrides.match_patterns(name, tensor.gguf_name):
            pattern_option, pattern_type = pattern_match
            used_options.add(pattern_option)
        if name.startswith("per_layer_token_embd"):  # a second, large embedding, for which a pattern takes precedence
            role_type = pattern_type or role_type
        forced_type = role_type or pattern_type
        requested_type = forced_type or (recipe.default if overrides.is_pure else apply_recipe_rules(name, tensor))
        is_tied_output = role is TensorRole.EMBEDDING and hyperparameters.has_tied_embedding and not overrides.is_pure
        is_forced = bool(forced_type or (is_tied_output and overrides.output_type))
        return TypeSelection(requested_type, _apply_fallback(requested_type, infos[name].shape), is_forced)

    selections = {name: select_tensor_type(name, tensor) for name, tensor in classifications.items()}
    return selections, [option for option in overrides.options if option not in used_options]


def describe_fallbacks(infos: Mapping[str, TensorInfo], selections: Mapping[str, TypeSelection]) -> Iterator[str]:
    """Yield a report's notes on the tensors that got a fallback type, or are copied since they cannot be decoded."""
    fallback_counts = Counter(
        (selection.requested_type, selection.type, infos[name].shape[-1])
        for name, selection in selections.items()
        if selection.type != selection.requested_type
    )
    for (requested_type, type, row_length), count in fallback_counts.items():
        tensors = format_count(count, "tensor")
        cause = f"whose row length ({row_length}) is not a multiple of the {requested_type} block size"
        yield f"Fallback: {type} for {tensors} {cause}"
    for type, count in Counter(info.type for info in infos.values() if not info.is_supported).items():
        yield f"Copied: {format_count(count, 'tensor')} of {type}, which keep that type under every recipe"
