"""The tensor rules and settings that several model families share."""

from collections.abc import Iterable

import numpy as np

from nuqcodec.models.architectures.family import MTP_LAYER_COUNT, Family
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.tensor_mapping import Config, Indices, TensorRule, TensorTable, ValueTransform

Rules = tuple[TensorRule, ...]

ADD_ONE = ValueTransform(lambda values: values + np.float32(1), lambda values: values - np.float32(1))
"""For norms that transformers multiplies by 1 + weight, and llama.cpp by the weight."""


def select_first_half(rows: Indices, config: Config) -> Indices:
    """Select the gate projection from one that is concatenated with the up projection."""
    return np.split(rows, 2)[0]


def select_second_half(rows: Indices, config: Config) -> Indices:
    """Select the up projection from one that is concatenated with the gate projection."""
    return np.split(rows, 2)[1]


def in_layers(*rules: TensorRule, prefix: str = "layers") -> Rules:
    """Return `rules`, whose names are relative to a layer, as one group for the layers `<prefix>.N`."""

    def add_prefix(source: str | tuple[str, ...]) -> tuple[str, ...] | str:
        if isinstance(source, str):
            return f"{prefix}.{{layer}}.{source}"
        return tuple(f"{prefix}.{{layer}}.{name}" for name in source)

    return tuple(rule._replace(name=f"blk.{{layer}}.{rule.name}", source=add_prefix(rule.source)) for rule in rules)


def add_one_to_norms(groups: Iterable[Rules]) -> list[Rules]:
    """Return `groups` with `ADD_ONE` in the rule of each norm."""
    return [
        tuple(rule._replace(values=ADD_ONE) if rule.name.endswith("norm") else rule for rule in group)
        for group in groups
    ]


def make_mlp_rules(module: str, suffix: str = "") -> Rules:
    """Return the rules of the gated MLP `module`, whose GGUF names end in `suffix`."""
    return in_layers(*(TensorRule(f"ffn_{name}{suffix}", f"{module}.{name}_proj") for name in ("gate", "up", "down")))


def make_expert_rules(module: str) -> Rules:
    """Return the rules of the experts `module`, for one tensor per expert and for transformers' stacked parameters."""
    return make_mlp_rules(f"{module}.{{expert}}", "_exps") + in_layers(
        TensorRule("ffn_gate_exps", f"{module}.gate_up_proj", select_first_half),
        TensorRule("ffn_up_exps", f"{module}.gate_up_proj", select_second_half),
        TensorRule("ffn_down_exps", f"{module}.down_proj"),
        TensorRule("ffn_gate_up_exps", f"{module}.gate_up_proj", is_load_only=True),
    )


EMBEDDING = (TensorRule("token_embd", "embed_tokens"), TensorRule("output_norm", "norm"))
OUTPUT = (TensorRule("output", "lm_head"),)
NORMS = in_layers(TensorRule("attn_norm", "input_layernorm"), TensorRule("ffn_norm", "post_attention_layernorm"))
POST_ATTENTION_NORMS = in_layers(
    TensorRule("attn_norm", "input_layernorm"), TensorRule("post_attention_norm", "post_attention_layernorm")
)
ATTENTION_OUTPUT = in_layers(TensorRule("attn_output", "self_attn.o_proj"))
ATTENTION = in_layers(*(TensorRule(f"attn_{name}", f"self_attn.{name}_proj") for name in "qkv")) + ATTENTION_OUTPUT
QK_NORMS = in_layers(*(TensorRule(f"attn_{name}_norm", f"self_attn.{name}_norm") for name in "qk"))
MLP = make_mlp_rules("mlp")
EXPERTS = in_layers(TensorRule("ffn_gate_inp", "mlp.gate")) + make_expert_rules("mlp.experts")
MTP = in_layers(
    *(TensorRule(f"nextn.{name}", name) for name in ("eh_proj", "enorm", "hnorm")),
    TensorRule("nextn.shared_head_norm", "shared_head.norm"),
)
"""The tensors that a multi-token prediction layer has besides those of an ordinary layer."""


def count_layers(model: GgufModel) -> int:
    """Return the number of layers, without those for multi-token prediction."""
    return int(model["block_count"] - model.get("nextn_predict_layers", 0))


def get_head_size(model: GgufModel) -> int:
    """Return the length of an attention head."""
    return int(model.get("attention.key_length") or model["embedding_length"] // model["attention.head_count"])


def divide_hidden_size(config: Config) -> int:
    """Return the head size for which the heads together are as wide as the hidden state."""
    return int(config["hidden_size"] // config["num_attention_heads"])


def infer_partial_rotary_factor(model: GgufModel) -> dict[str, float]:
    """Return the entry of `rope_parameters` for the fraction of each head that is rotated."""
    return {"partial_rotary_factor": model.get("rope.dimension_count", get_head_size(model)) / get_head_size(model)}


def make_layer_types(config: Config, period: int, other_type: str = "sliding_attention") -> list[str]:
    """Return `layer_types` in which the last of every `period` layers has full attention."""
    return [other_type if (layer + 1) % period else "full_attention" for layer in range(config["num_hidden_layers"])]


DECODER = Family(
    "",
    "",
    TensorTable([]),
    settings={
        "block_count": lambda config: config["num_hidden_layers"] + config[MTP_LAYER_COUNT],
        "nextn_predict_layers": lambda config: config[MTP_LAYER_COUNT] or None,
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": lambda config: config["head_dim"],
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    },
    inferred={
        "num_hidden_layers": count_layers,
        "num_key_value_heads": lambda model: model.get("attention.head_count_kv") or model["attention.head_count"],
        "head_dim": get_head_size,
        "vocab_size": lambda model: model.get_length("token_embd.weight", 0),
        "tie_word_embeddings": lambda model: "output.weight" not in model.tensors,
    },
    defaults={
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": lambda config: config["num_attention_heads"],
        "head_dim": divide_hidden_size,
    },
)
"""The base of the families whose configs follow Llama's."""
SILU = {"hidden_act": ("silu", "swish")}
EXPERT_SETTINGS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
