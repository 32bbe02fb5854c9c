"""Gemma 2, 3 and 4."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.families.common import in_layers
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.rope import DEFAULT_ROPE_BASE, read_rope
from nuqcodec.models.architectures.tensor_mapping import Config, TensorRule, TensorTable

_NORMS = common.POST_ATTENTION_NORMS + in_layers(
    TensorRule("ffn_norm", "pre_feedforward_layernorm"), TensorRule("post_ffw_norm", "post_feedforward_layernorm")
)
_LAYER = _NORMS + common.ATTENTION + common.MLP
_GEMMA2_SOFT_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
"""The defaults of both transformers and llama.cpp, under the name that both use."""


def _make_query_scalar_rule(layer_count_27b: int) -> Callable[[Config], int]:
    """Only the 27B models do not scale queries by their head size, and llama.cpp identifies them by their depth."""

    def get_query_scalar(config: Config) -> int:
        is_27b = config["num_hidden_layers"] == layer_count_27b
        return common.divide_hidden_size(config) if is_27b else int(config["head_dim"])

    return get_query_scalar


def _make_soft_cap_setting(name: str) -> Callable[[Config], Any]:
    def export_soft_cap(config: Config) -> Any:
        if not config[name]:
            raise ValueError(f"{name} is {config[name]!r}, but llama.cpp always applies this cap")
        return config[name]

    return export_soft_cap


def _has_sliding_layers(config: Config) -> bool:
    return "sliding_attention" in config["layer_types"]


def _infer_rope_by_layer_type(model: GgufModel) -> dict[str, Any]:
    sliding = {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", DEFAULT_ROPE_BASE)}
    return {"full_attention": read_rope(model, model["context_length"]), "sliding_attention": sliding}


_BASE = common.DECODER.derive(
    "",
    "",
    settings={"attention.sliding_window": "sliding_window", "final_logit_softcapping": "final_logit_softcapping"},
    constants={"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "use_bidirectional_attention": False},
    # The text_config of a multimodal checkpoint may omit every setting that has its default.
    defaults={"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "final_logit_softcapping": None},
    has_sliding_window=True,
)
GEMMA2 = _BASE.derive(
    "gemma2",
    "gemma2",
    tensors=TensorTable(
        common.add_one_to_norms([(*common.EMBEDDING, TensorRule("output", "lm_head", is_load_only=True)), _LAYER]),
        r"\.inv_freq$|^lm_head\.",
    ),
    settings={name: _make_soft_cap_setting(name) for name in _GEMMA2_SOFT_CAPS},
    inferred={name: operator.methodcaller("get", name, cap) for name, cap in _GEMMA2_SOFT_CAPS.items()},
    constants={
        "query_pre_attn_scalar": _make_query_scalar_rule(46),
        "layer_types": lambda config: common.make_layer_types(config, 2),
        "tie_word_embeddings": True,
    },
    defaults={"max_position_embeddings": 8192, "query_pre_attn_scalar": 256, "sliding_window": 4096}
    | _GEMMA2_SOFT_CAPS,
)
GEMMA3 = _BASE.derive(
    "gemma3_text",
    "gemma3",
    tensors=TensorTable(common.add_one_to_norms([common.EMBEDDING, common.OUTPUT, _LAYER + common.QK_NORMS])),
    # A file without a window has full attention in every layer.
    settings={
        "attention.sliding_window": lambda config: config["sliding_window"] if _has_sliding_layers(config) else None
    },
    inferred={
        "rope_parameters": _infer_rope_by_layer_type,
        "final_logit_softcapping": lambda model: model.get("final_logit_softcapping") or None,
        "sliding_window": lambda model: model.get("attention.sliding_window") or model["context_length"],
        "layer_types": lambda model: common.make_layer_types(
            {"num_hidden_layers": model["block_count"]}, 6 if model.get("attention.sliding_window") else 1
        ),
    },
    constants={
        "query_pre_attn_scalar": _make_query_scalar_rule(62),
        "layer_types": lambda config: common.make_layer_types(config, 6 if _has_sliding_layers(config) else 1),
        "attn_logit_softcapping": None,
    },
    defaults={
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": DEFAULT_ROPE_BASE,
        "layer_types": lambda config: common.make_layer_types(config, config.get("sliding_window_pattern", 6)),
        "sliding_window": 4096,
    },
)


def _get_full_attention_setting(config: Config, name: str, default: int) -> int:
    """Read a setting of the full-attention layers from `per_layer_config`, which newer configs have."""
    settings = (config.get("per_layer_config") or {}).values()
    return int(next((layer_settings[name] for layer_settings in settings if name in layer_settings), default))


def _export_feed_forward_length(config: Config) -> int | list[int]:
    size, shared_count = config["intermediate_size"], config["num_kv_shared_layers"]
    sizes = [size] * (config["num_hidden_layers"] - shared_count) + [2 * size] * shared_count
    return sizes if config.get("use_double_wide_mlp") else int(size)


def _export_kv_head_count(config: Config) -> int | list[int]:
    sliding_count: int = config["num_key_value_heads"]
    full_count = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    full_count = _get_full_attention_setting(config, "num_key_value_heads", full_count or sliding_count)
    counts = [sliding_count if type == "sliding_attention" else full_count for type in config["layer_types"]]
    return sliding_count if full_count == sliding_count else counts


def _find_layer(model: GgufModel, is_sliding: bool) -> int:
    return int(np.argmax(np.equal(model["attention.sliding_window_pattern"], is_sliding)))


def _get_layer_value(model: GgufModel, key: str, layer: int) -> int:
    """Read a value that may be stored once, or for each layer."""
    return int(np.broadcast_to(model[key], model["block_count"])[layer])


_GEMMA4_GROUPS = [
    common.EMBEDDING,
    common.OUTPUT,
    _NORMS + common.MLP + common.ATTENTION_OUTPUT
    + in_layers(TensorRule("attn_q", "self_attn.q_proj"), TensorRule("attn_q_norm", "self_attn.q_norm")),
    # A layer that shares another's cache has no keys or values, and one whose values are its keys has no values.
    in_layers(TensorRule("attn_k", "self_attn.k_proj"), TensorRule("attn_k_norm", "self_attn.k_norm")),
    in_layers(TensorRule("attn_v", "self_attn.v_proj")),
    in_layers(TensorRule("layer_output_scale", "layer_scalar")),
    (
        TensorRule("per_layer_token_embd", "embed_tokens_per_layer"),
        TensorRule("per_layer_model_proj", "per_layer_model_projection"),
        TensorRule("per_layer_proj_norm", "per_layer_projection_norm"),
    ),
    in_layers(
        TensorRule("inp_gate", "per_layer_input_gate"),
        TensorRule("proj", "per_layer_projection"),
        TensorRule("post_norm", "post_per_layer_input_norm"),
    ),
    in_layers(
        TensorRule("ffn_gate_inp", "router.proj"),
        TensorRule("ffn_gate_inp.scale", "router.scale", is_exact=True),
        TensorRule("ffn_down_exps.scale", "router.per_expert_scale", is_exact=True),
        TensorRule("ffn_gate_up_exps", "experts.gate_up_proj"),
        TensorRule("ffn_gate_up_exps", ("experts.{expert}.gate_proj", "experts.{expert}.up_proj")),
        TensorRule("ffn_gate_exps", "experts.gate_up_proj", common.select_first_half, is_load_only=True),
        TensorRule("ffn_up_exps", "experts.gate_up_proj", common.select_second_half, is_load_only=True),
        TensorRule("ffn_down_exps", "experts.down_proj"),
        TensorRule("ffn_down_exps", "experts.{expert}.down_proj"),
        TensorRule("post_ffw_norm_1", "post_feedforward_layernorm_1"),
        TensorRule("post_ffw_norm_2", "post_feedforward_layernorm_2"),
        TensorRule("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ),
]  # fmt: skip
GEMMA4 = _BASE.derive(
    "gemma4_text",
    "gemma4",
    tensors=TensorTable(_GEMMA4_GROUPS),
    settings={
        "final_logit_softcapping": lambda config: config["final_logit_softcapping"] or 0.0,  # absent would mean 30
        "feed_forward_length": _export_feed_forward_length,
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "attention.head_count_kv": _export_kv_head_count,
        "attention.key_length": "global_head_dim",
        "attention.value_length": lambda config: config["global_head_dim"],
        "attention.key_length_swa": "head_dim",
        "attention.value_length_swa": lambda config: config["head_dim"],
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "attention.sliding_window_pattern": lambda config: [
            type == "sliding_attention" for type in config["layer_types"]
        ],
        "rope.dimension_count": lambda config: config["global_head_dim"],
        "rope.dimension_count_swa": lambda config: config["head_dim"],
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    },
    inferred={
        "rope_parameters": _infer_rope_by_layer_type,
        "final_logit_softcapping": lambda model: model.get("final_logit_softcapping", 30.0) or None,
        "head_dim": lambda model: model["attention.key_length_swa"],
        "layer_types": lambda model: [
            "sliding_attention" if is_sliding else "full_attention"
            for is_sliding in model["attention.sliding_window_pattern"]
        ],
        "intermediate_size": lambda model: _get_layer_value(model, "feed_forward_length", 0),
        "use_double_wide_mlp": lambda model: np.ptp(model["feed_forward_length"]).item() > 0,
        "num_key_value_heads": lambda model: _get_layer_value(
            model, "attention.head_count_kv", _find_layer(model, True)
        ),
        "num_global_key_value_heads": lambda model: _get_layer_value(
            model, "attention.head_count_kv", _find_layer(model, False)
        ),
        "attention_k_eq_v": lambda model: f"blk.{_find_layer(model, False)}.attn_v.weight" not in model.tensors,
        "enable_moe_block": lambda model: "blk.0.ffn_gate_inp.weight" in model.tensors,
        "vocab_size_per_layer_input": lambda model: model.get_length("token_embd.weight", 0),
    },
    constants={"use_bidirectional_attention": (None, False, "vision")},
    defaults={
        "global_head_dim": lambda config: _get_full_attention_setting(
            config, "head_dim", config["head_dim"] if "per_layer_config" in config else 512
        ),
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": lambda config: config.get("expert_intermediate_size"),
    },
    rope_types=("proportional",),
)
GEMMA4_UNIFIED = GEMMA4.derive("gemma4_unified_text", "gemma4", defaults={"hidden_size_per_layer_input": 0})
"""The models without image and audio encoders. Their text model is a Gemma 4 without per-layer embeddings."""
