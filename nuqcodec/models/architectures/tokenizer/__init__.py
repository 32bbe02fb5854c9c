"""Converts a checkpoint's tokenizer files to GGUF metadata, without a tokenizer library."""

from nuqcodec.files import Metadata
from nuqcodec.models.architectures.tokenizer.chat_templates import export_chat_templates
from nuqcodec.models.architectures.tokenizer.special_tokens import export_special_tokens
from nuqcodec.models.architectures.tokenizer.tokenizer_files import TokenizerFiles
from nuqcodec.models.architectures.tokenizer.vocabulary import TOKENIZER_PREFIX, read_vocabulary
from nuqcodec.models.pipeline.model_source import ModelSource

__all__ = ["export_tokenizer"]


def export_tokenizer(source: ModelSource, architecture: str, vocabulary_size: int) -> Metadata:
    """Fetch a model's tokenizer files, and convert them to the metadata that llama.cpp reads.

    Args:
        source: The model's directory or hub repository.
        architecture: The model's GGUF architecture, such as "llama".
        vocabulary_size: The row count of the token embedding. A smaller vocabulary is padded with unused tokens, and
            added tokens with larger IDs are dropped.

    Returns:
        The `tokenizer.*` keys, except for BERT's `token_type_count`.

    Raises:
        ValueError: The tokenizer is missing or corrupt, exceeds `vocabulary_size`, or has no equivalent in llama.cpp.
        OSError: A download failed.
    """
    files = TokenizerFiles(source)
    vocabulary = read_vocabulary(files, architecture, vocabulary_size)
    values = vocabulary.get_values() | export_special_tokens(files, vocabulary, architecture)
    return Metadata({TOKENIZER_PREFIX + key: value for key, value in values.items()} | export_chat_templates(files))
