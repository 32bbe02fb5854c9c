"""Reads a checkpoint's tokenizer for gemma.cpp, which stores the SentencePiece model and has a fixed chat template."""

from typing import NamedTuple

from nuqcodec.models.architectures.tokenizer.chat_templates import export_chat_templates
from nuqcodec.models.architectures.tokenizer.sentencepiece_model import parse_sentencepiece_model
from nuqcodec.models.architectures.tokenizer.tokenizer_files import SENTENCEPIECE_NAME, TokenizerFiles
from nuqcodec.models.formatting import abbreviate_names
from nuqcodec.models.pipeline.model_source import ModelSource

_BOS, _BOS_ID = "<bos>", 2
_EOS, _START_OF_TURN, _END_OF_TURN = "<eos>", "<start_of_turn>", "<end_of_turn>"
_IMAGE_PLACEHOLDER = "<image_soft_token>"
"""Gemma 3's only token that its SentencePiece model lacks. Text does not contain it."""


class GemmaCppTokenizer(NamedTuple):
    """What gemma.cpp needs to know of a tokenizer.

    Attributes:
        model: The contents of tokenizer.model.
        eos_ids: The tokens that end a text and a chat turn.
        has_chat_turns: Whether the model has a chat template with Gemma's turn markers.
        notes: Messages for the user, about the parts of the tokenizer that gemma.cpp cannot represent.
    """

    model: bytes
    eos_ids: tuple[int, int]
    has_chat_turns: bool
    notes: list[str]


def read_gemma_cpp_tokenizer(source: ModelSource, vocabulary_size: int) -> GemmaCppTokenizer:
    """Fetch and check the tokenizer of a model whose embedding has `vocabulary_size` rows.

    Raises:
        ValueError: tokenizer.model is missing or corrupt, exceeds `vocabulary_size`, or lacks Gemma's special tokens.
        OSError: A file cannot be downloaded or read.
    """
    if not source.has_file(SENTENCEPIECE_NAME):
        raise ValueError(
            f"it has no {SENTENCEPIECE_NAME}; copy that file from the Gemma model on which it is based "
            "into a local copy of its directory"
        )
    data = source.fetch_file(SENTENCEPIECE_NAME).read_bytes()
    if (model := parse_sentencepiece_model(data)) is None:
        raise ValueError(f"{SENTENCEPIECE_NAME} is not a SentencePiece model")
    pieces = model.texts
    if len(pieces) > vocabulary_size:
        raise ValueError(f"{SENTENCEPIECE_NAME} has {len(pieces):,} tokens, but vocab_size is {vocabulary_size:,}")
    if pieces[_BOS_ID : _BOS_ID + 1] != [_BOS] or _EOS not in pieces or _END_OF_TURN not in pieces:
        raise ValueError(f"{SENTENCEPIECE_NAME} must have {_BOS} as token {_BOS_ID}, {_EOS} and {_END_OF_TURN}")

    files, notes = TokenizerFiles(source), []
    missing_tokens = [
        token.content
        for index, token in sorted(files.added_tokens.items())
        if pieces[index : index + 1] != [token.content] and token.content != _IMAGE_PLACEHOLDER
    ]
    if missing_tokens:
        notes.append(f"gemma.cpp cannot encode or decode the added tokens {abbreviate_names(missing_tokens)}")
    templates = export_chat_templates(files).values()
    has_chat_turns = any(_START_OF_TURN in template for template in templates)
    if templates and not has_chat_turns:
        notes.append("gemma.cpp has only Gemma's chat template, so it will not apply this model's")
    return GemmaCppTokenizer(data, (pieces.index(_EOS), pieces.index(_END_OF_TURN)), has_chat_turns, notes)
