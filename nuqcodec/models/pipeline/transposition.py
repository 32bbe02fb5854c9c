"""Reads weights with their last two axes swapped, without loading a whole matrix.

GPT-2's `Conv1D` and some models' experts hold their weights as (inputs, outputs), but a matmul needs quantization
blocks along the input axis. A model directory therefore stores them transposed if they are packed, and lists their
names under `TRANSPOSED_KEY`.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuqcodec.core.formats import Format
from nuqcodec.core.tensors import QuantizedTensor
from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES
from nuqcodec.files.tensor_view import TensorFileView
from nuqcodec.models.planning.tensor_roles import find_transposed_experts
from nuqcodec.ops import decode

TRANSPOSED_KEY = "nuqcodec.transposed"

# The model type is checked, because other models use the names in _CONV1D_WEIGHT_NAME for nn.Linear layers.
_CONV1D_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_WEIGHT_NAME = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_WEIGHTS_PER_READ = 1 << 20


def _find_conv1d_weights(infos: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> set[str]:
    """Find the names of the float `Conv1D` weights. If `config` has a `decoder`, only its weights are considered."""
    decoder = config.get("decoder")
    prefix, model_config = ("decoder.", decoder) if isinstance(decoder, dict) else ("", config)
    if model_config.get("model_type") not in _CONV1D_MODEL_TYPES:
        return set()
    return {
        name
        for name, info in infos.items()
        if name.startswith(prefix) and _CONV1D_WEIGHT_NAME.search(name) and info.is_float and len(info.shape) == 2
    }


def find_weights_to_transpose(infos: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> set[str]:
    """Find the names of the float tensors whose last two axes are (inputs, outputs), given the model's config."""
    expert_names = find_transposed_experts(infos, str(config.get("model_type")))
    return _find_conv1d_weights(infos, config) | {name for name in expert_names if infos[name].is_float}


def transpose_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Swap the last two entries of a shape or an index."""
    return (*shape[:-2], *shape[:-3:-1])


def read_transposed_names(tensors: TensorFile) -> set[str]:
    """Read the names of the tensors that are stored transposed. Raise `ValueError` if the metadata is malformed."""
    names = tensors.lazy_metadata.get(TRANSPOSED_KEY, [])
    names = names() if callable(names) else names
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{TRANSPOSED_KEY} in {tensors.paths[0]} is not a list of names")
    return {name for name in names if name in tensors and len(tensors.info[name].shape) >= 2}


def get_row_byte_range(info: TensorInfo, first: int, end: int) -> tuple[int, int]:
    """Return the start and stop of the bytes of rows `first:end`. They are approximate if blocks cross rows."""
    row_count = math.prod(info.shape[:-1])
    return first * info.nbytes // row_count, end * info.nbytes // row_count


def read_submatrix(tensors: TensorFile, name: str, rows: range, columns: range) -> NDArray[Any]:
    """Read part of a tensor whose leading axes are flattened to rows. Packed values are decoded to float32."""
    info = tensors.info[name]
    if info.packed and info.shape[-1] % Format(info.type).block_size:
        matrix = QuantizedTensor(
            tensors.read_bytes(name), info.type, (info.size // info.shape[-1], info.shape[-1]), info.scale
        )
        values: NDArray[Any] = decode(matrix, rows=slice(rows.start, rows.stop))
        return values[:, columns.start : columns.stop]
    data = tensors.read_bytes(name, *get_row_byte_range(info, rows.start, rows.stop))
    if not info.packed:
        return data.view(UNQUANTIZED_DTYPES[info.type]).reshape(len(rows), -1)[:, columns.start : columns.stop]
    format = Format(info.type)  # only the blocks that contain the columns are decoded
    first, end = columns.start // format.block_size, -(-columns.stop // format.block_size)
    blocks = np.ascontiguousarray(data.reshape(len(rows), -1, format.block_bytes)[:, first:end])
    offset, shape = first * format.block_size, (len(rows), (end - first) * format.block_size)
    decoded: NDArray[Any] = decode(QuantizedTensor(blocks, format, shape, info.scale))
    return decoded[:, columns.start - offset : columns.stop - offset]


class TransposedTensorFile(TensorFileView):
    """A view of a tensor file in which some tensors are transposed. Packed tensors among those read as float32.

    Args:
        tensors: The stored tensors.
        names: The matrices, or batches of matrices, to transpose. Names of other or empty tensors are ignored.
    """

    def __init__(self, tensors: TensorFile, names: Collection[str]) -> None:
        # Transposing a derived tensor by reading it would compute its whole matrix for each chunk.
        direct = {name: tensors.find_transpose(name) for name in names} if isinstance(tensors, TensorFileView) else {}
        super().__init__(tensors, {name: direct.get(name) or name for name in tensors})
        infos = {
            name: tensors.info[name] for name in names if name in tensors and tensors.info[name].is_readable_as_float
        }
        self._transposed_infos = {
            name: TensorInfo.from_type("F32" if info.packed else info.type, transpose_shape(info.shape))
            for name, info in infos.items()
            if len(info.shape) >= 2 and info.size and not direct.get(name)
        }
        self.info |= self._transposed_infos

    def read_bytes(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Return bytes `start` to `stop` of tensor `name`. For a transposed matrix they are a row-major copy."""
        if name not in self._transposed_infos:
            return super().read_bytes(name, start, stop)
        info = self.info[name]
        dtype, (row_count, column_count) = UNQUANTIZED_DTYPES[info.type], info.shape[-2:]
        stop = info.nbytes if stop is None else stop
        first, end = start // dtype.itemsize, -(-stop // dtype.itemsize)
        values, position = np.empty(end - first, dtype), first
        while position < end:  # the rest of a row, then whole rows of one matrix at a time, then the start of a row
            matrix_index, matrix_offset = divmod(position, row_count * column_count)
            row, column = divmod(matrix_offset, column_count)
            width = min(column_count - column, end - position)
            height = min((end - position) // column_count, row_count - row) if width == column_count else 1
            out = values[position - first :][: height * width].reshape(-1, width)
            self._read_transposed(name, matrix_index * column_count + column, row, out)
            position += height * width
        return values.view(np.uint8)[start % dtype.itemsize :][: stop - start]

    def _read_transposed(self, name: str, first_row: int, first_column: int, out: NDArray[Any]) -> None:
        """Fill `out` with the transpose of a stored submatrix, keeping only a few of its rows mapped at a time."""
        info = self.source.info[name]
        columns, step = range(first_column, first_column + len(out)), max(_WEIGHTS_PER_READ // info.shape[-1], 1)
        for offset in range(0, out.shape[1], step):
            rows = range(first_row + offset, first_row + min(offset + step, out.shape[1]))
            out[:, offset : offset + step] = read_submatrix(self.source, name, rows, columns).T
            self.source.release_pages(name, *get_row_byte_range(info, rows.start, rows.stop))

    def prefetch_pages(self, name: str, start: int, stop: int) -> None:
        if name not in self._transposed_infos:
            super().prefetch_pages(name, start, stop)
        elif not start:  # each transposed row spans a whole stored matrix
            super().prefetch_pages(name, 0, self.source.info[name].nbytes)

    def release_pages(self, name: str, start: int, stop: int) -> None:
        if name not in self._transposed_infos:  # the others are released as they are read
            super().release_pages(name, start, stop)
