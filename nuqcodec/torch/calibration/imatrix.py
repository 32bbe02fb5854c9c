"""Measures an importance matrix (imatrix), as llama-imatrix does: the mean square of each input of each matrix."""

import os
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nuqcodec.files.atomic import stage_files
from nuqcodec.files.file_access import expand_path
from nuqcodec.files.imatrix import ActivationStatistics, write_imatrix
from nuqcodec.models.pipeline.chunking import ProgressCallback
from nuqcodec.models.pipeline.model_output import check_no_input_overwritten
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.torch.calibration.forward_pass import ForwardPass, interleave_passes
from nuqcodec.torch.calibration.imatrix_entries import Measurement, collect_entries
from nuqcodec.torch.calibration.language_model import LanguageModel
from nuqcodec.torch.calibration.matrices import ModelMatrix
from nuqcodec.torch.calibration.session import Calibration, CalibrationSession
from nuqcodec.torch.storage import DeviceLike

_CHUNKS_PER_BATCH = 16
"""The number of interleaved passes. Each batch loads every layer once, and holds all its chunks' activations."""


def _measure_activations(session: CalibrationSession, progress: ProgressCallback) -> Iterator[Measurement]:
    """Yield each stored matrix's tensor name, its index within that tensor, and the statistics of its inputs."""
    statistics: dict[ModelMatrix, ActivationStatistics] = {}

    def accumulate_input(matrix: ModelMatrix, x: Tensor, y: Tensor | None = None) -> None:
        x = x.reshape(-1, matrix.column_count)
        sum_squares, token_count = statistics.get(matrix, (0, 0))
        batch_sum_squares = x.float().square().sum(0).cpu().double().numpy()
        statistics[matrix] = ActivationStatistics(sum_squares + batch_sum_squares, token_count + len(x))

    model, groups = session.layerwise_model, session.trace.input_groups
    processed_count = 0  # counts each token once for each group
    for batch in session.chunks.split(_CHUNKS_PER_BATCH):
        passes = [ForwardPass(model, chunk, expert_hook=accumulate_input) for chunk in batch]
        with interleave_passes(model, session.trace, passes):
            for group in groups:
                for forward_pass in passes:
                    forward_pass.advance_to(group)
                    accumulate_input(group.matrices[0], forward_pass.group_input)
                processed_count += batch.numel()
                progress(processed_count // len(groups), session.chunks.numel())
    statistics |= {matrix: statistics[group.matrices[0]] for group in groups for matrix in group.matrices}
    for matrix in session.trace.matrices:
        # An expert to which no token was routed has no statistics.
        matrix_statistics = statistics.get(matrix, ActivationStatistics(np.zeros(matrix.column_count), 0))
        yield from ((mapping.name, mapping.matrix_index, matrix_statistics) for mapping in matrix.row_mappings)


@torch.no_grad()
def save_imatrix(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    text: str | os.PathLike[str],
    *,
    revision: str | None = None,
    chunks: int | None = None,
    device: DeviceLike = "cpu",
    progress: ProgressCallback = lambda done, total: None,
) -> tuple[int, int]:
    """Run a language model on a text, and write an importance matrix in llama.cpp's GGUF format, atomically.

    Args:
        model: A GGUF file, a model directory or a hub name.
        output: The file to write.
        text: The path of a UTF-8 text file.
        revision: The branch, tag or commit of a `model` on the hub.
        chunks: The number of 512-token chunks to read from the start of the text. The default is all.
        device: The torch device on which the model runs.
        progress: Called with the number of tokens processed so far and the total.

    Returns:
        The number of entries (tensors) written, and the number of tokens measured.

    Raises:
        ValueError: `output` is a directory or one of the input files, the model cannot be calibrated, or `text`,
            `chunks` or `device` is invalid, as for `Calibration`.
        OSError: A file cannot be read or written.
    """
    calibration, output = Calibration(text, chunks, device=device), expand_path(output)
    source = LanguageModel(open_source(model, revision))
    check_no_input_overwritten([output], [calibration.path, *source.files])
    if output.is_dir():
        raise ValueError(f"the output {output} is a directory, but an importance matrix is one file")
    token_ids = calibration.tokenize_text(source)
    session = CalibrationSession(source, token_ids, source.transposed_weight_names, calibration.device)
    # Staging first reports an unwritable output directory before the measurement, not after it.
    with stage_files(output.parent, commit_name=output.name) as staging:
        entries = collect_entries(source, session.layerwise_model.model, _measure_activations(session, progress))
        write_imatrix(staging / output.name, entries, calibration.path.name, *token_ids.shape)
    return len(entries), token_ids.numel()
