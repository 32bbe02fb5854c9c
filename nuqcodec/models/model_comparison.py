"""Measures the error of each tensor of a model against the tensor of the same name in another model."""

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.models.architectures.exports import open_export
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.pipeline.chunking import ChunkExecutor, ProgressCallback, TensorChunk, open_chunk_executor
from nuqcodec.models.pipeline.model_source import ModelSource
from nuqcodec.models.pipeline.quantization_schemes import read_quantization_scheme
from nuqcodec.models.pipeline.quantized_sources import load_weights
from nuqcodec.models.pipeline.transposition import TransposedTensorFile, read_transposed_names

IDENTICAL = "identical"
"""The remark for two tensors with the same type, shape, scale and bytes."""


class Comparison(NamedTuple):
    """The result of comparing one tensor in two models.

    Attributes:
        name: The tensor's name.
        error: The measured error, or None if the tensors are identical or not comparable.
        remark: Why `error` is None; otherwise empty.
    """

    name: str
    error: ErrorStatistics | None
    remark: str = ""


def sum_errors(comparisons: Collection[Comparison]) -> ErrorStatistics | None:
    """Sum the measured errors. Return None if the sum is zero but some tensors were not measured, and may differ."""
    total = ErrorStatistics.merge_all(error for _, error, _ in comparisons if error)
    return total if total.squared or all(remark in ("", IDENTICAL) for _, _, remark in comparisons) else None


def _is_decodable(source: ModelSource) -> bool:
    """Return whether another tool has quantized `source`, with a scheme that `load_weights` decodes."""
    try:
        return read_quantization_scheme(source) is not None
    except ValueError:
        return False


def _make_comparable(source: ModelSource, stored: TensorFile, other: TensorFile) -> TensorFile:
    """Return the tensors of `source`, which are `stored`, with the names and layouts of `other` if it is an export."""
    export = None if stored.keys() & other.keys() else open_export(source, other.container)
    if not (export or _is_decodable(source)):
        return stored
    # A type that cannot be decoded, such as MXFP4, can only be compared with the same type.
    weights = load_weights(
        source, keep_ggml_types=any(info.packed and not info.is_supported for info in other.info.values())
    )
    return export.export_tensors(weights) if export else weights


def load_comparable_tensors(first: ModelSource, second: ModelSource) -> tuple[TensorFile, TensorFile]:
    """Load two models for `compare`.

    Weights that another tool has quantized are decoded, if their scheme is supported. A checkpoint that has no tensor
    name in common with a GGUF or .sbs file is read as its export to that container.

    Raises:
        ValueError: A checkpoint cannot be exported, or its tensors contradict its quantization scheme.
        OSError: A file cannot be downloaded or read.
    """
    first_stored, second_stored = first.load_tensors(), second.load_tensors()
    return _make_comparable(first, first_stored, second_stored), _make_comparable(second, second_stored, first_stored)


def _compare_chunk(chunk: TensorChunk, other: TensorFile) -> ErrorStatistics | bool:
    """Return the error of `other` in the range of `chunk`, or for a raw chunk whether the bytes are equal."""
    with chunk.read_values() as first, chunk._replace(tensors=other).read_values("result") as second:
        return first.tobytes() == second.tobytes() if chunk.is_raw else ErrorStatistics.from_arrays(first, second)


def _compare_chunks(
    executor: ChunkExecutor, name: str, original: TensorFile, other: TensorFile, is_raw: bool
) -> Iterator[Any]:
    operation = functools.partial(_compare_chunk, other=other)
    return executor.run_tasks((operation, chunk) for chunk in executor.split_tensor(original, name, is_raw=is_raw))


def _squeeze_leading_dimensions(info: TensorInfo) -> TensorInfo:
    """Remove leading dimensions of length 1, as llama.cpp does when it writes a tensor."""
    first_axis = next((axis for axis, length in enumerate(info.shape) if length != 1), len(info.shape))
    return info._replace(shape=info.shape[first_axis:])


def _compare_tensor(executor: ChunkExecutor, name: str, original: TensorFile, other: TensorFile) -> Comparison:
    if name not in other or name not in original:
        return Comparison(name, None, f"only in the {'original' if name in original else 'quantized model'}")
    before, after = (_squeeze_leading_dimensions(tensors.info[name]) for tensors in (original, other))
    if before.shape != after.shape:
        return Comparison(name, None, f"the shapes differ: {original.info[name].shape} and {other.info[name].shape}")
    if before == after and all(_compare_chunks(executor, name, original, other, is_raw=True)):
        return Comparison(name, None, IDENTICAL)
    if unsupported_type := next((info.type for info in (before, after) if not info.is_supported), None):
        return Comparison(name, None, f"{unsupported_type} cannot be decoded")
    if not (before.is_readable_as_float and after.is_readable_as_float):
        return Comparison(name, None, "differs")
    error = ErrorStatistics.merge_all(_compare_chunks(executor, name, original, other, is_raw=False))
    if not math.isfinite(error.squared):
        return Comparison(name, None, "differs, and is not finite")
    return Comparison(name, error)


def compare(original: TensorFile, other: TensorFile, progress: ProgressCallback | None = None) -> list[Comparison]:
    """Compare two models tensor by tensor.

    A weight that only one of the models stores transposed is compared in the same orientation.

    Args:
        original: The reference model, as `nuqcodec.load` returns it.
        other: The model to measure against it.
        progress: Called after each tensor with the number of weights processed and their total.

    Returns:
        One entry for each tensor name in either model, those of `original` first.

    Raises:
        ValueError: Both models have tensors, but no name in common.
    """
    if original and other and not original.keys() & other.keys():
        raise ValueError("the two models have no tensor name in common")
    transposed_in_original, transposed_in_other = read_transposed_names(original), read_transposed_names(other)
    original = TransposedTensorFile(original, transposed_in_other - transposed_in_original)
    other = TransposedTensorFile(other, transposed_in_original - transposed_in_other)
    infos = original.info | {name: info for name, info in other.info.items() if name not in original}
    comparisons, completed_count, total_count = [], 0, sum(info.size for info in infos.values())
    with open_chunk_executor() as executor:
        for name, info in infos.items():
            comparisons.append(_compare_tensor(executor, name, original, other))
            completed_count += info.size
            if progress:
                progress(completed_count, total_count)
    return comparisons
