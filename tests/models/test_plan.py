"""Tests `plan_quantization`: unused options, the order of tensors, and the sources of importance."""

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.models.planning.overrides import Overrides
from nuqcodec.models.planning.plan import plan_quantization
from nuqcodec.models.planning.recipes import find_recipe

QUERY, KEY, UP = (f"blk.0.{role}.weight" for role in ("attn_q", "attn_k", "ffn_up"))
NORM, EMBEDDING = "blk.0.attn_norm.weight", "token_embd.weight"
SHAPES = dict.fromkeys((QUERY, KEY, UP, EMBEDDING), (4, 256)) | {NORM: (256,)}
IMPORTANCE = np.linspace(1, 2, 256, dtype=np.float32)


def make_plan(recipe="Q4_K_S", overrides=None, shapes=SHAPES, **options):
    infos = {name: nq.TensorInfo.from_type("F32", shape) for name, shape in shapes.items()}
    return plan_quantization(infos, find_recipe(recipe), overrides or Overrides(), metadata={}, config={}, **options)


@pytest.fixture
def imatrix(tmp_path):
    """An imatrix with an entry for `QUERY` only."""
    entry = {f"{QUERY}.in_sum2": IMPORTANCE, f"{QUERY}.counts": np.ones(1, np.float32)}
    keys = {"general.type": "imatrix", "imatrix.datasets": ["text"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    nq.save(tmp_path / "imatrix.gguf", entry, keys)
    return read_imatrix(tmp_path / "imatrix.gguf")


def test_unused_options_do_not_depend_on_earlier_plans():
    overrides = Overrides(tensor_types={"attn_q": "Q8_0", "ffn_up": "Q6_K"}, leave_output=True)
    plan = make_plan(overrides=overrides)
    assert plan.unused_options == ["--leave-output-tensor"]
    assert (plan.selections[QUERY].type, plan.selections[UP].type) == ("Q8_0", "Q6_K")
    plan = make_plan(overrides=overrides, shapes={UP: (4, 256), "output.weight": (4, 256)})
    assert plan.unused_options == ["the pattern 'attn_q'"]


@pytest.mark.parametrize(("keep_order", "expected_layers"), [(False, [0, 1, 2, 3]), (True, [4, 5, 6, 7])])
def test_rules_follow_layer_order_unless_keep_order_is_set(keep_order, expected_layers):
    """Q4_K_S gives Q5_K to the first four value projections."""
    names = {layer: f"blk.{layer}.attn_v.weight" for layer in reversed(range(8))}
    plan = make_plan(shapes=dict.fromkeys(names.values(), (4, 256)), keep_order=keep_order)
    assert [layer for layer in range(8) if plan.selections[names[layer]].type == "Q5_K"] == expected_layers


def test_get_importance_prefers_imatrix_to_norm(imatrix):
    norm = np.ones(256, np.float32)
    norm[0] = 3
    plan, read_tensor = make_plan(imatrix=imatrix), {NORM: norm}.__getitem__
    np.testing.assert_array_equal(plan.get_importance(QUERY, read_tensor), [IMPORTANCE])
    np.testing.assert_array_equal(plan.get_importance(KEY, read_tensor), [[10] + [2] * 255])
    assert plan.get_importance(UP, read_tensor) is None


def test_list_missing_importance_lists_only_required_entries(imatrix):
    types = {QUERY: "Q2_K", KEY: "Q2_K", UP: "Q4_K", EMBEDDING: "Q2_K"}
    assert make_plan("Q2_K_S", imatrix=imatrix).list_missing_importance(types) == [KEY]
    assert make_plan("Q2_K_S", imatrix=imatrix, exclude_filters=["attn"]).list_missing_importance(types) == [QUERY, KEY]
    assert make_plan("Q2_K").list_missing_importance(types) == []
