"""Creates a transformers tokenizer from a GGUF file's vocabulary, and applies llama.cpp's rules for special tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nuqcodec.files import TensorFile
from nuqcodec.models.architectures.tokenizer.pre_tokenizers import adds_bos_by_default, get_pre_tokenizer
from nuqcodec.models.architectures.tokenizer.vocabulary import (
    SPACE_MARKER,
    TOKENIZER_PREFIX,
    WORDPIECE_PREFIX,
    TokenType,
)

_DEFAULT_IDS = {
    "llama": {"bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "t5": {"eos": 1, "padding": 0},
    "bert": {"unknown": 100},
}
"""The special token ids that llama.cpp assumes if the metadata has none, by tokenizer model and role."""

_END_TOKENS = frozenset({
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
    "<end_of_turn>", "<end_of_utterance>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<turn|>",
    "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>",
})  # fmt: skip
_END_TOKENS_BY_ROLE = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
"""The roles whose token ends generation, with the texts that identify it if the metadata does not."""


def _is_valid_id(value: object, vocabulary_size: int) -> bool:
    return isinstance(value, int | np.integer) and 0 <= int(value) < vocabulary_size


def list_invalid_id_keys(metadata: Mapping[str, Any], vocabulary_size: int) -> list[str]:
    """List the special-token keys whose id is outside the vocabulary. llama.cpp ignores them."""
    keys = (key for key in metadata if key.startswith(TOKENIZER_PREFIX) and key.endswith("_token_id"))
    return [key for key in keys if not _is_valid_id(metadata[key], vocabulary_size)]


def _get_token_id(metadata: Mapping[str, Any], role: str) -> int | None:
    default = _DEFAULT_IDS.get(str(metadata.get(f"{TOKENIZER_PREFIX}model")), {}).get(role)
    vocabulary_size = len(metadata.get(f"{TOKENIZER_PREFIX}tokens", ()))
    for token_id in (metadata.get(f"{TOKENIZER_PREFIX}{role}_token_id"), default):
        if token_id is not None and _is_valid_id(token_id, vocabulary_size):
            return int(token_id)
    return None


def get_added_bos_id(metadata: Mapping[str, Any]) -> int | None:
    """Return the id of the BOS token that llama.cpp prepends to every text, or None if it prepends none."""
    model, name = metadata.get(f"{TOKENIZER_PREFIX}model"), str(metadata.get(f"{TOKENIZER_PREFIX}pre"))
    is_added = "gemma4" in (model, name) or metadata.get(
        f"{TOKENIZER_PREFIX}add_bos_token", adds_bos_by_default(model, name)
    )
    return _get_token_id(metadata, "bos") if is_added else None


def list_end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    """List the ids of the tokens that end generation, with the end-of-sequence token first."""
    ids_by_text = {text: index for index, text in enumerate(metadata.get(f"{TOKENIZER_PREFIX}tokens", ()))}
    end_ids = []
    for role, texts in _END_TOKENS_BY_ROLE.items():
        if (declared_id := _get_token_id(metadata, role)) is not None:
            end_ids.append(declared_id)
        else:
            end_ids += [ids_by_text[text] for text in texts if text in ids_by_text][:1]
    present_texts = _END_TOKENS & ids_by_text.keys()
    end_ids += sorted(ids_by_text[text] for text in present_texts)
    excluded_texts = {"</s>"} if "<|tool_response>" in present_texts else set()  # an HTML tag in Gemma 4
    if present_texts & {"<|call|>", "<|calls|>"} and present_texts & {"<|return|>", "<|flush|>"}:
        excluded_texts.add("<|end|>")  # it ends a message, not the turn
    excluded_ids = {ids_by_text.get(text) for text in excluded_texts}
    return [token_id for token_id in dict.fromkeys(end_ids) if token_id not in excluded_ids]


def _create_bpe(texts: list[str], merges: Iterable[str], **options: bool) -> Tokenizer:
    ids = {text: index for index, text in enumerate(texts)}
    pairs = (merge.partition(" ")[::2] for merge in merges)
    valid_pairs = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    return Tokenizer(models.BPE(ids, valid_pairs, **options))


def _derive_merges(texts: list[str], scores: Iterable[float]) -> list[str]:
    """List the merges with which BPE equals SentencePiece: every split of every token, by descending score."""
    known_texts = set(texts)
    # SentencePiece resolves a tie from the left, as in a run of spaces, so the longer left token has priority.
    merges = sorted(
        (-score, -size, f"{text[:size]} {text[size:]}")
        for text, score in zip(texts, map(float, scores), strict=False)
        for size in range(1, len(text))
        if text[:size] in known_texts and text[size:] in known_texts
    )
    return [merge for _, _, merge in merges]


def _create_wordpiece(values: Mapping[str, Any], added_ids: Iterable[int], unknown_id: int | None) -> Tokenizer:
    texts = [text[1:] if text.startswith(SPACE_MARKER) else WORDPIECE_PREFIX + text for text in values["tokens"]]
    for index in added_ids:
        texts[index] = values["tokens"][index]
    ids = {text: index for index, text in enumerate(texts)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=texts[unknown_id or 0]))
    is_lowercase, strips_accents = values.get("normalizer.lowercase", True), values.get("normalizer.strip_accents")
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=is_lowercase, strip_accents=strips_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _create_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    values = {key.removeprefix(TOKENIZER_PREFIX): value for key, value in metadata.items()}
    texts, model, name = values["tokens"], values["model"], values.get("pre") or "default"
    types = np.asarray(values.get("token_type", ()))[: len(texts)]
    added_ids = np.flatnonzero(np.isin(types, [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED])).tolist()
    if model == "llama":  # SentencePiece prepends its space even to a text that starts with one
        merges = _derive_merges(texts, values.get("scores", [0] * len(texts)))
        tokenizer = _create_bpe(texts, merges, byte_fallback=True)
        prefix = [normalizers.Prepend(SPACE_MARKER)] if values.get("add_space_prefix", True) else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARKER)])
    elif model == "gemma4" or (model, name) == ("gpt2", "gemma4"):
        tokenizer = _create_bpe(texts, values["merges"], byte_fallback=True)
        tokenizer.normalizer = normalizers.Replace(" ", SPACE_MARKER)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    elif model == "bert":
        tokenizer = _create_wordpiece(values, added_ids, _get_token_id(metadata, "unknown"))
    elif model == "gpt2" and (pre_tokenizer := get_pre_tokenizer(name)):
        tokenizer = _create_bpe(texts, values["merges"], ignore_merges=pre_tokenizer.ignores_merges)
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    else:
        raise ValueError(f"{TOKENIZER_PREFIX}model {model!r} with {TOKENIZER_PREFIX}pre {name!r} is not supported")
    tokenizer.add_tokens(
        [
            AddedToken(texts[index], normalized=False, special=bool(types[index] != TokenType.USER_DEFINED))
            for index in added_ids
        ]
    )
    return tokenizer


def load_gguf_tokenizer(tensors: TensorFile) -> Any:
    """Create a `PreTrainedTokenizerFast` that encodes text as llama.cpp does, but adds no BOS or EOS token.

    Raises:
        ValueError: The file has no vocabulary, or one that is invalid or unsupported.
    """
    path, metadata = tensors.paths[0], tensors.metadata
    if f"{TOKENIZER_PREFIX}tokens" not in metadata:
        raise ValueError(f"{path} has no tokenizer: {TOKENIZER_PREFIX}tokens is missing")
    try:
        return PreTrainedTokenizerFast(tokenizer_object=_create_tokenizer(metadata))
    except Exception as error:  # the values can have any type, and tokenizers raises the base class
        cause = f"{TOKENIZER_PREFIX}{error.args[0]} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the tokenizer of {path}: {cause}") from error
