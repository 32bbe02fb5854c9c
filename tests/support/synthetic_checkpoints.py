"""Small random checkpoints of each model family that can be exported, in the layouts in which they are published.

Each config.json has only the keys in `CASES` and the special token IDs, so the others have their defaults. A name
that ends in `_v5` has the config and tensor names of transformers 5 in memory; the others follow published models.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from synthetic_tokenizers import STYLES, get_style, write_tokenizer

VOCABULARY_SIZE = 640


@dataclass(frozen=True)
class Case:
    architecture: str
    """llama.cpp's name for the architecture."""
    model_class: str
    config: dict
    layout: tuple[Callable[[dict], dict], ...] = ()
    """Functions that turn the model's state dict into the checkpoint's tensors, in order."""
    dtype: torch.dtype = torch.bfloat16
    pooling: str | None = None
    """The pooling mode of sentence-transformers, for an embedding model."""
    tokenizer: str | None = None
    """A key of `synthetic_tokenizers.STYLES`, if the architecture's default does not apply."""

    @property
    def tokenizer_style(self):
        return STYLES[self.tokenizer] if self.tokenizer else get_style(self.architecture)


def _rename_tensors(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def _split_experts(gate="gate_proj", up="up_proj", down="down_proj", prefix=""):
    """Return a function that stores each expert's matrices separately, in the modules whose names have `prefix`."""

    def split_experts(tensors):
        result = {}
        for name, tensor in tensors.items():
            module, _, parameter = name.rpartition(".")
            if not (module.startswith(prefix) and module.endswith(".experts")):
                result[name] = tensor
                continue
            projections = [gate, up] if parameter == "gate_up_proj" else [down]
            for projection, stack in zip(projections, tensor.chunk(len(projections), dim=1), strict=True):
                result |= {f"{module}.{index}.{projection}.weight": matrix for index, matrix in enumerate(stack)}
        return result

    return split_experts


def _copy_last_layer(tensors, get_prefix):
    """Return new tensors shaped like the last decoder layer's, and their prefix: `get_prefix(layer_count)`."""
    matches = [
        match for name in tensors if (match := re.fullmatch(r"model\.(?:\w+_model\.)?layers\.(\d+)\.(.+)", name))
    ]
    last_index = max(int(match[1]) for match in matches)
    prefix = get_prefix(last_index + 1)
    return {prefix + match[2]: tensors[match[0]].flip(-1) for match in matches if int(match[1]) == last_index}, prefix


def _add_mtp_layer(tensors):
    """Add the multi-token prediction layer of DeepSeek-V3 and GLM-4.5, which transformers does not load."""
    layer, prefix = _copy_last_layer(tensors, "model.layers.{}.".format)
    layer |= {f"{prefix}{name}.weight": torch.rand(_HIDDEN_SIZE) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer[f"{prefix}eh_proj.weight"] = torch.randn(_HIDDEN_SIZE, 2 * _HIDDEN_SIZE)
    layer[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    layer[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    return tensors | layer


def _add_qwen_mtp_module(tensors):
    layer, _ = _copy_last_layer(tensors, lambda _: "mtp.layers.0.")
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    layer |= {f"mtp.{name}.weight": torch.rand(_HIDDEN_SIZE) for name in norms}
    return tensors | layer | {"mtp.fc.weight": torch.randn(_HIDDEN_SIZE, 2 * _HIDDEN_SIZE)}


def _add_tensors(extra_tensors):
    return lambda tensors: tensors | extra_tensors


def _add_shared_kv_projections(tensors):
    """Add the unused key and value tensors that Gemma 4's checkpoints have in the layers that reuse a KV cache."""
    pattern = re.compile(r"(.*language_model\.layers\.)([01])(\.self_attn\.(?:k_proj|v_proj|k_norm)\.weight)")
    matches = filter(None, map(pattern.fullmatch, tensors))
    return tensors | {f"{match[1]}{int(match[2]) + 2}{match[3]}": tensors[match[0]].flip(-1) for match in matches}


def _store_experts_as_mxfp4(tensors):
    """Replace gpt-oss's experts, of shape (experts, inputs, outputs), by random MXFP4 codes and exponents."""
    result = dict(tensors)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, tensors):
        expert_count, input_count, output_count = result.pop(name).shape
        shape = (expert_count, output_count, input_count // 32)
        result[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        result[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8)
    return result


def _omit_keys(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def _to_version5(config):
    """Return `config` with its rotary settings under `rope_parameters`."""
    keys = ("rope_theta", "partial_rotary_factor")
    parameters = dict(config.get("rope_scaling") or {}) | {key: config[key] for key in keys if key in config}
    parameters.setdefault("rope_type", parameters.pop("type", "default"))
    return _omit_keys(config, "rope_scaling", *keys) | {"rope_parameters": parameters}


_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
_HIDDEN_SIZE = 256  # a multiple of the super-block size, so that K-quants apply
_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
# The norm's epsilon and the rotary base differ from every default by enough to change the logits.
_DECODER = _SIZES | {"num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 500.0, "rope_scaling": None}
_DECODER |= {"tie_word_embeddings": False}
_TIED = {"tie_word_embeddings": True}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_ALTERNATING_LAYERS = ["sliding_attention", "full_attention"]
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAVA_NAMES = (
    _rename_tensors(r"^model\.language_model", "language_model.model"),
    _rename_tensors(r"^lm_head", "language_model.lm_head"),
    _rename_tensors(r"^model\.", ""),
)

_LLAMA = _DECODER | {"head_dim": 32}
_LLAMA3_SCALING = _YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 = _LLAMA | _TIED | {"rope_scaling": _LLAMA3_SCALING}
_LLAMA2_BUFFERS = {f"model.layers.{index}.self_attn.rotary_emb.inv_freq": torch.ones(32) for index in range(2)}
_MISTRAL = _LLAMA | {"sliding_window": None}
_MINISTRAL_SCALING = _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL_SCALING |= {"original_max_position_embeddings": 16, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_MINISTRAL3 = _to_version5(_MISTRAL | {"rope_scaling": _MINISTRAL_SCALING})
_PIXTRAL = {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
_MIXTRAL = _DECODER | _LOCAL_EXPERTS | {"sliding_window": None}
_MIXTRAL_NAMES = (_split_experts("w1", "w3", "w2"), _rename_tensors(r"\.mlp\.", ".block_sparse_moe."))

_QWEN2 = _DECODER | {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 1}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_QWEN2_MOE = _QWEN2 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 96, "norm_topk_prob": False}
_QWEN3 = _QWEN2 | {"head_dim": 32, "sliding_window": None}
_QWEN3_MOE = _QWEN3 | _QWEN_EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_QWEN35 = _omit_keys(_DECODER, "rope_theta", "rope_scaling") | {
    "num_hidden_layers": 4,
    "head_dim": 128,
    "full_attention_interval": 4,
    "layer_types": 3 * ["linear_attention"] + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [6, 5, 5],
    },
}
_QWEN35_MOE = _omit_keys(_QWEN35, "intermediate_size") | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}
_QWEN35_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
_QWEN35_VISION |= {"out_hidden_size": _HIDDEN_SIZE, "num_position_embeddings": 4}

_GEMMA = _omit_keys(_LLAMA, "tie_word_embeddings") | {"sliding_window": 8, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}
_GEMMA2 |= {"rope_theta": 10000.0}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "intermediate_size": 256}
_GEMMA3_TEXT = _GEMMA3 | {"rope_local_base_freq": 100.0, "sliding_window_pattern": 6}
# llama.cpp identifies the 27B models by their layer count, and scales their queries by hidden_size / heads.
_GEMMA_27B = {"hidden_size": 64, "intermediate_size": 32, "query_pre_attn_scalar": 16}
_GEMMA3_V5 = _omit_keys(_GEMMA3, "rope_theta", "rope_scaling") | {
    "layer_types": 5 * ["sliding_attention"] + ["full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_GEMMA3_SPARSE = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6}
_GEMMA3_SPARSE |= {"sliding_window": 8, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_SIGLIP = {"vision_config": _VISION | {"image_size": 28, "patch_size": 14, "vision_use_head": False}}
_SIGLIP |= {"mm_tokens_per_image": 4}
_GEMMA4 = _omit_keys(_GEMMA, "rope_theta", "rope_scaling") | {
    "global_head_dim": 64,
    "layer_types": _ALTERNATING_LAYERS,
    "final_logit_softcapping": 2.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
    "num_kv_shared_layers": 0,
    "moe_intermediate_size": None,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_GEMMA4_PER_LAYER = _GEMMA4 | {"num_hidden_layers": 4, "layer_types": 2 * _ALTERNATING_LAYERS, "intermediate_size": 256}
_GEMMA4_PER_LAYER |= {"hidden_size_per_layer_input": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_K_EQ_V = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = _GEMMA4_K_EQ_V | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA4_MOE |= {"moe_intermediate_size": 96}
_GEMMA4_V5 = _omit_keys(_GEMMA4_K_EQ_V, "global_head_dim", "num_global_key_value_heads")
_GEMMA4_V5 |= {"per_layer_config": {"1": {"head_dim": 64, "num_key_value_heads": 1}}}
_GEMMA4_V5 |= {"final_logit_softcapping": None}
_GEMMA4_UNIFIED = _omit_keys(_GEMMA4_K_EQ_V, "hidden_size_per_layer_input", "vocab_size_per_layer_input")
_UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 4, "output_proj_dims": 32}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 4}

_GPT_OSS = _LLAMA | _LOCAL_EXPERTS | {"intermediate_size": 96, "sliding_window": 8, "layer_types": _ALTERNATING_LAYERS}
# llama.cpp always truncates the ends of YaRN's ramp to whole dimensions. Here that moves one from 5.98 to 6.
_GPT_OSS |= {"swiglu_limit": 7.0, "rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}}
_MXFP4_FLOAT_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _MXFP4_FLOAT_MODULES}}

_GRANITE = _DECODER | _TIED | {"embedding_multiplier": 12.0, "logits_scaling": 6.0}
_GRANITE |= {"residual_multiplier": 0.22, "attention_multiplier": 0.2}
_GRANITE_MOE_NAMES = (
    _rename_tensors(r"experts\.gate_up_proj", "input_linear.weight"),
    _rename_tensors(r"experts\.down_proj", "output_linear.weight"),
    _rename_tensors(r"router\.weight", "router.layer.weight"),
)

_PHI3 = _DECODER | {"original_max_position_embeddings": 256, "sliding_window": 256}


def _make_longrope_config(factor_count):
    short_factors = [1 + index / 8 for index in range(factor_count)]
    scaling = {"type": "longrope", "short_factor": short_factors, "long_factor": [x * x for x in short_factors]}
    return _PHI3 | {"max_position_embeddings": 2048, "sliding_window": 2048, "rope_scaling": scaling}


_ROUTED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 96}
_ROUTED_EXPERTS |= {"first_k_dense_replace": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_ROUTED_EXPERTS |= {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1}
_DEEPSEEK = _DECODER | _ROUTED_EXPERTS | {"num_key_value_heads": 4, "n_group": 4, "topk_group": 2, "rms_norm_eps": 1e-6}
_DEEPSEEK |= {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48}
_DEEPSEEK |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_DEEPSEEK_SCALING = _omit_keys(_YARN, "rope_type") | {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
_DEEPSEEK_YARN = _DEEPSEEK | {"rope_scaling": _DEEPSEEK_SCALING | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_DEEPSEEK_LITE = _DEEPSEEK | {"rope_scaling": _DEEPSEEK_SCALING | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_GLM = _LLAMA | _ROUTED_EXPERTS | {"partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True}

_GPT2 = {"vocab_size": VOCABULARY_SIZE, "n_embd": _HIDDEN_SIZE, "n_layer": 2, "n_head": 4, "n_positions": 256}
_GPT2 |= {"n_ctx": 256, "layer_norm_epsilon": 1e-3}
_GPT2_MASKS = {f"h.{index}.attn.bias": torch.ones(1, 1, 256, 256).tril() for index in range(2)}
_BERT = _SIZES | {"layer_norm_eps": 1e-3, "type_vocab_size": 2, "hidden_act": "gelu"}
_BERT_POSITIONS = {"embeddings.position_ids": torch.arange(256)[None]}
_BERT_LEGACY_NAMES = (
    _rename_tensors(r"LayerNorm\.weight", "LayerNorm.gamma"),
    _rename_tensors(r"LayerNorm\.bias", "LayerNorm.beta"),
)

CASES = {
    "llama": Case("llama", "LlamaForCausalLM", _LLAMA),
    "llama2": Case(
        "llama",
        "LlamaForCausalLM",
        _omit_keys(_DECODER, "rope_theta", "num_key_value_heads"),
        (_add_tensors(_LLAMA2_BUFFERS),),
        torch.float16,
        tokenizer="llama2",
    ),
    "llama3": Case("llama", "LlamaForCausalLM", _LLAMA3),
    "llama3_v5": Case("llama", "LlamaForCausalLM", _to_version5(_LLAMA3)),
    "llama_linear": Case("llama", "LlamaForCausalLM", _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama_yarn": Case("llama", "LlamaForCausalLM", _LLAMA | {"rope_scaling": _YARN}),
    "llama_biases": Case("llama", "LlamaForCausalLM", _DECODER | {"attention_bias": True, "mlp_bias": True}),
    "mistral": Case("llama", "MistralForCausalLM", _MISTRAL, tokenizer="llama2"),
    "mistral3": Case(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        _PIXTRAL | {"text_config": _MISTRAL | {"model_type": "mistral"}, "tie_word_embeddings": False},
        _LLAVA_NAMES,
        tokenizer="tekken",
    ),
    "ministral3": Case(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        _PIXTRAL | {"text_config": _MINISTRAL3 | _TIED | {"model_type": "ministral3"}},
        _LLAVA_NAMES,
        tokenizer="tekken",
    ),
    "ministral3_text": Case("mistral3", "Ministral3ForCausalLM", _MINISTRAL3, tokenizer="tekken"),
    "mixtral": Case("llama", "MixtralForCausalLM", _MIXTRAL, _MIXTRAL_NAMES, tokenizer="llama2"),
    "mixtral_v5": Case("llama", "MixtralForCausalLM", _to_version5(_MIXTRAL), tokenizer="llama2"),
    "qwen2": Case("qwen2", "Qwen2ForCausalLM", _QWEN2 | _TIED),
    "qwen2_moe": Case("qwen2moe", "Qwen2MoeForCausalLM", _QWEN2_MOE, (_split_experts(),)),
    "qwen3": Case("qwen3", "Qwen3ForCausalLM", _QWEN3),
    "qwen3_yarn": Case("qwen3", "Qwen3ForCausalLM", _QWEN3 | _TIED | {"rope_scaling": _YARN}),
    "qwen3_embedding": Case(
        "qwen3", "Qwen3ForCausalLM", _QWEN3 | _TIED, (_rename_tensors(r"^model\.", ""),), pooling="lasttoken"
    ),
    "qwen3_moe": Case("qwen3moe", "Qwen3MoeForCausalLM", _QWEN3_MOE, (_split_experts(),)),
    "qwen3_moe_v5": Case(
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        _to_version5(_omit_keys(_QWEN3_MOE, "num_experts")) | {"num_local_experts": 4},
    ),
    "qwen35": Case(
        "qwen35",
        "Qwen3_5ForConditionalGeneration",
        _TIED | {"text_config": _QWEN35 | _TIED | {"model_type": "qwen3_5_text"}, "vision_config": _QWEN35_VISION},
        (_add_qwen_mtp_module,),
    ),
    # Fine-tuning drops the MTP module, and keeps its key in the config.
    "qwen35_text": Case("qwen35", "Qwen3_5ForCausalLM", _QWEN35),
    "qwen35_moe": Case(
        "qwen35moe",
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _QWEN35_MOE | {"model_type": "qwen3_5_moe_text"}, "vision_config": _QWEN35_VISION},
        (_add_qwen_mtp_module, _split_experts(prefix="mtp.")),
    ),
    "qwen35_moe_text": Case(
        "qwen35moe",
        "Qwen3_5MoeForCausalLM",
        _QWEN35_MOE,
        (_split_experts(), _rename_tensors(r"^model\.", "model.language_model.")),
    ),
    "gemma2": Case("gemma2", "Gemma2ForCausalLM", _GEMMA2),
    "gemma2_27b": Case("gemma2", "Gemma2ForCausalLM", _GEMMA2 | _GEMMA_27B | {"num_hidden_layers": 46}),
    "gemma3_27b": Case("gemma3", "Gemma3ForCausalLM", _GEMMA3_TEXT | _GEMMA_27B | {"num_hidden_layers": 62}),
    "gemma3_text": Case("gemma3", "Gemma3ForCausalLM", _GEMMA3_TEXT),
    "gemma3": Case(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        _SIGLIP | {"text_config": _GEMMA3_SPARSE | {"model_type": "gemma3_text"}},
        _LLAVA_NAMES,
    ),
    "gemma3_v5": Case(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        _SIGLIP | {"text_config": _GEMMA3_V5 | {"model_type": "gemma3_text"}},
    ),
    "gemma4_per_layer": Case(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        {"text_config": _GEMMA4_PER_LAYER | {"model_type": "gemma4_text"}, "vision_config": _GEMMA4_VISION},
        (_add_shared_kv_projections,),
    ),
    "gemma4_moe": Case(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        {"text_config": _GEMMA4_MOE | {"model_type": "gemma4_text"}, "vision_config": _GEMMA4_VISION},
    ),
    "gemma4_unified": Case(
        "gemma4",
        "Gemma4UnifiedForConditionalGeneration",
        {"text_config": _GEMMA4_UNIFIED | {"model_type": "gemma4_unified_text"}, "vision_config": _UNIFIED_VISION},
    ),
    "gemma4_text_v5": Case("gemma4", "Gemma4ForCausalLM", _GEMMA4_V5),
    "gpt_oss": Case("gpt-oss", "GptOssForCausalLM", _GPT_OSS),
    "gpt_oss_mxfp4": Case("gpt-oss", "GptOssForCausalLM", _GPT_OSS | _MXFP4, (_store_experts_as_mxfp4,)),
    "granite": Case("granite", "GraniteForCausalLM", _GRANITE),
    "granite_moe": Case("granitemoe", "GraniteMoeForCausalLM", _GRANITE | _LOCAL_EXPERTS, _GRANITE_MOE_NAMES),
    "granite_moe_v5": Case("granitemoe", "GraniteMoeForCausalLM", _to_version5(_GRANITE | _LOCAL_EXPERTS)),
    "phi3": Case("phi3", "Phi3ForCausalLM", _PHI3),
    "phi3_longrope": Case("phi3", "Phi3ForCausalLM", _make_longrope_config(32)),
    "phi3_partial_rotary": Case(
        "phi3",
        "Phi3ForCausalLM",
        _make_longrope_config(24) | _TIED | {"partial_rotary_factor": 0.75},
        tokenizer="cl100k",
    ),
    "deepseek_v3": Case("deepseek2", "DeepseekV3ForCausalLM", _DEEPSEEK_YARN, (_add_mtp_layer, _split_experts())),
    "deepseek_v3_no_q_lora": Case(
        "deepseek2",
        "DeepseekV3ForCausalLM",
        _DEEPSEEK_LITE | {"q_lora_rank": None, "num_nextn_predict_layers": 0, "n_shared_experts": 2},
        (_split_experts(),),
    ),
    "deepseek_v3_v5": Case(
        "deepseek2", "DeepseekV3ForCausalLM", _to_version5(_omit_keys(_DEEPSEEK_YARN, "scoring_func", "topk_method"))
    ),
    "glm4_moe": Case("glm4moe", "Glm4MoeForCausalLM", _GLM, (_add_mtp_layer, _split_experts())),
    "glm4_moe_air": Case(
        "glm4moe", "Glm4MoeForCausalLM", _GLM | {"use_qk_norm": False}, (_add_mtp_layer, _split_experts())
    ),
    "glm4_moe_v5": Case("glm4moe", "Glm4MoeForCausalLM", _to_version5(_GLM)),
    "gpt2": Case(
        "gpt2",
        "GPT2LMHeadModel",
        _GPT2,
        (_rename_tensors(r"^transformer\.", ""), _add_tensors(_GPT2_MASKS)),
        torch.float32,
    ),
    "gpt2_prefixed": Case("gpt2", "GPT2LMHeadModel", _GPT2, dtype=torch.float32),
    "bert": Case("bert", "BertModel", _BERT, (_add_tensors(_BERT_POSITIONS),), torch.float32, "mean_tokens"),
    "bert_prefixed": Case("bert", "BertForMaskedLM", _BERT, _BERT_LEGACY_NAMES, torch.float32, "cls_token"),
}


def _make_random_state(model):
    """Return a state dict without the tied copies, in which every vector and matrix affects the outputs."""
    state = {}
    for name, tensor in model.state_dict().items():
        if name in model.all_tied_weights_keys:
            continue
        noise = torch.randn(tensor.shape)
        if tensor.ndim > 1 and not name.endswith("bias"):
            state[name] = noise / tensor.shape[-1] ** 0.5
        elif model.config.model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
            state[name] = 0.4 + 0.1 * noise  # Gemma 4 does not scale its attention scores
        else:
            state[name] = tensor + 0.25 * noise  # around the initial value, which is 0 or 1 for a norm
    return state


def _write_pooling(directory, mode):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (path, name) in enumerate(modules)
    ]
    (directory / "modules.json").write_text(json.dumps(entries))
    modes = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "lasttoken")
    config = {"word_embedding_dimension": _HIDDEN_SIZE} | {f"pooling_mode_{name}": name == mode for name in modes}
    (directory / "1_Pooling").mkdir(exist_ok=True)
    (directory / "1_Pooling/config.json").write_text(json.dumps(config))


def make_config(case):
    """Return the contents of config.json for a `Case`, without the special token IDs."""
    model_type = getattr(hf, case.model_class).config_class.model_type
    return {"architectures": [case.model_class], "model_type": model_type} | case.config


def write_synthetic_checkpoint(directory, case):
    """Write a checkpoint with its tokenizer, and return the float32 model that transformers loads from it.

    Args:
        directory: The model directory, which is created if necessary.
        case: A `Case`, or its name in `CASES`.
    """
    directory, case = Path(directory), CASES.get(case) if isinstance(case, str) else case
    directory.mkdir(parents=True, exist_ok=True)
    model_class = getattr(hf, case.model_class)
    config = make_config(case)
    token_ids = write_tokenizer(directory, case.architecture, VOCABULARY_SIZE, case.tokenizer_style)
    config |= {"text_config": config["text_config"] | token_ids} if "text_config" in config else token_ids
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tensors = _make_random_state(model_class(hf.AutoConfig.from_pretrained(directory)))
        for convert_layout in case.layout:
            tensors = convert_layout(tensors)
    for name, tensor in tensors.items():
        dtype = case.dtype if tensor.is_floating_point() else tensor.dtype
        tensors[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    if case.pooling:
        _write_pooling(directory, case.pooling)
    else:
        (directory / "generation_config.json").write_text(json.dumps(_SAMPLING | token_ids))
    # The other attention implementations ignore Gemma 2's soft cap.
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if "quantization_config" in config:
        options["quantization_config"] = hf.Mxfp4Config(dequantize=True)
    model, loading_info = model_class.from_pretrained(directory, **options)
    assert not loading_info["missing_keys"]
    return model.float()
