"""Tests the .sbs reader and writer against files written by gemma.cpp."""

import struct

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.samples import sample_normal
from reference_data import DATA_DIRECTORY
from stored_files import SBS_METADATA, assert_tensors_equal, decode_tensors, make_sbs_tensors

REFERENCE_BYTES = (DATA_DIRECTORY / "tiny.sbs").read_bytes()
"""Seeded random tensors, written by gemma.cpp's own writer."""
BIAS_RECORD = struct.pack("<2I4s5IfI", 9, 1, b"bias", 1, 4, 5, 1, 5, 1, 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sbs"


@pytest.mark.parametrize("name", ["tiny.sbs", "tiny_v1.sbs"])
def test_gemma_cpp_file_round_trips_byte_for_byte(path, name):
    tensors = nq.load(DATA_DIRECTORY / name)
    with np.load(DATA_DIRECTORY / "tiny_sbs_expected.npz") as expected:
        for key, array in decode_tensors(tensors).items():
            if key != "w_i8":
                np.testing.assert_array_equal(array.astype(np.float32), expected[f"{key}/decoded"], strict=True)
    with pytest.raises(nq.FileFormatError, match="unsupported type GEMMA_I8"):
        nq.decode(tensors["w_i8"])
    for source in (tensors, dict(tensors)):
        nq.save(path, source)
        assert path.read_bytes() == REFERENCE_BYTES


def test_safetensors_round_trip_preserves_shapes_and_metadata(path):
    nq.save(path, make_sbs_tensors(), SBS_METADATA)
    original_bytes = path.read_bytes()
    nq.save(path.with_suffix(".safetensors"), nq.load(path))
    nq.save(path, nq.load(path.with_suffix(".safetensors")))
    assert_tensors_equal(decode_tensors(nq.load(path)), decode_tensors(make_sbs_tensors()))
    assert nq.load(path).metadata == SBS_METADATA and path.read_bytes() == original_bytes


def test_float_tensor_scale_is_applied_on_load_save_and_copy(path, command):
    path.write_bytes(REFERENCE_BYTES.replace(BIAS_RECORD, BIAS_RECORD[:-8] + struct.pack("<fI", 3, 5)))
    expected = 3 * nq.load(DATA_DIRECTORY / "tiny.sbs")["bias"]
    nq.save(saved := path.with_name("saved.safetensors"), nq.load(path))
    command("quantize", path, copied := path.with_name("copied.sbs"), "COPY")
    for file in (path, saved, copied):
        np.testing.assert_array_equal(nq.load(file)["bias"], expected, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REFERENCE_BYTES[:-1], "truncated"),
        (REFERENCE_BYTES[:10], "truncated"),
        ((DATA_DIRECTORY / "tiny_v1.sbs").read_bytes()[:-1], "truncated"),
        (REFERENCE_BYTES[:-12] + struct.pack("<IQ", 2**31, len(REFERENCE_BYTES)), "directory"),
        (REFERENCE_BYTES[:-24] + struct.pack("<Q", 2**60) + REFERENCE_BYTES[-16:], "truncated"),
        (REFERENCE_BYTES.replace(b"toc\0", b"Ftoc"), "migrate_weights"),
        (REFERENCE_BYTES.replace(BIAS_RECORD, BIAS_RECORD.replace(b"bias", b"lost")), "'lost' has no blob"),
        (REFERENCE_BYTES.replace(BIAS_RECORD, b"\xff" + BIAS_RECORD[1:]), "table of contents is corrupt"),
        (
            REFERENCE_BYTES.replace(BIAS_RECORD, BIAS_RECORD[:-12] + struct.pack("<IfI", 6, 1, 6)),
            "does not match F32 of shape",
        ),
        (REFERENCE_BYTES.replace(BIAS_RECORD, BIAS_RECORD[:-8] + struct.pack("<fI", np.nan, 5)), "scale"),
        (b"<html>", "HTML page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_rejects_invalid_sbs_file(path, content, message):
    path.write_bytes(content)
    with pytest.raises(nq.FileFormatError, match=message):
        nq.load(path)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a_name_of_17_char": sample_normal(1)}, "1 to 16 ASCII"),
        ({"é": sample_normal(1)}, "1 to 16 ASCII"),
        ({"toc": sample_normal(1)}, "neither 'toc'"),
        ({"a": sample_normal(0)}, "empty"),
        ({"a": np.broadcast_to(np.float32(0), (2**16, 2**16))}, "32 bits"),
        ({"a": nq.encode(sample_normal(32), "Q8_0")}, "write .gguf or .safetensors"),
        ({}, "at least one"),
    ],
)
def test_save_rejects_contents_unsupported_by_sbs(path, tensors, message):
    with pytest.raises(ValueError, match=message):
        nq.save(path, tensors)


def test_load_reads_frozen_sbs_file():
    tensors = nq.load(DATA_DIRECTORY / "version1.sbs")
    assert_tensors_equal(decode_tensors(tensors), nq.load(DATA_DIRECTORY / "version1-sbs-values.safetensors"))
    assert tensors.metadata == SBS_METADATA
