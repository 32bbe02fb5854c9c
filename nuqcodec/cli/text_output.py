"""Formats each subcommand's result as lines of text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nuqcodec.backend.registry import BackendStatus, SupportedFormats
from nuqcodec.cli.formatting import escape_unprintable, format_bits_per_weight, format_size, format_table
from nuqcodec.core.formats import Format
from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.models import Comparison, Report
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.evaluation import Evaluation
from nuqcodec.models.formatting import format_count
from nuqcodec.models.model_comparison import IDENTICAL, sum_errors
from nuqcodec.models.planning.overrides import format_tensor_type

_MAX_VALUE_LENGTH, _MAX_LIST_ITEMS = 80, 4


def _format_tensor_table(infos: Mapping[str, TensorInfo]) -> Iterator[str]:
    rows = [
        (
            name,
            info.type,
            " x ".join(map(str, info.shape)) or "scalar",
            format_size(info.nbytes),
            format_bits_per_weight([info]),
        )
        for name, info in infos.items()
    ]
    yield from format_table([("tensor", "type", "shape", "size", "bits per weight"), *rows], "<<>>>")
    yield ""


def _format_type_table(infos: Iterable[TensorInfo]) -> Iterator[str]:
    groups: dict[str, list[TensorInfo]] = {}
    for info in infos:
        groups.setdefault(info.type, []).append(info)
    rows = [
        (
            name,
            len(group),
            f"{sum(info.size for info in group):,}",
            format_size(sum(info.nbytes for info in group)),
            format_bits_per_weight(group),
        )
        for name, group in [*groups.items(), ("total", [info for group in groups.values() for info in group])]
    ]
    return format_table([("type", "tensors", "weights", "size", "bits per weight"), *rows], "<>>>>")


def _format_error_line(errors: dict[str, ErrorStatistics]) -> str:
    if not (total := ErrorStatistics.merge_all(errors.values())).squared:
        return "Error: none"
    worst = max(errors, key=lambda name: errors[name].relative)
    max_error, name = errors[worst].relative, escape_unprintable(worst)
    return f"Error: {total.relative:.2%} relative RMS; at most {max_error:.2%}, in {name}"


def format_report(result: Report, backend_description: str) -> Iterator[str]:
    before, after = [t.before for t in result.tensors.values()], {name: t.after for name, t in result.tensors.items()}
    if not result.paths:
        yield from _format_tensor_table(after)
    yield from _format_type_table(after.values())
    yield ""
    yield from map(escape_unprintable, result.notes)
    input_size, output_size = (format_size(sum(info.nbytes for info in infos)) for infos in (before, after.values()))
    yield f"Size: {input_size} -> {output_size}, {format_bits_per_weight(after.values())} bits per weight"
    if result.paths:
        yield _format_error_line({name: tensor.error for name, tensor in result.tensors.items()})
        speed = sum(info.size for info in before) / result.seconds / 1e6
        yield f"Speed: {speed:.1f} Mweights/s, {result.seconds:.2f} s ({backend_description})"
        yield from (f"Wrote {escape_unprintable(str(path))}" for path in result.paths)


def format_tensor_types(result: Report) -> Iterator[str]:
    """Yield the types selected for a size target, in the syntax of --tensor-type-file."""
    return (format_tensor_type(name, result.tensors[name].after.type) for name in result.allocated_names)


def _format_metadata_value(value: Any, is_item: bool = False) -> str:
    """Format a metadata value, truncating long text and lists. `is_item` is true for an element of a list."""
    if isinstance(value, bytes):
        return format_count(len(value), "byte")
    if isinstance(value, list | np.ndarray):
        items = [_format_metadata_value(item, is_item=True) for item in value[: 0 if is_item else _MAX_LIST_ITEMS]]
        return f"[{', '.join(items + [f'... {len(value):,} in total'] * (len(value) > len(items)))}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    text = repr(value) if is_item and isinstance(value, str) else str(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def format_contents(tensors: TensorFile) -> Iterator[str]:
    if metadata := tensors.metadata:
        rows = [(key, metadata.types.get(key, ""), _format_metadata_value(value)) for key, value in metadata.items()]
        yield from format_table([("metadata", "type", "value"), *rows], "<<<")
        yield ""
    yield from _format_tensor_table(tensors.info)
    yield from _format_type_table(tensors.info.values())


def format_comparison(comparisons: list[Comparison], quantized: TensorFile) -> Iterator[str]:
    rows = []
    for name, error, remark in comparisons:
        error_cells = (f"{error.relative:.3%}", f"{error.largest:.3g}") if error else ("", "")
        rows.append((name, quantized.get_stored_info(name).type if name in quantized else "", *error_cells, remark))
    yield from format_table([("tensor", "type", "relative RMS error", "largest error", ""), *rows], "<<>><")
    yield ""
    if unmeasured_count := sum(remark not in ("", IDENTICAL) for _, _, remark in comparisons):
        yield f"Not measured: {format_count(unmeasured_count, 'tensor')}, marked above"
    errors = {name: error for name, error, _ in comparisons if error}
    yield "Error: not measured" if sum_errors(comparisons) is None else _format_error_line(errors)


def format_evaluation(result: Evaluation) -> Iterator[str]:
    rows = [
        (label, format(value, format_spec), format(error, format_spec))
        for label, (value, error), format_spec in [
            ("KL divergence", result.kl_divergence, ".6f"),
            ("Perplexity, original", result.original_perplexity, ".4f"),
            ("Perplexity, quantized", result.perplexity, ".4f"),
            ("Perplexity ratio", result.perplexity_ratio, ".4f"),
            ("Same top token", result.top_token_agreement, ".2%"),
        ]
    ]
    yield from format_table([("", "value", "standard error"), *rows], "<>>")
    yield ""
    yield f"Scored: {format_count(result.tokens, 'token')}, the second halves of {format_count(result.chunks, 'chunk')}"
    yield f"Precision: {result.precision}"


def _format_operations(offers: SupportedFormats) -> str:
    """List the operations, grouped by their supported formats. "all formats" means all weight formats."""
    by_formats: dict[str, list[str]] = {}
    for operation, formats in offers.items():
        supports_all = all(format in formats or format.for_activations for format in Format)
        by_formats.setdefault("all formats" if supports_all else " ".join(formats), []).append(operation)
    return "; ".join(f"{', '.join(operations)}: {formats}" for formats, operations in by_formats.items())


def format_backends(statuses: Iterable[BackendStatus]) -> Iterator[str]:
    for name, available, detail, offers in statuses:
        yield escape_unprintable(f"{name}: {detail}" if available else f"{name}: unavailable: {detail}")
        if available:
            yield f"  {_format_operations(offers) or 'no operations'}"
