"""Selects the IDs of the special tokens, and whether llama.cpp adds them to each text."""

from typing import Any

from nuqcodec.models.architectures.tokenizer.pre_tokenizers import adds_bos_by_default
from nuqcodec.models.architectures.tokenizer.tokenizer_files import GENERATION_NAME, Step, TokenizerFiles, flatten_steps
from nuqcodec.models.architectures.tokenizer.vocabulary import WORDPIECE_SPECIAL_TEXTS, Vocabulary

_ID_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "eot": "eot_token_id",
    "eom": "eom_token_id",
    "unk": "unknown_token_id",
    "sep": "seperator_token_id",  # GGUF's spelling
    "pad": "padding_token_id",
    "mask": "mask_token_id",
}
"""The metadata key of each role, without `TOKENIZER_PREFIX`."""

_GLM_SPECIAL_TEXTS = {"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>", "unk": "<|endoftext|>"}
_CODE_LLAMA_SPECIAL_TEXTS = {"eot": "\u2581<EOT>"}
_STARCODER_VOCABULARY_SIZE = 49152


def _apply_template(
    files: TokenizerFiles, template: Step, texts: dict[str, str | None], flags: dict[str, bool]
) -> None:
    """Update the special `texts` and the `flags` that add them, both by role, from a `TemplateProcessing` step."""
    single, pair = (
        [item["SpecialToken"].id if "SpecialToken" in item else None for item in items]
        for items in (template.single, template.pair)
    )
    if single.count(None) != 1 or None not in single[:2] or None not in single[-2:]:
        raise files.make_unsupported_error("post-processor", template)
    first_text, last_text = single[0], single[-1]
    if first_text:
        texts["bos"], flags["bos"] = first_text, True
    if last_text:
        if last_text != texts["eos"]:  # llama.cpp can append only EOS, but EOT also ends generation
            texts["eot"] = texts["eos"]
        texts["eos"], flags["eos"] = last_text, True
    if pair.count(None) == 2 and (separators := pair[pair.index(None) + 1 : -1 - pair[::-1].index(None)]):
        # The first sequence's own EOS is not a separator.
        flags["sep"] = any(text in (texts["sep"], texts["eos"]) for text in separators[bool(last_text) :])
        if flags["sep"]:
            texts["sep"] = texts["sep"] or texts["eos"]


def _select_flags(files: TokenizerFiles, model: str, texts: dict[str, str | None]) -> dict[str, bool]:
    """Return whether to add the token of each role that the files decide. The post-processor may update `texts`."""
    flags: dict[str, bool] = {}
    for step in flatten_steps(files.pipeline.post_processor if files.pipeline else None):
        if step.type == "ByteLevel":
            flags = {"bos": False, "eos": False} | flags
        elif step.type == "TemplateProcessing":
            _apply_template(files, step, texts, flags)
        elif not (step.type == "BertProcessing" and model == "bert"):  # llama.cpp's WordPiece always adds both tokens
            raise files.make_unsupported_error("post-processor", step)
    for role in ("bos", "eos", "sep"):
        if isinstance(flag := files.settings.get(f"add_{role}_token"), bool):
            flags.setdefault(role, flag)
    return flags


def _list_configured_ids(files: TokenizerFiles, role: str) -> list[object]:
    """List the values that the model's configs give for the ID of `role`, in order of precedence."""
    configs = (files.source.config, files.source.config.get("text_config"), files.generation_config)
    values = [config.get(f"{role}_token_id") for config in configs if isinstance(config, dict)]
    return values + [value[0] for value in values if isinstance(value, list) and value]


def export_special_tokens(files: TokenizerFiles, vocabulary: Vocabulary, architecture: str) -> dict[str, Any]:
    """Return the metadata of the special tokens, by key without `TOKENIZER_PREFIX`.

    Raises:
        ValueError: The tokenizer adds tokens that llama.cpp cannot add.
    """
    size, pre_tokenizer_name = len(vocabulary.texts), vocabulary.options.get("pre", "")
    texts = {role: files.get_special_text(role) for role in _ID_KEYS} | {"eot": None, "eom": None}
    texts["bos"], texts["eos"] = texts["bos"] or files.get_special_text("cls"), texts["eos"] or texts["sep"]
    flags = _select_flags(files, vocabulary.model, texts)
    default_texts = _GLM_SPECIAL_TEXTS if pre_tokenizer_name == "glm4" else _CODE_LLAMA_SPECIAL_TEXTS
    if vocabulary.model == "bert":
        default_texts = WORDPIECE_SPECIAL_TEXTS

    values: dict[str, Any] = {}
    ids: dict[Any, int] = vocabulary.find_ids([*texts.values(), *default_texts.values()])
    for role, key in _ID_KEYS.items():
        candidates = (ids.get(texts[role]), *_list_configured_ids(files, role), ids.get(default_texts.get(role)))
        if valid_ids := [index for index in candidates if type(index) is int and 0 <= index < size]:
            values[key] = valid_ids[0]

    # No file asks for BOS, so transformers adds none. llama.cpp's converter also writes that for StarCoder's size.
    overrides_default = files.pipeline and adds_bos_by_default(vocabulary.model, pre_tokenizer_name)
    if overrides_default or size == _STARCODER_VOCABULARY_SIZE:
        flags.setdefault("bos", False)
    if vocabulary.model == "gemma4":
        flags["bos"] = True  # its chat template adds the token, so the post-processor does not
    for role, is_added in flags.items():
        if is_added and _ID_KEYS[role] not in values:
            raise ValueError(f"the tokenizer of {files.source.name} adds a {role}_token that is not in its vocabulary")
        values[f"add_{role}_token"] = is_added
    suppressed_ids = files.generation_config.get("suppress_tokens")
    if architecture == "gemma4" and suppressed_ids:
        values["suppress_tokens"] = files.validate_value(GENERATION_NAME, suppressed_ids, list[int])
    return values
