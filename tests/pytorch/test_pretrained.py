"""Tests of `from_pretrained` and `save_pretrained` with packed model directories."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_models import (
    MODELS,
    TOKENS,
    assert_same_logits,
    compute_error,
    compute_logits,
    compute_packed_fraction,
    make_tiny_model,
)
from transformers.quantizers import HfQuantizer

import nuqcodec as nq
import nuqcodec.torch as nt
from nuqcodec import models
from nuqcodec.testing.matmul_reference import decode_to_float64
from processes import run_python


def save_model_directories(root, architecture, recipe="Q4_K_M", **settings):
    """Save a model to `root / "original"`, and return its quantized directory and a dequantized copy of that."""
    make_tiny_model(architecture, **settings).save_pretrained(root / "original")
    models.quantize(root / "original", root / "packed", recipe)
    models.dequantize(root / "packed", root / "dequantized")
    return root / "packed", root / "dequantized"


@pytest.mark.parametrize("recipe", ["Q4_K_M", "NUQ"])
@pytest.mark.parametrize("architecture", MODELS)
def test_packed_directory_loads_and_saves(device, architecture, recipe, tmp_path):
    (packed, dequantized), load = (
        save_model_directories(tmp_path, architecture, recipe),
        MODELS[architecture][0].from_pretrained,
    )
    model, report = load(packed, device_map=device, output_loading_info=True)
    assert not any(report.values()) and compute_packed_fraction(model) > 0.8 and model.device.type == device
    assert model.get_memory_footprint() < 0.35 * (dequantized / "model.safetensors").stat().st_size
    expected = compute_logits(model)
    model.save_pretrained(tmp_path / "saved", max_shard_size="300KB")
    assert (tmp_path / "saved" / "model.safetensors.index.json").exists()
    assert torch.equal(compute_logits(load(tmp_path / "saved").to(device)), expected)
    assert_same_logits(model, load(dequantized))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_model_quantized_in_memory_saves_loadable_directory(device, architecture, tmp_path):
    model = nt.quantize_model(make_tiny_model(architecture).to(device), "Q5_K_M")
    model.save_pretrained(tmp_path / "saved")
    reloaded = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", device_map="auto" if device == "cuda" else "cpu"
    )
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    assert (reloaded.lm_head.weight is reloaded.get_input_embeddings().weight) == (architecture != "mixtral")
    assert ("lm_head.weight" in nq.load(tmp_path / "saved")) == (architecture == "mixtral")
    models.dequantize(tmp_path / "saved", tmp_path / "dequantized")
    assert_same_logits(model, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "dequantized"))


def test_loading_without_nuqcodec_torch_raises_import_hint(tmp_path):
    packed, _ = save_model_directories(tmp_path, "llama")
    hf.AutoModelForCausalLM.from_pretrained(packed).save_pretrained(tmp_path / "saved")
    script = f"""
from transformers import LlamaForCausalLM
for directory in {[str(packed), str(tmp_path / "saved")]!r}:
    try:
        LlamaForCausalLM.from_pretrained(directory, ignore_mismatched_sizes=True)
    except ValueError as error:
        print(error)
"""
    assert run_python(script).count("run `import nuqcodec.torch`") == 2


def test_base_model_loads_in_bfloat16(device, tmp_path):
    packed, dequantized = save_model_directories(tmp_path, "llama")
    base_model, reference = (
        hf.AutoModel.from_pretrained(packed, dtype=torch.bfloat16).to(device),
        hf.AutoModel.from_pretrained(dequantized),
    )
    with torch.no_grad():
        states = base_model(TOKENS.to(device)).last_hidden_state
        assert states.dtype == torch.bfloat16 and compute_error(states, reference(TOKENS).last_hidden_state) < 3e-2


@pytest.mark.skipif(not hasattr(HfQuantizer, "get_new_dtype"), reason="older transformers keeps a mismatched head")
def test_mismatched_packed_head_is_reinitialized(tmp_path):
    packed, _ = save_model_directories(tmp_path, "vit")
    model = hf.ViTForImageClassification.from_pretrained(packed, num_labels=3, ignore_mismatched_sizes=True)
    assert compute_logits(model).shape == (2, 3) and model.classifier.weight.requires_grad


def test_from_pretrained_rejects_offloading(tmp_path):
    with pytest.raises(ValueError, match="must name one device"):
        hf.AutoModelForCausalLM.from_pretrained(
            save_model_directories(tmp_path, "llama")[0], device_map={"model": "cpu", "lm_head": "disk"}
        )


def test_quantization_config_quantizes_on_load(device, tmp_path):
    packed, dequantized = save_model_directories(tmp_path, "llama", "Q3_K_M")
    load, options = hf.AutoModelForCausalLM.from_pretrained, {"device_map": device}
    model = load(tmp_path / "original", quantization_config=nt.NuqcodecConfig("Q3_K_M"), **options)
    assert torch.equal(compute_logits(model), compute_logits(load(packed, **options)))
    assert compute_error(compute_logits(model.dequantize()), compute_logits(load(dequantized))) < 1e-5


def test_conv1d_weights_are_transposed_only_in_packed_directory(tmp_path):
    packed, dequantized = save_model_directories(tmp_path, "gpt2", "Q8_0")
    models.quantize(tmp_path / "original", tmp_path / "one.safetensors", "Q8_0")
    models.quantize(packed, tmp_path / "float16", "F16", allow_requantize=True)
    models.quantize(packed, tmp_path / "requantized", "Q6_K", allow_requantize=True)
    original, stored = nq.load(tmp_path / "original"), nq.load(packed)
    names = stored.metadata["nuqcodec.transposed"]
    assert len(names) == 8
    for name in names:
        np.testing.assert_array_equal(stored[name].data, nq.encode(original[name].T, "Q8_0").data)
        np.testing.assert_array_equal(nq.load(dequantized)[name], decode_to_float64(stored[name]).T)
        assert nq.load(tmp_path / "one.safetensors")[name].shape == original[name].shape
    for other in map(nq.load, (packed, dequantized, tmp_path / "float16", tmp_path / "requantized")):
        for pair in ((original, other), (other, original)):
            assert all(result.error.relative < 0.03 for result in models.compare(*pair) if result.name in names)
    assert "transformers_weights" not in json.loads((dequantized / "config.json").read_text())


def test_experts_with_different_scales_stay_packed(tmp_path):
    model = make_tiny_model("mixtral")
    model.model.layers[0].mlp.experts.gate_up_proj.data[1, :512] *= 4
    model.save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "NUQ")
    assert compute_packed_fraction(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")) > 0.95


def test_experts_of_different_formats_are_dequantized(tmp_path):
    make_tiny_model("mixtral").save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "Q4_K_M", tensor_types={r"layers\.0.*\.1\.w3": "Q8_0"})
    models.dequantize(tmp_path / "packed", tmp_path / "dequantized")
    with pytest.warns(UserWarning, match="1 packed weight had to be dequantized"):
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    assert_same_logits(model, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "dequantized"))
