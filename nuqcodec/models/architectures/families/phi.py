"""Phi-3, whose architecture Phi-3.5 and Phi-4 share."""

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.rope import count_rotary_dimensions
from nuqcodec.models.architectures.tensor_mapping import TensorRule, TensorTable

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FUSED_PROJECTIONS = common.in_layers(
    TensorRule("attn_qkv", "self_attn.qkv_proj"),
    TensorRule("ffn_up", "mlp.gate_up_proj"),
    TensorRule("ffn_down", "mlp.down_proj"),
)

PHI3 = common.DECODER.derive(
    "phi3",
    "phi3",
    tensors=TensorTable([common.EMBEDDING, common.OUTPUT, common.NORMS + common.ATTENTION_OUTPUT + _FUSED_PROJECTIONS]),
    settings={
        "rope.dimension_count": count_rotary_dimensions,
        "rope.scaling.original_context_length": _ORIGINAL_LENGTH,
        "attention.sliding_window": lambda config: config.get("sliding_window") or 0,
    },
    inferred={
        "rope_parameters": common.infer_partial_rotary_factor,
        _ORIGINAL_LENGTH: lambda model: model.get("rope.scaling.original_context_length", model["context_length"]),
    },
    constants=common.SILU | {"head_dim": common.divide_hidden_size},
    defaults={
        "rms_norm_eps": 1e-5,
        _ORIGINAL_LENGTH: lambda config: (config.get("rope_parameters") or {}).get(_ORIGINAL_LENGTH, 4096),
    },
    rope_types=("default", "longrope"),
)
