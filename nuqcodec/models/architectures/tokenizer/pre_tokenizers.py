"""llama.cpp's pre-tokenizers, which split text into words before byte-level BPE, and their identification."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from nuqcodec.models.architectures.tokenizer.tokenizer_files import Step

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPERCASE, _LOWERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_WORD_PREFIX}{_UPPERCASE}*{_LOWERCASE}+", f"{_WORD_PREFIX}{_UPPERCASE}+{_LOWERCASE}*")
_DIGIT, _DIGITS, _DIGIT_GROUP = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_PUNCTUATION = r"[\p{P}$+<=>^~|`]+"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|{_DIGIT_GROUP}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"
QWEN2_PATTERN = _LLAMA3.replace(_DIGIT_GROUP, _DIGIT)
QWEN35_PATTERN = QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_TEKKEN = "|".join([*_CASED_WORDS, _DIGIT, rf"{_SYMBOLS}[\r\n/]*", _WHITESPACE])
_O200K = "|".join(
    [*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGIT_GROUP, rf"{_SYMBOLS}[\r\n/]*", _WHITESPACE]
)
_KIMI = r"[\p{Han}]+|" + _O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"[\r\n/]", r"[\r\n]")
_SEED_CODER = _LLAMA3.replace("{1,3}", "{1}").replace(r"]+[\r\n]*", r"\r\n]+")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
)
_DEEPSEEK_V3 = (
    _DIGIT_GROUP,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _WHITESPACE,
)


@dataclass(frozen=True)
class PreTokenizer:
    """The behavior that llama.cpp selects by `tokenizer.ggml.pre`.

    Attributes:
        names: The names that select it. The export writes the first.
        patterns: The regular expressions that split the text, in sequence. Text between matches is kept.
        ignores_merges: Whether a word that is in the vocabulary is one token, whatever the merges are.
        adds_bos: The default of `tokenizer.ggml.add_bos_token`.
        marker: If set, the export selects this entry only for a vocabulary with this added token.
        source_patterns: The patterns in the checkpoints that it serves, if llama.cpp's differ.
        accepts_any_merge_option: Whether it also serves checkpoints whose `ignore_merges` differs from llama.cpp's.
    """

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    ignores_merges: bool = False
    adds_bos: bool = False
    marker: str | None = None
    source_patterns: tuple[str, ...] | None = None
    accepts_any_merge_option: bool = False


# The first match identifies a checkpoint's pre-tokenizer, so an entry with a marker precedes its equivalents.
_PRE_TOKENIZERS = (
    # Mistral Small 3 was trained with Tekken's pattern, but its tokenizer.json has Llama 3's.
    PreTokenizer(
        ("tekken",), (_TEKKEN,), ignores_merges=True, adds_bos=True, marker="<SPECIAL_999>", source_patterns=(_LLAMA3,)
    ),
    PreTokenizer(("tekken",), (_TEKKEN,), ignores_merges=True, adds_bos=True),
    PreTokenizer(("glm4", "glm5"), (_LLAMA3,), ignores_merges=True, marker="[gMASK]"),
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano"),
        (_LLAMA3,),
        ignores_merges=True,
        adds_bos=True,
    ),
    # llama.cpp only approximates Falcon3's pre-tokenizer.
    PreTokenizer(
        ("falcon3",),
        (_LLAMA3,),
        ignores_merges=True,
        adds_bos=True,
        source_patterns=(_PUNCTUATION, _GPT2, _DIGIT),
        accepts_any_merge_option=True,
    ),
    PreTokenizer(("smaug-bpe",), (_LLAMA3,), marker="<|begin_of_text|>"),
    PreTokenizer(("dbrx", "chatglm-bpe"), (_LLAMA3,)),
    PreTokenizer(("minicpm5",), (_DIGIT_GROUP, _LLAMA3.replace(_DIGIT_GROUP, _DIGITS)), ignores_merges=True),
    PreTokenizer(("seed-coder",), (_SEED_CODER,)),
    PreTokenizer(("deepseek-r1-qwen",), (QWEN2_PATTERN,), marker="<\uff5cbegin\u2581of\u2581sentence\uff5c>"),
    PreTokenizer(
        ("qwen2", "stablelm2", "hunyuan", "solar-open", "grok-2", "kormo", "f2llmv2", "megrez"), (QWEN2_PATTERN,)
    ),
    PreTokenizer(("qwen35",), (QWEN35_PATTERN,)),
    # The merges of o200k produce every token, so `ignore_merges` has no effect.
    PreTokenizer(("gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"), (_O200K,), accepts_any_merge_option=True),
    PreTokenizer(("kimi-k2",), (_KIMI,)),
    PreTokenizer(("deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"), _DEEPSEEK_V3),
    # The difference has no effect, since no token has several digits.
    PreTokenizer(("deepseek-llm",), (*_DEEPSEEK_LLM, _DIGITS), source_patterns=(*_DEEPSEEK_LLM, _DIGIT)),
    PreTokenizer(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    PreTokenizer(("refact",), (_DIGIT, _GPT2), marker="<fim_prefix>"),
    PreTokenizer(("smollm", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"), (_DIGIT, _GPT2)),
    PreTokenizer(
        (
            "gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "a.x-4.0", "mellum", "exaone4", "trillion",
            "granite-docling",
        ),
        (_GPT2,),
    ),
    PreTokenizer(("bloom", "poro-chat", "gpt3-finnish"), (_BLOOM,)),
    PreTokenizer(("viking",), (_BLOOM, _DIGIT)),
    PreTokenizer(("falcon",), (_PUNCTUATION, _GPT2, "[0-9]{3}")),
    PreTokenizer(("default",), (_PUNCTUATION.replace("`", ""), _GPT2, _DIGITS, "[0-9]{3}")),
)  # fmt: skip
_PRE_TOKENIZERS_BY_NAME = {name: entry for entry in _PRE_TOKENIZERS for name in entry.names}


def get_pre_tokenizer(name: str) -> PreTokenizer | None:
    """Return the pre-tokenizer that a value of `tokenizer.ggml.pre` selects, or None if it is unknown."""
    return _PRE_TOKENIZERS_BY_NAME.get(name)


def adds_bos_by_default(model: object, name: str) -> bool:
    """Return llama.cpp's default of `tokenizer.ggml.add_bos_token` for a tokenizer `model` and pre-tokenizer `name`."""
    pre_tokenizer = get_pre_tokenizer(name) if model == "gpt2" else None
    return pre_tokenizer.adds_bos if pre_tokenizer else model == "llama"


def _list_patterns(steps: Iterable[Step]) -> tuple[str, ...] | None:
    """Express `steps` as a sequence of regular expressions, or return None if one of them does more than split."""
    patterns, is_byte_encoded = [], False
    for step in steps:
        match step:
            case Step(type="Split") if is_byte_encoded:  # llama.cpp splits only the original characters
                return None
            case Step(type="NFC"):  # llama.cpp omits it, which changes the tokens only of text that is not in NFC
                pass
            case Step(type="ByteLevel", add_prefix_space=False):
                patterns += [_GPT2] if step.use_regex else []
                is_byte_encoded = True
            case Step(type="Digits"):
                patterns.append(_DIGIT if step.individual_digits else _DIGITS)
            case Step(type="Punctuation", behavior="Contiguous"):
                patterns.append(_PUNCTUATION)
            # Removing the text between matches is the same, since the known patterns match every character.
            case Step(type="Split", pattern={"Regex": pattern}) if step.behavior == "Isolated" or (
                step.behavior == "Removed" and step.invert and pattern.endswith(_WHITESPACE)
            ):
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                return None
    return tuple(patterns)


def identify_pre_tokenizer(steps: Iterable[Step], ignores_merges: bool, added_texts: Collection[str]) -> str | None:
    """Select the value of `tokenizer.ggml.pre` for a byte-level BPE tokenizer.

    Args:
        steps: Its normalizers and pre-tokenizers.
        ignores_merges: The option `ignore_merges` of its BPE model.
        added_texts: The texts of its added tokens.

    Returns:
        The name, or None if no known pre-tokenizer is equivalent.
    """
    patterns = _list_patterns(steps)
    for entry in _PRE_TOKENIZERS:
        if (
            patterns == (entry.source_patterns or entry.patterns)
            and (entry.accepts_any_merge_option or ignores_merges == entry.ignores_merges)
            and (entry.marker is None or entry.marker in added_texts)
        ):
            return entry.names[0]
    return None
