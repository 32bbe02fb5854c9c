"""Tests that interruptions and process limits neither lose existing output nor mix it with new output."""

import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from checkpoints import MATRIX, MATRIX_NAME, list_files, read_files, write_checkpoint, write_split_gguf
from nuqcodec import models

pytestmark = pytest.mark.usefixtures("working_directory")


def run_cli(setup, *arguments, **options):
    """Run the command line in a new process, after the statements in `setup`."""
    source = f"import os, resource, signal\nfrom nuqcodec.cli import main\n{setup}\nraise SystemExit(main())"
    return subprocess.run([sys.executable, "-c", source, *map(str, arguments)], stdout=subprocess.DEVNULL, **options)


@pytest.fixture(params=["directory", "split"])
def replacement(request):
    """Writes an old model to `output`. Returns a function that writes a new one over it, and the path to load."""
    if request.param == "split":
        models.quantize(write_split_gguf("old", 3, 1), "output/m.gguf", "Q8_0", keep_split=True)
        source = write_split_gguf("new", 3, 2)
        return lambda: models.quantize(source, "output/m", "Q8_0", keep_split=True), "output/m-00002-of-00003.gguf"
    write_checkpoint({"tokenizer.json": "old", "merges.txt": "old"}, "old")
    write_checkpoint({"tokenizer.json": "new", "additional_chat_templates/a.jinja": "new"}, "new")
    models.quantize("old", "output", "Q8_0")
    return lambda: models.quantize("new", "output", "Q4_0"), "output"


def hook_renames(monkeypatch, hook):
    """Call `hook` before and after each rename."""
    rename = os.rename

    def run_hooked_rename(source, target):
        hook()
        rename(source, target)
        hook()

    monkeypatch.setattr(os, "rename", run_hooked_rename)


def test_exception_at_any_rename_restores_old_model(replacement, monkeypatch):
    old_files, counter = read_files("output"), iter(())

    def raise_interrupt_at_step():
        if next(counter, None) == 0:
            raise KeyboardInterrupt

    hook_renames(monkeypatch, raise_interrupt_at_step)
    for step in itertools.count():
        counter = itertools.count(-step)
        try:
            replacement[0]()
            break
        except KeyboardInterrupt:
            assert read_files("output") == old_files
    assert step >= 12 and read_files("output") != old_files


def test_kill_at_any_rename_leaves_no_loadable_mixed_model(replacement, monkeypatch):
    (write_new_model, path), states = replacement, []

    def record_state():
        try:
            nq.load(path)
        except (FileNotFoundError, nq.FileFormatError):
            return
        states.append({name: content for name, content in read_files("output").items() if name[0] != "."})

    old_files = read_files("output")
    hook_renames(monkeypatch, record_state)
    write_new_model()
    assert states == [old_files, read_files("output")]


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "merges.txt"])
def test_quantize_preserves_edited_output_file(command, name):
    write_checkpoint({"chat_template.jinja": "original", "merges.txt": "original"})
    command("quantize", "model", "output", "Q8_0")
    Path("model/merges.txt").unlink()
    Path("output", name).write_text(json.dumps({"edited": True}))
    before = read_files("output")
    assert f"{name}, which may have been edited" in command("quantize", "model", "output", "Q4_0", status=1)
    assert read_files("output") == before


def test_quantize_preserves_file_edited_during_conversion():
    write_checkpoint({"chat_template.jinja": "original"})
    models.quantize("model", "output", "Q8_0")
    template = Path("output/chat_template.jinja")
    with pytest.raises(ValueError, match="may have been edited"):
        models.quantize("model", "output", "Q4_0", progress=lambda *_: template.write_text("edited"))
    assert template.read_text() == "edited"


def test_edited_obsolete_file_is_kept_if_previous_weights_are_deleted_during_conversion():
    write_checkpoint({"merges.txt": "original"})
    models.quantize("model", "output", "Q8_0")
    Path("model/merges.txt").unlink()

    def edit_output(*_):
        Path("output/model.safetensors").unlink(missing_ok=True)
        Path("output/merges.txt").write_text("edited")

    with pytest.raises(ValueError, match="may have been edited"):
        models.quantize("model", "output", "Q4_0", progress=edit_output)
    assert Path("output/merges.txt").read_text() == "edited"


@pytest.mark.parametrize("options", [{"recipe": "Q4_0"}, {"target_bpw": 5}], ids=["recipe", "target"])
def test_previous_output_is_hashed_once_before_and_once_after_writing(monkeypatch, options):
    write_checkpoint({"tokenizer.json": "original"})
    models.quantize("model", "output", "Q8_0")
    hashed_paths, file_digest = [], hashlib.file_digest

    def record_hashed_path(file, algorithm):
        hashed_paths.append(Path(file.name))
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_hashed_path)
    models.quantize("model", "output", **options)
    assert hashed_paths.count(Path("output/tokenizer.json")) == 2


def test_output_without_digests_is_replaced_only_if_it_matches_source(command):
    write_checkpoint({"tokenizer.json": "original"})
    command("quantize", "model", "output", "Q8_0")
    tensors = nq.load("output")
    del tensors.metadata["nuqcodec.companions_sha256"]
    nq.save("output/model.safetensors", tensors)
    shutil.copytree("output", "edited")
    Path("edited/tokenizer.json").write_text("edited")
    command("quantize", "model", "output", "Q4_0")
    assert nq.load("output")[MATRIX_NAME].format == "Q4_0"
    assert "may have been edited" in command("quantize", "model", "edited", "Q4_0", status=1)


def test_paths_expand_home_directory(working_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(home := working_directory / "home"))
    home.mkdir()
    nq.save("~/input.gguf", {"blk.0.ffn_up.weight": MATRIX})
    (home / "types").write_text("ffn_up=Q5_0")
    models.quantize("~/input.gguf", "~/output.gguf", "Q8_0", tensor_types=models.read_tensor_types("~/types"))
    assert nq.load("~/output.gguf")["blk.0.ffn_up.weight"].format == "Q5_0"
    nq.save("~no_such_user.gguf", {"a": MATRIX})
    assert list_files(".") == ["home/input.gguf", "home/output.gguf", "home/types", "~no_such_user.gguf"]


def test_quantize_accepts_gguf_paths_with_any_suffix(command):
    nq.save("input.gguf", {"blk.0.ffn_up.weight": MATRIX})
    Path("input.gguf").rename("input.bin")
    command("quantize", "input.bin", "model-v1.5", "Q8_0")
    command("quantize", "input.bin", "Q8_0")
    assert Path("model-v1.5").read_bytes() == Path("ggml-model-Q8_0.gguf").read_bytes()
    assert "the suffix names the container" in command("quantize", "input.bin", "directory/", "Q8_0", status=1)


def test_keep_split_handles_more_shards_than_file_descriptors():
    source = write_split_gguf("input", 60, 1)
    limit = "resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))"
    assert run_cli(limit, "quantize", "--keep-split", source, "output", "Q8_0").returncode == 0
    assert len(nq.load("output-00001-of-00060.gguf")) == 60


@pytest.mark.parametrize("has_descriptor", [False, True])
def test_quantize_succeeds_with_closed_stderr(has_descriptor):
    write_checkpoint({})
    read_end, write_end = os.pipe()
    os.close(read_end)
    options = {"stderr": write_end} if has_descriptor else {"preexec_fn": lambda: os.close(2)}
    result = run_cli("", "quantize", "model", "output", "Q8_0", **options)
    os.close(write_end)
    assert result.returncode == 0 and nq.load("output")[MATRIX_NAME].format == "Q8_0"


def test_sighup_stays_ignored_under_nohup(command, monkeypatch):
    write_checkpoint({})
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "Wrote output" in command("quantize", "model", "output", "Q8_0")
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_thread_start_failure_prints_one_line_error(command, monkeypatch):
    def raise_thread_start_error(_):
        raise RuntimeError("can't start new thread")

    write_checkpoint({"model.safetensors": {MATRIX_NAME: np.zeros((256, 256), np.float32)}})
    monkeypatch.setattr(threading.Thread, "start", raise_thread_start_error)
    assert "can't start new thread: lower the thread count" in command("quantize", "model", "out", "Q8_0", status=1)
    assert [path.name for path in Path().iterdir()] == ["model"]
