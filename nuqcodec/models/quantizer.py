"""The entry points `quantize` and `dequantize`, which select the tensor types and then run a conversion."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nuqcodec.backend import Effort
from nuqcodec.backend.registry import resolve_backend
from nuqcodec.core.formats import Format
from nuqcodec.core.tensors import UnsupportedTensor
from nuqcodec.files.containers import SBS
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.models.calibration import CalibrationProvider, select_encoder
from nuqcodec.models.configs import REQUANTIZING_ADVICE
from nuqcodec.models.formatting import abbreviate_names, format_count
from nuqcodec.models.pipeline.chunking import EncoderSettings, ProgressCallback
from nuqcodec.models.pipeline.gptq_encoding import supports_gptq
from nuqcodec.models.pipeline.kl_estimation import estimate_kl_increases
from nuqcodec.models.pipeline.model_conversion import ModelConversion, Report
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.models.pipeline.tensor_conversion import EncodeOptions
from nuqcodec.models.planning.bit_allocation import (
    CandidateTypes,
    KlIncreases,
    OutputSize,
    SizeTarget,
    find_dominant_recipe,
)
from nuqcodec.models.planning.overrides import Overrides, TensorTypes
from nuqcodec.models.planning.plan import plan_quantization
from nuqcodec.models.planning.recipes import FLOAT_WEIGHT_TYPES, RECIPES, find_recipe
from nuqcodec.models.planning.tensor_roles import TensorClassification, TensorRole, group_expert_tensors, has_gguf_names
from nuqcodec.models.planning.type_selection import TypeSelection, describe_fallbacks
from nuqcodec.validation import EFFORTS, make_effort_error

_TYPES_BY_DTYPE_NAME = {"FLOAT32": "F32", "FLOAT16": "F16", "BFLOAT16": "BF16"}


def _wrap_single_string(strings: Collection[str]) -> Collection[str]:
    return [strings] if isinstance(strings, str) else strings


def _check_not_requantizing(conversion: ModelConversion, new_types: Mapping[str, str | None]) -> None:
    """Raise `ValueError` if a packed tensor would be converted, or a dequantized one quantized.

    `new_types` has the tensors whose type changes, with None where a size target will select a packed type.
    """
    for name, type in new_types.items():
        if (stored := conversion.tensors.get_stored_info(name)).packed:
            raise ValueError(
                f"tensor {name!r} is already quantized as {stored.type}; start from the original "
                "weights, or accept the additional error with --allow-requantize"
            )
        if conversion.is_dequantized and type not in FLOAT_WEIGHT_TYPES:
            raise ValueError(
                f"the weights of {conversion.source.name} were dequantized: {REQUANTIZING_ADVICE}, "
                "or accept the loss with --allow-requantize"
            )


def _allocate_target_types(
    target: SizeTarget,
    conversion: ModelConversion,
    types: Mapping[str, str | None],
    allocated_tensors: Mapping[str, TensorClassification],
    estimate_kl: Callable[[CandidateTypes], KlIncreases],
    record_dominant_recipe: bool,
    metadata_overrides: Mapping[str, Any],
) -> dict[str, str]:
    """Select the types of `allocated_tensors` that meet `target`, while all others have their entry in `types`.

    With `record_dominant_recipe`, the output is labelled with the recipe for the most common selected type, except
    where `metadata_overrides` sets the same keys.
    """

    def compute_size(selected_types: Mapping[str, str]) -> OutputSize:
        # The recipe metadata adds to the size. The last call has the final selection, so its recipe is written.
        if record_dominant_recipe:
            conversion.record_recipe(find_dominant_recipe(conversion.infos, selected_types))
            conversion.metadata |= metadata_overrides
        return conversion.compute_output_size(conversion.select_accepted_types({**types, **selected_types}))

    candidates = {name: conversion.list_candidate_types(name) for name in allocated_tensors}
    # transformers stacks the experts of a projection, and they stay packed only if they have one type.
    group_keys = {
        name: f"{tensor.layer_prefix}.{tensor.layer}.{tensor.role}"
        for name, tensor in allocated_tensors.items()
        if tensor.expert_index is not None
    }
    return target.allocate_types(conversion.infos, candidates, compute_size, estimate_kl, group_keys)


def quantize(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    recipe: str | None = None,
    *,
    revision: str | None = None,
    calibration: CalibrationProvider | None = None,
    target_bpw: float | None = None,
    target_size: int | str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    include_weights: Collection[str] = (),
    exclude_weights: Collection[str] = (),
    pure: bool = False,
    tensor_types: TensorTypes = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    leave_output_tensor: bool = False,
    allow_requantize: bool = False,
    keep_split: bool = False,
    split_max_size: int | str | None = None,
    override_kv: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    effort: Effort = "default",
    backend: str | None = None,
    progress: ProgressCallback = lambda completed, total: None,
) -> Report:
    """Quantize a model, with the recipes and options of llama-quantize. The output is written atomically.

    Args:
        source: A model file, a model directory, or a Hugging Face hub name such as "owner/model",
            "owner/model:FILE.gguf" or "owner/model:Q8_0".
        output: A path that ends in .gguf, .safetensors or .sbs is one file; a language model's checkpoint is
            exported to GGUF for llama.cpp, and a Gemma checkpoint to .sbs for gemma.cpp. Any other path is a GGUF file
            if `source` is one, and otherwise a model directory with the config and tokenizer. It may be None in a dry
            run.
        recipe: A recipe's name, such as "Q4_K_M", or its llama-quantize number. With a size target it may be None,
            and it labels the output without selecting types.
        revision: The branch, tag or commit of a `source` on the hub.
        calibration: A `nuqcodec.torch.Calibration`, to encode with GPTQ and to measure sensitivities for a size target.
        target_bpw: The maximum mean bits per weight over all tensors. The types are selected to meet it.
        target_size: The maximum size of all output files, in bytes or as text such as "4GB".
        imatrix: The path of an importance matrix.
        include_weights: If not empty, only imatrix entries whose names contain one of these strings are used.
        exclude_weights: Imatrix entries whose names contain one of these strings are ignored.
        pure: Whether to use the recipe's default type in place of its rules for individual roles and layers.
        tensor_types: Regular expressions for tensor names with their types, as a mapping or as pairs. The first match
            takes precedence.
        output_tensor_type: The type of the output matrix, and of the token embedding if the two are tied.
        token_embedding_type: The type of the token embedding.
        leave_output_tensor: Whether to copy the output matrix unchanged.
        allow_requantize: Whether to accept weights that are packed, or were dequantized.
        keep_split: Whether to write one GGUF shard for each shard of the source.
        split_max_size: The maximum size of one GGUF file, in bytes or as text such as "4GB". A larger output is split
            into shards.
        override_kv: Metadata values to set in the output, by key.
        dry_run: Whether to select the types and report the sizes without writing anything.
        effort: The search effort, as for `nuqcodec.encode`.
        backend: The name of the backend that encodes. With `calibration`, the default is to encode on its device.
        progress: Called with the number of weights processed and their total.

    Returns:
        The type, size and error of each tensor, with notes for the user and the paths written.

    Raises:
        ValueError: An option is invalid or conflicts with another, the source cannot be quantized, the size target is
            infeasible, or the output would overwrite an input or a user's file.
        EncodeError: A weight is not finite, or its output type cannot represent it.
        FileFormatError: The source or the imatrix is corrupt.
        OSError: A file cannot be found, downloaded, read or written.
    """
    target = None if target_bpw is None and target_size is None else SizeTarget(target_bpw, target_size)
    if recipe is None and not target:
        raise ValueError("a recipe is required unless --target-bpw or --target-size is given")
    resolved_recipe = find_recipe("Q8_0" if recipe is None else recipe)
    if target and (pure or resolved_recipe.default is None):
        conflict = "--pure" if pure else resolved_recipe.name
        raise ValueError(f"a size target selects each tensor's type, so it cannot be combined with {conflict}")
    overrides = Overrides(pure, tensor_types, output_tensor_type, token_embedding_type, leave_output_tensor)
    if effort not in EFFORTS:
        raise make_effort_error(effort)
    if output is None and not dry_run:
        raise ValueError("output is required unless dry_run is set")
    if include_weights and exclude_weights:
        raise ValueError("--include-weights and --exclude-weights cannot be used together")
    if (include_weights or exclude_weights) and imatrix is None:
        raise ValueError("--include-weights and --exclude-weights require --imatrix, whose entries they filter")
    loaded_imatrix = None if imatrix is None else read_imatrix(imatrix)
    metadata_overrides = dict(override_kv or {})

    conversion = ModelConversion(open_source(source, revision=revision), output, keep_split, split_max_size)
    conversion.input_paths += [extra_input.path for extra_input in (loaded_imatrix, calibration) if extra_input]
    if resolved_recipe.default:
        conversion.record_recipe(resolved_recipe)
    conversion.metadata |= metadata_overrides
    infos, notes = conversion.infos, conversion.notes

    # Select the types by the recipe and the overrides.
    if conversion.container == SBS and resolved_recipe.default == Format.NUQ:  # .sbs has no Q6_K
        resolved_recipe = resolved_recipe._replace(rules={TensorRole.OUTPUT: [(Format.SFP,)]})
    plan = plan_quantization(
        infos,
        resolved_recipe,
        overrides,
        metadata=conversion.metadata,
        config=conversion.config,
        imatrix=loaded_imatrix,
        include_filters=_wrap_single_string(include_weights),
        exclude_filters=_wrap_single_string(exclude_weights),
        transposed_names=conversion.transposed_names,
        is_calibrated=calibration is not None,
        keep_order=keep_split,
    )
    selections, imatrix_lookup = plan.selections, plan.imatrix_lookup
    # Tensors with GGUF names are written in llama-quantize's order, and others in the source's.
    types = {name: selections[name].type for name in (selections if has_gguf_names(infos) else infos)}
    allocated_names = [
        name for name, selection in selections.items() if target and selection.type and not selection.is_forced
    ]
    notes += describe_fallbacks(infos, selections | dict.fromkeys(allocated_names, TypeSelection()))
    notes += [f"No effect: {option} does not determine the type of any tensor" for option in plan.unused_options]
    if imatrix_lookup:
        notes += [f"No effect: no imatrix entry has {text!r} in its name" for text in imatrix_lookup.unmatched_filters]
        conversion.metadata |= imatrix_lookup.make_metadata() | metadata_overrides

    # Run the cheap checks before the slow steps: opening the calibration and estimating KL increases.
    if not allow_requantize:
        changed_types = {name: type for name, type in types.items() if type not in (None, infos[name].type)}
        _check_not_requantizing(conversion, changed_types | dict.fromkeys(allocated_names))
    if (calibration or target) and not dry_run:
        conversion.check_output()
    calibrated_model = conversion.export or conversion.source
    session = calibration.open_session(calibrated_model, conversion.transposed_names) if calibration else None

    def read_tensor(name: str) -> NDArray[Any]:
        values = np.array(conversion.tensors[name])
        conversion.tensors.release_pages(name, 0, infos[name].nbytes)
        return values

    get_importance = functools.partial(plan.get_importance, read_tensor=read_tensor)

    def estimate_kl(candidates: CandidateTypes) -> KlIncreases:
        sensitivities = session.measure_sensitivities() if session else {}
        return estimate_kl_increases(
            conversion.oriented_tensors,
            candidates,
            plan.classifications,
            plan.hyperparameters.has_tied_embedding,
            sensitivities,
            get_importance,
        )

    if target:
        allocated_tensors = {name: plan.classifications[name] for name in allocated_names}
        types |= _allocate_target_types(
            target, conversion, types, allocated_tensors, estimate_kl, not recipe, metadata_overrides
        )
        criterion = (
            "the KL increase measured on the text"
            if session
            else "quantization error and tensor role; --calibrate gives a more accurate selection"
        )
        notes.append(f"Selected: the types of {format_count(len(allocated_names), 'tensor')}, by {criterion}")
    requested_types, types = types, conversion.select_accepted_types(types)
    if promoted_names := [name for name, type in types.items() if type != requested_types[name]]:
        notes.append(f"Fallback: a wider type, which gemma.cpp requires, for {abbreviate_names(promoted_names)}")

    # Decide how each tensor is encoded, and check that the backend supports it.
    encoder = EncoderSettings(effort, *select_encoder(backend, calibration))
    formats = {
        name: Format(type)
        for name, type in types.items()
        if type and type in Format.__members__ and type != infos[name].type
    }
    for format in set(formats.values()):
        resolve_backend(encoder.backend, "encode", format, device_index=encoder.device_index)
    gptq_names = {
        name for name in formats if session and name in session.names and supports_gptq(infos[name], formats[name])
    }
    for format in {formats[name] for name in gptq_names}:
        resolve_backend(encoder.backend, "feedback", format)
    uncalibrated_formats = {name: format for name, format in formats.items() if name not in gptq_names}
    total = format_count(len(formats), "quantized tensor")
    if session:
        notes.append(f"Calibrated: {len(gptq_names):,} of {total}, on {format_count(session.tokens, 'token')}")
    if imatrix_lookup:
        entry_count = sum(plan.read_imatrix_entry(name) is not None for name in uncalibrated_formats)
        notes.append(f"Importance: for {entry_count:,} of {total}")
    if names_missing_importance := plan.list_missing_importance(uncalibrated_formats):
        notes.append(f"{resolved_recipe.name} needs an --imatrix with an entry for {names_missing_importance[0]!r}")
        if not dry_run:
            raise ValueError(notes[-1])

    # Experts that transformers concatenates into one tensor must share its tensor scale.
    scale_groups = group_expert_tensors(
        {name: plan.classifications[name] for name, format in formats.items() if format.has_tensor_scale}
    )
    options = EncodeOptions(encoder, get_importance, lambda name: scale_groups.get(name, (name,)), session, gptq_names)
    return conversion.write_output(types, options, progress, dry_run)._replace(allocated_names=tuple(allocated_names))


def dequantize(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str = "F32",
    *,
    revision: str | None = None,
    split_max_size: int | str | None = None,
    progress: ProgressCallback = lambda completed, total: None,
) -> Report:
    """Decode a model's packed tensors to floats, and copy its other tensors. The output is written atomically.

    Args:
        source: A model file, a model directory or a hub name.
        output: The output file or directory, as for `quantize`.
        type: "F32", "F16" or "BF16", or the corresponding NumPy name such as "float16", in any case.
        revision: The branch, tag or commit of a `source` on the hub.
        split_max_size: The maximum size of one GGUF file, as for `quantize`.
        progress: Called with the number of weights processed and their total.

    Returns:
        The type, size and error of each tensor, with notes for the user and the paths written.

    Raises:
        ValueError: `type` is invalid, the source is an adapter or cannot be decoded or exported, or the output
            would overwrite an input or a user's file.
        EncodeError: A weight is not finite, or overflows `type`.
        FileFormatError: The source is corrupt, or has a packed type that cannot be decoded.
        OSError: A file cannot be found, downloaded, read or written.
    """
    float_type = _TYPES_BY_DTYPE_NAME.get(str(type).upper(), str(type).upper())
    if float_type not in FLOAT_WEIGHT_TYPES:
        raise ValueError(f"type must be one of {', '.join(FLOAT_WEIGHT_TYPES)}, got {type!r}")
    conversion = ModelConversion(
        open_source(source, revision=revision), output, split_max_size=split_max_size, decodes_source=True
    )
    for name, info in conversion.tensors.info.items():
        if info.packed and not info.is_supported:
            raise cast(UnsupportedTensor, conversion.tensors[name]).make_decode_error()
    types: dict[str, str | None] = dict.fromkeys(conversion.tensors)
    for name, info in conversion.tensors.info.items():
        stored = conversion.tensors.get_stored_info(name)
        if info.is_readable_as_float and not stored.is_float:
            types[name] = float_type
    if any(types.values()):
        conversion.record_recipe(RECIPES[float_type])
    return conversion.write_output(conversion.select_accepted_types(types), EncodeOptions(), progress)
