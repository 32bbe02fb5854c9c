"""Tests of `quantize_model` and `dequantize_model`."""

import copy

import numpy as np
import pytest
import torch
from tiny_models import (
    MODELS,
    TOKENS,
    assert_same_logits,
    compute_error,
    compute_logits,
    compute_packed_fraction,
    make_reference_model,
    make_tiny_model,
)
from torch import nn

import nuqcodec as nq
import nuqcodec.torch as nt
from nuqcodec import models


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q2_K", "NUQ"])
@pytest.mark.parametrize("architecture", MODELS)
def test_logits_match_decoded_weights(device, architecture, recipe):
    original = make_tiny_model(architecture)
    model = nt.quantize_model(copy.deepcopy(original).to(device), recipe)
    assert compute_packed_fraction(model) > 0.8
    assert_same_logits(model, make_reference_model(model, original))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_quantize_model_matches_quantize_command_bytes(device, architecture, tmp_path):
    model = make_tiny_model(architecture, **{"num_hidden_layers" if architecture == "llama" else "n_layer": 8})
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(torch.randn_like(weight).exp() if weight.dim() == 1 else 1)  # nonuniform norm weights
    model.save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "Q3_K_M")
    state, stored = nt.quantize_model(model.to(device), "Q3_K_M").state_dict(), nq.load(tmp_path / "packed")
    packed = [name for name, info in stored.info.items() if info.packed]
    assert len({stored.info[name].type for name in packed}) > 2
    assert all(np.array_equal(state[name].numpy(), stored[name].data) for name in packed)


def save_imatrix_entry(path, name, importance):
    entry = {f"{name}.in_sum2": importance, f"{name}.counts": np.ones(1, np.float32)}
    keys = {"general.type": "imatrix", "imatrix.datasets": ["text"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    nq.save(path, entry, keys)
    return path


def test_missing_required_imatrix_entry_warns(tmp_path):
    imatrix = save_imatrix_entry(tmp_path / "imatrix.gguf", "0.weight", np.ones(256, np.float32))
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    with pytest.warns(UserWarning, match=r"Q2_K_S needs an imatrix entry for 1\.weight$"):
        nt.quantize_model(model, "Q2_K_S", imatrix=imatrix)
    assert [layer.weight.format for layer in model] == ["Q2_K", "Q2_K"]


def test_imatrix_applies_to_conv1d_inputs(tmp_path):
    model, importance = make_tiny_model("gpt2"), np.geomspace(0.01, 100, 256, dtype=np.float32)
    imatrix = save_imatrix_entry(tmp_path / "imatrix.gguf", "blk.1.ffn_up.weight", importance)
    name = "transformer.h.1.mlp.c_fc.weight"
    expected = nq.encode(model.get_parameter(name).T, "Q4_K", importance).data
    model.save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "Q4_K_M", imatrix=imatrix)
    assert np.array_equal(nq.load(tmp_path / "packed")[name].data, expected)
    assert np.array_equal(nt.quantize_model(model, imatrix=imatrix).state_dict()[name].numpy(), expected)


def test_conv1d_round_trips_through_quant_linear():
    original = make_tiny_model("gpt2")
    model = nt.quantize_model(copy.deepcopy(original), "Q8_0")
    layer, reference = model.transformer.h[0].attn.c_attn, make_reference_model(model, original)
    assert isinstance(layer, nt.QuantLinear) and (layer.in_features, layer.out_features) == (256, 768)
    nt.dequantize_model(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert model.lm_head.weight is model.transformer.wte.weight and not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_dequantize_model_keeps_dtype_that_differs_from_config():
    model = nt.quantize_model(make_tiny_model("llama", dtype="float32")).bfloat16()
    assert {weight.dtype for weight in nt.dequantize_model(model).parameters()} == {torch.bfloat16}


def test_output_layer_is_accurate_with_input_outliers(device):
    model = nn.ModuleDict({"lm_head": nn.Linear(256, 64, bias=False)})
    model.lm_head.weight.data[:, 0] = 0
    nt.quantize_model(model.to(device), "Q4_K_M")
    x = torch.randn(4, 256, device=device)
    x[:, 0] = 200
    assert compute_error(model.lm_head(x), x @ model.lm_head.weight.dequantize().T) < 5e-3


def test_quantize_model_converts_any_module_in_place(device):
    shared, calls = nn.Linear(256, 256), []
    encoder = nn.TransformerEncoderLayer(256, 4, 512, batch_first=True)
    original = nn.Sequential(shared, shared, encoder, nn.Linear(256, 10), nn.Linear(10, 32)).eval()
    model, x = copy.deepcopy(original).to(device), torch.randn(2, 5, 256)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert nt.quantize_model(model, "Q4_K", tensor_types={r"^3\.": "Q8_0"}) is model
    assert (model[1].weight.format, model[3].weight.format, type(model[4])) == ("Q4_K", "Q8_0", nn.Linear)
    with torch.no_grad():
        assert (
            compute_error(nt.set_precision(model, "exact")(x.to(device)), make_reference_model(model, original)(x))
            < 1e-4
        )
    assert len(calls) == 2 and isinstance(nt.quantize_model(nn.Linear(256, 8)), nt.QuantLinear)


def test_encode_error_leaves_model_unchanged():
    model = make_tiny_model("gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[3, 700] = torch.nan
    with pytest.raises(nq.EncodeError, match=r"\(3, 700\) of tensor 'transformer.h.1.mlp.c_fc.weight' is NaN"):
        nt.quantize_model(model)
    assert compute_packed_fraction(model) == 0 and not hasattr(model.config, "quantization_config")


def test_quantize_model_does_not_modify_shared_config():
    model = make_tiny_model("llama")
    other = type(model)(model.config)
    assert nt.quantize_model(model).config.quantization_config.recipe == "Q4_K_M"
    assert model.model.config is model.config and not hasattr(other.config, "quantization_config")


def test_quantize_model_reports_recipe_without_effect():
    with pytest.raises(ValueError, match="is a float type"):
        nt.quantize_model(make_tiny_model("llama"), "F16")
    with pytest.warns(UserWarning, match="no weights were quantized"):
        nt.quantize_model(nn.Linear(10, 10))


@pytest.mark.parametrize(("architecture", "targets"), [("llama", "all-linear"), ("gpt2", ["c_attn", "c_fc"])])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_adapters_train_on_packed_weights(device, architecture, targets, tmp_path):
    peft = pytest.importorskip("peft")
    base = nt.quantize_model(make_tiny_model(architecture).to(device))
    base_copy, tokens, losses = copy.deepcopy(base), TOKENS.to(device), []
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    reloaded = peft.PeftModel.from_pretrained(base_copy, tmp_path)
    assert torch.equal(compute_logits(reloaded), compute_logits(model))
    with pytest.raises(RuntimeError, match="load it onto the original weights"):
        model.merge_and_unload()
    expected = compute_logits(nt.set_precision(reloaded, "exact"))
    assert compute_error(compute_logits(nt.dequantize_model(reloaded).merge_and_unload()), expected) < 1e-4
