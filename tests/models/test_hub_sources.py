"""Tests hub names that select a file or a revision, the use of the cache offline, and the errors of the hub."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from checkpoints import MATRIX, MATRIX_NAME, write_files
from mock_hub import compute_commit, refuse_connections, serve_hub
from nuqcodec import models
from nuqcodec.cli import main
from nuqcodec.models.pipeline.hub_file_selection import select_file

FILE_NAMES = [
    "README.md",
    "m-BF16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_M.imatrix.gguf",
    "mtp-m-Q4_K_M.gguf",
    "m-Q5_K_M.gguf",
    "m-UD-Q5_K_M.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q6_K/m.gguf",
    "m.gguf",
    "m.sbs",
]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("BF16", "m-BF16.gguf"),
        ("UD-Q5_K_M", "m-UD-Q5_K_M.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("Q6_K", "Q6_K/m.gguf"),
        ("M-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        *((name, name) for name in ("m.gguf", "mmproj-F16.gguf", "m.sbs")),
    ],
)
def test_selector_matches_one_file(selector, expected):
    assert select_file("owner/tiny", FILE_NAMES, selector) == expected


def test_selector_errors_list_choices():
    for selector in ("Q4_K", "Q4.K.M", "README.md", "absent.gguf"):
        with pytest.raises(FileNotFoundError, match=r"one of Q6_K/m\.gguf, Q8_0/m-Q8_0-00001-of-00002\.gguf, m-BF16"):
            select_file("owner/tiny", FILE_NAMES, selector)
    with pytest.raises(ValueError, match=r"owner/tiny:FILE with one of m-Q5_K_M\.gguf, m-UD-Q5_K_M\.gguf$"):
        select_file("owner/tiny", FILE_NAMES, "Q5_K_M")


@pytest.fixture
def hub(working_directory, monkeypatch):
    for directory, matrix in (("new", MATRIX), ("old", 2 * MATRIX)):
        write_files(directory, {"config.json": {}, "model.safetensors": {MATRIX_NAME: matrix}})
    repositories = {"owner/tiny": {"main": "new", "refs/pr/1": "old"}, "owner/tiny-GGUF": {"main": "gguf"}}
    with serve_hub(monkeypatch, repositories) as hub:
        yield hub


def test_split_file_is_downloaded_alone_and_read_offline(hub, command, monkeypatch):
    write_files("gguf", {"config.json": {}, "m-Q8_0.gguf": ""})
    paths = models.quantize("new", "gguf/F32/m-F32.gguf", "F32", split_max_size=1000).paths
    assert "owner/tiny-GGUF:FILE with one of F32/" in command("inspect", "owner/tiny-GGUF", status=1)
    command("quantize", "owner/tiny-GGUF:f32", "Q8_0")
    assert len(paths) > 1 and hub.downloaded_names == {f"F32/{path.name}" for path in paths}
    np.testing.assert_array_equal(nq.load("ggml-model-Q8_0.gguf")[MATRIX_NAME].data, nq.encode(MATRIX, "Q8_0").data)

    with refuse_connections(monkeypatch):
        cached_path = models.locate("owner/tiny-GGUF:f32")
        assert "check the network connection" in command("inspect", "owner/tiny", status=1)
    command("quantize", cached_path, "Q4_0")
    assert Path("ggml-model-Q4_0.gguf").exists() and not list(Path("cache").rglob("ggml-model*"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "m-Q8_0.gguf of owner/tiny-GGUF is not in" in command("inspect", "owner/tiny-GGUF:Q8_0", status=1)
    shutil.rmtree("cache/models--owner--tiny-GGUF/trees")  # llama.cpp and transformers do not cache the list of files
    command("dequantize", "owner/tiny-GGUF:F32", "output")
    np.testing.assert_array_equal(nq.load("output")[MATRIX_NAME], MATRIX)


def test_revision_selects_weights(hub, command):
    def measure_error(*arguments):
        return json.loads(command("compare", "--json", *arguments))["relative_error"]

    command("dequantize", "owner/tiny", "output.safetensors", "--revision", "refs/pr/1")
    command("quantize", "owner/tiny", "output.gguf", "F32", "--revision", compute_commit("old"))
    for path in ("output.safetensors", "output.gguf"):
        np.testing.assert_array_equal(nq.load(path)[MATRIX_NAME], 2 * MATRIX)
    for pair in (["owner/tiny", "old"], ["old", "owner/tiny"], ["owner/tiny", "owner/tiny"]):
        assert measure_error(*pair, "--revision", "refs/pr/1") == 0
    assert measure_error("owner/tiny", "owner/tiny", "--quantized-revision", "refs/pr/1") == pytest.approx(1)
    assert "old is a local path" in command("compare", "old", "new", "--revision", "main", status=1)


@pytest.mark.parametrize(
    ("arguments", "failure", "message"),
    [
        ("owner/tiny", {"is_gated": True}, "owner/tiny is a gated model: request access at http://127.0.0.1"),
        ("owner/absent", {}, "no public model of that name: check the name"),
        ("owner/tiny --revision v2", {}, "owner/tiny has no revision 'v2'"),
        ("owner/tiny:Q8_0", {}, "it has no GGUF file, so omit :Q8_0"),
        ("owner/tiny", {"error_status": 403}, "denied access to owner/tiny (HTTP 403): log in"),
        ("owner/tiny --revision v2", {"error_status": 404}, "the hub has no owner/tiny at 'v2' (HTTP 404)"),
        ("owner/tiny", {"error_status": 503}, "try again"),
        ("owner/tiny", None, "HF_HUB_OFFLINE is set: unset it"),
    ],
)
def test_hub_failure_gives_one_line(hub, monkeypatch, capsys, caplog, arguments, failure, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", failure is None)
    vars(hub).update(failure or {})
    assert main(["inspect", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not caplog.records
