"""The interface between the quantizer and code that runs a model on text, such as `nuqcodec.torch.Calibration`."""

import os
from collections.abc import Callable, Collection, Generator
from pathlib import Path
from typing import NamedTuple, Protocol

from nuqcodec.backend.registry import HOST_BACKEND
from nuqcodec.core.dtypes import Float32Array
from nuqcodec.core.hessian import Hessian


class GptqTask(NamedTuple):
    """The inputs for encoding one stored matrix with GPTQ.

    The matrix is encoded in blocks of rows. Both callbacks take a float32 block of shape (rows, columns) and the index
    of its first row in the matrix.

    Attributes:
        name: The stored tensor's name.
        matrix_index: The matrix's index in the tensor's flattened batch dimensions; 0 for a 2-D tensor.
        hessian: The Hessian of the matrix's inputs, or None to encode without GPTQ.
        compute_target_weights: Maps original weights to the weights to encode, which compensate for the quantization
            error of earlier matrices.
        on_quantized: Receives the dequantized result.
    """

    name: str
    matrix_index: int
    hessian: Hessian | None
    compute_target_weights: Callable[[Float32Array, int], Float32Array] = lambda rows, first_row: rows
    on_quantized: Callable[[Float32Array, int], None] = lambda rows, first_row: None


class Sensitivity(NamedTuple):
    """The effect of a tensor's errors: an error e at (i, j) adds about `rows[i] * columns[j] * e**2` to KL divergence.

    Attributes:
        rows: float32, one factor for each row, with the batch dimensions flattened into the rows.
        columns: float32, one factor for each column.
    """

    rows: Float32Array
    columns: Float32Array


class CalibrationSession(Protocol):
    """A model with its tokenized calibration text, ready to run.

    Attributes:
        tokens: The number of calibration tokens.
        names: The names of the stored tensors whose inputs the session can record.
    """

    tokens: int
    names: Collection[str]

    def iter_gptq_tasks(self, names: Collection[str]) -> Generator[GptqTask]:
        """Run the model, and yield a task for each matrix in execution order.

        The caller must pass all rows of a matrix to its task's `on_quantized` before it requests the next task.

        Args:
            names: The stored tensors to encode.

        Yields:
            At most one task for each matrix. An expert to which no token was routed has none.
        """

    def measure_sensitivities(self) -> dict[str, Sensitivity]:
        """Measure how errors in each stored tensor affect the model's KL divergence.

        Returns:
            The sensitivities by tensor name. Tensors that could not be measured are absent.
        """


class CalibrationProvider(Protocol):
    """A calibration text, and the means to run a model on it.

    Attributes:
        path: The text file, which the output must not overwrite.
        backend: The name of the backend for the device on which the model runs. It is the default for encoding.
        device_index: The index of that device within the backend, or None for the CPU.
    """

    path: Path
    backend: str
    device_index: int | None

    def open_session(self, source: os.PathLike[str], transposed: Collection[str]) -> CalibrationSession:
        """Prepare to run a model on the text.

        Args:
            source: The model. The quantizer passes its `ModelSource`, or its `ModelExport` if the tensors are renamed.
            transposed: The names of the weights that will be encoded transposed, as (outputs, inputs).

        Returns:
            The session for this model.

        Raises:
            ValueError: The model cannot be run, or cannot be run on this text.
        """


def select_encoder(backend: str | None, calibration: CalibrationProvider | None) -> tuple[str, int | None]:
    """Select the backend and the device that encode a model.

    Args:
        backend: The name of the backend that the user requested, if any. It takes precedence over the calibration's.
        calibration: The calibration, if any.

    Returns:
        The backend's name, and the device index within it or None for its current device. The calibration's index
        applies only to the calibration's backend, since another backend numbers its devices differently.
    """
    if calibration is not None and backend in (None, calibration.backend):
        return calibration.backend, calibration.device_index
    return HOST_BACKEND if backend is None else backend, None
