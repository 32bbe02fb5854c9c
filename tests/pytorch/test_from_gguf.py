"""Tests of `from_gguf`: logits, split files, dtypes, RoPE scaling and invalid files."""

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_models import assert_same_logits, compute_error, compute_logits, compute_packed_fraction, make_tiny_model

import nuqcodec as nq
import nuqcodec.torch as nt
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel
from mock_hub import serve_hub
from nuqcodec import models

SIZES = {"kv_head_count": 2, "vocab_size": 320}


def save_synthetic_gguf(path, architecture="llama", tensors=None, metadata=None, qk_scale=2, **sizes):
    """Save a synthetic GGUF model. Large Q and K weights make its logits sensitive to row order and RoPE scaling."""
    model = SyntheticModel(architecture, **SIZES | sizes)
    model_tensors = {
        name: np.float32(qk_scale if "attn_q" in name or "attn_k" in name else 1) * values
        for name, values in model.make_tensors().items()
    }
    settings = {f"{architecture}.{key}": value for key, value in (metadata or {}).items()}
    nq.save(path, model_tensors | (tensors or {}), model.make_metadata() | settings)
    return path


def quantize_gguf(path, recipe="Q4_K_M"):
    models.quantize(path, packed_path := path.with_name("packed.gguf"), recipe)
    return packed_path


def load_reference_model(path):
    """Load with transformers' own loader, which dequantizes with the gguf package."""
    return hf.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


@pytest.mark.parametrize(("recipe", "is_tied"), [("Q4_K_M", True), ("Q3_K_S", False), ("IQ4_XS", True)])
def test_llama_logits_match_transformers_gguf_loader(device, recipe, is_tied, tmp_path):
    packed_path = quantize_gguf(save_synthetic_gguf(tmp_path / "model.gguf", is_tied=is_tied), recipe)
    model = nt.from_gguf(packed_path, device=device, dtype=torch.float32)
    assert (
        compute_packed_fraction(model) > 0.99 and (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    )
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        compute_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device)), compute_logits(model)
    )
    assert_same_logits(model, load_reference_model(packed_path))


def test_gpt2_logits_match_original_model(device, tmp_path):
    original = make_tiny_model("gpt2")
    names = {"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "ln_2": "ffn_norm"}
    names |= {"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
    names = {f"h.{i}.{hf_name}": f"blk.{i}.{gguf_name}" for i in range(2) for hf_name, gguf_name in names.items()}
    names |= {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"}
    tensors = {
        f"{gguf_name}.{suffix}": weight.T if hf_name.startswith("h.") and weight.dim() == 2 else weight
        for hf_name, gguf_name in names.items()
        for suffix, weight in original.transformer.get_submodule(hf_name).named_parameters()
    }
    nq.save(tmp_path / "model.gguf", tensors, SyntheticModel("gpt2", vocab_size=320).make_metadata())
    assert compute_error(compute_logits(nt.from_gguf(tmp_path / "model.gguf")), compute_logits(original)) < 1e-6
    model = nt.from_gguf(quantize_gguf(tmp_path / "model.gguf"), device=device, dtype=torch.float32)
    assert isinstance(model.transformer.h[0].attn.c_proj, nt.QuantLinear)
    models.dequantize(tmp_path / "packed.gguf", tmp_path / "dequantized.gguf")
    assert_same_logits(model, nt.from_gguf(tmp_path / "dequantized.gguf"))


def save_moe_gguf(path):
    norms = {f"blk.{i}.attn_{suffix}_norm.weight": np.ones(64, np.float32) for i in range(2) for suffix in "qk"}
    return save_synthetic_gguf(
        path, "qwen3moe", norms, {"attention.key_length": 64}, expert_count=2, intermediate_size=768
    )


@pytest.mark.parametrize(("up_type", "implementation"), [("Q4_K", "eager"), ("Q5_K", None)])
def test_experts_stay_packed(device, up_type, implementation, tmp_path):
    source, packed_path = save_moe_gguf(tmp_path / "model.gguf"), tmp_path / "packed.gguf"
    models.quantize(source, packed_path, "Q4_K_M", tensor_types={"ffn_up_exps": up_type})
    model = nt.from_gguf(packed_path, device=device, dtype=torch.float32, experts_implementation=implementation)
    assert compute_packed_fraction(model) > 0.99
    assert model.get_experts_implementation() == {"": implementation or "nuqcodec"}
    model.save_pretrained(tmp_path / "saved")
    reference = load_reference_model(packed_path)
    assert_same_logits(model, reference)
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), reference)


def test_from_gguf_loads_split_file_with_settings(device, tmp_path):
    packed_path = quantize_gguf(save_synthetic_gguf(tmp_path / "model.gguf"))
    source_file = nq.load(packed_path)
    for shard_index, names in enumerate(np.array_split(list(source_file), 2)):
        keys = {
            "split.no": np.uint16(shard_index),
            "split.count": np.uint16(2),
            "split.tensors.count": np.int32(len(source_file)),
        }
        metadata = nq.Metadata(keys) | (source_file.metadata if shard_index == 0 else {})
        infos = {str(name): source_file.info[name] for name in names}
        writer = nq.files.create_writer(".gguf", infos, metadata)
        with writer.open_for_write(tmp_path / f"m-0000{shard_index + 1}-of-00002.gguf"):
            for name in infos:
                writer.write(name, source_file.read_bytes(name))
    model = nt.from_gguf(tmp_path / "m-00002-of-00002.gguf", device=device, attn_implementation="eager")
    assert model.dtype == (torch.float32 if device == "cpu" else torch.bfloat16)
    assert (
        model.config._attn_implementation == "eager"
        and compute_error(compute_logits(model), compute_logits(nt.from_gguf(packed_path))) < 0.1
    )


def test_from_gguf_selects_hub_file_at_revision(working_directory, monkeypatch):
    for layer_count, directory in enumerate(
        branches := [working_directory / "main", working_directory / "v2"], start=1
    ):
        directory.mkdir()
        save_synthetic_gguf(directory / "m-F32.gguf", layer_count=layer_count)
    with serve_hub(monkeypatch, {"owner/tiny": {directory.name: directory for directory in branches}}):
        assert nt.from_gguf("owner/tiny:F32").config.num_hidden_layers == 1
        assert nt.from_gguf("owner/tiny:m-F32.gguf", revision="v2").config.num_hidden_layers == 2


def test_from_gguf_rejects_experts_without_up_projection(tmp_path):
    source_file = nq.load(save_moe_gguf(tmp_path / "model.gguf"))
    tensors = {name: source_file[name] for name in source_file if name != "blk.1.ffn_up_exps.weight"}
    nq.save(tmp_path / "invalid.gguf", tensors, source_file.metadata)
    with pytest.raises(ValueError, match=r"no tensor for parameter 'model\.layers\.1\.mlp\.experts\.gate_up_proj'"):
        nt.from_gguf(tmp_path / "invalid.gguf")


def test_from_gguf_infers_bfloat16_from_norm_weights(tmp_path):
    float32_file = nq.load(quantize_gguf(save_synthetic_gguf(tmp_path / "model.gguf")))
    vectors = {
        name: float32_file[name].astype("bfloat16").astype(np.float32) for name in float32_file if "norm" in name
    }
    nq.save(tmp_path / "bfloat16.gguf", {**float32_file, **vectors}, float32_file.metadata)
    assert nt.from_gguf(tmp_path / "bfloat16.gguf").dtype == torch.bfloat16
    assert nt.from_gguf(float32_file.paths[0]).dtype == torch.float32


ROPE_SCALINGS = {
    "llama 3": {"tensors": {"rope_freqs.weight": np.repeat(np.float32([1, 3, 8, 8]), 8)}},
    "linear": {"metadata": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
    "yarn": {
        "metadata": {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 128,
        }
    },
}


@pytest.mark.llamacpp
@pytest.mark.parametrize("scaling", ROPE_SCALINGS)
def test_rope_scaling_matches_llama_cpp(scaling, tmp_path):
    (tmp_path / "text").write_text("Some text for the model. " * 80)
    llama_programs.save_logits(
        save_synthetic_gguf(tmp_path / "model.gguf", qk_scale=5, **ROPE_SCALINGS[scaling]),
        tmp_path / "text",
        tmp_path / "logits",
        2,
    )
    tokens, expected = (torch.from_numpy(chunks[0]) for chunks in llama_programs.read_logits(tmp_path / "logits"))

    def measure_deviation(path):
        with torch.no_grad():
            actual = nt.from_gguf(path)(tokens[None].long()).logits[0, 256:-1].log_softmax(-1)
        return float((actual - expected).std())

    assert (
        measure_deviation(tmp_path / "model.gguf")
        < 2e-3
        < 2e-2
        < measure_deviation(save_synthetic_gguf(tmp_path / "unscaled.gguf", qk_scale=5))
    )


def test_llama3_rope_factors_map_to_rope_parameters(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 8192
    scaled = make_tiny_model(
        "llama", rope_parameters=dict(rope), max_position_embeddings=1 << 17
    ).model.rotary_emb.inv_freq
    factors = {"rope_freqs.weight": (5e5 ** -(torch.arange(32) / 32) / scaled).numpy()}
    model = nt.from_gguf(
        save_synthetic_gguf(tmp_path / "m.gguf", "llama", factors, {"rope.freq_base": 5e5, "context_length": 1 << 17})
    )
    assert model.config.rope_parameters == pytest.approx(rope)
    assert compute_error(model.model.rotary_emb.inv_freq, scaled) < 1e-6


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (
            lambda tensors, _: tensors.pop("blk.1.ffn_up.weight"),
            "no tensor for parameter 'model.layers.1.mlp.up_proj.weight'",
        ),
        (lambda tensors, _: tensors.update({"blk.0.ssm_a": np.ones(4, np.float32)}), "unexpected tensor 'blk.0.ssm_a'"),
        (lambda _, metadata: metadata.update({"llama.feed_forward_length": 256}), "has shape .* expects"),
        (lambda _, metadata: metadata.update({"general.architecture": "unknown"}), "unknown is not supported"),
        (lambda _, metadata: metadata.update({"llama.block_count": 10**9}), "declares 1000000000 layers"),
        (lambda _, metadata: metadata.update({"llama.feed_forward_length": 2**32 - 1}), "larger than any tensor"),
        (lambda _, metadata: metadata.update({"llama.nextn_predict_layers": 2}), "2 multi-token prediction layers"),
        (lambda _, metadata: metadata.pop("llama.attention.head_count"), "'llama.attention.head_count' is missing"),
        (lambda _, metadata: metadata.update({"llama.rope.freq_base": 0.0}), "rope_theta must be positive, got 0"),
        (lambda _, metadata: metadata.pop("general.architecture"), "has no general.architecture"),
        (
            lambda tensors, _: tensors.update(
                {
                    "blk.0.attn_v.weight": nq.UnsupportedTensor(
                        np.zeros(66 * 128, "u1"), "IQ2_XXS", (128, 256), 1, True, ""
                    )
                }
            ),
            "'blk.0.attn_v.weight' has the unsupported type IQ2_XXS",
        ),
    ],
)
def test_from_gguf_rejects_invalid_file(corrupt_file, message, tmp_path):
    source_file = nq.load(quantize_gguf(save_synthetic_gguf(tmp_path / "model.gguf")))
    corrupt_file(tensors := dict(source_file), metadata := source_file.metadata.copy())
    nq.save(tmp_path / "invalid.gguf", tensors, metadata)
    with pytest.raises(ValueError, match=message):
        nt.from_gguf(tmp_path / "invalid.gguf")
