"""Tests the tokenizer that is created from a GGUF file's vocabulary."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer

import nuqcodec as nq
from nuqcodec.models.architectures.tokenizer import export_tokenizer
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.torch.hf.gguf_tokenizer import load_gguf_tokenizer
from synthetic_tokenizers import STYLE_NAMES_BY_ARCHITECTURE, STYLES, make_test_text, write_tokenizer

pytestmark = pytest.mark.usefixtures("working_directory")

ARCHITECTURES = {name: architecture for architecture, names in STYLE_NAMES_BY_ARCHITECTURE.items() for name in names}
CASED_BERT = replace(STYLES["bert"], normalizer=STYLES["bert"].normalizer | {"lowercase": False}, settings={})


@pytest.mark.parametrize(
    ("architecture", "style"),
    [*((ARCHITECTURES[name], style) for name, style in STYLES.items()), ("bert", CASED_BERT)],
    ids=[*STYLES, "cased-bert"],
)
def test_exported_tokenizer_encodes_like_original(architecture, style):
    write_tokenizer(".", architecture, 640, style)
    nq.save("model.gguf", {}, export_tokenizer(open_source("."), architecture, 640))
    text, tokenizer = make_test_text(style), load_gguf_tokenizer(nq.load("model.gguf"))
    assert tokenizer(text).input_ids == Tokenizer.from_file("tokenizer.json").encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "has no tokenizer"),
        ({"tokens": ["a"], "model": "gpt2"}, "tokenizer.ggml.merges is missing"),
        ({"tokens": ["a"], "model": "gpt2", "pre": "new"}, "tokenizer.ggml.pre 'new' is not supported"),
        ({"tokens": [1], "model": "llama"}, "cannot load the tokenizer"),
    ],
)
def test_invalid_vocabulary_is_rejected(values, message):
    nq.save("model.gguf", {}, {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    with pytest.raises(ValueError, match=message):
        load_gguf_tokenizer(nq.load("model.gguf"))
