"""Copies, casts or encodes each tensor of a model to the type that its writer declares, and writes it."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec import codec
from nuqcodec.core.dtypes import FLOAT32, FLOAT_SCALAR_TYPES
from nuqcodec.core.formats import Format
from nuqcodec.files import TensorFile
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES
from nuqcodec.files.writer import Writer
from nuqcodec.models.calibration import CalibrationSession
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.pipeline.chunking import (
    ChunkExecutor,
    EncoderSettings,
    ProgressCallback,
    TensorChunk,
    encode_chunk,
    get_scratch_buffer,
    make_encode_error,
    open_chunk_executor,
)
from nuqcodec.models.pipeline.gptq_encoding import write_gptq_tensors
from nuqcodec.ops import decode

_ChunkResult = tuple[TensorChunk, ErrorStatistics]
_ChunkTask = tuple[Callable[[TensorChunk], _ChunkResult], TensorChunk]

_MAY_BE_INFINITE = re.compile(r"mask\w*$|\.(input|output)_(min|max)$")
"""Matches the names of attention masks and clipping bounds, in which infinity is a valid value."""


class EncodeOptions(NamedTuple):
    """The settings for encoding a model's tensors.

    Attributes:
        encoder: The effort, backend and device of the encoder.
        get_importance: Maps a tensor's name to its importance, float32 of shape (matrices, columns), or to None.
        get_scale_group: Maps a tensor's name to the names of all tensors that share its tensor scale, itself included.
        calibration: Supplies the Hessians for `gptq_names`.
        gptq_names: The names of the tensors to encode with GPTQ.
    """

    encoder: EncoderSettings = EncoderSettings()
    get_importance: Callable[[str], NDArray[np.float32] | None] = lambda name: None
    get_scale_group: Callable[[str], tuple[str, ...]] = lambda name: (name,)
    calibration: CalibrationSession | None = None
    gptq_names: Collection[str] = ()


def _check_finite(chunk: TensorChunk, values: NDArray[Any]) -> None:
    if values.dtype.kind in "biu" or (
        values.dtype.type in FLOAT_SCALAR_TYPES and codec.compute_absmax(values) < np.inf
    ):
        return
    is_invalid = np.isnan(values) if _MAY_BE_INFINITE.search(chunk.name) else ~np.isfinite(values)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise make_encode_error(chunk, index, float(values[index].real), "weights must be finite")


def _copy_chunk(chunk: TensorChunk, writer: Writer) -> _ChunkResult:
    with chunk.read_values() as values:
        if not chunk.is_raw:
            _check_finite(chunk, values)
        start, stop = chunk.byte_range
        is_decoded = chunk.tensors.info[chunk.name].packed and not chunk.is_raw
        writer.write(chunk.name, chunk.tensors.read_bytes(chunk.name, start, stop) if is_decoded else values, start)
    return chunk, ErrorStatistics()


def _upcast_chunk(chunk: TensorChunk, writer: Writer) -> _ChunkResult:
    """Write bool, integer or FP8 values losslessly in a wider type."""
    target = writer.infos[chunk.name]
    with chunk.read_values() as values:
        _check_finite(chunk, values)
        writer.write(chunk.name, values.astype(UNQUANTIZED_DTYPES[target.type]), target.get_byte_offset(chunk.start))
    return chunk, ErrorStatistics()


def _write_float_chunk(chunk: TensorChunk, writer: Writer) -> _ChunkResult:
    """Write float or packed weights in a float type, and reject those that overflow it."""
    target = writer.infos[chunk.name]
    with chunk.read_values() as values:
        converted, error = values, ErrorStatistics()
        if values.dtype != (dtype := UNQUANTIZED_DTYPES[target.type]):
            codec.convert_floats(values, converted := get_scratch_buffer("result", values.size, dtype))
            error = ErrorStatistics.from_arrays(values, converted)
        if codec.compute_absmax(converted) == np.inf:
            value = float(values[index := int(np.argmin(np.isfinite(converted.astype(FLOAT32))))])
            problem = f"that is too large for {target.type}" if np.isfinite(value) else "weights must be finite"
            raise make_encode_error(chunk, index, value, problem)
        writer.write(chunk.name, converted, target.get_byte_offset(chunk.start))
    return chunk, error


def _slice_importance(
    chunk: TensorChunk, values: NDArray[Any], importance: NDArray[np.float32]
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Return the chunk's values and its slice of `importance`, which has shape (matrices, columns).

    For whole rows of one matrix, their shapes are (rows, columns) and (columns,). Otherwise both are flat.
    """
    column_count, matrix_size = importance.shape[1], chunk.tensors.info[chunk.name].size // len(importance)
    has_whole_rows = not (chunk.start % column_count or chunk.stop % column_count)
    if has_whole_rows and chunk.start // matrix_size == (chunk.stop - 1) // matrix_size:
        return values.reshape(-1, column_count), importance[chunk.start // matrix_size]
    row_indices = np.arange(chunk.start // column_count, (chunk.stop - 1) // column_count + 1)
    matrix_indices = row_indices // (matrix_size // column_count)
    return values, importance[matrix_indices].reshape(-1)[chunk.start % column_count :][: values.size]


def _write_quantized_chunk(
    chunk: TensorChunk, writer: Writer, importance: NDArray[np.float32] | None, options: EncodeOptions
) -> _ChunkResult:
    target = writer.infos[chunk.name]
    with chunk.read_values() as values:
        if importance is not None:
            values, importance = _slice_importance(chunk, values, importance)
        packed = encode_chunk(chunk, values, target, options.encoder, importance=importance)
        writer.write(chunk.name, packed.data, target.get_byte_offset(chunk.start))
        decoded = decode(packed, out=get_scratch_buffer("result", values.size, FLOAT32).reshape(values.shape))
        return chunk, ErrorStatistics.from_arrays(values, decoded)


def _compute_chunk_absmax(chunk: TensorChunk) -> float:
    with chunk.read_values() as values:
        return codec.compute_absmax(values)


def _compute_group_scale(executor: ChunkExecutor, tensors: TensorFile, names: tuple[str, ...]) -> float:
    tasks = ((_compute_chunk_absmax, chunk) for name in names for chunk in executor.split_tensor(tensors, name))
    return codec.compute_tensor_scale(max(executor.run_tasks(tasks)))


def _make_chunk_tasks(
    executor: ChunkExecutor, tensors: TensorFile, name: str, writer: Writer, options: EncodeOptions
) -> Iterator[_ChunkTask]:
    source, target = tensors.info[name], writer.infos[name]
    operation: Callable[..., _ChunkResult]
    if source == target:
        operation = _copy_chunk
    elif not target.packed:
        operation = _write_float_chunk if source.is_readable_as_float else _upcast_chunk
    else:
        operation = functools.partial(_write_quantized_chunk, importance=options.get_importance(name), options=options)
    chunks = executor.split_tensor(tensors, name, is_raw=not source.is_supported)
    return ((functools.partial(operation, writer=writer), chunk) for chunk in chunks)


def _write_tensors(
    executor: ChunkExecutor, tensors: TensorFile, writers: Mapping[str, Writer], options: EncodeOptions
) -> Generator[_ChunkResult]:
    compute_scale = functools.cache(functools.partial(_compute_group_scale, executor, tensors))

    def prepare_writer(name: str) -> Writer:
        """Set the tensor's scale, if its format has one, and return its writer."""
        target = writers[name].infos[name]
        if target != tensors.info[name] and target.packed and Format(target.type).has_tensor_scale:
            writers[name].set_scale(name, compute_scale(options.get_scale_group(name)))
        return writers[name]

    # Each scale is computed lazily, just before its tensor is encoded, so that the tensor is read from disk once.
    yield from executor.run_tasks(
        task
        for name in writers
        if name not in options.gptq_names
        for task in _make_chunk_tasks(executor, tensors, name, prepare_writer(name), options)
    )
    if options.calibration and options.gptq_names:
        gptq_writers = {name: prepare_writer(name) for name in options.gptq_names}
        yield from write_gptq_tensors(tensors, gptq_writers, options.calibration, options.encoder)


def convert_tensors(
    tensors: TensorFile, files: Iterable[tuple[Writer, Path]], options: EncodeOptions, progress: ProgressCallback
) -> dict[str, ErrorStatistics]:
    """Convert all tensors, and write the output files.

    Args:
        tensors: The source tensors.
        files: Each output file's writer, which declares its tensors and their types, and its path.
        options: The settings for the tensors that are quantized.
        progress: Called after each chunk with the number of weights processed and their total.

    Returns:
        The error of each tensor, by name.

    Raises:
        EncodeError: A value is not finite, or its output type cannot represent it.
    """
    errors = dict.fromkeys(tensors, ErrorStatistics())
    completed_count, total_count = 0, sum(info.size for info in tensors.info.values())
    # GPTQ visits tensors in execution order, so it needs all files open at once. Otherwise one is open at a time.
    for file_group in [list(files)] if options.gptq_names else ([file] for file in files):
        with contextlib.ExitStack() as stack:
            for writer, path in file_group:
                stack.enter_context(writer.open_for_write(path))
            executor = stack.enter_context(open_chunk_executor())
            writers = {name: writer for writer, _ in file_group for name in writer.infos}
            results = stack.enter_context(contextlib.closing(_write_tensors(executor, tensors, writers, options)))
            for chunk, error in results:
                errors[chunk.name] = errors[chunk.name].merge_with(error)
                completed_count += chunk.element_count
                progress(completed_count, total_count)
    return errors
