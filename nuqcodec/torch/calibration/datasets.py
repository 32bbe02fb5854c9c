"""Reads a text file and tokenizes it into chunks of equal length, as llama-perplexity and llama-imatrix do."""

import os
from typing import Any

import torch
from torch import Tensor

from nuqcodec.files.file_access import expand_path

_MAX_CHARACTER_COUNT = 1 << 25
"""A tokenizer needs about 100 bytes of memory for each character."""
_ESTIMATED_CHARACTERS_PER_TOKEN = 8
_MARGIN_TOKEN_COUNT = 256
"""Extra tokens to produce and discard, since the last tokens of a prefix may differ from those of the whole text."""


def read_text(path: str | os.PathLike[str], require_whole_file: bool) -> str:
    """Read a UTF-8 text file, with any line endings and an optional byte-order mark.

    Args:
        path: The file.
        require_whole_file: Whether a file of over 2**25 characters is an error. Otherwise it is truncated.

    Returns:
        The text, with newlines normalized and one trailing newline removed.

    Raises:
        ValueError: The file is empty, not UTF-8, or too long.
        OSError: The file cannot be read.
    """
    try:
        with expand_path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTER_COUNT + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it contains null bytes, as UTF-16 does; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if require_whole_file and len(text) > _MAX_CHARACTER_COUNT:
        raise ValueError(f"{path} exceeds {_MAX_CHARACTER_COUNT:,} characters; limit how much is read with --chunks")
    return text.removesuffix("\n")


def tokenize_into_chunks(
    text: str,
    tokenizer: Any,
    bos_token_id: int | None,
    context_length: int,
    max_chunk_count: int | None,
    allow_short_chunk: bool = False,
) -> Tensor:
    """Tokenize as much of `text` as is needed, and split it into consecutive chunks. A last, partial chunk is dropped.

    Args:
        text: The text. Special tokens in it are treated as ordinary characters.
        tokenizer: A transformers tokenizer.
        bos_token_id: If not None, it is prepended to the text, and replaces the first token of each later chunk.
        context_length: The number of tokens in a chunk.
        max_chunk_count: The maximum number of chunks, or None for all.
        allow_short_chunk: Whether a text of under `context_length` tokens gives one shorter chunk instead of an error.

    Returns:
        Token IDs, int64 of shape (chunk count, context length).

    Raises:
        ValueError: The text has no tokens, or too few for one chunk.
    """
    required_token_count = (
        len(text) if max_chunk_count is None else max_chunk_count * context_length + _MARGIN_TOKEN_COUNT
    )
    prefix_length = required_token_count * _ESTIMATED_CHARACTERS_PER_TOKEN
    while True:
        prefix = text[:prefix_length]
        token_ids = tokenizer(prefix, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        if prefix_length >= len(text) or len(token_ids) >= required_token_count:
            break
        prefix_length *= 2
    if not token_ids:
        raise ValueError("the model's tokenizer produces no tokens for the text")
    if bos_token_id is not None:
        token_ids = [bos_token_id, *token_ids]
    if allow_short_chunk:
        context_length = min(context_length, len(token_ids))
    if not (chunk_count := min(len(token_ids) // context_length, max_chunk_count or len(token_ids))):
        raise ValueError(
            f"the text has {len(token_ids):,} tokens, fewer than one chunk of {context_length:,}; see --context"
        )
    chunks = torch.tensor(token_ids[: chunk_count * context_length]).view(chunk_count, context_length)
    if bos_token_id is not None:
        chunks[:, 0] = bos_token_id
    return chunks
