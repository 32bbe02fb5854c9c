"""Tests tensor classification and the types that the recipes select."""

import json
import re

import pytest

import nuqcodec as nq
from llama_types import MODELS, RECIPES, RECORDED_TYPES_PATH, encode_types
from nuqcodec import models
from nuqcodec.models.planning.overrides import Overrides
from nuqcodec.models.planning.plan import plan_quantization
from nuqcodec.models.planning.recipes import find_recipe


def select_types_for_shapes(shapes, recipe="Q4_K_S", is_calibrated=False, **config):
    infos = {name: nq.TensorInfo("BF16", shape, 0) for name, shape in shapes.items()}
    plan = plan_quantization(
        infos, find_recipe(recipe), Overrides(), metadata={}, config=config, is_calibrated=is_calibrated
    )
    return {name: plan.selections[name].type for name in shapes}


@pytest.mark.parametrize("model", MODELS)
def test_recipes_match_recorded_llama_quantize_types(model, tmp_path):
    source, imatrix = MODELS[model].save(tmp_path / "model.gguf"), MODELS[model].save_imatrix(tmp_path / "imatrix.gguf")
    recorded = json.loads(RECORDED_TYPES_PATH.read_text())[model]
    for recipe in RECIPES:
        report = models.quantize(
            source, None, recipe.rstrip("+"), imatrix=imatrix if "+" in recipe else None, dry_run=True
        )
        assert encode_types({name: tensor.after.type for name, tensor in report.tensors.items()}) == recorded[recipe], (
            recipe
        )


LLAMA_HF_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
}
FALCON_HF_NAMES = LLAMA_HF_NAMES | {
    "attn_qkv": "self_attention.query_key_value",
    "attn_output": "self_attention.dense",
    "ffn_down": "mlp.dense_4h_to_h",
}


@pytest.mark.parametrize("model", MODELS)
def test_hugging_face_names_get_same_types_as_gguf_names(model):
    synthetic_model, hf_names = MODELS[model], FALCON_HF_NAMES if model == "falcon" else LLAMA_HF_NAMES
    names, shapes = {}, {"vision_tower.layers.0.self_attn.v_proj.weight": (2, 32)}
    for name, shape in synthetic_model.get_shapes().items():
        layer, base_name = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.weight", name).groups()
        for expert in range(synthetic_model.expert_count or 1):
            names[name] = f"{f'model.layers.{layer}.' if layer else ''}{hf_names[base_name].format(expert)}.weight"
            shapes[names[name]] = shape[-2:]
    config = {
        "model_type": synthetic_model.architecture,
        "num_attention_heads": synthetic_model.head_count,
        "num_key_value_heads": synthetic_model.kv_head_count,
    }
    recorded = json.loads(RECORDED_TYPES_PATH.read_text())[model]
    for recipe in RECIPES:
        types = select_types_for_shapes(shapes, recipe.rstrip("+"), "+" in recipe, **config)
        assert encode_types({name: types[hf_name] or "F32" for name, hf_name in names.items()}) == recorded[recipe], (
            recipe
        )


def test_gqa_ratio_is_inferred_from_shapes_without_config():
    for rows, expected in ((64, "Q4_K"), (128, "Q3_K")):
        shapes = {f"layers.0.self_attn.{name}_proj.weight": (256 if name == "q" else rows, 256) for name in "qkv"}
        assert select_types_for_shapes(shapes, "Q2_K")["layers.0.self_attn.v_proj.weight"] == expected


@pytest.mark.parametrize(("name", "recipe"), [("q4_k", "Q4_K_M"), ("Q3_K", "Q3_K_M"), ("15", "Q4_K_M"), ("32", "BF16")])
def test_find_recipe_accepts_llama_quantize_aliases(name, recipe):
    assert find_recipe(name).name == recipe


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "encoder.LayerNorm.gamma",
        "h.0.ln_1.weight",
        "h.0.attn.bias",
        "wpe.weight",
        "embeddings.position_embeddings.weight",
        "embeddings.token_type_embeddings.weight",
        "model.encoder.embed_positions.weight",
        "encoder.positional_embedding",
        "vit.pos_embed",
        "position_embd.weight",
        "block.0.SelfAttention.relative_attention_bias.weight",
        "attn.relative_position_bias_table",
        "mlp.down_proj.weight_scale_inv",
        "mixer.A_log",
    ],
)
def test_sensitive_2d_tensors_are_copied(name):
    assert select_types_for_shapes({name: (256, 256)}) == {name: None}


@pytest.mark.parametrize(
    "name",
    [
        "w",
        "model.layers.0.mlp.gate_proj.weight",
        "mlp.gate.weight",
        "layer.0.attention.output.dense.weight",
        "blk.0.attn_output.weight",
        "blocks.0.norm1.linear.weight",
        "attentions.0.proj_out.weight",
    ],
)
def test_ordinary_matrices_get_default_type(name):
    assert select_types_for_shapes({name: (256, 256)}) == {name: "Q4_K"}


def test_vectors_routers_and_empty_tensors_are_copied():
    shapes = {"v": (256,), "cls_token": (1, 1, 256), "none": (0, 4, 256), "moe.gate.weight": (8, 256)}
    assert select_types_for_shapes(shapes | {"moe.experts.weight": (8, 4, 256)}) == dict.fromkeys(shapes) | {
        "moe.experts.weight": "Q4_K"
    }


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "wte.weight", "shared.weight", "token_embd.weight"])
@pytest.mark.parametrize(("recipe", "expected"), [("NUQ", "Q6_K"), ("Q5_1", "Q6_K"), ("Q8_0", "Q8_0"), ("SFP", "SFP")])
def test_embedding_without_output_matrix_gets_output_type(name, recipe, expected):
    assert select_types_for_shapes({name: (9, 256)}, recipe) == {name: expected}


def test_embedding_with_output_matrix_is_tied_only_by_config():
    shapes = {"model.embed_tokens.weight": (9, 256), "lm_head.weight": (9, 256)}
    assert list(select_types_for_shapes(shapes).values()) == ["Q4_K", "Q6_K"]
    assert list(select_types_for_shapes(shapes, tie_word_embeddings=True).values()) == ["Q6_K", "Q6_K"]


@pytest.mark.parametrize(
    ("recipe", "fallback"),
    [("Q2_K", "Q4_0"), ("Q3_K", "Q4_0"), ("Q4_K", "Q5_0"), ("Q5_K", "Q5_1"), ("Q6_K", "Q8_0"), ("IQ4_XS", "IQ4_NL")],
)
def test_unaligned_row_lengths_get_fallback_types(recipe, fallback):
    shapes = {"a": (4, 96), "b": (4, 99), "lm_head.weight": (4, 96)}
    assert list(select_types_for_shapes(shapes, recipe).values()) == [fallback, "F16", "Q8_0"]
