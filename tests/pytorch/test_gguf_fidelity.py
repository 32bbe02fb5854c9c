"""Tests that GGUF models give the same tokens and predictions as in llama.cpp."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic_text import TEXT
from tiny_models import compute_error, compute_logits
from tokenizers import pre_tokenizers

import nuqcodec as nq
import nuqcodec.torch as nt
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.torch.calibration.language_model import LanguageModel
from nuqcodec.torch.hf.gguf_tokenizer import get_added_bos_id, list_end_token_ids

pytestmark = pytest.mark.usefixtures("working_directory")

MODEL = SyntheticModel(kv_head_count=2, vocab_size=320)
HIDDEN_SIZE, LAYER_COUNT = 64, 4


def add_prefix(prefix, values):
    return {f"{prefix}.{key}": value for key, value in values.items()}


@pytest.mark.parametrize(
    ("tokens", "metadata", "expected"),
    [
        (["a", "b", "<|eot_id|>", "c"], {"eos_token_id": 3}, [3, 2]),
        (["a", "b", "c", "d"], {"eos_token_id": 9, "model": "llama", "eot_token_id": 1, "eom_token_id": 0}, [2, 1, 0]),
        (["<|end|>", "<|call|>", "<|return|>"], {"eos_token_id": 2}, [2, 1]),
        (["<eos>", "</s>", "<turn|>", "<|tool_response>"], {"eos_token_id": 0}, [0, 2, 3]),
        (["<|endoftext|>", "<|fim_pad|>", "<|im_end|>"], {"eos_token_id": 2}, [2, 1, 0]),
    ],
)
def test_list_end_token_ids_matches_llama_cpp_rules(tokens, metadata, expected):
    assert list_end_token_ids(add_prefix("tokenizer.ggml", metadata | {"tokens": tokens})) == expected


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"model": "gpt2", "pre": "llama-bpe"}, 2),
        ({"model": "gpt2", "pre": "llama-bpe", "add_bos_token": False}, None),
        ({"model": "gpt2", "pre": "qwen2"}, None),
        ({"model": "gemma4", "add_bos_token": False}, 2),
        ({"model": "llama", "bos_token_id": 0xFFFFFFFF}, 1),
    ],
)
def test_get_added_bos_id_applies_defaults(metadata, expected):
    defaults = {"tokens": ["a", "b", "c"], "bos_token_id": 2}
    assert get_added_bos_id(add_prefix("tokenizer.ggml", defaults | metadata)) == expected


def test_generation_stops_at_end_of_turn_before_and_after_saving():
    nq.save("model.gguf", MODEL.make_tensors(), MODEL.make_bpe_metadata() | {"tokenizer.ggml.eot_token_id": 7})
    (model := nt.from_gguf("model.gguf")).save_pretrained("saved")
    for loaded in (model, type(model).from_pretrained("saved")):
        output = loaded.generate(torch.tensor([[3]]), max_new_tokens=5, sequence_bias=[[[7], 100.0]], pad_token_id=0)
        assert output.tolist() == [[3, 7]]


@pytest.mark.parametrize("metadata", [{"general.name": "mistral"}, {"tokenizer.ggml.padding_token_id": 0xFFFFFFFF}])
def test_from_gguf_ignores_metadata_that_llama_cpp_ignores(metadata):
    nq.save("clean.gguf", MODEL.make_tensors(), MODEL.make_bpe_metadata())
    nq.save("model.gguf", MODEL.make_tensors(), MODEL.make_bpe_metadata() | metadata)
    assert compute_error(*(compute_logits(nt.from_gguf(path)) for path in ("model.gguf", "clean.gguf"))) == 0
    assert torch.equal(*(LanguageModel(path).tokenize_text(TEXT, 16, 2) for path in ("model.gguf", "clean.gguf")))


def make_attention_shapes():
    square, grouped = (HIDDEN_SIZE, HIDDEN_SIZE), (32, HIDDEN_SIZE)
    return {"attn_q": square, "attn_k": grouped, "attn_v": grouped, "attn_output": square}


def make_llama_bias_layout():
    shapes = make_attention_shapes()
    shapes |= {
        "attn_q.bias": (HIDDEN_SIZE,),
        "attn_k.bias": (32,),
        "ffn_down.bias": (HIDDEN_SIZE,),
        "ffn_norm": (HIDDEN_SIZE,),
    }
    return "llama", {}, [shapes | make_ffn_shapes(96)] * LAYER_COUNT, {}


def make_starcoder2_layout():
    shapes = make_attention_shapes()
    shapes |= {
        "ffn_up": (96, HIDDEN_SIZE),
        "ffn_down": (HIDDEN_SIZE, 96),
        "ffn_norm": (HIDDEN_SIZE,),
        "attn_norm": (HIDDEN_SIZE,),
    }
    shapes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    return "starcoder2", {"output_norm.bias": (HIDDEN_SIZE,)}, [shapes] * LAYER_COUNT, {}


def make_ffn_shapes(ffn_size):
    return {"ffn_gate": (ffn_size, HIDDEN_SIZE), "ffn_up": (ffn_size, HIDDEN_SIZE), "ffn_down": (HIDDEN_SIZE, ffn_size)}


def make_gemma4_layout(has_per_layer_input=False, is_double_wide=False, k_equals_v=False, has_experts=False):
    is_sliding, shared_count = [True, False] * 2, 2 * has_per_layer_input
    ffn_sizes = [96, 96, 192, 192] if is_double_wide else [96] * LAYER_COUNT
    key_heads = [1 if k_equals_v and not sliding else 2 for sliding in is_sliding]
    layers, global_shapes = [], {}
    for index, (sliding, ffn_size, head_count) in enumerate(zip(is_sliding, ffn_sizes, key_heads, strict=True)):
        head_dim, norms = 16 if sliding else 32, ["ffn_norm", "post_attention_norm", "post_ffw_norm"]
        shapes = {"attn_q": (4 * head_dim, HIDDEN_SIZE), "attn_output": (HIDDEN_SIZE, 4 * head_dim)}
        shapes |= {"attn_q_norm": (head_dim,), "layer_output_scale": (1,)} | make_ffn_shapes(ffn_size)
        if index < LAYER_COUNT - shared_count:
            shapes |= {"attn_k": (head_count * head_dim, HIDDEN_SIZE), "attn_k_norm": (head_dim,)}
            shapes |= {"attn_v": shapes["attn_k"]} if sliding or not k_equals_v else {}
        if has_per_layer_input:
            shapes |= {"inp_gate": (32, HIDDEN_SIZE), "proj": (HIDDEN_SIZE, 32), "post_norm": (HIDDEN_SIZE,)}
            global_shapes = {"per_layer_token_embd": (320, 128), "per_layer_model_proj": (128, HIDDEN_SIZE)}
            global_shapes |= {"per_layer_proj_norm": (32,)}
        if has_experts:
            shapes |= {
                "ffn_gate_inp": (2, HIDDEN_SIZE),
                "ffn_gate_up_exps": (2, 64, HIDDEN_SIZE),
                "ffn_down_exps": (2, HIDDEN_SIZE, 32),
            }
            shapes |= {"ffn_gate_inp.scale": (HIDDEN_SIZE,), "ffn_down_exps.scale": (2,)}
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
        layers.append(shapes | dict.fromkeys(norms, (HIDDEN_SIZE,)))
    attention = dict.fromkeys(("key_length", "value_length"), 32) | {"head_count_kv": key_heads}
    attention |= dict.fromkeys(("key_length_swa", "value_length_swa"), 16) | {"shared_kv_layers": shared_count}
    metadata = add_prefix("attention", attention | {"sliding_window": 64, "sliding_window_pattern": is_sliding})
    metadata |= add_prefix("rope", {"freq_base_swa": 50.0, "dimension_count": 32, "dimension_count_swa": 16})
    metadata |= {"feed_forward_length": ffn_sizes, "embedding_length_per_layer_input": 32 * has_per_layer_input}
    metadata |= {"expert_count": 2, "expert_used_count": 2, "expert_feed_forward_length": 32} if has_experts else {}
    global_shapes["rope_freqs"] = np.repeat(np.float32([1, 1e30]), 8)
    return "gemma4", global_shapes, layers, metadata | {"final_logit_softcapping": 30.0}


def make_qwen35_layout():
    linear = {
        "attn_qkv": (256, HIDDEN_SIZE),
        "attn_gate": (128, HIDDEN_SIZE),
        "ssm_out": (HIDDEN_SIZE, 128),
        "ssm_conv1d": (256, 4),
    }
    linear |= {"ssm_alpha": (4, HIDDEN_SIZE), "ssm_beta": (4, HIDDEN_SIZE), "ssm_norm": (32,), "ssm_dt.bias": (4,)}
    linear["ssm_a"] = -np.float32([0.1, 0.3, 1, 2])
    full = {
        "attn_q": (256, HIDDEN_SIZE),
        "attn_k": (64, HIDDEN_SIZE),
        "attn_v": (64, HIDDEN_SIZE),
        "attn_output": (HIDDEN_SIZE, 128),
    }
    full |= {"attn_q_norm": (32,), "attn_k_norm": (32,)}
    layers = [shapes | make_ffn_shapes(96) | {"post_attention_norm": (HIDDEN_SIZE,)} for shapes in (linear, full) * 2]
    ssm = {"conv_kernel": 4, "state_size": 32, "group_count": 2, "time_step_rank": 4, "inner_size": 128}
    metadata = add_prefix("ssm", ssm) | {"attention.key_length": 32, "attention.value_length": 32}
    metadata |= {"full_attention_interval": 2, "rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
    return "qwen35", {}, layers, metadata


# Each entry has the architecture, the shapes outside the layers, the shapes of each layer, and the metadata.
LAYOUTS = {
    "llama_biases": make_llama_bias_layout(),
    "starcoder2": make_starcoder2_layout(),
    "gemma4_per_layer_input": make_gemma4_layout(has_per_layer_input=True),
    "gemma4_double_wide": make_gemma4_layout(has_per_layer_input=True, is_double_wide=True),
    "gemma4_k_equals_v": make_gemma4_layout(k_equals_v=True),
    "gemma4_experts": make_gemma4_layout(k_equals_v=True, has_experts=True),
    "qwen35": make_qwen35_layout(),
}


def save_layout(layout):
    """Write the files `model.gguf`, with random weights, and `text` to the working directory."""
    (architecture, global_shapes, layers, settings), rng = LAYOUTS[layout], np.random.default_rng(0)
    shapes = {"token_embd": (320, HIDDEN_SIZE), "output_norm": (HIDDEN_SIZE,)} | global_shapes
    for index, layer in enumerate(layers):
        shapes |= add_prefix(f"blk.{index}", {"attn_norm": (HIDDEN_SIZE,)} | layer)
    tensors = {
        name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight": (
            np.float32(rng.normal(len(shape) == 1, 0.1, shape)) if isinstance(shape, tuple) else shape
        )
        for name, shape in shapes.items()
    }
    model = SyntheticModel(architecture, LAYER_COUNT, HIDDEN_SIZE, 96, 4, 2, vocab_size=320)
    metadata = model.make_bpe_metadata() | add_prefix(architecture, {"rope.freq_base": 300.0} | settings)
    if architecture == "gemma4":  # real Gemma 4 files have both keys, and transformers 5.17 requires them
        metadata |= add_prefix("tokenizer.ggml", {"scores": np.zeros(320, np.float32), "unknown_token_id": 202})
    nq.save("model.gguf", tensors, metadata)
    Path("text").write_text(TEXT)


@pytest.mark.llamacpp
@pytest.mark.parametrize("layout", LAYOUTS)
def test_predictions_match_llama_cpp(layout):
    save_layout(layout)
    llama_programs.save_logits(Path("model.gguf"), Path("text"), Path("logits"), 2)
    tokens, expected = (torch.from_numpy(chunks[0]) for chunks in llama_programs.read_logits(Path("logits")))
    with torch.no_grad():
        actual = nt.from_gguf("model.gguf")(tokens[None].long()).logits[0, 256:-1].log_softmax(-1)
    assert (actual - expected).std() < 0.01 * expected.std()


def test_qwen35_output_projection_stays_packed():
    save_layout("qwen35")
    models.quantize("model.gguf", "packed.gguf", "Q4_0")
    models.dequantize("packed.gguf", "dequantized.gguf")
    layer, reference = (
        nt.from_gguf(f"{name}.gguf").model.layers[0].linear_attn.out_proj for name in ("packed", "dequantized")
    )
    assert isinstance(layer, nt.QuantLinear) and compute_error(layer(x := torch.randn(3, 128)), reference(x)) < 0.02


@pytest.mark.parametrize("layout", ["gemma4_experts", "qwen35"])
def test_calibration_covers_every_layer_matrix(layout):
    save_layout(layout)
    report = models.quantize("model.gguf", "output.gguf", "Q4_0", calibration=nt.Calibration("text", chunks=1))
    packed_count = sum(tensor.after.packed for tensor in report.tensors.values())
    assert f"Calibrated: {packed_count} of {packed_count} quantized tensors, on 512 tokens" in report.notes


@pytest.mark.llamacpp
def test_imatrix_of_permuted_inputs_matches_llama_cpp():
    save_layout("qwen35")
    llama_programs.save_imatrix(Path("model.gguf"), Path("text"), Path("expected.gguf"), 2)
    nt.save_imatrix("model.gguf", "actual.gguf", "text", chunks=2)
    actual, expected = (read_imatrix(path)["blk.2.ssm_out.weight"] for path in ("actual.gguf", "expected.gguf"))
    np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.llamacpp
@pytest.mark.parametrize("pre_tokenizer", ["default", "falcon", "smollm", "bloom", "stablelm2", "llama-bpe", None])
def test_tokenization_matches_llama_cpp(pre_tokenizer):
    metadata, text = MODEL.make_metadata(), " word1  1111. a.. aaa\n\n 11 (a)"
    if pre_tokenizer:
        merges = ["1 1", "\u0120 \u0120", "\u0120 11", ". .", "a .", "\u0120 a", "\u010a \u010a", "\u0120 ("]
        tokens = [
            *sorted(pre_tokenizers.ByteLevel.alphabet()),
            *(merge.replace(" ", "") for merge in merges),
            "\u0120aaa",
        ]
        tokens += [f"unused{index}" for index in range(len(tokens), 320)]
        vocabulary = {"pre": pre_tokenizer, "tokens": tokens, "merges": merges}
        metadata = MODEL.make_bpe_metadata() | add_prefix("tokenizer.ggml", vocabulary)
    nq.save("model.gguf", MODEL.make_tensors(), metadata)
    output = llama_programs.run_program("tokenize", "-m", "model.gguf", "-p", text, "--ids", "--log-disable")
    expected = json.loads(output[output.rindex("[") :])
    assert LanguageModel("model.gguf").tokenize_text(text, 512, 1, allow_short_chunk=True)[0].tolist() == expected
