"""GPT-2."""

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.family import Family
from nuqcodec.models.architectures.tensor_mapping import TensorRule, TensorTable

_EMBEDDINGS = (TensorRule("token_embd", "wte"), TensorRule("position_embd", "wpe"), TensorRule("output_norm", "ln_f"))
_LAYER = common.in_layers(
    TensorRule("attn_norm", "ln_1"),
    TensorRule("attn_qkv", "attn.c_attn", is_source_transposed=True),
    TensorRule("attn_output", "attn.c_proj", is_source_transposed=True),
    TensorRule("ffn_norm", "ln_2"),
    TensorRule("ffn_up", "mlp.c_fc", is_source_transposed=True),
    TensorRule("ffn_down", "mlp.c_proj", is_source_transposed=True),
    prefix="h",
)

GPT2 = Family(
    "gpt2",
    "gpt2",
    TensorTable([_EMBEDDINGS, common.OUTPUT, _LAYER], ignored=r"\.attn\.(masked_)?bias$"),  # stored attention masks
    settings={
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    },
    inferred={
        "vocab_size": common.DECODER.inferred["vocab_size"],
        "tie_word_embeddings": common.DECODER.inferred["tie_word_embeddings"],
        # llama.cpp's converter stores n_ctx and 4 * n_embd, which a config may contradict.
        "n_positions": lambda model: model.get_length("position_embd.weight", 0),
        "n_inner": lambda model: model.get_length("blk.0.ffn_up.weight", 0),
    },
    constants={
        "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu"),
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    defaults={
        "n_inner": lambda config: 4 * config["n_embd"],
        "num_hidden_layers": lambda config: config["n_layer"],
        "layer_norm_epsilon": 1e-5,
    },
    rope_types=(),
)
