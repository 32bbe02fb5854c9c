"""DeepSeek-V3, and GLM-4 MoE, which has its experts with ordinary attention."""

from typing import Any

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.families.common import in_layers
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.rope import count_rotary_dimensions
from nuqcodec.models.architectures.tensor_mapping import Config, Indices, TensorRule, TensorTable

_SIGMOID_GATING = 2
_EXPERTS = common.EXPERTS + in_layers(TensorRule("exp_probs_b", "mlp.gate.e_score_correction"))
_SHARED_GROUPS = [
    common.EMBEDDING,
    common.OUTPUT,
    common.MLP,
    _EXPERTS,
    common.make_mlp_rules("mlp.shared_experts", "_shexp"),
]


def _limits_groups(config: Config) -> bool:
    """Whether a token may use only some groups of experts. llama.cpp rejects several groups that are all used."""
    return bool(config["topk_group"] < config["n_group"])


_BASE = common.DECODER.derive(
    "",
    "",
    settings={
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_count": "n_shared_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_group_count": lambda config: config["n_group"] if _limits_groups(config) else 1,
        "expert_group_used_count": lambda config: config["topk_group"] if _limits_groups(config) else 1,
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
        "expert_gating_func": lambda config: _SIGMOID_GATING,
    },
    inferred={
        "first_k_dense_replace": lambda model: model.get("leading_dense_block_count", 0),
        "n_group": lambda model: model.get("expert_group_count") or 1,
        "topk_group": lambda model: model.get("expert_group_used_count") or 1,
        "routed_scaling_factor": lambda model: model.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": lambda model: model.get("expert_weights_norm", False),
    },
    constants=common.SILU | {"scoring_func": "sigmoid", "moe_layer_freq": 1},
    matches=lambda model: (
        model.has_tensor(".exp_probs_b", ".bias")
        and model.get("expert_gating_func", _SIGMOID_GATING) == _SIGMOID_GATING
    ),
)


def _split_heads(rows: Indices, config: Config) -> Indices:
    return rows.reshape(config["num_attention_heads"], config["qk_nope_head_dim"] + config["v_head_dim"])


def _select_keys(rows: Indices, config: Config) -> Indices:
    return _split_heads(rows, config)[:, : config["qk_nope_head_dim"]]


def _select_values(rows: Indices, config: Config) -> Indices:
    return _split_heads(rows, config)[:, config["qk_nope_head_dim"] :]


def _export_mscale(config: Config) -> float | None:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn" and not (rope.get("mscale") and rope.get("mscale_all_dim")):
        raise ValueError(
            "YaRN has no mscale or no mscale_all_dim, but llama.cpp scales the attention as if it had both"
        )
    mscale = rope.get("mscale_all_dim")
    return None if mscale is None else 0.1 * float(mscale)  # llama.cpp divides by 0.1, for this architecture only


def _get_uncompressed_length(model: GgufModel, role: str) -> int:
    """Return the length of a head's keys or values. Older files, which have `attn_kv_b`, use the ordinary key."""
    return int(model.get(f"attention.{role}_length_mla") or model[f"attention.{role}_length"])


def _infer_mscale(model: GgufModel) -> dict[str, Any]:
    multiplier = model.get("rope.scaling.yarn_log_multiplier")
    return dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6)) if multiplier else {}


# llama.cpp caches the compressed keys and values, and multiplies each head's queries by the transposed key projection.
_LATENT_ATTENTION = common.ATTENTION_OUTPUT + in_layers(
    TensorRule("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    TensorRule("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    TensorRule("attn_k_b", "self_attn.kv_b_proj", _select_keys, is_transposed=True),
    TensorRule("attn_v_b", "self_attn.kv_b_proj", _select_values),
    TensorRule("attn_kv_b", "self_attn.kv_b_proj", is_load_only=True),
)
_LOW_RANK_QUERIES = in_layers(
    TensorRule("attn_q_a", "self_attn.q_a_proj"),
    TensorRule("attn_q_a_norm", "self_attn.q_a_layernorm"),
    TensorRule("attn_q_b", "self_attn.q_b_proj"),
)


def _rename_mtp_tensor(name: str, config: Config) -> str:
    """Mark the multi-token prediction layers, which llama.cpp's converter omits from DeepSeek's files."""
    parts = name.split(".")
    is_mtp = parts[0] == "layers" and parts[1].isdecimal() and int(parts[1]) >= config["num_hidden_layers"]
    return f"mtp.{name}" if is_mtp else name


DEEPSEEK_V3 = _BASE.derive(
    "deepseek_v3",
    "deepseek2",
    tensors=TensorTable(
        [
            *_SHARED_GROUPS,
            common.NORMS + _LATENT_ATTENTION,
            _LOW_RANK_QUERIES,
            in_layers(TensorRule("attn_q", "self_attn.q_proj")),
        ],
        r"\.inv_freq$|^mtp\.",
        _rename_mtp_tensor,
    ),
    settings={
        "vocab_size": "vocab_size",
        "attention.head_count_kv": lambda config: 1,
        "attention.q_lora_rank": lambda config: config["q_lora_rank"] or 0,
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.key_length": lambda config: config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": lambda config: config["kv_lora_rank"],
        "attention.key_length_mla": lambda config: config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length_mla": "v_head_dim",
        "rope.dimension_count": "qk_rope_head_dim",
        "rope.scaling.yarn_log_multiplier": _export_mscale,
    },
    inferred={
        "num_key_value_heads": lambda model: model["attention.head_count"],
        "head_dim": lambda model: model["rope.dimension_count"],
        "q_lora_rank": lambda model: model.get("attention.q_lora_rank") or None,
        "qk_nope_head_dim": lambda model: _get_uncompressed_length(model, "key") - model["rope.dimension_count"],
        "v_head_dim": lambda model: _get_uncompressed_length(model, "value"),
        "rope_parameters": _infer_mscale,
    },
    constants={"rope_interleave": True, "attention_bias": False},
    rope_types=("default", "yarn"),  # llama.cpp applies YaRN's attention factor to any scaling
)
GLM4_MOE = _BASE.derive(
    "glm4_moe",
    "glm4moe",
    tensors=TensorTable(
        [
            *_SHARED_GROUPS,
            common.POST_ATTENTION_NORMS + common.ATTENTION,
            common.QK_NORMS,
            common.MTP,
            in_layers(TensorRule("nextn.embed_tokens", "embed_tokens")),
            in_layers(TensorRule("nextn.shared_head_head", "shared_head.head")),
        ]
    ),
    settings={"rope.dimension_count": count_rotary_dimensions},
    inferred={
        "attention_bias": lambda model: model.has_tensor(".attn_", ".bias"),
        "use_qk_norm": lambda model: model.has_tensor(".attn_q_norm", ".weight"),
        "rope_parameters": common.infer_partial_rotary_factor,
    },
    defaults={
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "n_group": 1,
        "topk_group": 1,
    },
)
