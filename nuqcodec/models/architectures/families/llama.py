"""Llama, Mistral and Mixtral, and Granite, which adds four multipliers to them."""

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.families.common import in_layers
from nuqcodec.models.architectures.tensor_mapping import Config, Indices, TensorRule, TensorTable


def _interleave_rotary_pairs(rows: Indices, config: Config) -> Indices:
    """transformers rotates dimension i of a head with i + head_dim / 2, and llama.cpp rotates adjacent dimensions."""
    return rows.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).reshape(-1)


def _export_mscale(config: Config) -> float:
    """Equal values of `mscale` and `mscale_all_dim` cancel. llama.cpp assumes 1 for the first, and 0 means neither."""
    return float(all(config["rope_parameters"].get(key) for key in ("mscale", "mscale_all_dim")))


_ATTENTION = common.ATTENTION_OUTPUT + in_layers(
    TensorRule("attn_q", "self_attn.q_proj", _interleave_rotary_pairs),
    TensorRule("attn_k", "self_attn.k_proj", _interleave_rotary_pairs),
    TensorRule("attn_v", "self_attn.v_proj"),
)
_SHARED_GROUPS = [common.EMBEDDING, common.OUTPUT, common.NORMS + _ATTENTION]
_MIXTRAL_EXPERTS = common.EXPERTS + in_layers(
    TensorRule("ffn_gate_inp", "block_sparse_moe.gate"),
    TensorRule("ffn_gate_exps", "block_sparse_moe.experts.{expert}.w1"),
    TensorRule("ffn_down_exps", "block_sparse_moe.experts.{expert}.w2"),
    TensorRule("ffn_up_exps", "block_sparse_moe.experts.{expert}.w3"),
)
_GRANITE_EXPERTS = common.make_expert_rules("block_sparse_moe.experts") + in_layers(
    TensorRule("ffn_gate_inp", "block_sparse_moe.router.layer"),
    TensorRule("ffn_gate_inp", "block_sparse_moe.router"),
    TensorRule("ffn_gate_exps", "block_sparse_moe.input_linear", common.select_first_half),
    TensorRule("ffn_up_exps", "block_sparse_moe.input_linear", common.select_second_half),
    TensorRule("ffn_down_exps", "block_sparse_moe.output_linear"),
)
# The text_config of a multimodal checkpoint may omit every setting that has its default.
_SIZES_7B = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}

_BASE = common.DECODER.derive(
    "",
    "llama",
    tensors=TensorTable([*_SHARED_GROUPS, common.MLP]),
    settings={"vocab_size": "vocab_size", "rope.dimension_count": lambda config: config["head_dim"]},
    constants=common.SILU,
    defaults=_SIZES_7B,
    rope_types=(*common.DECODER.rope_types, "llama3"),
)
LLAMA = _BASE.derive(
    "llama",
    "llama",
    inferred={
        "attention_bias": lambda model: model.has_tensor(".attn_", ".bias"),
        "mlp_bias": lambda model: model.has_tensor(".ffn_", ".bias"),
    },
    defaults={"intermediate_size": 11008, "max_position_embeddings": 2048},
)
MISTRAL = _BASE.derive(
    "mistral",
    "llama",
    inferred={"sliding_window": lambda model: None},
    defaults={
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
)
MIXTRAL = _BASE.derive(
    "mixtral",
    "llama",
    tensors=TensorTable([*_SHARED_GROUPS, _MIXTRAL_EXPERTS]),
    settings=common.EXPERT_SETTINGS,
    defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
    matches=lambda model: model.get("expert_count"),
)
MISTRAL3 = MISTRAL.derive("mistral", "mistral3")
"""The text model of a multimodal Mistral 3 checkpoint."""
MINISTRAL3 = _BASE.derive(
    "ministral3",
    "mistral3",
    settings={
        "attention.temperature_scale": lambda config: config["rope_parameters"]["llama_4_scaling_beta"],
        "rope.scaling.yarn_log_multiplier": _export_mscale,
    },
    inferred={
        "rope_parameters": lambda model: {
            "llama_4_scaling_beta": model["attention.temperature_scale"],
            "mscale": 1.0,
            "mscale_all_dim": model.get("rope.scaling.yarn_log_multiplier", 0.0),
        }
    },
    defaults={
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
    },
    rope_types=("yarn",),
    matches=lambda model: model.get("attention.temperature_scale") is not None,
)

_GRANITE_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = LLAMA.derive(
    "granite",
    "granite",
    settings=_GRANITE_MULTIPLIERS,
    inferred={
        "attention_multiplier": lambda model: model.get("attention.scale") or common.get_head_size(model) ** -0.5
    },
    defaults=dict.fromkeys(_GRANITE_MULTIPLIERS.values(), 1.0),
    matches=lambda model: not model.get("expert_count"),
)
GRANITE_MOE = GRANITE.derive(
    "granitemoe",
    "granitemoe",
    tensors=TensorTable([*_SHARED_GROUPS, _GRANITE_EXPERTS]),
    settings=common.EXPERT_SETTINGS,
    matches=lambda model: not model.get("expert_shared_feed_forward_length"),
)
