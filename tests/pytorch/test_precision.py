"""Tests of `set_precision`, and of saving and loading a model's precisions."""

import gguf
import pytest
import torch
import transformers as hf
from tiny_models import compute_error, compute_logits, make_linear_layer, make_tiny_model

import nuqcodec.torch as nt
from nuqcodec.testing import oracles


def list_precisions(model):
    return [weight.quantized_storage.precision for weight in model.parameters() if isinstance(weight, nt.PackedWeight)]


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0"])
def test_only_ggml_precision_quantizes_activation_outliers(device, format):
    (layer, weights), x = make_linear_layer(format, device=device, bias=False), torch.randn(4, 512)
    x[:, 7] = 300
    if format == "Q4_K":
        rounded = oracles.decode_bytes(oracles.encode_q8_k(x.numpy()), "Q8_K", x.numel()).reshape(x.shape)
    else:
        rounded = gguf.dequantize(
            gguf.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0
        )
    x, rounded = x.to(device), torch.from_numpy(rounded).to(device)
    assert compute_error(layer(x), x @ weights.T) < 0.1 * compute_error(rounded @ weights.T, x @ weights.T)
    assert compute_error(nt.set_precision(layer, "ggml")(x), rounded @ weights.T) < 1e-5
    assert layer(x * torch.nan).isnan().all()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_precisions_round_trip_through_directory_and_state_dict(device, architecture, tmp_path):
    model = nt.set_precision(nt.quantize_model(make_tiny_model(architecture).to(device)), "exact")
    nt.set_precision(model.lm_head, "fast")
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    restored = nt.quantize_model(make_tiny_model(architecture).to(device))
    restored.load_state_dict(model.state_dict())
    for other in (restored, hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)):
        assert list_precisions(other) == list_precisions(model) and torch.equal(
            compute_logits(other), compute_logits(model)
        )
    assert "exact" in list_precisions(hf.AutoModel.from_pretrained(tmp_path))
