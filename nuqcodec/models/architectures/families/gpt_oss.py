"""gpt-oss."""

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.tensor_mapping import TensorRule, TensorTable

# The experts are held as (inputs, outputs), with the gate and up projections interleaved.
_LAYER = common.POST_ATTENTION_NORMS + common.ATTENTION + common.in_layers(
    TensorRule("attn_sinks", "self_attn.sinks"),
    TensorRule("ffn_gate_inp", "mlp.router"),
    TensorRule("ffn_gate_exps", "mlp.experts.gate_up_proj", lambda rows, config: rows[0::2], is_source_transposed=True),
    TensorRule("ffn_up_exps", "mlp.experts.gate_up_proj", lambda rows, config: rows[1::2], is_source_transposed=True),
    TensorRule("ffn_down_exps", "mlp.experts.down_proj", is_source_transposed=True),
)  # fmt: skip
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}

GPT_OSS = common.DECODER.derive(
    "gpt_oss",
    "gpt-oss",
    tensors=TensorTable([common.EMBEDDING + common.OUTPUT, _LAYER]),
    settings=common.EXPERT_SETTINGS
    | {
        "expert_feed_forward_length": "intermediate_size",
        "attention.sliding_window": "sliding_window",
    },
    inferred={"rope_parameters": lambda model: {"truncate": False} if model.get("rope.scaling.type") == "yarn" else {}},
    constants={
        "layer_types": lambda config: common.make_layer_types(config, 2),
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
        "attention_bias": True,
    },
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": lambda config: _YARN,
    },
    has_sliding_window=True,
)
