"""Converts prepared weights, whose rows are interleaved in panels of eight, back to row-major blocks."""

import numpy as np
from numpy.typing import NDArray

from nuqcodec import Format, PreparedTensor, QuantizedTensor
from nuqcodec_cpu._matmul import PANEL_ROWS, gather_rows, has_panel_layout, repack_weights

HostRowSelection = range | NDArray[np.int64] | None
"""Indices along the first axis: a range of step 1, a flat array, or None for all."""


def unprepare_bytes(data: NDArray[np.uint8], format: Format, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Convert a whole prepared tensor to the row-major layout.

    Args:
        data: The flat bytes in the prepared layout.
        format: The format of the weights.
        shape: The shape of the weights, (..., N, K).

    Returns:
        A new flat array with the size of `data`.
    """
    return repack_weights(data, np.empty_like(data), format, shape, to_row_major=True)


def unprepare_rows(prepared: PreparedTensor, rows: HostRowSelection) -> tuple[QuantizedTensor, HostRowSelection]:
    """Convert only as much of a prepared tensor to the row-major layout as is needed to decode some rows.

    Args:
        prepared: A tensor that the `cpu` backend prepared.
        rows: Valid indices along its first axis.

    Returns:
        A row-major tensor that contains those rows, and their indices in it.
    """
    data, format, shape = prepared.data, prepared.format, prepared.shape
    if not has_panel_layout(format) or not data.size:
        return QuantizedTensor.create_unchecked(data, format, shape, prepared.scale), rows
    if isinstance(rows, np.ndarray) and len(shape) == 2:
        gathered = gather_rows(data, format, shape[0], shape[1], rows)
        return QuantizedTensor.create_unchecked(gathered, format, (len(rows), shape[1]), 1.0), None
    selected = data.reshape(shape[0], -1)
    if isinstance(rows, range):  # a matrix's range is extended to whole panels
        alignment = PANEL_ROWS if len(shape) == 2 else 1
        start, stop = rows.start - rows.start % alignment, rows.stop + -rows.stop % alignment
        selected, rows = selected[start:stop], range(rows.start - start, rows.stop - start)
    elif rows is not None:
        selected, rows = selected[rows], None
    data, shape = selected.reshape(-1), (len(selected), *shape[1:])
    return QuantizedTensor(unprepare_bytes(data, format, shape), format, shape), rows
