"""Tests that a quantized .sbs model has the types that gemma.cpp requires."""

import struct

import pytest

import nuqcodec as nq
from nuqcodec import models
from nuqcodec.testing.samples import sample_normal

pytestmark = pytest.mark.usefixtures("working_directory")

TYPE_NUMBERS = {"F32": 1, "BF16": 2, "SFP": 3, "NUQ": 4}
NARROWEST_TYPES = {
    **dict.fromkeys(("qkv1_w_0", "gating1_w_0", "gating2_w_0", "linear_w_0", "att_w_1"), "NUQ"),
    **dict.fromkeys(("att_ein_0", "qkv_ein_1", "gating_ein_1"), "SFP"),
    **dict.fromkeys(("c_embedding", "qkv_ein_w_0", "linear_0_w_0", "img_head_kernel"), "BF16"),
    **dict.fromkeys(("qkv_ein_b_0", "img_pos_emb"), "F32"),
}


def make_config(weight_type):
    """Serialize a config's leading fields: version, name, model, prompt wrapping, weight type and layer count."""
    return struct.pack("<3I8s4I", 8, 1, 2, b"tiny_one", 7, 0, TYPE_NUMBERS[weight_type], 2)


@pytest.fixture(autouse=True)
def _model(working_directory):
    tensors = {name: sample_normal(8, 256, seed=seed) for seed, name in enumerate(NARROWEST_TYPES)}
    nq.save("model.sbs", tensors, {"config": make_config("F32")})


def read_types(path):
    return {name: info.type for name, info in nq.load(path).info.items()}


@pytest.mark.parametrize("recipe", ["NUQ", "SFP", "BF16"])
def test_quantize_selects_accepted_types_and_updates_config(recipe):
    models.quantize("model.sbs", "output.sbs", recipe)
    expected = {name: min(recipe, narrowest, key=TYPE_NUMBERS.get) for name, narrowest in NARROWEST_TYPES.items()}
    assert read_types("output.sbs") == expected
    assert nq.load("output.sbs").metadata["config"] == make_config(recipe)
    models.dequantize("output.sbs", "decoded.sbs")
    assert nq.load("decoded.sbs").metadata["config"] == make_config("BF16")


def test_gating_matrices_share_one_type():
    report = models.quantize("model.sbs", "output.sbs", "NUQ", tensor_types={"gating2": "SFP"})
    assert read_types("output.sbs") == NARROWEST_TYPES | {"gating1_w_0": "SFP", "gating2_w_0": "SFP"}
    assert any("gemma.cpp requires" in note and "gating1_w_0" in note for note in report.notes)


@pytest.mark.parametrize("target", [12.5, 12.8, 13.1, 13.4])
def test_size_target_accounts_for_promoted_types(target):
    models.quantize("model.sbs", "output.sbs", target_bpw=target)
    infos = nq.load("output.sbs").info
    assert infos["gating1_w_0"].type == infos["gating2_w_0"].type and infos["att_ein_0"].type == "SFP"
    assert 8 * sum(info.nbytes for info in infos.values()) <= target * sum(info.size for info in infos.values())
