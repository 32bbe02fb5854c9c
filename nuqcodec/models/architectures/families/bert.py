"""BERT, as an embedding model."""

from nuqcodec.models.architectures.families import common
from nuqcodec.models.architectures.family import Family
from nuqcodec.models.architectures.tensor_mapping import TensorRule, TensorTable

_EMBEDDINGS = (
    TensorRule("token_embd", "embeddings.word_embeddings"),
    TensorRule("position_embd", "embeddings.position_embeddings"),
    TensorRule("token_types", "embeddings.token_type_embeddings"),
    TensorRule("token_embd_norm", "embeddings.LayerNorm"),
)
_LAYER = common.in_layers(
    TensorRule("attn_q", "attention.self.query"),
    TensorRule("attn_k", "attention.self.key"),
    TensorRule("attn_v", "attention.self.value"),
    TensorRule("attn_output", "attention.output.dense"),
    TensorRule("attn_output_norm", "attention.output.LayerNorm"),
    TensorRule("ffn_up", "intermediate.dense"),
    TensorRule("ffn_down", "output.dense"),
    TensorRule("layer_output_norm", "output.LayerNorm"),
    prefix="encoder.layer",
)

BERT = Family(
    "bert",
    "bert",
    # Embeddings use neither the pooler nor the heads of pre-training.
    TensorTable([_EMBEDDINGS, _LAYER], ignored=r"^(pooler|cls)\.|^embeddings\.(position|token_type)_ids$"),
    settings={
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.layer_norm_epsilon": "layer_norm_eps",
        "attention.causal": lambda config: False,
    },
    inferred={
        "vocab_size": common.DECODER.inferred["vocab_size"],
        "type_vocab_size": lambda model: model.tensors.info["token_types.weight"].size // model["embedding_length"],
    },
    constants={
        "hidden_act": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
        "position_embedding_type": "absolute",
        "is_decoder": False,
    },
    defaults={"layer_norm_eps": 1e-12},
    rope_types=(),
)
