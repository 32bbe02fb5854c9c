"""Tests that trainable weights receive gradients, and that requantizing cannot silently erase a fine-tune."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from tiny_models import TOKENS, compute_error, compute_logits, compute_packed_fraction, make_tiny_model

import nuqcodec.torch as nt
from nuqcodec import models

peft = pytest.importorskip("peft")


def list_trainable_names(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def list_names_with_gradients(model):
    return [name for name, weight in model.named_parameters() if weight.grad is not None]


@pytest.mark.parametrize(
    ("architecture", "targets", "saved"),
    [("llama", ["q_proj"], ["embed_tokens", "lm_head"]), ("gpt2", ["c_attn"], ["c_fc"])],
)
@pytest.mark.parametrize("quantize_first", [True, False])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_modules_to_save_train_and_load_onto_packed_or_float_base(
    device, architecture, targets, saved, quantize_first, tmp_path
):
    original, tokens = make_tiny_model(architecture).to(device), TOKENS.to(device)
    base, config = copy.deepcopy(original), peft.LoraConfig(target_modules=targets, modules_to_save=saved)
    if quantize_first:
        model = peft.get_peft_model(nt.quantize_model(base, "Q8_0"), config)
    else:
        model = nt.quantize_model(peft.get_peft_model(base, config), "Q8_0")
    optimizer, initial_logits = torch.optim.SGD(model.parameters(), 1), compute_logits(model)
    model(tokens, labels=tokens).loss.backward()
    assert list_names_with_gradients(model) == list_trainable_names(model) and "modules_to_save" in str(
        list_trainable_names(model)
    )
    optimizer.step()
    assert compute_error(compute_logits(model), initial_logits) > 0.2
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for other in (nt.quantize_model(copy.deepcopy(original), "Q8_0"), original):
        assert (
            compute_error(compute_logits(peft.PeftModel.from_pretrained(other, tmp_path)), compute_logits(model)) < 0.05
        )


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3", "mixtral"])
@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_requires_grad_dequantizes_parameter_in_place(device, architecture, duplicate):
    model = duplicate(nt.set_precision(nt.quantize_model(make_tiny_model(architecture).to(device)), "exact"))
    weights, expected = list(model.parameters()), compute_logits(model)
    for weight in weights:
        weight.requires_grad = True
    assert list(map(id, model.parameters())) == list(map(id, weights)) and compute_packed_fraction(model) == 0
    assert not any(isinstance(module, nt.QuantLinear | nt.QuantEmbedding) for module in model.modules())
    assert compute_error(compute_logits(model), expected) < 1e-4
    model(TOKENS.to(device)).logits.square().sum().backward()
    assert list_names_with_gradients(model) == list_trainable_names(model)


@pytest.mark.parametrize("quantize_on_load", [True, False])
def test_newly_initialized_head_is_not_quantized(quantize_on_load, tmp_path):
    make_tiny_model("llama", pad_token_id=0).save_pretrained(tmp_path)
    options = {"quantization_config": nt.NuqcodecConfig()} if quantize_on_load else {}
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3, **options)
    model = model if quantize_on_load else nt.quantize_model(model)
    model(TOKENS, labels=torch.tensor([0, 2])).loss.backward()
    assert compute_packed_fraction(model) > 0.99 and model.score.weight.grad.any()


@pytest.mark.parametrize("dequantize", [nt.dequantize_model, hf.PreTrainedModel.dequantize])
def test_requantizing_requires_option_before_and_after_saving(dequantize, tmp_path):
    model, load = dequantize(nt.quantize_model(make_tiny_model("llama"))), hf.AutoModelForCausalLM.from_pretrained
    model.save_pretrained(saved := tmp_path / "saved")
    for quantize in (
        lambda **options: models.quantize(saved, tmp_path / "packed", "Q4_K_M", **options),
        lambda **options: load(saved, quantization_config=nt.NuqcodecConfig(**options)),
        lambda **options: nt.quantize_model(load(saved), **options),
        lambda **options: nt.quantize_model(model, **options),
    ):
        with pytest.raises(ValueError, match=r"were dequantized.*merge any adapter into those"):
            quantize()
        quantize(allow_requantize=True)
    assert compute_packed_fraction(model) > 0.99


def test_requantizing_module_without_config_requires_option():
    model = nt.dequantize_model(nt.quantize_model(torch.nn.Sequential(torch.nn.Linear(256, 8))))
    with pytest.raises(ValueError, match="allow_requantize=True"):
        nt.quantize_model(model)
