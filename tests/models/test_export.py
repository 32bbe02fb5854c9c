"""Exports checkpoints to GGUF without torch. tests/reference compares every family with llama.cpp itself."""

import numpy as np
import pytest

import nuqcodec as nq
from checkpoints import write_files
from nuqcodec import models
from nuqcodec.models.architectures.families import llama
from nuqcodec.models.architectures.tensor_mapping import map_tensors, restore_arrays
from nuqcodec.models.pipeline import chunking
from synthetic_tokenizers import write_tokenizer

pytestmark = pytest.mark.usefixtures("working_directory")

VOCABULARY_SIZE, WIDTH, EXPERT_COUNT = 320, 256, 3
CONFIG = {
    "model_type": "mixtral",
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "num_local_experts": EXPERT_COUNT,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}
LAYER = "model.layers.0."
EXPERT = LAYER + "block_sparse_moe.experts.{}.{}.weight"
SHAPES = {
    **dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY_SIZE, WIDTH)),
    **dict.fromkeys(("model.norm.weight", f"{LAYER}input_layernorm.weight"), (WIDTH,)),
    f"{LAYER}post_attention_layernorm.weight": (WIDTH,),
    f"{LAYER}block_sparse_moe.gate.weight": (EXPERT_COUNT, WIDTH),
    **{f"{LAYER}self_attn.{name}_proj.weight": (WIDTH // (1 + (name in "kv")), WIDTH) for name in "qkvo"},
    **{EXPERT.format(index, name): (WIDTH, WIDTH) for index in range(EXPERT_COUNT) for name in ("w1", "w2", "w3")},
}
_RNG = np.random.default_rng(0)
TENSORS = {name: (0.1 * _RNG.standard_normal(shape)).astype(np.float16) for name, shape in SHAPES.items()}


def write_model(config=(), tensors=(), architecture="llama"):
    """Write a small Mixtral. `config` and `tensors` replace entries, and a value of None removes one."""
    config, tensors = (
        {name: value for name, value in (base | dict(changes)).items() if value is not None}
        for base, changes in ((CONFIG, config), (TENSORS, tensors))
    )
    write_files("model", {"config.json": config, "model.safetensors": tensors})
    write_tokenizer("model", architecture, VOCABULARY_SIZE)


def interleave_heads(matrix):
    return np.array(
        [matrix[head + half + row] for head in range(0, len(matrix), 64) for row in range(32) for half in (0, 32)]
    )


def stack_experts(tensors, name):
    return np.stack([tensors[EXPERT.format(index, name)] for index in range(EXPERT_COUNT)])


@pytest.mark.parametrize("chunk_size", [1 << 20, 3 * WIDTH])
def test_rows_are_permuted_and_experts_are_stacked(chunk_size, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_SIZE", chunk_size)
    write_model()
    report = models.quantize("model", "out.gguf", "F16")
    exported = nq.load("out.gguf")
    assert np.array_equal(exported["blk.0.attn_k.weight"], interleave_heads(TENSORS[f"{LAYER}self_attn.k_proj.weight"]))
    assert np.array_equal(exported["blk.0.ffn_up_exps.weight"], stack_experts(TENSORS, "w3"))
    assert {exported.info[name].type for name in ("output_norm.weight", "blk.0.ffn_gate_inp.weight")} == {"F32"}
    assert (exported.metadata["llama.expert_count"], exported.metadata["llama.rope.freq_base"]) == (EXPERT_COUNT, 1e6)
    assert sum(tensor.before.nbytes for tensor in report.tensors.values()) == sum(x.nbytes for x in TENSORS.values())


def test_export_gives_the_bytes_of_quantizing_its_float_file():
    write_model()
    models.quantize("model", "float.gguf", "F16")
    for source, output in (("model", "direct.gguf"), ("float.gguf", "two_steps.gguf")):
        models.quantize(source, output, target_bpw=4.0)
    direct, two_steps = nq.load("direct.gguf"), nq.load("two_steps.gguf")
    assert list(direct.info.items()) == list(two_steps.info.items())
    assert all(np.array_equal(direct.read_bytes(name), two_steps.read_bytes(name)) for name in direct)


def test_packed_directory_is_exported_without_requantizing():
    write_model()
    models.quantize("model", "packed", "Q4_K", pure=True)
    packed = {name: nq.decode(x) for name, x in nq.load("packed").items() if isinstance(x, nq.QuantizedTensor)}
    models.quantize("packed", "out.gguf", "COPY")
    exported = nq.load("out.gguf")
    assert np.array_equal(
        nq.decode(exported["blk.0.attn_q.weight"]), interleave_heads(packed[f"{LAYER}self_attn.q_proj.weight"])
    )
    assert np.array_equal(nq.decode(exported["blk.0.ffn_down_exps.weight"]), stack_experts(packed, "w2"))
    with pytest.raises(ValueError, match="already quantized as Q4_K"):
        models.quantize("packed", "out.gguf", "Q3_K_M")


def test_experts_with_different_scales_are_decoded():
    large_name = EXPERT.format(1, "w2")
    packed = {
        name: nq.encode(TENSORS[name] * (40 if name == large_name else 1), "NUQ") for name in TENSORS if ".w2." in name
    }
    write_model(tensors=packed)
    models.dequantize("model", "out.gguf")
    expected = stack_experts({name: nq.decode(tensor) for name, tensor in packed.items()}, "w2")
    assert np.array_equal(nq.load("out.gguf")["blk.0.ffn_down_exps.weight"], expected)
    assert nq.load("out.gguf").metadata["nuqcodec_dequantized"]


def test_restore_arrays_inverts_the_export():
    write_model()
    models.quantize("model", "out.gguf", "F16")
    exported = nq.load("out.gguf")
    mappings = map_tensors(llama.MIXTRAL.tensors, llama.MIXTRAL.complete_config(CONFIG), SHAPES, 1, exported)
    restored = {name: x for key in mappings for name, x in restore_arrays(mappings, {key: exported[key]}).items()}
    assert restored.keys() == TENSORS.keys()
    assert all(np.array_equal(restored[name], TENSORS[name]) for name in TENSORS)


def test_summary_names_what_is_omitted_or_ignored():
    write_model({"sliding_window": 16}, {"vision_tower.proj.weight": np.ones((2, 2), np.float32)})
    notes = models.quantize("model", "out.gguf", "Q8_0", dry_run=True).notes
    assert "Text model only: omitted 1 tensor for images or audio" in notes
    assert any("sliding window" in note and "16 tokens" in note for note in notes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "falcon"}, "'falcon' is not one of bert, .*, qwen3_moe; convert it with .*convert_hf_to_gguf"),
        ({"architectures": ["MixtralForSequenceClassification"]}, "its Classification head is not supported"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu', but llama.cpp would use 'silu'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "the RoPE type is 'longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": 2}}, "attention_factor is 2, but .* 1.139"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "llama.cpp always truncates"),
        ({"intermediate_size": None}, "config.json has no 'intermediate_size'"),
        ({"intermediate_size": "256"}, "the config gives '256' for feed_forward_length, expected a uint32"),
        ({"rope_theta": 1e40}, "for rope.freq_base, expected a finite float32"),
        ({"num_attention_heads": 0}, "config.json has an invalid value"),
        ({"rope_scaling": "yarn"}, "config.json has an invalid value"),
    ],
)
def test_config_is_rejected_before_the_weights_are_read(config, message):
    write_files("model", {"config.json": {key: value for key, value in (CONFIG | config).items() if value is not None}})
    with pytest.raises(ValueError, match=f"^cannot export model for llama.cpp: .*{message}"):
        models.quantize("model", "out.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"lm_head.weight": None}, "there is no lm_head.weight"),
        ({}, {f"{LAYER}self_attn.v_proj.weight": None}, "the tensor for layers.0.self_attn.v_proj is missing"),
        ({}, {EXPERT.format(1, "w1"): None}, "unexpected tensor '.*experts.2.w1.weight'"),
        ({}, {EXPERT.format(2, "w1"): None}, r"ffn_gate_exps.weight has shape \(2, 256, 256\), but .* \(3,\)"),
        ({}, {EXPERT.format(2, "w1"): np.ones((2, WIDTH), np.float16)}, "but the first expert's is"),
        ({}, {f"{LAYER}self_attn.q_norm.weight": np.ones(64, np.float16)}, "unexpected tensor '.*q_norm.weight'"),
        ({}, {"model.norm.weight": np.ones(WIDTH, np.int32)}, "has type I32, expected floats"),
        ({"head_dim": 48}, {}, r"q_proj.weight' has shape \(256, 256\), which contradicts the config"),
        ({"num_hidden_layers": 2}, {}, "there are no tensors for blk.1"),
        ({"num_hidden_layers": 10**9}, {}, "declares 1,000,000,000 layers"),
        ({"vocab_size": 400}, {}, r"token_embd.weight has shape \(320, 256\), but the config implies \(400, 256\)"),
    ],
)
def test_weights_that_contradict_the_config_are_rejected(config, tensors, message):
    write_model(config, tensors)
    with pytest.raises(ValueError, match=message):
        models.quantize("model", "out.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("modules", "pooling", "expected"),
    [
        (["Pooling", "Normalize"], {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}, 3),
        (["Pooling"], {"pooling_mode": "cls"}, 2),
        (["Pooling"], {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, "'mean and max_tokens'"),
        (["Pooling", "Dense"], {"pooling_mode": "mean"}, "has a Dense module"),
    ],
)
def test_pooling_of_an_embedding_model(modules, pooling, expected):
    write_model(tensors={"lm_head.weight": None})
    entries = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in modules]
    write_files("model", {"modules.json": entries, "Pooling/config.json": pooling})
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            models.quantize("model", "out.gguf", "Q8_0")
    else:
        models.quantize("model", "out.gguf", "Q8_0")
        assert nq.load("out.gguf").metadata["llama.pooling_type"] == expected


@pytest.mark.parametrize(
    ("source", "config"),
    [("model/model.safetensors", {}), ("model", {"model_type": "whisper", "num_mel_bins": 80})],
)
def test_input_without_a_language_models_config_keeps_its_names(source, config):
    write_model(config)
    report = models.quantize(source, "out.gguf", "Q8_0")
    assert nq.load("out.gguf").keys() == TENSORS.keys()
    assert any(note.startswith("llama.cpp cannot run this file") for note in report.notes)
