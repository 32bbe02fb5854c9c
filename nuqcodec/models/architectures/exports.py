"""Selects the export, if any, that converts a checkpoint for the program that reads an output container."""

from nuqcodec.files.containers import GGUF, SBS
from nuqcodec.models.architectures.model_export import ModelExport
from nuqcodec.models.pipeline.model_source import ModelSource


def open_export(source: ModelSource, container: str) -> ModelExport | None:
    """Prepare to export `source` to `container`, without downloading its weights.

    Returns:
        The export, or None if the tensors keep their names: `source` is a file or has no language model's config, or
        no other program runs `container`.

    Raises:
        ValueError: `source` is a language model that cannot be exported.
        OSError: A file cannot be downloaded or read.
    """
    if not source.config or container not in (GGUF, SBS):
        return None
    # The tables and the tokenizer's parser would add a fifth to the start-up time of every other command.
    from nuqcodec.models.architectures.gemma_cpp import GemmaCppExport, is_gemma_checkpoint
    from nuqcodec.models.architectures.gguf_export import GgufExport, is_language_model

    if container == GGUF:
        return GgufExport(source) if is_language_model(source.config) else None
    if is_gemma_checkpoint(source.config):
        return GemmaCppExport(source)
    if is_language_model(source.config) and "architectures" in source.config:
        # transformers wrote this checkpoint, so it would fail after the download: its tensor names are too long.
        raise ValueError(
            f"cannot export {source.name} for gemma.cpp: it is not Gemma 2 or Gemma 3; "
            "write a .gguf file for llama.cpp, or a directory"
        )
    return None
