"""Pickles written by 0.1.0 still load. The files in data/version1 are frozen: never regenerate them."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from reference_data import DATA_DIRECTORY

DATA = DATA_DIRECTORY / "version1"
EXPECTED = dict(np.load(DATA / "expected.npz"))


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((DATA / "objects.pickle").read_bytes())


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "NUQ", "SFP"])
@pytest.mark.parametrize("kind", ["tensor", "prepared"])
def test_tensor_decodes_and_multiplies(objects, kind, format):
    tensor, expected = objects[f"{kind}_{format}"], EXPECTED[f"values_{format}"]
    assert tensor.format is nq.Format(format)
    np.testing.assert_array_equal(nq.decode(tensor), expected, strict=True)
    identity = np.eye(expected.shape[1], dtype=np.float32)
    np.testing.assert_allclose(nq.linear(identity, tensor, precision="exact"), expected.T, rtol=1e-6)


@pytest.mark.parametrize("name", ["hessian", "unused_hessian"])
def test_hessian_encodes_like_new_hessian(objects, name):
    weights = np.random.default_rng(0).normal(size=(8, 32))
    expected = nq.Hessian(EXPECTED["hessian_matrix"], samples=256)
    assert objects[name].trust == pytest.approx(expected.trust) and expected.trust > 0
    actual_bytes, expected_bytes = (nq.encode(weights, "Q4_0", hessian=h).data for h in (objects[name], expected))
    np.testing.assert_array_equal(actual_bytes, expected_bytes)


def test_metadata_and_results_keep_their_fields(objects):
    assert objects["metadata"]["general.name"] == "tiny" and objects["metadata"].types["tiny.block_count"] == "uint32"
    assert (objects["info"].type, objects["info"].shape, objects["info"].nbytes) == ("F32", (2, 256), 2048)
    assert (objects["unsupported"].format, objects["unsupported"].data.tolist()) == ("MXFP4", list(range(34)))
    tensor_report, (comparison,) = objects["report"].tensors["blk.0.ffn_up.weight"], objects["comparisons"]
    assert (tensor_report.after.type, objects["report"].paths) == ("Q4_K", [Path("fz4.gguf")])
    assert 0.05 < comparison.error.relative == pytest.approx(tensor_report.error.relative)
    assert objects["evaluation"].perplexity.standard_error == 0.25
    assert objects["status"].available and "Q4_K" in objects["status"].offers["linear"]


def test_pickle_loads_before_nuqcodec_is_imported(working_directory):
    source = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['tensor_NUQ'].shape)"
    assert (
        subprocess.check_output([sys.executable, "-c", source], input=(DATA / "objects.pickle").read_bytes())
        == b"(3, 99)\n"
    )


def test_cuda_pickles_load_onto_gpu():
    if not (status := nq.backends()["cuda"]).available:
        pytest.skip(status.detail)
    objects = pickle.loads((DATA / "cuda.pickle").read_bytes())
    np.testing.assert_array_equal(objects["result"].get(), EXPECTED["values_Q4_K"])
    np.testing.assert_array_equal(nq.decode(objects["prepared"]).get(), EXPECTED["values_Q4_K"])
