"""Exports a Gemma 2 or Gemma 3 checkpoint as the .sbs model that gemma.cpp runs."""

import math
from collections.abc import Mapping
from typing import Any

from nuqcodec.files import Metadata, TensorFile
from nuqcodec.files.containers import SBS
from nuqcodec.files.gemma_config import CONFIG_KEY, TOKENIZER_KEY, GemmaConfig, PromptWrapping, QueryScale
from nuqcodec.models.architectures.families import find_checkpoint_family
from nuqcodec.models.architectures.families.common import make_layer_types
from nuqcodec.models.architectures.families.gemma import GEMMA2, GEMMA3
from nuqcodec.models.architectures.gemma_cpp_tokenizer import GemmaCppTokenizer, read_gemma_cpp_tokenizer
from nuqcodec.models.architectures.mapped_tensors import create_mapped_view
from nuqcodec.models.architectures.model_export import ModelExport, explain_export_errors, get_text_config
from nuqcodec.models.architectures.tensor_mapping import Config, Indices, Shape, TensorRule, TensorTable
from nuqcodec.models.pipeline.model_source import ModelSource

_PROGRAM = "gemma.cpp"


def _interleave_heads(rows: Indices, config: Config) -> Indices:
    """Reorder all keys and then all values, so that each head's values follow its keys."""
    return rows.reshape(2, config["num_key_value_heads"], -1).swapaxes(0, 1).reshape(-1)


def _make_layer_rule(name: str, *modules: str) -> TensorRule:
    sources = tuple(f"layers.{{layer}}.{module}.weight" for module in modules)
    return TensorRule(f"{name}_{{layer}}", sources if sources[1:] else sources[0], is_exact=True)


# The matrices are stored as gemma.cpp multiplies by them. It also reads fused ones, but its main branch cannot split
# those in NUQ. Like transformers, it adds 1 to the weights of a norm.
_EMBEDDING = (
    TensorRule("c_embedding", "embed_tokens.weight", is_exact=True),
    TensorRule("c_final_norm", "norm.weight", is_exact=True),
)
_LAYER = (
    _make_layer_rule("pre_att_ns", "input_layernorm"),
    _make_layer_rule("qkv1_w", "self_attn.q_proj"),
    _make_layer_rule("qkv2_w", "self_attn.k_proj", "self_attn.v_proj")._replace(rows=_interleave_heads),
    _make_layer_rule("att_w", "self_attn.o_proj"),
    _make_layer_rule("post_att_ns", "post_attention_layernorm"),
    _make_layer_rule("pre_ff_ns", "pre_feedforward_layernorm"),
    _make_layer_rule("gating1_w", "mlp.gate_proj"),
    _make_layer_rule("gating2_w", "mlp.up_proj"),
    _make_layer_rule("linear_w", "mlp.down_proj"),
    _make_layer_rule("post_ff_ns", "post_feedforward_layernorm"),
)
_QK_NORMS = (_make_layer_rule("query_norm", "self_attn.q_norm"), _make_layer_rule("key_norm", "self_attn.k_norm"))
_IGNORED = r"\.inv_freq$|^lm_head\."
_GEMMA2_TABLE = TensorTable([_EMBEDDING, _LAYER], _IGNORED)
_GEMMA3_TABLE = TensorTable([_EMBEDDING, _LAYER + _QK_NORMS], _IGNORED)

_CONSTANTS = {
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "use_bidirectional_attention": False,
    "tie_word_embeddings": True,
    "rope_local_base_freq": 1e4,
}
"""The settings that gemma.cpp does not store, with the values that it assumes."""
_GEMMA2_CONSTANTS = _CONSTANTS | {"rope_theta": 1e4}
_GEMMA3_CONSTANTS = _CONSTANTS | {"rope_theta": 1e6, "attn_logit_softcapping": None}

_MAX_MATMUL_INPUTS = 36 * 1024
_SIZE_LIMITS = {
    "num_hidden_layers": (1, 999),
    "hidden_size": (4, _MAX_MATMUL_INPUTS),
    "intermediate_size": (4, _MAX_MATMUL_INPUTS),
    "vocab_size": (4, 2**20 - 4),
    "num_attention_heads": (1, _MAX_MATMUL_INPUTS),
    "num_key_value_heads": (1, _MAX_MATMUL_INPUTS),
    "head_dim": (32, 1024),
    "max_position_embeddings": (1, 2**31),
    "sliding_window": (1, 2**31),
}
"""The divisor and the maximum of each size. A matmul writes four outputs at once, and attention reads two vectors."""

# gemma.cpp identifies the published sizes by their layer counts, and warns if the model ID differs. Gemma 3 270M is
# labelled as 1B, because with its own ID the main branch applies the sliding layers' RoPE base to all layers.
_GEMMA2_2B_ID, _GEMMA2_IDS = 7, {42: 3, 46: 4}
_GEMMA3_1B_ID, _GEMMA3_IDS = 15, {34: 14, 48: 16, 62: 17}


def is_gemma_checkpoint(config: Mapping[str, Any]) -> bool:
    """Return whether the contents of a config.json describe Gemma 2 or Gemma 3, or a multimodal model that has one."""
    return find_checkpoint_family(config) in (GEMMA2, GEMMA3)


def _check_sizes(config: Config) -> None:
    for name, (divisor, maximum) in _SIZE_LIMITS.items():
        if not (isinstance(size := config[name], int) and 0 < size <= maximum and size % divisor == 0):
            kind = "integer" if divisor == 1 else f"multiple of {divisor}"
            raise ValueError(f"{name} must be a positive {kind} of at most {maximum:,}, got {size!r}")
    head_count, kv_head_count = config["num_attention_heads"], config["num_key_value_heads"]
    if head_count % kv_head_count:
        raise ValueError(f"num_attention_heads ({head_count}) must be a multiple of num_key_value_heads")


def _check_constants(config: Config, constants: Config) -> None:
    for name, expected in constants.items():
        if config.get(name) not in (None, expected):
            raise ValueError(f"{name} is {config[name]!r}, but {_PROGRAM} would use {expected!r}")


def _check_rope_is_unscaled(rope: Config) -> None:
    if rope["rope_type"] != "default" and (rope["rope_type"], rope.get("factor")) != ("linear", 1):
        raise ValueError(
            f"the model has {rope['rope_type']} RoPE scaling, which {_PROGRAM} does not implement; write a .gguf file "
            "for llama.cpp, or accept different logits by removing the scaling from a local copy of config.json"
        )


def _select_query_scale(config: Config) -> QueryScale:
    scalar, size_per_head = config["query_pre_attn_scalar"], config["hidden_size"] // config["num_attention_heads"]
    if scalar not in (config["head_dim"], size_per_head):
        raise ValueError(
            f"query_pre_attn_scalar is {scalar!r}, but {_PROGRAM} supports only head_dim ({config['head_dim']}) "
            f"and hidden_size / num_attention_heads ({size_per_head})"
        )
    return QueryScale.HEAD_SIZE if scalar == config["head_dim"] else QueryScale.HIDDEN_SIZE_PER_HEAD


def _get_soft_cap(config: Config, name: str) -> float:
    if not 0 <= (cap := float(config.get(name) or 0)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {cap}")
    return cap


def _make_gemma_config(config: Config, is_gemma3: bool, tokenizer: GemmaCppTokenizer) -> GemmaConfig:
    layer_count, window_size = config["num_hidden_layers"], config["sliding_window"]
    # A window as long as the context would denote full attention, which in Gemma 3 has another RoPE base.
    context_length = max(config["max_position_embeddings"], window_size + 1)
    window_sizes = {"sliding_attention": window_size, "full_attention": context_length}
    layer_types = config.get("layer_types") or make_layer_types(config, 2)
    if len(layer_types) != layer_count or not set(layer_types) <= window_sizes.keys():
        raise ValueError(f"layer_types must have {layer_count} entries, each {' or '.join(window_sizes)}")
    model_ids, default_id = (_GEMMA3_IDS, _GEMMA3_1B_ID) if is_gemma3 else (_GEMMA2_IDS, _GEMMA2_2B_ID)
    chat_wrapping = PromptWrapping.MULTIMODAL_CHAT if is_gemma3 else PromptWrapping.CHAT
    return GemmaConfig(
        is_gemma3=is_gemma3,
        model_id=model_ids.get(layer_count, default_id),
        wrapping=chat_wrapping if tokenizer.has_chat_turns else PromptWrapping.NONE,
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        vocabulary_size=config["vocab_size"],
        head_count=config["num_attention_heads"],
        kv_head_count=config["num_key_value_heads"],
        head_size=config["head_dim"],
        query_scale=_select_query_scale(config),
        attention_cap=_get_soft_cap(config, "attn_logit_softcapping"),
        logit_cap=_get_soft_cap(config, "final_logit_softcapping"),
        context_length=context_length,
        window_sizes=[window_sizes[layer_type] for layer_type in layer_types],
        eos_ids=tokenizer.eos_ids,
    )


def _compute_shapes(config: GemmaConfig) -> dict[str, Shape]:
    """Compute the shape of each tensor that gemma.cpp requires, by name."""
    hidden_size, head_size, intermediate_size = config.hidden_size, config.head_size, config.intermediate_size
    layer_shapes: dict[str, Shape] = {
        **dict.fromkeys(("pre_att_ns", "post_att_ns", "pre_ff_ns", "post_ff_ns"), (hidden_size,)),
        **dict.fromkeys(("query_norm", "key_norm") if config.is_gemma3 else (), (head_size,)),
        **dict.fromkeys(("gating1_w", "gating2_w"), (intermediate_size, hidden_size)),
        "linear_w": (hidden_size, intermediate_size),
        "qkv1_w": (config.head_count * head_size, hidden_size),
        "qkv2_w": (2 * config.kv_head_count * head_size, hidden_size),
        "att_w": (hidden_size, config.head_count * head_size),
    }
    return {"c_embedding": (config.vocabulary_size, hidden_size), "c_final_norm": (hidden_size,)} | {
        f"{name}_{layer}": shape for layer in range(len(config.window_sizes)) for name, shape in layer_shapes.items()
    }


class GemmaCppExport(ModelExport):
    """The export of a checkpoint for gemma.cpp. The constructor reads the config and the tokenizer, but no weights.

    Args:
        source: A checkpoint for whose config `is_gemma_checkpoint` is true.

    Raises:
        ValueError: gemma.cpp cannot compute the model as its config describes it, or the tokenizer is missing or is
            not Gemma's.
        OSError: A file cannot be downloaded or read.
    """

    def __init__(self, source: ModelSource) -> None:
        with explain_export_errors(source, _PROGRAM):
            is_gemma3 = find_checkpoint_family(source.config) is GEMMA3
            config = (GEMMA3 if is_gemma3 else GEMMA2).complete_config(get_text_config(source.config))
            super().__init__(source, _GEMMA3_TABLE if is_gemma3 else _GEMMA2_TABLE, config)
            _check_sizes(config)
            _check_rope_is_unscaled(config["rope_parameters"])
            for settings in (source.config, config | config["rope_parameters"]):
                _check_constants(settings, _GEMMA3_CONSTANTS if is_gemma3 else _GEMMA2_CONSTANTS)
            self._tokenizer = read_gemma_cpp_tokenizer(source, config["vocab_size"])
            self._gemma_config = _make_gemma_config(config, is_gemma3, self._tokenizer)
        self.notes += self._tokenizer.notes
        if is_gemma3 and not self._tokenizer.has_chat_turns:
            self.notes.append("gemma.cpp's dev branch wraps every Gemma 3 prompt in chat turns; use its main branch")

    def export_tensors(self, weights: TensorFile) -> TensorFile:
        with explain_export_errors(self.source, _PROGRAM):
            mappings = self.map_weights(weights, self.config["num_hidden_layers"])
            for name, expected in _compute_shapes(self._gemma_config).items():
                if name not in mappings:
                    raise ValueError(f"there is no tensor for {name}")
                if (shape := mappings[name].shape) != expected:
                    raise ValueError(f"the tensor for {name} has shape {shape}, but the config implies {expected}")
            metadata = Metadata({CONFIG_KEY: self._gemma_config.serialize(), TOKENIZER_KEY: self._tokenizer.model})
            return create_mapped_view(weights, mappings, SBS, metadata)
