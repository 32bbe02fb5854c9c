"""Converts a vocabulary to one of llama.cpp's tokenizer models: byte-level BPE, SentencePiece, Gemma 4 or WordPiece."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from msgspec import Raw

from nuqcodec.models.architectures.tokenizer.pre_tokenizers import QWEN2_PATTERN, QWEN35_PATTERN, identify_pre_tokenizer
from nuqcodec.models.architectures.tokenizer.sentencepiece_model import parse_sentencepiece_model
from nuqcodec.models.architectures.tokenizer.tokenizer_files import (
    PIPELINE_NAME,
    SENTENCEPIECE_NAME,
    SETTINGS_NAME,
    Pipeline,
    Step,
    TokenizerFiles,
)

TOKENIZER_PREFIX = "tokenizer.ggml."
SPACE_MARKER = "\u2581"
"""Represents a space in SentencePiece and Gemma 4, and the start of a word in llama.cpp's WordPiece."""
WORDPIECE_PREFIX = "##"
"""Marks the continuation of a word in a checkpoint's WordPiece vocabulary."""
WORDPIECE_SPECIAL_TEXTS = {"bos": "[CLS]", "unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
"""The default special tokens of transformers' `BertTokenizer`, by role."""

_BPE_VOCABULARY_NAME, _MERGES_NAME, _WORDPIECE_VOCABULARY_NAME = "vocab.json", "merges.txt", "vocab.txt"
_MERGE_BATCH_SIZE = 8192
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0
_BYTE_TEXTS = tuple(f"<0x{byte:02X}>" for byte in range(256))
_CONTROL_PATTERN = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL)
"""Matches the added tokens that are control tokens even if the checkpoint does not mark them as special."""
_GEMMA4_PRINTED_TEXTS = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>',
)  # fmt: skip
"""llama.cpp omits control tokens from the generated text, but its chat parser must find these there."""
_SPLIT_PATTERNS_BY_CLASS = {"GPT2Tokenizer": None, "Qwen2Tokenizer": QWEN2_PATTERN, "Qwen3_5Tokenizer": QWEN35_PATTERN}
"""The pattern with which each transformers class replaces GPT-2's, if there is no tokenizer.json."""


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    """A vocabulary with one token for each row of the embedding.

    Attributes:
        model: The value of `tokenizer.ggml.model`.
        texts: The text of each token.
        types: The `TokenType` of each token, as int32.
        options: The other metadata, by key without `TOKENIZER_PREFIX`.
    """

    model: str
    texts: list[str]
    types: np.ndarray
    options: dict[str, Any] = field(default_factory=dict)

    def get_values(self) -> dict[str, Any]:
        """Return the metadata, by key without `TOKENIZER_PREFIX`."""
        return {"model": self.model, "tokens": self.texts, "token_type": self.types} | self.options

    def find_ids(self, texts: Iterable[str | None]) -> dict[str, int]:
        """Return the ID of each of `texts` that is in the vocabulary."""
        searched_texts = set(texts)
        return {text: index for index, text in enumerate(self.texts) if text in searched_texts}


def _create_vocabulary(
    files: TokenizerFiles, model: str, ids: Iterable[int], texts: Iterable[str], size: int
) -> Vocabulary:
    """Create a vocabulary of `size` tokens, in which `ids` are normal tokens with `texts` and the rest are unused."""
    id_list = list(ids)
    for index in (max(id_list, default=0), min(id_list, default=0)):
        if not 0 <= index < size:
            raise ValueError(f"the tokenizer of {files.source.name} has token ID {index}, but vocab_size is {size}")
    types, padded_texts = np.full(size, TokenType.UNUSED, np.int32), np.empty(size, object)
    types[id_list], padded_texts[id_list] = TokenType.NORMAL, list(texts)
    for index in np.flatnonzero(types == TokenType.UNUSED).tolist():
        padded_texts[index] = f"[PAD{index}]"
    return Vocabulary(model, padded_texts.tolist(), types)


def _read_json_vocabulary(files: TokenizerFiles, model: str, size: int) -> Vocabulary:
    name, fragment = (PIPELINE_NAME, files.pipeline.model.vocab) if files.pipeline else (_BPE_VOCABULARY_NAME, None)
    ids = files.parse_json(name, dict[str, int], fragment)
    return _create_vocabulary(files, model, ids.values(), ids, size)


def _apply_added_tokens(
    files: TokenizerFiles, vocabulary: Vocabulary, default_special_texts: Iterable[str] = ()
) -> list[int]:
    """Set the texts and types of the added and special tokens, and return the IDs that were set."""
    texts, types, ids = vocabulary.texts, vocabulary.types, []
    for index, token in files.added_tokens.items():
        if not 0 <= index < len(texts):
            continue
        # tokenizer.json lists SentencePiece's unknown and control pieces too, but they keep their types and scores.
        is_reserved = types[index] in (TokenType.UNKNOWN, TokenType.CONTROL) and texts[index] == token.content
        if index in files.configured_tokens or not is_reserved:
            is_control = token.special or _CONTROL_PATTERN.fullmatch(token.content)
            texts[index], types[index] = token.content, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
            ids.append(index)
    for index in vocabulary.find_ids([*files.list_special_texts(), *default_special_texts]).values():
        if types[index] in (TokenType.NORMAL, TokenType.USER_DEFINED):
            types[index] = TokenType.CONTROL
            ids.append(index)
    return ids


def _read_merges(files: TokenizerFiles) -> list[str]:
    """Read the merges in order of priority, each as two token texts with a space between them."""
    if not files.pipeline:
        lines = files.read_text(_MERGES_NAME).split("\n")
        name, merges = _MERGES_NAME, [line for line in lines if line and not line.startswith("#version")]
    else:
        name, merges = PIPELINE_NAME, []
        fragments = files.parse_json(name, list[Raw], files.pipeline.model.merges)
        for batch in itertools.batched(fragments, _MERGE_BATCH_SIZE):  # a parsed pair is larger than its merge
            entries = files.parse_json(name, list[str | tuple[str, str]], b"[%b]" % b",".join(batch))
            merges += [entry if isinstance(entry, str) else " ".join(entry) for entry in entries]
    for merge in merges:
        if merge.count(" ") != 1:
            raise files.make_corruption_error(name, f"the merge {merge!r} is not two tokens without spaces")
    return merges


def _read_byte_level_bpe(files: TokenizerFiles, architecture: str, size: int) -> Vocabulary:
    if pipeline := files.pipeline:
        steps, ignores_merges = pipeline.list_text_steps(), pipeline.model.ignore_merges
    else:
        class_name = str(files.settings.get("tokenizer_class", "GPT2Tokenizer" if architecture == "gpt2" else None))
        if (class_name := class_name.removesuffix("Fast")) not in _SPLIT_PATTERNS_BY_CLASS:
            raise files.make_unsupported_error(f"tokenizer_class {class_name} without {PIPELINE_NAME}")
        pattern, ignores_merges = _SPLIT_PATTERNS_BY_CLASS[class_name], False
        steps = [Step("Split", pattern={"Regex": pattern}, behavior="Isolated")] if pattern else []
        has_prefix = bool(files.settings.get("add_prefix_space"))
        steps.append(Step("ByteLevel", add_prefix_space=has_prefix, use_regex=not pattern))
    name = identify_pre_tokenizer(steps, ignores_merges, {token.content for token in files.added_tokens.values()})
    if name is None:
        raise files.make_unsupported_error("pre-tokenizer" + " with ignore_merges" * ignores_merges, *steps)
    vocabulary = _read_json_vocabulary(files, "gpt2", size)
    _apply_added_tokens(files, vocabulary, () if pipeline else ["<|endoftext|>"])
    vocabulary.options = {"pre": name, "merges": _read_merges(files)}
    return vocabulary


def _has_space_prefix(files: TokenizerFiles, pipeline: Pipeline) -> bool:
    """Check that `pipeline` only replaces spaces, as SentencePiece does, and return whether it prepends one."""
    steps = pipeline.list_text_steps()
    has_prefix = replaces_spaces = False
    for step in steps:
        match step:
            case Step(type="Prepend", prepend="\u2581"):
                has_prefix = True
            case Step(type="Replace", pattern={"String": " "}, content="\u2581"):
                replaces_spaces = True
            case Step(type="Metaspace", replacement="\u2581"):
                has_prefix |= step.prepend_scheme != "never" and step.add_prefix_space is not False
                replaces_spaces = True
            case Step(type="Split", pattern={"String": " "}) if replaces_spaces:  # as in Gemma, where it has no effect
                pass
            case _:
                raise files.make_unsupported_error("pre-tokenizer", *steps)
    if not replaces_spaces:
        raise files.make_unsupported_error("BPE model without a ByteLevel or Metaspace pre-tokenizer")
    return has_prefix


def _mark_byte_tokens(vocabulary: Vocabulary) -> None:
    vocabulary.types[list(vocabulary.find_ids(_BYTE_TEXTS).values())] = TokenType.BYTE


def _read_gemma4_bpe(files: TokenizerFiles, size: int) -> Vocabulary:
    vocabulary = _read_json_vocabulary(files, "gemma4", size)
    _mark_byte_tokens(vocabulary)
    _apply_added_tokens(files, vocabulary)
    vocabulary.types[list(vocabulary.find_ids(_GEMMA4_PRINTED_TEXTS).values())] = TokenType.USER_DEFINED
    scores = np.full(size, _ADDED_SCORE, np.float32)
    vocabulary.options = {"scores": scores, "merges": _read_merges(files), "add_space_prefix": False}
    return vocabulary


def _compute_scores(texts: list[str], merges: list[str]) -> np.ndarray:
    """Compute the scores that make SentencePiece, which merges the pair with the highest score, follow `merges`."""
    ids = dict(zip(texts, itertools.count()))
    scores = np.full(len(texts) + 1, -len(merges), np.float32)  # the last element is for merges that produce no token
    merged_ids = np.fromiter((ids.get(merge.replace(" ", ""), -1) for merge in merges), np.int32, len(merges))
    unique_ids, first_ranks = np.unique(merged_ids, return_index=True)
    scores[unique_ids] = -first_ranks
    return scores[:-1]


def _read_sentencepiece(files: TokenizerFiles, architecture: str, size: int) -> Vocabulary:
    if files.source.has_file(SENTENCEPIECE_NAME):
        model = parse_sentencepiece_model(files.source.fetch_file(SENTENCEPIECE_NAME).read_bytes())
        if model is None:
            raise files.make_corruption_error(SENTENCEPIECE_NAME, "it is truncated, or not a SentencePiece model")
        if not model.is_bpe or model.normalizes_text:
            raise files.make_unsupported_error("SentencePiece normalizer" if model.is_bpe else "model type Unigram")
        piece_count = len(model.texts)
        vocabulary = _create_vocabulary(files, "llama", range(piece_count), model.texts, size)
        scores = np.full(size, _PADDING_SCORE, np.float32)
        vocabulary.types[:piece_count], scores[:piece_count] = model.types, model.scores
        if files.pipeline:  # it lists every token that transformers matches before merging
            vocabulary.types[vocabulary.types == TokenType.USER_DEFINED] = TokenType.NORMAL
        has_prefix = model.adds_space_prefix
    else:
        vocabulary = _read_json_vocabulary(files, "llama", size)
        _mark_byte_tokens(vocabulary)
        scores = _compute_scores(vocabulary.texts, _read_merges(files))
    if not np.any(vocabulary.types == TokenType.BYTE):
        raise files.make_unsupported_error("SentencePiece model without byte fallback")
    for index in _apply_added_tokens(files, vocabulary):
        scores[index] = _ADDED_SCORE
    for index in np.flatnonzero(vocabulary.types == TokenType.USER_DEFINED).tolist():
        # llama.cpp matches these tokens before it replaces spaces.
        vocabulary.texts[index] = vocabulary.texts[index].replace(SPACE_MARKER, " ")
    vocabulary.options = {"pre": "default", "scores": scores}
    if files.pipeline:
        has_prefix = _has_space_prefix(files, files.pipeline)
    if architecture.startswith("gemma") or not has_prefix or files.settings.get("add_prefix_space") is False:
        vocabulary.options["add_space_prefix"] = False
    return vocabulary


def _read_wordpiece(files: TokenizerFiles, size: int) -> Vocabulary:
    if pipeline := files.pipeline:
        steps = pipeline.list_text_steps()
        if [step.type for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
            raise files.make_unsupported_error("pre-tokenizer", *steps)
        normalizer, vocabulary = steps[0], _read_json_vocabulary(files, "bert", size)
    else:
        texts = files.read_text(_WORDPIECE_VOCABULARY_NAME).removesuffix("\n").split("\n")
        normalizer = Step("BertNormalizer")
        vocabulary = _create_vocabulary(files, "bert", range(len(texts)), texts, size)
    # transformers overrides the normalizer with these settings.
    if not files.settings.get("tokenize_chinese_chars", normalizer.handle_chinese_chars):
        raise files.make_unsupported_error("setting tokenize_chinese_chars=false")
    # llama.cpp ignores the name for WordPiece. This is its converter's name for BERT's vocabulary.
    vocabulary.options = {
        "pre": "jina-v2-en",
        "normalizer.lowercase": bool(files.settings.get("do_lower_case", normalizer.lowercase)),
    }
    if (strips_accents := files.settings.get("strip_accents", normalizer.strip_accents)) is not None:
        vocabulary.options["normalizer.strip_accents"] = bool(strips_accents)
    _apply_added_tokens(files, vocabulary, WORDPIECE_SPECIAL_TEXTS.values())
    for index in np.flatnonzero(vocabulary.types != TokenType.CONTROL).tolist():
        text = vocabulary.texts[index]
        vocabulary.texts[index] = (
            text.removeprefix(WORDPIECE_PREFIX) if text.startswith(WORDPIECE_PREFIX) else SPACE_MARKER + text
        )
    return vocabulary


def _convert_pipeline(files: TokenizerFiles, pipeline: Pipeline, architecture: str, size: int) -> Vocabulary:
    model = pipeline.model
    if model.continuing_subword_prefix == WORDPIECE_PREFIX and not model.merges:
        return _read_wordpiece(files, size)
    if not model.merges:
        raise files.make_unsupported_error(f"model type {model.type or 'Unigram'}")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise files.make_unsupported_error("BPE model with continuing_subword_prefix or end_of_word_suffix")
    if any(step.type == "ByteLevel" for step in pipeline.list_text_steps()):
        return _read_byte_level_bpe(files, architecture, size)
    if architecture == "gemma4" and not _has_space_prefix(files, pipeline):
        return _read_gemma4_bpe(files, size)
    return _read_sentencepiece(files, architecture, size)


def read_vocabulary(files: TokenizerFiles, architecture: str, size: int) -> Vocabulary:
    """Read the vocabulary of `files`, and pad it to `size` tokens.

    Raises:
        ValueError: The vocabulary is missing or corrupt, exceeds `size`, or has no equivalent in llama.cpp.
    """
    source = files.source
    if files.pipeline:
        vocabulary = _convert_pipeline(files, files.pipeline, architecture, size)
    elif source.has_file(_BPE_VOCABULARY_NAME) and source.has_file(_MERGES_NAME):
        vocabulary = _read_byte_level_bpe(files, architecture, size)
    elif source.has_file(SENTENCEPIECE_NAME):
        vocabulary = _read_sentencepiece(files, architecture, size)
    elif source.has_file(_WORDPIECE_VOCABULARY_NAME):
        vocabulary = _read_wordpiece(files, size)
    else:
        raise ValueError(
            f"{source.name} has no {PIPELINE_NAME} or {SENTENCEPIECE_NAME}, and a GGUF model needs its tokenizer: "
            f"copy {PIPELINE_NAME} and {SETTINGS_NAME} from the base model into the model's directory"
        )
    if len(set(vocabulary.texts)) < size:  # llama.cpp aborts on such a file
        [(text, count)] = Counter(vocabulary.texts).most_common(1)
        raise ValueError(f"the tokenizer of {source.name} has {count} IDs for the token {text!r}")
    has_prefix = files.settings.get("add_prefix_space")
    if isinstance(has_prefix, bool) and architecture in ("llama", "granite", "granitemoe"):  # as llama.cpp's converter
        vocabulary.options["add_space_prefix"] = has_prefix
    return vocabulary
