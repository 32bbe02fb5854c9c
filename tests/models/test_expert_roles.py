"""Tests the roles of routers and experts, against the names that llama.cpp's converter gives them."""

import gguf
import pytest

import nuqcodec as nq
from nuqcodec.models.planning.tensor_roles import TensorRole, classify_tensors, find_transposed_experts

_PROJECTIONS = [f"FFN_{role}_{kind}" for role in ("GATE", "UP", "DOWN") for kind in ("EXP", "SHEXP", "CHEXP")]


def make_infos(shapes):
    return {name: nq.TensorInfo("BF16", shape, 0) for name, shape in shapes.items()}


def classify_tensor(name, shape):
    """Classify one tensor of a model that has a router."""
    return classify_tensors(make_infos({name: shape, "model.layers.0.mlp.router.weight": (8, 256)}))[name]


def list_converter_names(tensor):
    names = gguf.TensorNameMap.block_mappings_cfg[gguf.MODEL_TENSOR[tensor]]
    return [name.format(bid=0) + ".weight" for name in names]


def test_routers_that_llama_cpp_maps_are_copied():
    names = [name for tensor in ("FFN_GATE_INP", "FFN_GATE_INP_SHEXP") for name in list_converter_names(tensor)]
    assert [name for name in names if classify_tensor(name, (8, 256)).role is not TensorRole.COPIED] == []


@pytest.mark.parametrize("tensor", _PROJECTIONS)
def test_expert_projections_get_llama_cpp_names(tensor):
    expected = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR[tensor]].format(bid=0) + ".weight"
    # The converter also lists a dense layer's name, and maps `w1` to the up projection in nomic's ungated experts.
    names = [name for name in list_converter_names(tensor) if "feed_forward.down" not in name]
    names = [name for name in names if not name.endswith("mlp.experts.mlp.w1.weight")]
    shape = (64, 256) if tensor.endswith("SHEXP") else (8, 64, 256)
    assert {name: classify_tensor(name, shape).gguf_name for name in names} == dict.fromkeys(names, expected)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("block_sparse_moe.input_linear.weight", (8, 64, 256), "ffn_up_exps"),
        ("shared_mlp.input_linear.weight", (64, 256), "ffn_up_shexp"),
        ("mlp.output_linear.weight", (8, 64, 256), "ffn_down_exps"),
        ("mlp.experts.w13_weight", (8, 64, 256), "ffn_up_exps"),
        ("mlp.experts.w2_weight", (8, 64, 256), "ffn_down_exps"),
        ("feed_forward.down_proj", (8, 64, 256), "ffn_down_exps"),
        ("feed_forward.shared_down_proj", (64, 256), "ffn_down_shexp"),
        ("block_sparse_moe.experts.3.gate.weight", (64, 256), "ffn_gate_exps"),
        ("moe.3.linear_1.weight", (64, 256), "ffn_down_exps"),
        ("block_sparse_moe.down_proj.weight", (64, 256), "ffn_down"),
    ],
)
def test_checkpoint_names_of_experts(name, shape, expected):
    assert classify_tensor(f"model.layers.0.{name}", shape).gguf_name == f"blk.0.{expected}.weight"


@pytest.mark.parametrize(
    "name",
    [
        "mlp.gate.linear.weight",
        "mlp.gate.router_mlp.fc2.weight",
        "mlp.gate.weight_1",
        "mlp.router_gate.weight",
        "mlp.router.classifier.weight",
        "mlp.moe_statics.e_score_correction_bias",
        "feed_forward.gate_kernel",
    ],
)
def test_routers_of_transformers_are_copied(name):
    assert classify_tensor(f"model.layers.0.{name}", (8, 256)).role is TensorRole.COPIED


def test_granite_needs_no_tensor_named_expert():
    shapes = {"router.layer": (8, 256), "input_linear": (8, 64, 256), "output_linear": (8, 256, 32)}
    infos = make_infos({f"model.layers.0.block_sparse_moe.{name}.weight": shape for name, shape in shapes.items()})
    assert [tensor.role for tensor in classify_tensors(infos).values()] == ["copied", "ffn_up", "ffn_down"]


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 32), (256, 256), (256, 128), (256, 512)])
@pytest.mark.parametrize("names", [("gate_up_proj", "down_proj"), ("fc1.weight", "fc2.weight")])
def test_orientation_of_experts_follows_from_shapes(names, hidden, intermediate):
    up, down = (f"model.layers.0.mlp.experts.{name}" for name in names)
    infos = make_infos({up: (4, 2 * intermediate, hidden), down: (4, hidden, intermediate)})
    assert find_transposed_experts(infos, "") == set()
    infos = make_infos({up: (4, hidden, 2 * intermediate), down: (4, intermediate, hidden)})
    assert find_transposed_experts(infos, "") == {up, down}
