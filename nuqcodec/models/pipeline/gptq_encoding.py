"""Encodes and writes the calibrated tensors with GPTQ, in the model's execution order."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np

from nuqcodec.core.formats import TILE, Format
from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.files.writer import Writer
from nuqcodec.models.calibration import CalibrationSession, GptqTask
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.pipeline.chunking import EncoderSettings, TensorChunk, encode_chunk
from nuqcodec.ops import decode

_WEIGHTS_PER_CHUNK = 1 << 23
_MIN_ROWS_PER_CHUNK = 4 * TILE


def supports_gptq(info: TensorInfo, format: Format) -> bool:
    """Return whether no block of `format` crosses a boundary between the tensor's matrices.

    GPTQ requires this, since it encodes and writes each matrix separately.
    """
    return len(info.shape) == 2 or not math.prod(info.shape[-2:]) % format.block_size


def _write_matrix(
    tensors: TensorFile, task: GptqTask, writer: Writer, settings: EncoderSettings
) -> Iterator[tuple[TensorChunk, ErrorStatistics]]:
    target = writer.infos[task.name]
    row_count, column_count = target.shape[-2:]
    max_magnitude = Format(target.type).max_magnitude * target.scale
    rows_per_chunk = max(_WEIGHTS_PER_CHUNK // column_count // TILE * TILE, _MIN_ROWS_PER_CHUNK)
    for first_row in range(0, row_count, rows_per_chunk):
        stop_row = min(first_row + rows_per_chunk, row_count)
        start, stop = ((task.matrix_index * row_count + row) * column_count for row in (first_row, stop_row))
        with (chunk := TensorChunk(tensors, task.name, start, stop)).read_values() as stored:
            values = stored.astype(np.float32).reshape(-1, column_count)
        target_weights = task.compute_target_weights(values, first_row)
        if target_weights is not values and math.isfinite(max_magnitude):
            # The tensor scale was computed from the original weights, whose range the target weights may exceed.
            target_weights = target_weights.clip(-max_magnitude, max_magnitude)
        packed = encode_chunk(chunk, target_weights, target, settings, hessian=task.hessian)
        writer.write(task.name, packed.data, target.get_byte_offset(start))
        task.on_quantized(decoded := decode(packed), first_row)
        yield chunk, ErrorStatistics.from_arrays(values, decoded)


def write_gptq_tensors(
    tensors: TensorFile,
    writers: Mapping[str, Writer],
    calibration: CalibrationSession,
    settings: EncoderSettings,
) -> Iterator[tuple[TensorChunk, ErrorStatistics]]:
    """Run the calibration, and encode and write each matrix as its Hessian becomes available.

    Args:
        tensors: The source tensors.
        writers: The open writer of each tensor to encode, by tensor name.
        calibration: Supplies the GPTQ tasks.
        settings: The effort, backend and device of the encoder.

    Yields:
        Each written chunk, with its error against the original weights.
    """
    completed = set()
    with contextlib.closing(calibration.iter_gptq_tasks(writers)) as tasks:
        for task in tasks:
            yield from _write_matrix(tensors, task, writers[task.name], settings)
            completed.add((task.name, task.matrix_index))
            del task  # frees its Hessian before the next one is computed
    for name, writer in writers.items():
        for matrix_index in range(math.prod(tensors.info[name].shape[:-2])):
            if (name, matrix_index) not in completed:  # an expert to which no token was routed
                yield from _write_matrix(tensors, GptqTask(name, matrix_index, None), writer, settings)
