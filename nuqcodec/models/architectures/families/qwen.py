"""Qwen2, Qwen3 and Qwen3.5, and their mixtures of experts."""

import re

import numpy as np

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.families.common import in_layers
from nuqcodec.models.architectures.family import MTP_LAYER_COUNT
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.rope import count_rotary_dimensions
from nuqcodec.models.architectures.tensor_mapping import Config, Indices, TensorRule, TensorTable, ValueTransform

_SHARED_GROUPS = [common.EMBEDDING, common.OUTPUT]
_QWEN2_LAYER = common.NORMS + common.ATTENTION
_SHARED_EXPERT = common.make_mlp_rules("mlp.shared_expert", "_shexp") + in_layers(
    TensorRule("ffn_gate_inp_shexp", "mlp.shared_expert_gate")
)

_EXPERT_SETTINGS = common.EXPERT_SETTINGS | {
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED_EXPERT_SETTINGS = _EXPERT_SETTINGS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_EXPERT_DEFAULTS = {"num_experts": lambda config: config["num_local_experts"], "norm_topk_prob": False}
# Older files lack the keys for these sizes.
_EXPERT_SIZE = {"moe_intermediate_size": lambda model: model.get_length("blk.0.ffn_down_exps.weight", 2)}
_SHARED_EXPERT_SIZE = {
    "shared_expert_intermediate_size": lambda model: model.get_length("blk.0.ffn_up_shexp.weight", 0)
}
_ALL_LAYERS_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}

_BASE = common.DECODER.derive("", "", constants=common.SILU, defaults={"num_key_value_heads": 32})
QWEN2 = _BASE.derive(
    "qwen2",
    "qwen2",
    tensors=TensorTable([*_SHARED_GROUPS, _QWEN2_LAYER + common.MLP]),
    constants={"head_dim": common.divide_hidden_size},
)
QWEN2_MOE = QWEN2.derive(
    "qwen2_moe",
    "qwen2moe",
    # llama.cpp cannot tie this architecture's output to its embedding.
    tensors=TensorTable([common.EMBEDDING + common.OUTPUT, _QWEN2_LAYER + common.EXPERTS + _SHARED_EXPERT]),
    settings=_SHARED_EXPERT_SETTINGS,
    inferred=_EXPERT_SIZE | _SHARED_EXPERT_SIZE | {"qkv_bias": lambda model: model.has_tensor(".attn_", ".bias")},
    constants=_ALL_LAYERS_SPARSE | {"norm_topk_prob": False},
    defaults=_EXPERT_DEFAULTS | {"num_key_value_heads": 16},
)
QWEN3 = _BASE.derive(
    "qwen3",
    "qwen3",
    tensors=TensorTable([*_SHARED_GROUPS, _QWEN2_LAYER + common.QK_NORMS + common.MLP]),
    constants={"attention_bias": False},
    defaults={"head_dim": 128},
)
QWEN3_MOE = _BASE.derive(
    "qwen3_moe",
    "qwen3moe",
    tensors=TensorTable([*_SHARED_GROUPS, _QWEN2_LAYER + common.QK_NORMS + common.EXPERTS]),
    settings=_EXPERT_SETTINGS,
    inferred=_EXPERT_SIZE,
    constants=_ALL_LAYERS_SPARSE | {"norm_topk_prob": True, "attention_bias": False},
    defaults=_EXPERT_DEFAULTS | {"num_key_value_heads": 4},
)


def _tile_value_heads(indices: Indices, config: Config) -> Indices:
    """transformers groups the value heads by key head. ggml broadcasts by tiling, so the key head varies fastest."""
    key_head_count = config["linear_num_key_heads"]
    heads = indices.reshape(key_head_count, config["linear_num_value_heads"] // key_head_count, -1)
    return heads.swapaxes(0, 1).reshape(-1)


def _tile_value_heads_after_keys(rows: Indices, config: Config) -> Indices:
    first_value_row = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return np.concatenate([rows[:first_value_row], _tile_value_heads(rows[first_value_row:], config)])


_MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def _rename_mtp_tensor(name: str, config: Config) -> str:
    """Name the multi-token prediction layers as if they followed the others."""
    if match := re.fullmatch(r"mtp\.layers\.(\d+)\.(.*)", name):
        return f"layers.{config['num_hidden_layers'] + int(match[1])}.{match[2]}"
    if (match := re.fullmatch(r"mtp\.(\w+)\.weight", name)) and match[1] in _MTP_NAMES:
        return f"layers.{config['num_hidden_layers']}.{_MTP_NAMES[match[1]]}.weight"
    return name


def _export_rope_sections(config: Config) -> list[int]:
    """llama.cpp requires four sections, where transformers has three: time, height and width."""
    return [*config["rope_parameters"].get("mrope_section", (11, 11, 10)), 0][:4]


def _infer_layer_types(model: GgufModel) -> list[str]:
    layers = range(common.count_layers(model))
    return ["linear_attention" if f"blk.{layer}.ssm_a" in model.tensors else "full_attention" for layer in layers]


_DECAY = ValueTransform(lambda a_log: -np.exp(a_log.astype(np.float64)).astype(np.float32), lambda a: np.log(-a))
_LINEAR_ATTENTION = in_layers(
    TensorRule("attn_qkv", "linear_attn.in_proj_qkv", _tile_value_heads_after_keys),
    TensorRule("attn_gate", "linear_attn.in_proj_z", _tile_value_heads),
    TensorRule("ssm_alpha", "linear_attn.in_proj_a", _tile_value_heads),
    TensorRule("ssm_beta", "linear_attn.in_proj_b", _tile_value_heads),
    TensorRule("ssm_a", "linear_attn.A_log", _tile_value_heads, values=_DECAY, is_exact=True),
    TensorRule("ssm_dt", "linear_attn.dt", _tile_value_heads),
    TensorRule("ssm_conv1d", "linear_attn.conv1d", _tile_value_heads_after_keys),
    TensorRule("ssm_norm", "linear_attn.norm"),
    TensorRule("ssm_out", "linear_attn.out_proj", columns=_tile_value_heads),
)


def _make_qwen35_table(feed_forward: common.Rules) -> TensorTable:
    groups = [
        *_SHARED_GROUPS,
        common.POST_ATTENTION_NORMS + feed_forward,
        common.ATTENTION + common.QK_NORMS,
        common.MTP,
    ]
    return TensorTable([*common.add_one_to_norms(groups), _LINEAR_ATTENTION], rename=_rename_mtp_tensor)


QWEN35 = QWEN3.derive(
    "qwen3_5_text",
    "qwen35",
    tensors=_make_qwen35_table(common.MLP),
    settings={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "ssm.inner_size": lambda config: config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": lambda config: (
            [type == "linear_attention" for type in config["layer_types"]] + [False] * config[MTP_LAYER_COUNT]
        ),
        # Older builds of llama.cpp read only the interval.
        "full_attention_interval": lambda config: (
            [*config["layer_types"], "full_attention"].index("full_attention") + 1
        ),
        "rope.dimension_count": count_rotary_dimensions,
        "rope.dimension_sections": _export_rope_sections,
    },
    inferred={
        "linear_value_head_dim": lambda model: model["ssm.inner_size"] // model["ssm.time_step_rank"],
        "layer_types": _infer_layer_types,
        "rope_parameters": lambda model: (
            common.infer_partial_rotary_factor(model) | {"mrope_section": model["rope.dimension_sections"][:3]}
        ),
    },
    constants={"linear_value_head_dim": lambda config: config["linear_key_head_dim"]},
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "layer_types": lambda config: common.make_layer_types(
            config, config.get("full_attention_interval", 4), "linear_attention"
        ),
    },
)
QWEN35_MOE = QWEN35.derive(
    "qwen3_5_moe_text",
    "qwen35moe",
    tensors=_make_qwen35_table(common.EXPERTS + _SHARED_EXPERT),
    settings=_SHARED_EXPERT_SETTINGS | {"feed_forward_length": lambda config: config.get("intermediate_size")},
    inferred=_EXPERT_SIZE | _SHARED_EXPERT_SIZE,
    defaults={"num_key_value_heads": 2},
)
