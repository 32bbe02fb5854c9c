"""Classifies each tensor of a model by role and layer, from its name and shape."""

import enum
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from nuqcodec.files import TensorInfo


class TensorRole(enum.StrEnum):
    """A tensor's function in its model. The values are llama.cpp's tensor names, except for the last two."""

    EMBEDDING = "token_embd"
    OUTPUT = "output"
    QUERY = "attn_q"
    KEY = "attn_k"
    VALUE = "attn_v"
    QUERY_KEY_VALUE = "attn_qkv"
    KEY_VALUE = "attn_kv_b"
    ATTENTION_OUTPUT = "attn_output"
    GATE = "ffn_gate"
    UP = "ffn_up"
    DOWN = "ffn_down"
    OTHER = "other"
    COPIED = "copied"
    """Not quantized, because it is small, sensitive to error, or not a matrix of weights."""


class TensorClassification(NamedTuple):
    """The role and position of one tensor in its model.

    Attributes:
        role: The tensor's function.
        layer: Its layer index, or None if it is outside the layers.
        layer_prefix: The part of a Hugging Face name before the layer index. It distinguishes a model's sequences of
            layers, such as an encoder and a decoder.
        gguf_name: The tensor's name in llama.cpp; empty if that is unknown.
        expert_index: If the tensor is a single expert, its index in the batched tensor `gguf_name`.
    """

    role: TensorRole
    layer: int | None = None
    layer_prefix: str = ""
    gguf_name: str = ""
    expert_index: int | None = None


# Patterns for the GGUF tensor names of llama.cpp.
_GGUF_NAME = re.compile(r"(^|\.)blk\.[0-9]+\.|^token_embd\.")
_GGUF_LAYER_INDEX = re.compile(r"(?:^|\.)blk\.([0-9]{1,6})\.")
_GGUF_COPIED = re.compile(
    r"""
    (?<!weight)\Z | _norm\.weight | ffn_gate_(inp|tid2eid)\.weight | ^(position_embd|token_types)\.weight\Z
    | altup | laurel | per_layer_model_proj | ssm_conv1d | (shortconv\.conv|indexer\.[kq]_proj|attn_rel_b)\.weight
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)
    | a\.rvq\.codebook | mm\.a\.code_embd
    """,
    re.VERBOSE,
)
_GGUF_ROLE_PATTERNS = {
    TensorRole.OUTPUT: r"^output\.weight\Z",
    TensorRole.EMBEDDING: r"^(per_layer_)?token_embd\.weight\Z",
    **{role: rf"{role}\.weight" for role in TensorRole if role.startswith("attn")},
    **{role: role for role in (TensorRole.UP, TensorRole.GATE, TensorRole.DOWN)},
}

# Patterns for the parameter names of Hugging Face models.
_HF_LAYER_INDEX = re.compile(r"(?:^|\.)([0-9]{1,6})\.")
_HF_EXPERT_INDEX = re.compile(r"\.(?:experts|chunk_experts|moe)\.([0-9]{1,6})\.")
_HF_MIXTURE_OF_EXPERTS = re.compile(r"expert|_exps|(^|[._])(moe|router)[._]")
_HF_EXPERT_SUFFIXES = {"_shexp": r"\.shared?_", "_chexps": r"\.chunk_experts\.", "_exps": r"\.(experts|moe)\."}
"""The suffixes of llama.cpp's names for shared, grouped and routed experts, each with the pattern that selects it."""
_HF_COPIED = re.compile(
    r"""
    (norm|(^|[._])ln)(_?\d+|_f|_[a-z]+)?\.(weight|gamma|beta)$ | norm$
    | (^|[._])(bias(es)?|scales?|scale_inv|zeros|mask)(_[a-z])?$ | attention_bias | bias_table
    | (^|\.)(wpe|pe)(\.|$) | pos(ition(al|s)?)?_?(emb|enc|table) | embed_positions | rel_pos | token_type
    | rotary | inv_freq | (cos|sin)_cached
    | (^|\.)(a_log|conv1d\.weight|\w*scale_shift_table\w*|modulation|latents|(cls|mask|query|register)_tokens?)$
    """,
    re.VERBOSE | re.IGNORECASE,
)
ADAPTER_TENSOR_NAME = re.compile(r"(^|[._])lora[._](A|B|down|up|embedding_[AB])(\.|$)")
_HF_LAYER_WEIGHT = re.compile(r"weight|kernel|expert|^[^.]*$")
_HF_ROUTER = re.compile(
    r"""
    (^|[._])router[._] | (mlp|moe)\.gate\. | \.gate_kernel$
    | ^(?!.*\.experts\.)(.*\.)?(gate|shared_expert_gate|ffn_gate_inp)\.weight$
    """,
    re.VERBOSE,
)
_HF_OUTPUT = re.compile(
    r"(^|\.)(lm_head|embed_out|proj_out|predictions\.decoder|lm_head\.decoder|vocab_projector)(\.weight)?$"
    r"|^(model\.|transformer\.)?(output|output_layer|head)(\.weight)?$"
)
_HF_EMBEDDING = re.compile(r"(^|\.)(wte|shared|emb|(tok|token|word)_emb\w*|embed(dings?|_tokens|_in)?)(\.weight)?$")
_HF_ATTENTION = r"((self_|encoder_|cross_)?(attn|attention)|\w+Attention)"
_HF_FFN = r"(experts(\.\d+)?|\w*moe(\.\d+)?|\w*mlp|feed_forward)"
_HF_ROLE_PATTERNS = {
    role: re.compile(rf"\.({suffix})(\.weight)?$")
    for role, suffix in {
        TensorRole.QUERY: rf"q_proj|wq|q_lin|query|{_HF_ATTENTION}\.q",
        TensorRole.KEY: rf"k_proj|wk|k_lin|(self|attention)\.key|{_HF_ATTENTION}\.k",
        TensorRole.VALUE: rf"v_proj|wv|v_lin|(self|attention)\.value|{_HF_ATTENTION}\.v",
        TensorRole.QUERY_KEY_VALUE: r"qkv_proj|qkv|c_attn|query_key_value|Wqkv|W_pack|in_proj_qkv",
        TensorRole.KEY_VALUE: r"kv_b_proj",
        TensorRole.ATTENTION_OUTPUT: rf"o_proj|out_lin|{_HF_ATTENTION}\.(out_proj|c_proj|(output\.)?dense|wo|o)",
        TensorRole.GATE: r"gate_proj|w1|wi_0|experts(\.\d+)?\.gate|(mlp|\w*experts)\.linear_gate|moe(\.\d+)?\.linear",
        TensorRole.UP: r"(gate_|shared_)?up_proj|w3|c_fc|fc1|fc_in|dense_h_to_4h|intermediate\.dense|lin1|wi|wi_1"
        r"|(shared_)?w13_weight|(\w*moe|\w*mlp)\.input_linear|"
        rf"{_HF_FFN}\.(up|v1|linear_v)",
        TensorRole.DOWN: r"(shared_)?down_proj|w2|c_proj|fc2|fc_out|dense_4h_to_h|output\.dense|lin2|wo"
        r"|(shared_)?w2_weight|(\w*moe|\w*mlp)\.output_linear|moe(\.\d+)?\.linear_1|"
        rf"{_HF_FFN}\.down",
    }.items()
}

# The tensor names of gemma.cpp.
GEMMA_CPP_EMBEDDING = "c_embedding"
_GEMMA_CPP_LAYER_TENSOR = re.compile(r"(\w+)_([0-9]{1,6})")
_GEMMA_CPP_ROLES = {
    "qkv1_w": TensorRole.QUERY,
    "qkv2_w": TensorRole.VALUE,  # with the keys
    "att_w": TensorRole.ATTENTION_OUTPUT,
    "gating1_w": TensorRole.GATE,
    "gating2_w": TensorRole.UP,
    "linear_w": TensorRole.DOWN,
}


def is_output_layer_name(name: str) -> bool:
    """Return whether a module named `name` may be the layer that computes the logits."""
    return bool(_HF_OUTPUT.search(name))


def has_gguf_names(infos: Mapping[str, TensorInfo]) -> bool:
    """Return whether any tensor is named as in llama.cpp, such as `blk.0.attn_q.weight`, in whichever container."""
    return any(map(_GGUF_NAME.search, infos))


def _has_weights(info: TensorInfo) -> bool:
    return info.size > 0 and (info.is_float or info.packed)


def _classify_gguf_tensor(name: str, info: TensorInfo) -> TensorClassification:
    layer = int(match[1]) if (match := _GGUF_LAYER_INDEX.search(name)) else None
    if not _has_weights(info) or max(info.shape[:-1], default=1) == 1 or _GGUF_COPIED.search(name):
        return TensorClassification(TensorRole.COPIED, layer, gguf_name=name)
    role = next((role for role, pattern in _GGUF_ROLE_PATTERNS.items() if re.search(pattern, name)), TensorRole.OTHER)
    return TensorClassification(role, layer, gguf_name=name)


def _get_expert_suffix(name: str, info: TensorInfo) -> str:
    suffixes = (suffix for suffix, pattern in _HF_EXPERT_SUFFIXES.items() if re.search(pattern, name))
    return next(suffixes, "_exps" if len(info.shape) == 3 else "")


def _classify_hf_matrix(name: str, info: TensorInfo, has_experts: bool) -> TensorClassification:
    if not (layer_match := _HF_LAYER_INDEX.search(name)):
        return TensorClassification(TensorRole.OTHER)
    role = next((role for role, pattern in _HF_ROLE_PATTERNS.items() if pattern.search(name)), TensorRole.OTHER)
    expert_index = int(match[1]) if (match := _HF_EXPERT_INDEX.search(name)) else None
    expert_suffix = _get_expert_suffix(name, info) if has_experts else ""
    gguf_name = "" if role is TensorRole.OTHER else f"blk.{layer_match[1]}.{role}{expert_suffix}.weight"
    return TensorClassification(role, int(layer_match[1]), name[: layer_match.start()], gguf_name, expert_index)


def _is_layer_weight(name: str, role: TensorRole) -> bool:
    """Distinguish layer weights from small, sensitive parameters such as learned tokens and modulation tables."""
    patterns = (_HF_LAYER_WEIGHT, _HF_EMBEDDING, _HF_OUTPUT)
    return role is not TensorRole.OTHER or any(pattern.search(name) for pattern in patterns)


def _classify_hf_tensors(infos: Mapping[str, TensorInfo]) -> dict[str, TensorClassification]:
    has_experts = any(map(_HF_MIXTURE_OF_EXPERTS.search, infos))
    matrices = {
        name: _classify_hf_matrix(name, info, has_experts)
        for name, info in infos.items()
        if _has_weights(info) and sum(length > 1 for length in info.shape) >= 2
        if not (_HF_COPIED.search(name) or ADAPTER_TENSOR_NAME.search(name))
        if not (has_experts and _HF_ROUTER.search(name))
    }
    if any(name.endswith(".weight") for name in infos):  # PyTorch naming: layer weights end in ".weight"
        matrices = {name: matrix for name, matrix in matrices.items() if _is_layer_weight(name, matrix.role)}

    # Only the largest sequence of layers maps to llama.cpp's `blk.N`. llama.cpp stores a vision tower separately.
    weight_counts = Counter[str]()
    for name, matrix in matrices.items():
        weight_counts[matrix.layer_prefix] += infos[name].size * bool(matrix.gguf_name)
    main_prefix = max(weight_counts, key=weight_counts.__getitem__, default="")
    matrices = {
        name: matrix if matrix.layer_prefix == main_prefix else matrix._replace(gguf_name="")
        for name, matrix in matrices.items()
    }

    embedding_names = [name for name in matrices if _HF_EMBEDDING.search(name)]
    # Diffusion models name inner projections like output matrices, but only the LM head has a row for each token.
    vocabulary_sizes = {infos[name].shape[0] for name in embedding_names}
    output_names = [
        name
        for name, matrix in matrices.items()
        if _HF_OUTPUT.search(name) and (matrix.layer is None or infos[name].shape[0] in vocabulary_sizes)
    ]
    for role, names in ((TensorRole.EMBEDDING, embedding_names), (TensorRole.OUTPUT, output_names)):
        matrices |= dict.fromkeys(names, TensorClassification(role, gguf_name=f"{role}.weight"))
    return dict.fromkeys(infos, TensorClassification(TensorRole.COPIED)) | matrices


def _refine_gemma_cpp_role(name: str, tensor: TensorClassification) -> TensorClassification:
    """Give a matrix of a gemma.cpp model its role, and the GGUF name of a matrix with the same inputs."""
    if tensor.role is TensorRole.COPIED:
        return tensor
    if name == GEMMA_CPP_EMBEDDING:
        return TensorClassification(TensorRole.EMBEDDING, gguf_name=f"{TensorRole.EMBEDDING}.weight")
    if (match := _GEMMA_CPP_LAYER_TENSOR.fullmatch(name)) and (role := _GEMMA_CPP_ROLES.get(match[1])):
        return TensorClassification(role, int(match[2]), gguf_name=f"blk.{match[2]}.{role}.weight")
    return tensor


def classify_tensors(infos: Mapping[str, TensorInfo]) -> dict[str, TensorClassification]:
    """Classify all tensors of a model.

    GGUF names follow llama-quantize's rules. Other names are parsed as gemma.cpp's or Hugging Face's, and a tensor
    whose name is not recognized is classified by its shape.

    Args:
        infos: The tensors' types and shapes, by name.

    Returns:
        The classification of each tensor, in the order of `infos`.
    """
    if has_gguf_names(infos):
        return {name: _classify_gguf_tensor(name, info) for name, info in infos.items()}
    classifications = _classify_hf_tensors(infos)
    if GEMMA_CPP_EMBEDDING in infos:
        return {name: _refine_gemma_cpp_role(name, tensor) for name, tensor in classifications.items()}
    return classifications


def sort_by_layer(classifications: Mapping[str, TensorClassification]) -> list[str]:
    """Return the tensor names in llama-quantize's order: by layer index, then by name.

    Tensors outside the layers come first. As in llama-quantize, these include names with a prefix before `blk.N`.
    """

    def get_sort_key(name: str) -> tuple[int, str]:
        layer = classifications[name].layer
        return -1 if layer is None or ".blk." in name else layer, name

    return sorted(classifications, key=get_sort_key)


def find_transposed_experts(infos: Mapping[str, TensorInfo], architecture: str) -> set[str]:
    """Find the experts' tensors that a Hugging Face model holds as (experts, inputs, outputs), as gpt-oss does.

    A fused gate and up projection has twice as many outputs as the down projection has inputs, so the two shapes show
    the orientation. Without a gate they do not, and `architecture` decides.
    """
    if architecture == "ergo":
        return {name for name in infos if name.endswith(("up_proj", "down_proj"))}
    if has_gguf_names(infos) or not any(len(info.shape) == 3 for info in infos.values()):
        return set()
    names_by_module: dict[str, dict[TensorRole, str]] = {}
    for name, tensor in _classify_hf_tensors(infos).items():
        if len(infos[name].shape) == 3:
            names_by_module.setdefault(name.removesuffix(".weight").rpartition(".")[0], {})[tensor.role] = name
    transposed_names = set[str]()
    for names in names_by_module.values():
        if (up := names.get(TensorRole.UP)) and (down := names.get(TensorRole.DOWN)):
            expert_count, input_count, output_count = infos[down].shape
            if infos[up].shape == (expert_count, output_count, 2 * input_count):
                transposed_names |= {up, down}
    return transposed_names


def group_expert_tensors(classifications: Mapping[str, TensorClassification]) -> dict[str, tuple[str, ...]]:
    """Map each expert matrix's name to the names of all matrices that transformers concatenates into one tensor.

    A layer has two groups: the down projections of its experts, and their gate and up projections.
    """
    groups: dict[tuple[str, int | None, bool], list[str]] = {}
    for name, tensor in classifications.items():
        if tensor.expert_index is not None:
            groups.setdefault((tensor.layer_prefix, tensor.layer, tensor.role is TensorRole.DOWN), []).append(name)
    return {name: names for names in map(tuple, groups.values()) for name in names}
