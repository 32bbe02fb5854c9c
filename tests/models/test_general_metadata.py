"""Tests the `general.*` metadata that an export takes from the model's name, card and generation settings."""

from pathlib import Path

import gguf
import pytest

import nuqcodec as nq
from checkpoints import write_files
from mock_hub import serve_hub
from nuqcodec.models.architectures.general_metadata import read_general_metadata
from nuqcodec.models.pipeline.model_source import open_source

pytestmark = pytest.mark.usefixtures("working_directory")

CARD = """---
license: other
license_name: tiny-license
license_link: https://example.org/LICENSE
language:
- en

- no
base_model: owner-name/tiny-base
pipeline_tag: text-generation
tags: [chat,
  code]
---
tags: [body]
"""


def test_metadata_equals_that_of_gguf_package():
    generation_config = {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": 0, "penalty_repeat": 1.1}
    write_files(
        directory := Path("tiny-v2-1b-instruct"), {"README.md": CARD, "generation_config.json": generation_config}
    )
    writer = gguf.GGUFWriter("expected.gguf", "llama")
    gguf.Metadata.load(model_path=directory).set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    nq.save("actual.gguf", {}, read_general_metadata(open_source(directory)))
    actual, expected = nq.load("actual.gguf").metadata, nq.load("expected.gguf").metadata
    omitted_keys = {f"general.{key}" for key in ("architecture", "basename", "finetune", "version", "size_label")}
    assert actual == {key: value for key, value in expected.items() if key not in omitted_keys}
    assert actual.types.items() <= expected.types.items()


@pytest.mark.parametrize(
    "entries",
    [
        "tags: [unclosed",
        "tags: " + "[" * 600,
        'tags: ["\\ud800", {a: b}, [c], null]\nlanguage:en\nlicense_name: "\\UFFFFFFFF"',
        "base_model: [/home/user/model, ./model, ~/model, runs/1/model]\ntags: [/home/user]\nlicense_link: C:\\a",
    ],
    ids=["syntax", "depth", "types", "paths"],
)
def test_invalid_values_and_local_paths_are_omitted(entries, monkeypatch):
    generation_config = {"temperature": "high", "top_k": 1 << 40, "top_p": None, "min_p": float("nan")}
    card = f"\ufeff---\n{entries}\nlicense: mit\n---".replace("\n", "\r\n")
    write_files("model", {"README.md": card, "generation_config.json": generation_config})
    monkeypatch.chdir("model")
    assert read_general_metadata(open_source(".")) == {"general.name": "Model", "general.license": "mit"}


def test_hub_model_is_named_after_repository(monkeypatch):
    write_files("model", {"config.json": {}, "README.md": CARD})
    with serve_hub(monkeypatch, {"owner/tiny-chat": {"main": "model"}}):
        metadata = read_general_metadata(source := open_source("owner/tiny-chat"))
    assert metadata["general.name"] == "Tiny Chat" and metadata["general.license"] == "other"
    assert metadata["general.source.repo_url"] == "https://huggingface.co/owner/tiny-chat"
    assert read_general_metadata(open_source(source.path)) == metadata


@pytest.mark.parametrize(
    ("name", "rstrip", "expected"),
    [
        ("Phi-3-mini", True, "Phi-3 Mini"),
        ("tuned", True, "Tuned (Phi-3)"),
        ("phi3-distilled", False, "Phi 3 Distilled"),
    ],
)
def test_name_contains_phi3_only_if_tokenizer_strips_whitespace(name, rstrip, expected):
    tokenizer_config = {"added_tokens_decoder": {"2": {"content": "</s>", "rstrip": rstrip}}}
    write_files(name, {"config.json": {"model_type": "phi3"}, "tokenizer_config.json": tokenizer_config})
    assert read_general_metadata(open_source(name))["general.name"] == expected
