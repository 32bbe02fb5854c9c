"""Tests `nq.load` and `nq.save` on safetensors files and sharded model directories."""

import errno
import json
import os
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nuqcodec as nq
from nuqcodec.testing.samples import FORMATS, sample_normal
from reference_data import DATA_DIRECTORY
from stored_files import assert_tensors_equal, decode_tensors

ARRAYS = {
    "flags": np.array([True, False, True]),
    "вес/重み": sample_normal(3, 5).astype(np.float16),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 4), np.float32),
    "ids": np.arange(7),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def write_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_load_reads_reference_library_output(path):
    safetensors.numpy.save_file(ARRAYS, path, {"format": "pt"})
    tensors = nq.load(path)
    assert_tensors_equal(tensors, ARRAYS)
    assert tensors.metadata == {"format": "pt"}


def test_reference_library_reads_saved_file(path):
    quantized = nq.encode(sample_normal(3, 33), "NUQ")
    nq.save(path, {"quantized": quantized, **ARRAYS}, {"note": "ünï"})
    assert_tensors_equal(safetensors.numpy.load_file(path), {"quantized": quantized.data, **ARRAYS})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["note"] == "ünï"
        manifest = json.loads(file.metadata()["nuqcodec"])
    assert manifest["version"] == 1
    assert manifest["tensors"] == {"quantized": {"format": "NUQ", "shape": [3, 33], "scale": quantized.scale}}
    assert all(nq.load(path)[name].flags.aligned for name in ARRAYS)


def test_round_trip_preserves_quantized_tensors_order_and_metadata(path):
    tensors = {format: nq.encode(sample_normal(2, 256), format) for format in FORMATS}
    nq.save(path, tensors, {"layers": 3, "names": ["a"], "eps": np.float64(0.5)})
    nq.save(path, nq.load(path))  # overwrites the file while it is mapped
    loaded = nq.load(path)
    assert list(loaded) == FORMATS
    assert loaded.metadata == {"layers": 3, "names": ["a"], "eps": 0.5}
    assert_tensors_equal(decode_tensors(loaded), decode_tensors(tensors))


def test_load_reads_frozen_safetensors_file():
    tensors = nq.load(DATA_DIRECTORY / "version1.safetensors")
    assert tensors.metadata == {"note": "text", "layers": 2}
    for format in FORMATS:
        np.testing.assert_array_equal(nq.decode(tensors[format]), tensors[f"{format}.decoded"], strict=True)


def test_save_accepts_strided_and_big_endian_arrays(path):
    arrays = {
        "long": sample_normal(1 << 21, 2).T,
        "wide": sample_normal(1500, 1000).T,
        "bf16": sample_normal(4).astype(ml_dtypes.bfloat16),
    }
    nq.save(path, arrays | {"swapped": sample_normal(4).astype(">f4")})
    assert_tensors_equal(nq.load(path), arrays | {"swapped": sample_normal(4)})


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ({"a": np.array(["text"])}, None, TypeError, "'a' has dtype <U4"),
        ({1: sample_normal(1)}, None, TypeError, "must be strings"),
        ({"__metadata__": sample_normal(1)}, None, ValueError, "reserved"),
        ({}, {"nuqcodec": "mine"}, ValueError, "reserved"),
        ({}, {"key": object()}, TypeError, "JSON"),
    ],
)
def test_failed_save_preserves_existing_file(path, tensors, metadata, error, message):
    nq.save(path, ARRAYS)
    with pytest.raises(error, match=message):
        nq.save(path, tensors, metadata)
    assert_tensors_equal(nq.load(path), ARRAYS)
    assert list(path.parent.iterdir()) == [path]


def test_save_reports_background_fsync_error(path, monkeypatch):
    has_failed, original_pwrite = threading.Event(), os.pwrite

    def fail_first_fsync(_):
        if not has_failed.is_set():
            has_failed.set()
            raise OSError(errno.EIO, "injected error")

    monkeypatch.setattr("nuqcodec.files.writer._BACKGROUND_SYNC_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(os, "fsync", fail_first_fsync)
    monkeypatch.setattr(os, "pwrite", lambda *arguments: has_failed.wait(60) and original_pwrite(*arguments))
    with pytest.raises(OSError, match=r"injected error: .*weights\.safetensors"):
        nq.save(path, ARRAYS)
    assert not list(path.parent.iterdir())


def test_save_preserves_file_mode(path):
    path.touch(0o600)
    nq.save(path, ARRAYS)
    assert path.stat().st_mode & 0o777 == 0o600


def test_save_rejects_unknown_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"\.safetensors"):
        nq.save(tmp_path / "weights.npz", ARRAYS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\x10\0", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (b"PK\3\4" + bytes(20), "zip archive"),
        (b"\xff" * 8 + b"{}", "not a safetensors file"),
        (b"\x40" + bytes(7) + b"{}", "truncated"),
    ],
)
def test_load_identifies_other_file_formats(path, content, message):
    path.write_bytes(content)
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(path)


def make_header_entry(dtype="U8", shape=(18,), offsets=(0, 18)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def make_header_with_manifest(version=1, **overrides):
    manifest = {"version": version, "tensors": {"a": {"format": "Q4_0", "shape": [32]} | overrides}}
    return {"a": make_header_entry(), "__metadata__": {"nuqcodec": json.dumps(manifest)}}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"{nonsense", "not valid JSON"),
        (b'{"a":' + b"[" * 100000, "recursion|Stack overflow"),
        (b'{"a":1,"a":2}', "duplicate JSON key"),
        ({"a": 1}, "not a JSON object"),
        ({"a": make_header_entry(offsets=(0, 2**50))}, "truncated"),
        ({"a": make_header_entry(offsets=(9, 0))}, "data_offsets"),
        ({"a": make_header_entry(shape=(2**20, 2**20))}, "does not match U8 of shape"),
        ({"a": make_header_entry(shape=(0, 2**40, 2**40), offsets=(0, 0))}, "shape .* is too large"),
        ({"a": make_header_entry(shape=(-18,))}, "shape"),
        ({"a": make_header_entry(), "b": make_header_entry()}, "overlap"),
        (make_header_with_manifest(version=2), "newer nuqcodec"),
        (make_header_with_manifest(shape=[64]), "does not match Q4_0"),
        (make_header_with_manifest(scale="big"), "scale"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_load_rejects_corrupt_header(path, header, message):
    write_safetensors(path, header, bytes(18))
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.integers(0, 255), st.sampled_from(b'019-.e"[]{},: a\xff'))
def test_load_accepts_or_rejects_single_byte_mutation(path, position, byte):
    path.unlink(missing_ok=True)
    write_safetensors(path, make_header_with_manifest(), bytes(18))
    content = bytearray(path.read_bytes())
    content[position % len(content)] = byte
    path.write_bytes(content)
    try:
        loaded = dict(nq.load(path))
    except nq.FileFormatError:
        return
    assert [tensor.nbytes for tensor in loaded.values()] == [18]


@pytest.mark.parametrize("header", [{"a": make_header_entry("F4", (36,))}, make_header_with_manifest(format="Q1_X")])
def test_unknown_type_round_trips_and_fails_only_on_decode(path, header):
    write_safetensors(path, header | {"b": make_header_entry(shape=(2,), offsets=(18, 20))}, bytes(range(20)))
    nq.save(path, nq.load(path))
    tensors = nq.load(path)
    assert tensors["b"].tolist() == [18, 19] and tensors.read_bytes("a").tolist() == list(range(18))
    with pytest.raises(nq.FileFormatError, match="unsupported type"):
        nq.decode(tensors["a"])


@pytest.fixture
def index_path(tmp_path):
    weight_map = {name: f"model-{number:05}-of-00005.safetensors" for number, name in enumerate(ARRAYS, 1)}
    for name, shard in weight_map.items():
        nq.save(tmp_path / shard, {name: ARRAYS[name]})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8-sig")
    return index


def test_load_merges_shards_with_or_without_index(index_path):
    (index_path.parent / "._model-00001-of-00005.safetensors").write_bytes(b"resource fork")
    assert_tensors_equal(nq.load(index_path), ARRAYS)
    assert_tensors_equal(nq.load(index_path.parent), ARRAYS)
    index_path.unlink()
    assert_tensors_equal(nq.load(index_path.parent), ARRAYS)


@pytest.mark.parametrize("has_index", [True, False])
def test_load_reports_missing_shard(index_path, has_index):
    (index_path.parent / "model-00002-of-00005.safetensors").unlink()
    if not has_index:
        index_path.unlink()
    with pytest.raises(nq.FileFormatError, match=r"model-00002-of-00005\.safetensors is missing"):
        nq.load(index_path.parent)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../x.safetensors", "outside"),
        ("/x", "outside"),
        ("model-00001-of-00005.safetensors", "not contain"),
        (3, "weight_map"),
    ],
)
def test_load_rejects_invalid_index(index_path, shard, message):
    index_path.write_text(json.dumps({"weight_map": {"ids": shard}}))
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(index_path.parent)


def test_load_rejects_duplicate_tensor_across_files(tmp_path):
    for name in "ab":
        nq.save(tmp_path / f"{name}.safetensors", ARRAYS)
    with pytest.raises(nq.FileFormatError, match="is in both"):
        nq.load(tmp_path)
