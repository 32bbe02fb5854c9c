"""Writes small tokenizers with the normalizer, pre-tokenizer, special tokens and files of each published family."""

import functools
import json
import re
import struct
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

SAMPLE_TEXT = (
    "The quick brown fox doesn't jump; it's sure they'll say \"WE'VE seen the other McDonald's iPhone\".\n"
    "def add(first, second):\n    if first >= 100 and second != 0x1F:\n\t\treturn first + second  # a/b\n\n\n"
    "3 33 333 3333 1234567 3.14159, 1,000,000 in 2024-01-15 and x2 =  42 or    7 \u00bd \u0663\u0664\n"
    "Caf\u00e9 na\u00efve \u00fcber Stra\u00dfe \u043f\u0440\u0438\u0432\u0435\u0442 \u041c\u0438\u0440 "
    "\u03b1\u03bb\u03c6\u03b1 \u0645\u0631\u062d\u0628\u0627 \u05e9\u05dc\u05d5\u05dd "
    "\u6211\u60f3\u5728apple\u5de5\u4f5c1314\u5929\u3002\u3053\u3093\u306b\u3061\u306f \U0001f680\U0001f999 "
    "  the end...!!! ?\r\n \n  \n`the` (other) $5 <b>the</b>   "
)
"""Prose, code, digits, several scripts and whitespace runs. The vocabularies hold its most frequent substrings."""

CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"

_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK_V3_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
_SENTENCEPIECE_DECODERS = [
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def _split_bytes(*patterns, behavior="Isolated", invert=False):
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert} for pattern in patterns
    ]
    return {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL | {"use_regex": False}]}


@dataclass(frozen=True)
class TokenizerStyle:
    """The design of a published tokenizer.

    Attributes:
        pre: The converter's `tokenizer.ggml.pre` for the published tokenizer, or None if it writes none.
        roles: The special tokens that tokenizer_config.json names, by role.
        model: "byte-level", "sentencepiece" (with tokenizer.model), "byte-fallback" (without it) or "wordpiece".
        leading_tokens: The special tokens before the learned ones.
        trailing_tokens: The added tokens after the learned ones.
        plain_tokens: The added tokens that are not special.
        padding_count: The number of embedding rows after the last token.
        post_processor: "bos", "byte-level", "byte-level and bos", "bert" or None.
        settings: Other contents of tokenizer_config.json.
        has_legacy_files: Whether merges are strings, vocab.json and merges.txt exist, and the chat template is inline.
    """

    pre: str | None
    roles: dict
    model: str = "byte-level"
    normalizer: dict | None = None
    pre_tokenizer: dict | None = None
    ignore_merges: bool = False
    leading_tokens: tuple = ()
    trailing_tokens: tuple = ()
    plain_tokens: tuple = ()
    padding_count: int = 0
    post_processor: str | None = "byte-level"
    tokenizer_class: str = "PreTrainedTokenizerFast"
    settings: dict = field(default_factory=dict)
    has_legacy_files: bool = False


_DEEPSEEK_BOS, _DEEPSEEK_EOS = (f"<\uff5c{word}\u2581of\u2581sentence\uff5c>" for word in ("begin", "end"))
_GEMMA4_ROLES = {
    "pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>", "mask": "<mask>", "sot": "<|turn>",
    "eot": "<turn|>", "soc": "<|channel>", "eoc": "<channel|>", "str": "<|tool_response>", "escape": '<|"|>',
}  # fmt: skip
_QWEN2 = TokenizerStyle(
    "qwen2",
    {"eos": "<|im_end|>", "pad": "<|endoftext|>"},
    normalizer={"type": "NFC"},
    pre_tokenizer=_split_bytes(_QWEN2_PATTERN),
    trailing_tokens=("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "<|fim_prefix|>", "<think>"),
    plain_tokens=("<tool_call>", "<|fim_prefix|>", "<think>"),
    padding_count=5,
    tokenizer_class="Qwen2Tokenizer",
    settings={"add_bos_token": False, "add_prefix_space": False, "bos_token": None, "unk_token": None},
    has_legacy_files=True,
)
_LLAMA2 = TokenizerStyle(
    "default",
    {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
    model="sentencepiece",
    normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "\u2581"}, _REPLACE_SPACES]},
    leading_tokens=("<unk>", "<s>", "</s>"),
    post_processor="bos",
    tokenizer_class="LlamaTokenizer",
    settings={"add_bos_token": True, "add_eos_token": False, "legacy": True},
    has_legacy_files=True,
)
_GEMMA = TokenizerStyle(
    "default",
    {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>"},
    model="sentencepiece",
    normalizer=_REPLACE_SPACES,
    pre_tokenizer={"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
    leading_tokens=(
        "<pad>",
        "<eos>",
        "<bos>",
        "<unk>",
        "<mask>",
        "<unused0>",
        "<start_of_turn>",
        "<end_of_turn>",
        "<b>",
    ),
    plain_tokens=("<mask>", "<unused0>", "<b>"),
    post_processor="bos",
    tokenizer_class="GemmaTokenizer",
    settings={"add_bos_token": True, "add_eos_token": False},
)
STYLES = {
    "llama2": _LLAMA2,
    "llama3": TokenizerStyle(
        "llama-bpe",
        {"bos": "<|begin_of_text|>", "eos": "<|eot_id|>"},
        pre_tokenizer=_split_bytes(_LLAMA3_PATTERN),
        ignore_merges=True,
        trailing_tokens=("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eom_id|>", "<|eot_id|>"),
        post_processor="byte-level and bos",
    ),
    "smollm": TokenizerStyle(
        "smollm",
        {"bos": "<|im_start|>", "eos": "<|im_end|>", "pad": "<|im_end|>", "unk": "<|endoftext|>"},
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
        },
        leading_tokens=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
        post_processor=None,
        settings={"add_prefix_space": False},
    ),
    "tekken": TokenizerStyle(
        "tekken",
        {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
        pre_tokenizer=_split_bytes(_TEKKEN_PATTERN),
        ignore_merges=True,
        leading_tokens=("<unk>", "<s>", "</s>", "[INST]", "[/INST]"),
        post_processor="bos",
        settings={"add_bos_token": True, "add_eos_token": False, "add_prefix_space": False},
    ),
    "qwen2": _QWEN2,
    "qwen35": replace(
        _QWEN2, pre="qwen35", pre_tokenizer=_split_bytes(_QWEN35_PATTERN), tokenizer_class="Qwen3_5Tokenizer"
    ),
    "deepseek-r1-qwen": TokenizerStyle(
        "deepseek-r1-qwen",
        {"bos": _DEEPSEEK_BOS, "eos": _DEEPSEEK_EOS, "pad": _DEEPSEEK_EOS},
        normalizer={"type": "NFC"},
        pre_tokenizer=_split_bytes(_QWEN2_PATTERN),
        trailing_tokens=(_DEEPSEEK_EOS, "<\uff5cUser\uff5c>", _DEEPSEEK_BOS, "<think>"),
        plain_tokens=("<\uff5cUser\uff5c>", "<think>"),
        padding_count=5,
        post_processor="bos",
    ),
    "gemma": _GEMMA,
    "gemma4": replace(
        _GEMMA,
        pre=None,
        model="byte-fallback",
        roles=_GEMMA4_ROLES,
        leading_tokens=tuple(_GEMMA4_ROLES.values()),
        plain_tokens=(),
        settings={},
    ),
    "gpt-oss": TokenizerStyle(
        "gpt-4o",
        {"bos": "<|startoftext|>", "eos": "<|return|>", "pad": "<|endoftext|>"},
        pre_tokenizer=_split_bytes(_O200K_PATTERN),
        ignore_merges=True,
        trailing_tokens=(
            "<|startoftext|>",
            "<|endoftext|>",
            "<|return|>",
            "<|channel|>",
            "<|start|>",
            "<|end|>",
            "<|message|>",
            "<|call|>",
        ),
        padding_count=5,
    ),
    "granite3": TokenizerStyle(
        "refact",
        dict.fromkeys(("bos", "eos", "unk", "pad"), "<|end_of_text|>"),
        pre_tokenizer={
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
        },
        leading_tokens=("<|end_of_text|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"),
        trailing_tokens=("<|start_of_role|>", "<|end_of_role|>"),
        settings={"add_bos_token": False, "add_prefix_space": False},
    ),
    "cl100k": TokenizerStyle(  # Granite 4 and Phi-4
        "dbrx",
        {"bos": "<|endoftext|>", "eos": "<|im_end|>", "pad": "<|endoftext|>"},
        pre_tokenizer=_split_bytes(_LLAMA3_PATTERN, behavior="Removed", invert=True),
        trailing_tokens=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
        post_processor=None,
        tokenizer_class="GPT2Tokenizer",
        settings={"add_prefix_space": False},
        has_legacy_files=True,
    ),
    "phi3": replace(
        _LLAMA2,
        roles={"unk": "<unk>", "bos": "<s>", "eos": "<|endoftext|>", "pad": "<|endoftext|>"},
        trailing_tokens=("<|endoftext|>", "<|assistant|>", "<|end|>", "<|user|>"),
        plain_tokens=("</s>",),
        padding_count=5,
        post_processor=None,
        settings={"add_bos_token": False, "add_eos_token": False, "legacy": True},
    ),
    "deepseek-v3": TokenizerStyle(
        "deepseek-v3",
        {"bos": _DEEPSEEK_BOS, "eos": _DEEPSEEK_EOS, "pad": _DEEPSEEK_EOS},
        normalizer={"type": "Sequence", "normalizers": []},
        pre_tokenizer=_split_bytes(*_DEEPSEEK_V3_PATTERNS),
        leading_tokens=(_DEEPSEEK_BOS, _DEEPSEEK_EOS),
        trailing_tokens=("<\uff5cUser\uff5c>", "<\uff5ctool\u2581sep\uff5c>", "<think>"),
        plain_tokens=("<\uff5cUser\uff5c>", "<\uff5ctool\u2581sep\uff5c>", "<think>"),
        padding_count=5,
    ),
    "glm4": TokenizerStyle(
        "glm4",
        {"eos": "<|endoftext|>", "pad": "<|endoftext|>"},
        pre_tokenizer=_split_bytes(_LLAMA3_PATTERN),
        ignore_merges=True,
        trailing_tokens=(
            "<|endoftext|>",
            "[gMASK]",
            "<sop>",
            "<|user|>",
            "<|assistant|>",
            "<|observation|>",
            "<think>",
        ),
        plain_tokens=("<think>",),
        padding_count=5,
    ),
    "gpt2": TokenizerStyle(
        "gpt-2",
        dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
        pre_tokenizer=_BYTE_LEVEL,
        trailing_tokens=("<|endoftext|>",),
        tokenizer_class="GPT2Tokenizer",
        has_legacy_files=True,
    ),
    "bert": TokenizerStyle(
        "jina-v2-en",
        {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
        model="wordpiece",
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        leading_tokens=("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        post_processor="bert",
        tokenizer_class="BertTokenizer",
        settings={"do_lower_case": True},
    ),
}
STYLE_NAMES_BY_ARCHITECTURE = {
    "llama": ("llama3", "llama2", "smollm", "tekken"),
    "qwen2": ("qwen2", "deepseek-r1-qwen"),
    **dict.fromkeys(("qwen2moe", "qwen3", "qwen3moe"), ("qwen2",)),
    **dict.fromkeys(("qwen35", "qwen35moe"), ("qwen35",)),
    **dict.fromkeys(("gemma2", "gemma3"), ("gemma",)),
    "gemma4": ("gemma4",),
    "gpt-oss": ("gpt-oss",),
    "granite": ("granite3", "cl100k"),
    "granitemoe": ("granite3",),
    "phi3": ("phi3", "cl100k"),
    "deepseek2": ("deepseek-v3",),
    "glm4moe": ("glm4",),
    "gpt2": ("gpt2",),
    "bert": ("bert",),
}
"""The styles that each architecture's checkpoints use. The first is the default."""


def get_style(architecture):
    """Return the default `TokenizerStyle` of a GGUF architecture."""
    return STYLES[STYLE_NAMES_BY_ARCHITECTURE[architecture][0]]


@functools.cache
def _list_substrings(text):
    """List the substrings of up to four characters by descending frequency. Each follows all of its own substrings."""
    counts = Counter(text[start : start + size] for size in range(1, 5) for start in range(len(text) - size + 1))
    return sorted(counts, key=lambda substring: (-counts[substring], len(substring)))


def _list_learned_tokens(model):
    """List more tokens than a vocabulary needs, with those that it must have first."""
    if model == "byte-level":
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        characters = {byte: chr(byte) for byte in printable}
        characters |= {byte: chr(256 + index) for index, byte in enumerate(sorted({*range(256)} - {*printable}))}
        text = "".join(characters[byte] for byte in SAMPLE_TEXT.encode())
        return list(dict.fromkeys([*characters.values(), *_list_substrings(text)]))
    if model == "wordpiece":
        text = unicodedata.normalize("NFD", SAMPLE_TEXT.lower()) + SAMPLE_TEXT
        substrings = [substring for substring in _list_substrings(text) if re.fullmatch(r"\w+|\S", substring)]
        return [prefix + substring for substring in sorted(substrings, key=len) for prefix in ("", "##")]
    # As in the published vocabularies, a token has no newline beside another character.
    substrings = _list_substrings(SAMPLE_TEXT.replace(" ", "\u2581"))
    return _BYTE_TOKENS + [text for text in substrings if re.fullmatch(r"[^\n<]+|\n+|<", text)]


def _encode_field(number, value):
    """Encode a protobuf field that holds a non-negative integer, a float or bytes."""

    def encode_varint(integer):
        return bytes([integer]) if integer < 128 else bytes([integer & 127 | 128]) + encode_varint(integer >> 7)

    if isinstance(value, bytes):
        return encode_varint(number << 3 | 2) + encode_varint(len(value)) + value
    if isinstance(value, float):
        return encode_varint(number << 3 | 5) + struct.pack("<f", value)
    return encode_varint(number << 3) + encode_varint(value)


def _encode_message(fields):
    return b"".join(_encode_field(number, value) for number, value in fields)


def _serialize_sentencepiece_model(style, tokens):
    pieces = []
    for index, text in enumerate(tokens):
        fields = [(1, text.encode()), (2, 0.0)]
        if text in style.leading_tokens:  # unknown, control or user-defined
            fields.append((3, 2 if text == "<unk>" else 3 if index < 3 else 4))
        elif text in _BYTE_TOKENS:
            fields.append((3, 6))
        else:
            fields[1] = (2, -float(index))
        pieces.append((1, _encode_message(fields)))
    trainer = _encode_message([(3, 2), (35, 1)])  # BPE with byte fallback
    normalizer = _encode_message([(1, b"identity"), (3, style.normalizer != _REPLACE_SPACES), (4, 0)])
    return _encode_message([*pieces, (2, trainer), (3, normalizer)])


def _make_post_processor(style, ids):
    if style.post_processor in (None, "byte-level"):
        return style.post_processor and _BYTE_LEVEL
    if style.post_processor == "bert":
        single, pair = ["[CLS]", "A", "[SEP]"], ["[CLS]", "A", "[SEP]", "B", "[SEP]"]
    else:
        single, pair = [style.roles["bos"], "A"], [style.roles["bos"], "A", style.roles["bos"], "B"]
    template = {
        key: [{"Sequence" if name in ("A", "B") else "SpecialToken": {"id": name, "type_id": 0}} for name in names]
        for key, names in (("single", single), ("pair", pair))
    }
    special_tokens = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in single if name != "A"}
    template |= {"type": "TemplateProcessing", "special_tokens": special_tokens}
    return {"type": "Sequence", "processors": [_BYTE_LEVEL, template]} if "and" in style.post_processor else template


def make_test_text(style):
    """Return `SAMPLE_TEXT` followed by each added token of `style`, between words and between spaces."""
    return SAMPLE_TEXT + "".join(f"a{text}the {text} 1" for text in (*style.leading_tokens, *style.trailing_tokens))


def write_tokenizer(directory, architecture, vocabulary_size, style=None):
    """Write the tokenizer files of a synthetic model.

    Args:
        directory: An existing directory.
        architecture: The GGUF architecture, which selects the default style.
        vocabulary_size: The row count of the embedding, from 320 to 870. The style may leave the last rows unused.
        style: A `TokenizerStyle` to use instead of the default.

    Returns:
        The `bos_token_id`, `eos_token_id` and `pad_token_id` for config.json. Each is None if there is no such token.
    """
    style = style or get_style(architecture)
    learned_count = vocabulary_size - len(style.leading_tokens) - len(style.trailing_tokens) - style.padding_count
    learned_tokens = _list_learned_tokens(style.model)[:learned_count]
    assert len(learned_tokens) == learned_count, f"vocabulary_size ({vocabulary_size}) is too large"
    base_tokens = [*style.leading_tokens, *learned_tokens]
    base_ids = {text: index for index, text in enumerate(base_tokens)}
    ids = {text: index for index, text in enumerate([*base_tokens, *style.trailing_tokens])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added_tokens = {
        ids[text]: {"content": text, **flags, "special": text not in style.plain_tokens}
        for text in (*style.leading_tokens, *style.trailing_tokens)
    }
    settings = {f"{role}_token": text for role, text in style.roles.items()}
    files = {"special_tokens_map.json": dict(settings)}
    settings |= {"tokenizer_class": style.tokenizer_class, "added_tokens_decoder": added_tokens, **style.settings}

    if style.model == "wordpiece":
        model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        model |= {"max_input_chars_per_word": 100, "vocab": base_ids}
        decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
        files["vocab.txt"] = "".join(f"{text}\n" for text in base_tokens)
    else:
        splits = ((text[:size], text[size:]) for text in learned_tokens for size in range(1, len(text)))
        pairs = [pair for pair in splits if pair[0] in base_ids and pair[1] in base_ids]
        merges = list(map(" ".join, pairs)) if style.has_legacy_files else pairs
        model = {"type": "BPE", "ignore_merges": style.ignore_merges, "vocab": base_ids, "merges": merges}
        if style.model == "byte-level":
            decoder = _BYTE_LEVEL
            if style.has_legacy_files:
                files |= {"vocab.json": base_ids, "merges.txt": "\n".join(["#version: 0.2", *merges, ""])}
        else:
            model |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
            decoder = {"type": "Sequence", "decoders": _SENTENCEPIECE_DECODERS}
        if style.model == "sentencepiece":
            files["tokenizer.model"] = _serialize_sentencepiece_model(style, base_tokens)
        if style.has_legacy_files:
            settings["chat_template"] = CHAT_TEMPLATE
            files["added_tokens.json"] = {text: ids[text] for text in style.trailing_tokens}
        else:
            files["chat_template.jinja"] = CHAT_TEMPLATE
    files["tokenizer_config.json"] = settings
    files["tokenizer.json"] = {
        "version": "1.0",
        "added_tokens": [{"id": index, **token} for index, token in added_tokens.items()],
        "normalizer": style.normalizer,
        "pre_tokenizer": style.pre_tokenizer,
        "post_processor": _make_post_processor(style, ids),
        "decoder": decoder,
        "model": model,
    }
    for name, content in files.items():
        content = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
        Path(directory, name).write_bytes(content.encode() if isinstance(content, str) else content)
    return {f"{role}_token_id": ids.get(style.roles.get(role)) for role in ("bos", "eos", "pad")}
