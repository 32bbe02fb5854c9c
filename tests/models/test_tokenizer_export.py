"""Tests the conversion of a checkpoint's tokenizer files to GGUF metadata."""

import codecs
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from asv_benches.baselines import llama_programs
from nuqcodec.models.architectures.tokenizer import export_tokenizer
from nuqcodec.models.pipeline.model_source import open_source
from synthetic_tokenizers import CHAT_TEMPLATE, STYLE_NAMES_BY_ARCHITECTURE, STYLES, make_test_text, write_tokenizer

pytestmark = pytest.mark.usefixtures("working_directory")

SIZE = 640
ARCHITECTURES = {name: architecture for architecture, names in STYLE_NAMES_BY_ARCHITECTURE.items() for name in names}
UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(2, 7)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False}
METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}


def write_style(name, **changes):
    """Write the tokenizer of a style to the working directory."""
    write_tokenizer(".", ARCHITECTURES[name], SIZE, replace(STYLES[name], **changes))


def update_json(name, **values):
    path = Path(name)
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | values))


def export_values(architecture="llama", size=SIZE):
    """Export the tokenizer in the working directory, as Python values by key without the prefix."""
    metadata = export_tokenizer(open_source("."), architecture, size)
    return {
        key.removeprefix("tokenizer.").removeprefix("ggml."): np.asarray(value, object).tolist()
        for key, value in metadata.items()
    }


def get_types(values, *texts):
    return [values["token_type"][values["tokens"].index(text)] for text in texts]


def make_template(*names):
    items = [{"Sequence" if name == "A" else "SpecialToken": {"id": name}} for name in names]
    return {"type": "TemplateProcessing", "single": items}


def tokenize_with_llama_cpp(architecture, size, text):
    nq.save(
        "model.gguf", {}, export_tokenizer(open_source("."), architecture, size) | {"general.architecture": "llama"}
    )
    Path("text").write_bytes(text.encode())
    output = llama_programs.run_program(
        "tokenize", "-m", "model.gguf", "-f", "text", "--ids", "--log-disable", "--no-escape"
    )
    return json.loads(output[output.rindex("[") :])


@pytest.mark.parametrize("name", STYLES)
def test_published_pre_tokenizer_gets_converters_name(name):
    write_style(name)
    assert export_values(ARCHITECTURES[name]).get("pre") == STYLES[name].pre


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama3", {"ignore_merges": False}, "smaug-bpe"),
        ("granite3", {"pre_tokenizer": BYTE_LEVEL}, "gpt-2"),  # Granite 3.1, for which the converter has refact
        ("gpt2", {"trailing_tokens": ("<|endoftext|>", "<|start_of_role|>", "<|fim_prefix|>")}, "gpt-2"),
        ("tekken", {"pre_tokenizer": STYLES["llama3"].pre_tokenizer, "trailing_tokens": ("<SPECIAL_999>",)}, "tekken"),
    ],
)
def test_pre_tokenizer_depends_on_options_and_added_tokens(name, changes, expected):
    write_style(name, **changes)
    assert export_values()["pre"] == expected


def test_pre_tokenizer_name_does_not_add_bos():
    steps = [
        {"type": "Punctuation", "behavior": "Contiguous"},
        BYTE_LEVEL,
        {"type": "Digits", "individual_digits": True},
    ]
    write_style("smollm", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    assert export_values().items() >= {"pre": "falcon3", "add_bos_token": False}.items()


def test_byte_level_vocabulary_is_typed_and_padded():
    write_style("qwen2")
    update_json("config.json", text_config={"bos_token_id": 629, "eos_token_id": 629})
    metadata, values = export_tokenizer(open_source("."), "qwen2", SIZE), export_values("qwen2")
    assert values["tokens"][634:637] == ["<think>", "[PAD635]", "[PAD636]"]
    assert get_types(values, "<|im_end|>", "<|fim_prefix|>", "<think>", "[PAD635]") == [
        CONTROL,
        CONTROL,
        USER_DEFINED,
        UNUSED,
    ]
    assert [values[f"{role}_token_id"] for role in ("bos", "eos", "padding")] == [629, 631, 629]
    types = [
        metadata.get_typed_value(f"tokenizer.ggml.{key}")[0] for key in ("token_type", "eos_token_id", "add_bos_token")
    ]
    assert types == ["array[int32]", "uint32", "bool"]


def test_added_tokens_outside_embedding_are_dropped():
    write_style("qwen2")
    assert export_values("qwen2", 632)["tokens"][-1] == "<|im_end|>"
    with pytest.raises(ValueError, match="has token ID 628, but vocab_size is 600"):
        export_values("qwen2", 600)


def test_sentencepiece_model_matches_library():
    sentencepiece = pytest.importorskip("sentencepiece")
    write_style("gemma", leading_tokens=(*STYLES["gemma"].leading_tokens, "long" * 40))
    for path in Path().glob("*.json"):
        path.unlink()
    values, processor = export_values("gemma2"), sentencepiece.SentencePieceProcessor("tokenizer.model")
    assert values["tokens"] == processor.id_to_piece(list(range(SIZE)))
    assert values["scores"][10:] == processor.get_score(list(range(10, SIZE)))
    assert get_types(values, "<unk>", "<bos>", "<b>", "<0x41>") == [UNKNOWN, CONTROL, USER_DEFINED, BYTE]


@pytest.mark.parametrize(("scheme", "expected"), [("first", None), ("never", False)])
def test_space_prefix_follows_metaspace(scheme, expected):
    write_style("llama2", normalizer=None, pre_tokenizer=METASPACE | {"prepend_scheme": scheme})
    assert export_values().get("add_space_prefix") is expected


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "gpt2", "llama2", "phi3", "gemma", "bert"])
def test_legacy_files_give_same_vocabulary(name):
    write_style(name)
    expected = export_values(ARCHITECTURES[name])
    Path("tokenizer.json").unlink()
    actual = export_values(ARCHITECTURES[name])
    assert actual.items() <= expected.items()
    assert all(key.startswith("add_") for key in expected.keys() - actual.keys())  # the post-processor's flags


@pytest.mark.parametrize(
    ("name", "removed_name"), [("llama3", ""), ("qwen2", "tokenizer.json"), ("bert", "tokenizer.json")]
)
def test_bom_and_crlf_give_same_result(name, removed_name):
    write_style(name)
    if removed_name:
        Path(removed_name).unlink()
    expected = export_values()
    for path in Path().iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert export_values() == expected


def test_appended_token_becomes_eos():
    write_style("qwen2")
    update_json("tokenizer.json", post_processor=make_template("A", "<|endoftext|>"))
    assert export_values().items() >= {"add_eos_token": True, "eos_token_id": 629, "eot_token_id": 631}.items()


def test_special_ids_come_from_every_file():
    write_style("smollm", roles={})
    update_json("special_tokens_map.json", pad_token={"content": "<|im_start|>"})
    update_json("config.json", bos_token_id=0, pad_token_id=0, unk_token_id=-1)
    update_json("generation_config.json", eos_token_id=[2, 0])
    ids = {key: value for key, value in export_values().items() if key.endswith("_id")}
    assert ids == {"bos_token_id": 0, "eos_token_id": 2, "padding_token_id": 1}


def test_glm_roles_end_generation():
    write_style("glm4")
    values = export_values("glm4moe")
    texts = [values["tokens"][values[f"{role}_token_id"]] for role in ("bos", "eot", "eom")]
    assert texts == ["[gMASK]", "<|user|>", "<|observation|>"]


def test_gemma4_prints_channel_tokens_and_adds_bos():
    write_style("gemma4", post_processor=None)
    update_json("generation_config.json", suppress_tokens=[5, 6])
    values = export_values("gemma4")
    assert get_types(values, "<|channel>", "<|turn>", "<0x00>") == [USER_DEFINED, CONTROL, BYTE]
    assert values.items() >= {"model": "gemma4", "add_bos_token": True, "suppress_tokens": [5, 6]}.items()


def test_cased_wordpiece_disables_lowercasing():
    write_style("bert", settings={"do_lower_case": False})
    assert export_values("bert")["normalizer.lowercase"] is False


def test_chat_templates_come_from_every_file():
    write_style("llama3")
    Path("additional_chat_templates").mkdir()
    Path("additional_chat_templates/tool-use.jinja").write_text("tools")
    expected = {"chat_template": CHAT_TEMPLATE, "chat_template.tool_use": "tools", "chat_templates": ["tool_use"]}
    assert export_values().items() >= expected.items()
    Path("chat_template.jinja").unlink()
    update_json("chat_template.json", chat_template="processor")
    assert export_values()["chat_template"] == "processor"
    update_json("tokenizer_config.json", chat_template=[{"name": "rag", "template": "documents"}])
    assert export_values().items() >= {"chat_template.rag": "documents", "chat_templates": ["rag"]}.items()


def test_missing_tokenizer_says_what_to_do():
    with pytest.raises(ValueError, match=r"has no tokenizer.json or tokenizer.model.*copy tokenizer.json"):
        export_values()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}}, 'pre-tokenizer: .*"use_regex":false'),
        ("gpt2", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "pre-tokenizer"),
        ("gpt2", {"normalizer": {"type": "NFKC"}}, "pre-tokenizer: .*NFKC"),
        ("gpt2", {"pre_tokenizer": None}, "SentencePiece model without byte fallback"),
        ("gpt2", {"post_processor": make_template("!", "?", "A")}, "post-processor"),
        ("gpt2", {"post_processor": {"type": "RobertaProcessing"}}, "post-processor"),
        ("gpt2", {"model": {"type": "Unigram", "vocab": [["a", -1.0]]}}, "model type Unigram"),
        ("gpt2", {"model": {"vocab": {}, "merges": [], "end_of_word_suffix": "</w>"}}, "BPE model with"),
        ("qwen2", {"model": {"vocab": {}, "merges": [], "ignore_merges": True}}, "pre-tokenizer with ignore_merges"),
        ("llama2", {"normalizer": {"type": "Lowercase"}}, "pre-tokenizer"),
        ("llama2", {"normalizer": None}, "BPE model without"),
        ("bert", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer"),
    ],
)
def test_unsupported_pipeline_is_rejected(name, changes, message):
    write_style(name)
    update_json("tokenizer.json", **changes)
    with pytest.raises(ValueError, match=f"unsupported {message}"):
        export_values()


def test_unigram_sentencepiece_model_is_rejected():
    write_style("llama2")
    model_path = Path("tokenizer.model")
    model_path.write_bytes(model_path.read_bytes() + b"\x12\x02\x18\x01")  # trainer_spec { model_type: UNIGRAM }
    with pytest.raises(ValueError, match="unsupported model type Unigram"):
        export_values()


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("tokenizer.json", b"", "expected JSON in UTF-8"),
        ("tokenizer.json", "{}".encode("utf-16"), "expected JSON in UTF-8"),
        ("tokenizer.json", b'{"model": {"vocab": {}}, "added_tokens": [{"content": 1}]}', r"added_tokens\[0\].content"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "not a SentencePiece model"),
        ("tokenizer.model", b"\x0a\x0e\x0a\x05<unk", "truncated"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"first": {}}}', "Expected `int`"),
        ("tokenizer_config.json", b'{"chat_template": 1}', "chat_template is not a string"),
    ],
)
def test_corrupt_file_is_named(file_name, content, message):
    write_style("llama2")
    Path(file_name).write_bytes(content)
    with pytest.raises(nq.FileFormatError, match=f"^{file_name} of . is invalid: .*{message}"):
        export_values()


def test_duplicate_token_is_rejected():
    write_style("gpt2")
    update_json("tokenizer_config.json", added_tokens_decoder={"640": {"content": "the"}})
    with pytest.raises(ValueError, match="has 2 IDs for the token 'the'"):
        export_values(size=641)


@pytest.mark.llamacpp
@pytest.mark.parametrize(
    ("name", "removed_name"),
    [
        *((name, None) for name in STYLES),
        *((name, "tokenizer.json") for name in ("qwen2", "gpt2", "llama2", "gemma", "bert")),
        *((name, "tokenizer.model") for name in ("llama2", "gemma")),
    ],
)
def test_llama_cpp_tokenizes_like_tokenizers(name, removed_name):
    from tokenizers import Tokenizer

    write_style(name)
    text = make_test_text(STYLES[name])
    expected = Tokenizer.from_file("tokenizer.json").encode(text).ids
    if removed_name:
        Path(removed_name).unlink()
    assert tokenize_with_llama_cpp(ARCHITECTURES[name], SIZE, text) == expected


@pytest.mark.llamacpp
@pytest.mark.hub
@pytest.mark.parametrize(
    ("repository", "architecture"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"),
        ("openai-community/gpt2", "gpt2"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe"),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert"),
    ],
)
def test_llama_cpp_tokenizes_like_published_tokenizer(repository, architecture):
    from tokenizers import Tokenizer

    source = open_source(repository)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        Path(name).symlink_to(source.fetch_file(name))
    tokenizer, text = Tokenizer.from_file("tokenizer.json"), make_test_text(STYLES["smollm"]) + "[MASK]\n\n1.   23"
    tokenizer.no_padding()
    tokenizer.no_truncation()
    assert tokenize_with_llama_cpp(architecture, source.config["vocab_size"], text) == tokenizer.encode(text).ids
