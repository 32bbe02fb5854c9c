"""Tests the export for gemma.cpp against a separate statement of its config record and its tensor layout."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq
from checkpoints import write_files
from nuqcodec import models
from nuqcodec.files.imatrix import ActivationStatistics, write_imatrix
from nuqcodec.testing.samples import sample_normal
from synthetic_tokenizers import write_tokenizer

pytestmark = pytest.mark.usefixtures("working_directory")

HIDDEN, INTERMEDIATE, VOCABULARY, HEAD_SIZE = 48, 40, 320, 32
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCABULARY, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD_SIZE, "query_pre_attn_scalar": HEAD_SIZE}
SIZES |= {"sliding_window": 16, "max_position_embeddings": 100}
GEMMA2, GEMMA3 = SIZES | {"model_type": "gemma2"}, SIZES | {"model_type": "gemma3_text"}

# For each tensor of a layer: gemma.cpp's name, and its shape.
LAYER = {
    "input_layernorm": ("pre_att_ns", (HIDDEN,)),
    "post_attention_layernorm": ("post_att_ns", (HIDDEN,)),
    "pre_feedforward_layernorm": ("pre_ff_ns", (HIDDEN,)),
    "post_feedforward_layernorm": ("post_ff_ns", (HIDDEN,)),
    "self_attn.q_proj": ("qkv1_w", (4 * HEAD_SIZE, HIDDEN)),
    "self_attn.k_proj": (None, (2 * HEAD_SIZE, HIDDEN)),
    "self_attn.v_proj": (None, (2 * HEAD_SIZE, HIDDEN)),
    "self_attn.o_proj": ("att_w", (HIDDEN, 4 * HEAD_SIZE)),
    "mlp.gate_proj": ("gating1_w", (INTERMEDIATE, HIDDEN)),
    "mlp.up_proj": ("gating2_w", (INTERMEDIATE, HIDDEN)),
    "mlp.down_proj": ("linear_w", (HIDDEN, INTERMEDIATE)),
}
QK_NORMS = {"self_attn.q_norm": ("query_norm", (HEAD_SIZE,)), "self_attn.k_norm": ("key_norm", (HEAD_SIZE,))}
MATRIX_NAMES = ("qkv1_w", "qkv2_w", "att_w", "gating1_w", "gating2_w", "linear_w")

LAYER_FIELDS = (
    "model_dim", "unused", "ff_hidden_dim", "heads", "kv_heads", "qkv_dim", "unused", "ff_biases", "unused",
    "optimized_gating", "post_norm", "type", "activation", "post_qk", "use_qk_norm",
)  # fmt: skip


def parse_config(blob):
    """Parse a `ModelConfig` into a dict with gemma.cpp's field names."""
    words = iter(struct.unpack(f"<{len(blob) // 4}I", blob))

    def read_fields(*names):
        return {name: next(words) for name in names}

    def read_list():
        return [next(words) for _ in range(next(words))]

    assert next(words) == len(blob) // 4 - 1
    config = read_fields("version") | {"name": np.uint32(read_list()).tobytes().rstrip(b"\0")}
    config |= read_fields("model", "wrapping", "weight", "num_layers", "model_dim", "vocab_size", "max_seq_len")
    config |= read_fields("unused") | {name: np.uint32(next(words)).view("f4") for name in ("att_cap", "final_cap")}
    config |= read_fields("absolute_pe", "unused", "query_scale")
    config["layers"] = [dict(zip(LAYER_FIELDS, read_list(), strict=True)) for _ in range(next(words))]
    config |= {"windows": read_list()} | read_fields("norm_num_groups") | {"vit": read_list()}
    config |= read_fields("pool_dim", "eos_id", "secondary_eos_id", "scale_name_count")
    config["use_global_timescale"] = next(words, 0)
    assert not list(words)
    return config


def get_layer(config):
    return LAYER | (QK_NORMS if config["model_type"] == "gemma3_text" else {})


def write_gemma(config, prefix="model.", is_multimodal=False, changed_tensors=None):
    """Write the checkpoint ./model, and return its text model's tensors without `prefix` and `.weight`."""
    shapes = {"embed_tokens": (VOCABULARY, HIDDEN), "norm": (HIDDEN,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{module}": shape for module, (_, shape) in get_layer(config).items()}
    tensors = {name: sample_normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    stored = {f"{prefix}{name}.weight": values for name, values in tensors.items()} | (changed_tensors or {})
    if is_multimodal:
        config = {"model_type": "gemma3", "text_config": config}
        stored["vision_tower.head.weight"] = sample_normal(4, 4)
    stored = {name: values for name, values in stored.items() if values is not None}
    write_files("model", {"config.json": config, "model.safetensors": stored})
    write_tokenizer("model", "gemma3", VOCABULARY)
    write_files("model", {"chat_template.jinja": "<start_of_turn>user\n"})
    return tensors


def export_config(recipe="SFP"):
    models.quantize("model", "model.sbs", recipe)
    return parse_config(nq.load("model.sbs").metadata["config"])


@pytest.mark.parametrize(
    ("config", "prefix", "is_multimodal"),
    [
        (GEMMA2, "model.", False),
        (GEMMA3, "model.", False),
        (GEMMA3, "language_model.model.", True),
        (GEMMA3, "model.language_model.", True),
    ],
)
def test_tensor_layout(config, prefix, is_multimodal):
    tensors = write_gemma(config, prefix, is_multimodal)
    expected = {"c_embedding": tensors["embed_tokens"], "c_final_norm": tensors["norm"]}
    for layer in range(2):
        modules = {module: name for module, (name, _) in get_layer(config).items() if name}
        expected |= {f"{name}_{layer}": tensors[f"layers.{layer}.{module}"] for module, name in modules.items()}
        keys, values = (tensors[f"layers.{layer}.self_attn.{name}_proj"] for name in "kv")
        expected[f"qkv2_w_{layer}"] = np.vstack([keys[:32], values[:32], keys[32:], values[32:]])

    report = models.quantize("model", "model.sbs", "F32")
    exported = nq.load("model.sbs")
    assert exported.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(exported[name], values, name)
    assert exported.metadata["tokenizer"] == Path("model/tokenizer.model").read_bytes()
    assert report.notes == is_multimodal * ["Text model only: omitted 1 tensor for images or audio"]


@pytest.mark.parametrize("is_gemma3", [False, True])
def test_config_record(is_gemma3):
    write_gemma((GEMMA3 if is_gemma3 else GEMMA2) | {"num_hidden_layers": 7})
    layer = {"model_dim": HIDDEN, "ff_hidden_dim": INTERMEDIATE, "heads": 4, "kv_heads": 2, "qkv_dim": HEAD_SIZE}
    layer |= {"post_norm": 1, "optimized_gating": is_gemma3, "use_qk_norm": is_gemma3}
    expected = {
        "version": 1, "weight": 3, "num_layers": 7, "model_dim": HIDDEN, "vocab_size": VOCABULARY, "max_seq_len": 100,
        "unused": 0, "absolute_pe": 0, "query_scale": 0, "layers": 7 * [dict.fromkeys(LAYER_FIELDS, 0) | layer],
        "norm_num_groups": 1, "vit": [0, 0, 0, 14, 224, 0, 1], "pool_dim": 1, "eos_id": 1, "secondary_eos_id": 7,
        "scale_name_count": 0, "use_global_timescale": is_gemma3,
    }  # fmt: skip
    if is_gemma3:
        expected |= {"name": b"Gemma3", "model": 15, "wrapping": 2, "att_cap": 0, "final_cap": 0}
        expected["windows"] = [16, 16, 16, 16, 16, 100, 16]
    else:
        expected |= {"name": b"Gemma2", "model": 7, "wrapping": 0, "att_cap": 50, "final_cap": 30}
        expected["windows"] = [16, 100, 16, 100, 16, 100, 16]
    assert export_config() == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GEMMA3 | {"query_pre_attn_scalar": HIDDEN // 4}, {"query_scale": 1}),
        (GEMMA3 | {"layer_types": ["full_attention", "sliding_attention"]}, {"windows": [100, 16]}),
        (GEMMA3 | {"sliding_window": 100, "sliding_window_pattern": 2}, {"windows": [100, 101], "max_seq_len": 101}),
        (GEMMA3 | {"num_hidden_layers": 18}, {"model": 15}),  # not 270M's ID, which selects another RoPE base
        (GEMMA2 | {"attn_logit_softcapping": None, "final_logit_softcapping": 2.5}, {"att_cap": 0, "final_cap": 2.5}),
    ],
)
def test_config_variants(config, expected):
    write_gemma(config)
    assert expected.items() <= export_config("F32").items()


@pytest.mark.parametrize("recipe", ["SFP", "NUQ"])
def test_recipe_applies_to_layer_matrices(recipe):
    write_gemma(GEMMA3)
    assert export_config(recipe)["weight"] == {"SFP": 3, "NUQ": 4}[recipe]
    types = {name: info.type for name, info in nq.load("model.sbs").info.items()}
    packed_types = {f"{name}_{layer}": recipe for name in MATRIX_NAMES for layer in range(2)}
    assert types == dict.fromkeys(types, "F32") | packed_types | {"c_embedding": "BF16"}


def test_imatrix_with_gguf_names_applies():
    tensors = write_gemma(GEMMA2)
    entries = {"attn_q": HIDDEN, "attn_v": HIDDEN, "attn_output": 4 * HEAD_SIZE}
    entries |= {"ffn_gate": HIDDEN, "ffn_up": HIDDEN, "ffn_down": INTERMEDIATE}
    statistics = {
        f"blk.{layer}.{name}.weight": [ActivationStatistics(np.arange(1.0, size + 1) ** 2, 1)]
        for name, size in entries.items()
        for layer in range(2)
    }
    write_imatrix(Path("imatrix.gguf"), statistics, "text", 1, 1)
    report = models.quantize("model", "model.sbs", "NUQ", imatrix="imatrix.gguf")
    assert "Importance: for 12 of 12 quantized tensors" in report.notes
    importance = np.arange(1, INTERMEDIATE + 1, dtype=np.float32) ** 2
    expected = nq.encode(tensors["layers.1.mlp.down_proj"], "NUQ", importance=importance)
    np.testing.assert_array_equal(nq.decode(nq.load("model.sbs")["linear_w_1"]), nq.decode(expected))


def test_size_target_prefers_keys_and_values():
    write_gemma(GEMMA2)
    models.quantize("model", "model.sbs", target_bpw=8.7)
    infos = nq.load("model.sbs").info
    assert 8 * sum(info.nbytes for info in infos.values()) <= 8.7 * sum(info.size for info in infos.values())
    assert [infos[name].type for name in ("c_embedding", "qkv2_w_0", "qkv1_w_0")] == ["BF16", "SFP", "NUQ"]


@pytest.mark.parametrize(
    ("template", "note"), [("", None), ("<|im_start|>user\n", "only Gemma's chat template")], ids=["none", "other"]
)
def test_prompts_are_not_wrapped_without_gemma_template(template, note):
    write_gemma(GEMMA2)
    write_files("model", {"chat_template.jinja": template})
    notes = models.quantize("model", "model.sbs", "F32").notes
    assert parse_config(nq.load("model.sbs").metadata["config"])["wrapping"] == 1
    assert [note in text for text in notes] == ([True] if note else [])


def test_added_tokens_outside_sentencepiece_model_are_noted():
    write_gemma(GEMMA3)
    settings = json.loads(Path("model/tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] |= {"5": {"content": "<tool>"}, "320": {"content": "<image_soft_token>"}}
    write_files("model", {"tokenizer_config.json": settings})
    notes = models.quantize("model", "model.sbs", "F32").notes
    assert notes == ["gemma.cpp cannot encode or decode the added tokens <tool>"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "linear RoPE scaling.*write a .gguf"),
        (GEMMA3 | {"rope_theta": 1e4}, "rope_theta is 10000.0, but gemma.cpp would use 1000000.0"),
        (GEMMA2 | {"rope_parameters": {"rope_theta": 1e6}}, "rope_theta is 1000000.0"),
        (GEMMA3 | {"rope_local_base_freq": 100}, "rope_local_base_freq is 100"),
        (GEMMA3 | {"query_pre_attn_scalar": 7}, r"query_pre_attn_scalar is 7.*\(32\).*\(12\)"),
        (GEMMA3 | {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA2 | {"hidden_activation": "silu"}, "hidden_activation"),
        (GEMMA2 | {"vocab_size": 322}, "vocab_size must be a positive multiple of 4"),
        (GEMMA2 | {"vocab_size": 316}, "has 320 tokens"),
        (GEMMA2 | {"sliding_window": None}, "sliding_window must be a positive integer"),
        (GEMMA2 | {"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        (GEMMA2 | {"layer_types": ["full_attention"]}, "layer_types must have 2 entries"),
        (GEMMA2 | {"final_logit_softcapping": -1}, "final_logit_softcapping must be"),
        ({"model_type": "gemma3", "text_config": GEMMA3, "tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "not Gemma 2 or Gemma 3"),
    ],
)
def test_unsupported_config_is_rejected_without_weights(config, message):
    write_files("model", {"config.json": config})
    write_tokenizer("model", "gemma3", VOCABULARY)
    with pytest.raises(ValueError, match=f"cannot export model for gemma.cpp: .*{message}"):
        models.quantize("model", "model.sbs", "SFP")


def test_missing_tokenizer_is_rejected_without_weights():
    write_files("model", {"config.json": GEMMA3})
    with pytest.raises(ValueError, match=r"no tokenizer\.model; copy that file"):
        models.quantize("model", "model.sbs", "SFP")


def test_other_tokenizer_is_rejected():
    write_gemma(GEMMA2)
    write_tokenizer("model", "phi3", VOCABULARY)
    with pytest.raises(ValueError, match="must have <bos> as token 2"):
        models.quantize("model", "model.sbs", "SFP")
    write_files("model", {"tokenizer.model": "version https://git-lfs.github.com/spec/v1"})
    with pytest.raises(ValueError, match="not a SentencePiece model"):
        models.quantize("model", "model.sbs", "SFP")


@pytest.mark.parametrize(
    ("changed_tensors", "message"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "layers.1.mlp.up_proj.weight is missing"),
        ({"model.norm.weight": None, "model.embed_tokens.weight": None}, "no tensor for c_embedding"),
        ({"model.layers.0.mlp.up_proj.weight": sample_normal(8, HIDDEN)}, r"gating2_w_0 has shape \(8, 48\)"),
        ({"model.layers.0.mlp.up_proj.bias": sample_normal(INTERMEDIATE)}, "unexpected tensor"),
    ],
)
def test_tensors_that_contradict_config_are_rejected(changed_tensors, message):
    write_gemma(GEMMA2, changed_tensors=changed_tensors)
    with pytest.raises(ValueError, match=message):
        models.quantize("model", "model.sbs", "SFP")


def test_other_model_keeps_its_names():
    write_files("model", {"config.json": {"vocab_size": 8}, "model.safetensors": {"matrix": sample_normal(8, 32)}})
    notes = models.quantize("model", "model.sbs", "SFP").notes
    assert list(nq.load("model.sbs")) == ["matrix"] and any("gemma.cpp cannot run" in note for note in notes)
