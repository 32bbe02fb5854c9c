"""The entry points of calibration, which implement the protocols that `nuqcodec.models.quantize` calls."""

import operator
import os
from collections.abc import Collection, Generator

import torch
from torch import Tensor

from nuqcodec.files.file_access import expand_path
from nuqcodec.models.calibration import GptqTask, Sensitivity
from nuqcodec.torch.calibration.datasets import read_text
from nuqcodec.torch.calibration.gptq import generate_gptq_tasks
from nuqcodec.torch.calibration.language_model import LanguageModel
from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec.torch.calibration.matrices import find_matrices
from nuqcodec.torch.calibration.sensitivity import estimate_sensitivities
from nuqcodec.torch.calibration.tracing import trace_execution
from nuqcodec.torch.storage import BACKEND_BY_DEVICE_TYPE, DeviceLike, validate_device

_CONTEXT_LENGTH = 512
_DEFAULT_CHUNK_COUNT = 32
_SENSITIVITY_CHUNK_COUNT = 4
_TRACE_TOKEN_COUNT = 16


def _select_evenly_spaced(chunks: Tensor, max_count: int) -> Tensor:
    return chunks[torch.arange(max_count) * len(chunks) // max_count] if len(chunks) > max_count else chunks


class CalibrationSession:
    """One model, traced and ready to run on tokenized text. Holds no weights between measurements.

    Args:
        source: The model.
        chunks: Token IDs, int64 of shape (chunk count, context length).
        transposed: The names of the stored matrices that will be encoded as (N, K) although the model holds (K, N).
        device: Where the model runs.

    Attributes:
        chunks: As given.
        layerwise_model: The model that runs.
        trace: The execution order of its matrices.

    Raises:
        ValueError: The model cannot be traced.
    """

    def __init__(
        self, source: LanguageModel, chunks: Tensor, transposed: Collection[str], device: torch.device
    ) -> None:
        self.chunks, self.layerwise_model = chunks, LayerwiseModel(source, device)
        self.tokens = chunks.numel()
        """The number of tokens in all chunks."""
        try:
            self._matrices = find_matrices(self.layerwise_model, transposed)
            self.trace = trace_execution(self.layerwise_model, self._matrices, chunks[0, :_TRACE_TOKEN_COUNT])
        except (ValueError, RuntimeError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(
                f"{source.name}, a {source.config.model_type} model, cannot be calibrated: {error}"
            ) from error
        self.names: Collection[str] = {
            mapping.name for matrix in self.trace.matrices for mapping in matrix.row_mappings
        }
        """The names of the stored tensors whose inputs can be measured."""

    def iter_gptq_tasks(self, names: Collection[str]) -> Generator[GptqTask]:
        """Run the model, and yield a GPTQ task for each matrix of the named tensors, in execution order.

        The caller must pass a task its dequantized weights before it requests the next task. An expert to which no
        token was routed gets no task.

        Raises:
            ValueError: A matrix's inputs are not finite, or the execution order depends on the text.
        """
        return generate_gptq_tasks(self.layerwise_model, self._matrices, self.trace, self.chunks, names)

    def measure_sensitivities(self) -> dict[str, Sensitivity]:
        """Estimate the KL increase per squared weight error of each stored tensor, by name, on up to 4 chunks."""
        chunks = _select_evenly_spaced(self.chunks, _SENSITIVITY_CHUNK_COUNT)
        return estimate_sensitivities(self.layerwise_model, self._matrices, chunks)


class Calibration:
    """A calibration text and a device, for the `calibration` argument of `nuqcodec.models.quantize`.

    Args:
        text: The path of a UTF-8 text file.
        chunks: The number of 512-token chunks to read from the start of the text. By default, 32 chunks are spaced
            evenly over the whole text. A shorter text gives fewer chunks, or one short chunk.
        device: The torch device on which the model runs and the weights are encoded.

    Attributes:
        path: The path of the text file.
        device: The device, as a `torch.device`.
        backend: The name of the nuqcodec backend for that device.
        device_index: The index of the device within that backend, or None for the CPU.

    Raises:
        ValueError: `chunks` is below 1, `device` is unavailable, or the text is empty or not UTF-8, or it exceeds
            2**25 characters and `chunks` is None.
        OSError: The text file cannot be read.
    """

    def __init__(self, text: str | os.PathLike[str], chunks: int | None = None, *, device: DeviceLike = "cpu") -> None:
        if chunks is not None and operator.index(chunks) < 1:
            raise ValueError(f"chunks must be at least 1, got {chunks}")
        self.path, self.device, self._chunks = expand_path(text), validate_device(device), chunks
        self.backend = BACKEND_BY_DEVICE_TYPE[self.device.type]
        self.device_index: int | None = self.device.index
        self._text = read_text(text, require_whole_file=chunks is None)

    def tokenize_text(self, model: LanguageModel) -> Tensor:
        """Return the first `chunks` chunks (all, if None) as int64 token IDs of shape (chunk count, context length)."""
        context_length = min(_CONTEXT_LENGTH, model.max_context_length or _CONTEXT_LENGTH)
        return model.tokenize_text(self._text, context_length, self._chunks, allow_short_chunk=True)

    def open_session(self, source: os.PathLike[str], transposed: Collection[str]) -> CalibrationSession:
        """Tokenize the text for a model, and trace the model.

        Args:
            source: The path of a GGUF file or a model directory, a hub model, or a `ModelExport`, whose exported
                tensors are then calibrated.
            transposed: The names of the stored matrices that will be encoded as (N, K) although the model holds (K, N).

        Raises:
            ValueError: `source` is not a causal language model or cannot be traced, or the text has no tokens.
        """
        model = LanguageModel(source)
        chunks = _select_evenly_spaced(self.tokenize_text(model), self._chunks or _DEFAULT_CHUNK_COUNT)
        return CalibrationSession(model, chunks, transposed, self.device)
