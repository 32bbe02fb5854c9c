"""The subcommands. Each takes the parsed arguments and returns the lines to print."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import nuqcodec as nq
from nuqcodec import models
from nuqcodec.backend import MultiDeviceBackend
from nuqcodec.backend.registry import HOST_BACKEND, load_backend
from nuqcodec.cli import json_output, text_output
from nuqcodec.cli.formatting import escape_unprintable, show_progress
from nuqcodec.files.containers import GGUF
from nuqcodec.files.file_access import expand_path
from nuqcodec.models.calibration import select_encoder
from nuqcodec.models.formatting import format_count
from nuqcodec.models.model_comparison import load_comparable_tensors
from nuqcodec.models.pipeline.model_output import check_no_input_overwritten
from nuqcodec.models.pipeline.model_source import open_source, open_source_pair
from nuqcodec.models.planning.overrides import parse_metadata_override, parse_tensor_type
from nuqcodec.models.planning.recipes import find_recipe, is_recipe_name
from nuqcodec.models.plots import check_plot_path


def _make_default_output(arguments: Namespace, recipe: str) -> Path:
    """Return llama-quantize's default output: beside the input, unless that is in the hub's cache."""
    name = f"ggml-model-{find_recipe(recipe).name}{GGUF}"
    source = open_source(arguments.input, arguments.revision)
    if source.path.suffix.lower() != GGUF and not source.is_gguf():
        arguments.usage_error("OUTPUT may be omitted only for GGUF input")
    return Path(name) if source.find_repository() else source.path.with_name(name)


def _resolve_positionals(arguments: Namespace) -> tuple[str | Path | None, str | None, str | None]:
    """Return (output, recipe, threads). As in llama-quantize, OUTPUT may be omitted, which shifts the other two."""
    output, recipe, threads = arguments.output, arguments.recipe, arguments.threads
    has_target = arguments.target_bpw is not None or arguments.target_size is not None
    if output is None and not (has_target and arguments.dry_run):
        arguments.usage_error(f"the following arguments are required: OUTPUT{'' if has_target else ', RECIPE'}")
    if has_target and recipe is None and not (output and is_recipe_name(output)):
        return output, None, None
    has_recipe = recipe is not None and (threads is not None or not recipe.isdecimal() or not is_recipe_name(output))
    if has_recipe:
        return output, recipe, threads
    if not is_recipe_name(output):
        arguments.usage_error(f"{output!r} is not a recipe, and no RECIPE argument follows it")
    if arguments.dry_run:
        return None, output, recipe
    return _make_default_output(arguments, output), output, recipe


def _describe_encoder(backend_name: str, device_index: int | None) -> str:
    backend = load_backend(backend_name)
    if device_index is not None:
        backend = cast(MultiDeviceBackend, backend).select_device(device_index)
    return backend.describe()


def run_quantize(arguments: Namespace) -> Iterable[str]:
    output, recipe, threads = _resolve_positionals(arguments)
    if threads is not None and not threads.isdecimal():
        arguments.usage_error(f"the thread count must be a non-negative integer, got {threads!r}")
    if threads is not None and int(threads):  # 0 means all cores, as in llama-quantize
        nq.set_num_threads(int(threads))
    tensor_types = [
        pair
        for option_value in arguments.tensor_types
        for pair in (
            models.read_tensor_types(option_value)
            if isinstance(option_value, Path)
            else [parse_tensor_type(option_value)]
        )
    ]
    calibration = None
    if arguments.calibrate is not None:
        from nuqcodec.torch import Calibration  # optional dependency, and slow to import

        calibration = Calibration(arguments.calibrate, arguments.chunks, device=arguments.device or "cpu")
    elif arguments.chunks is not None:
        arguments.usage_error("--chunks requires --calibrate")
    elif arguments.device is not None:
        arguments.usage_error("--device requires --calibrate; use --backend to select the encoder")
    forwarded_options = (
        "imatrix", "include_weights", "exclude_weights", "pure", "output_tensor_type", "token_embedding_type",
        "leave_output_tensor", "allow_requantize", "keep_split", "dry_run", "effort", "backend",
        "target_bpw", "target_size", "split_max_size", "revision",
    )  # fmt: skip
    with show_progress("Quantizing") as progress:
        report = models.quantize(
            arguments.input,
            output,
            recipe,
            calibration=calibration,
            tensor_types=tensor_types,
            override_kv=dict(map(parse_metadata_override, arguments.override_kv)),
            progress=progress,
            **{name: getattr(arguments, name) for name in forwarded_options},
        )
    if arguments.json:
        return json_output.format_report(report)
    summary = text_output.format_report(report, _describe_encoder(*select_encoder(arguments.backend, calibration)))
    if not (arguments.dry_run and report.allocated_names):
        return summary
    print("\n".join(summary), file=sys.stderr)  # standard output is then a valid --tensor-type-file
    return text_output.format_tensor_types(report)


def run_dequantize(arguments: Namespace) -> Iterable[str]:
    options = {name: getattr(arguments, name) for name in ("revision", "split_max_size")}
    with show_progress("Dequantizing") as progress:
        report = models.dequantize(arguments.input, arguments.output, arguments.type, progress=progress, **options)
    return (
        json_output.format_report(report)
        if arguments.json
        else text_output.format_report(report, load_backend(HOST_BACKEND).describe())
    )


def run_inspect(arguments: Namespace) -> Iterable[str]:
    tensors = open_source(arguments.model, arguments.revision).load_tensors()
    return json_output.format_contents(tensors) if arguments.json else text_output.format_contents(tensors)


def run_compare(arguments: Namespace) -> Iterable[str]:
    if arguments.plot:
        check_plot_path(arguments.plot)
    sources = open_source_pair(
        arguments.original, arguments.quantized, arguments.revision, arguments.quantized_revision
    )
    original, quantized = load_comparable_tensors(*sources)
    with show_progress("Comparing") as progress:
        comparisons = models.compare(original, quantized, progress)
    if arguments.plot:
        check_no_input_overwritten([expand_path(arguments.plot)], [*original.paths, *quantized.paths])
        title = " against ".join(
            escape_unprintable(Path(model).name) for model in (arguments.quantized, arguments.original)
        )
        models.plot_errors(comparisons, original.info, arguments.plot, title)
    if arguments.json:
        return json_output.format_comparison(comparisons, original, quantized)
    return text_output.format_comparison(comparisons, quantized)


def run_evaluate(arguments: Namespace) -> Iterable[str]:
    from nuqcodec.torch import evaluate

    forwarded_options = ("revision", "quantized_revision", "chunks", "context", "device", "precision")
    options = {name: getattr(arguments, name) for name in forwarded_options}
    with show_progress("Evaluating", "tokens") as progress:
        result = evaluate(arguments.original, arguments.quantized, arguments.text, progress=progress, **options)
    return json_output.format_evaluation(result) if arguments.json else text_output.format_evaluation(result)


def run_imatrix(arguments: Namespace) -> Iterable[str]:
    from nuqcodec.torch import save_imatrix

    with show_progress("Measuring", "tokens") as progress:
        options = {name: getattr(arguments, name) for name in ("revision", "chunks", "device")}
        entry_count, token_count = save_imatrix(
            arguments.model, arguments.output, arguments.text, progress=progress, **options
        )
    path = escape_unprintable(arguments.output)
    return [f"Wrote {path}: {format_count(entry_count, 'tensor')}, on {format_count(token_count, 'token')}"]


def run_backends(arguments: Namespace) -> Iterable[str]:
    return text_output.format_backends(nq.backends().values())
