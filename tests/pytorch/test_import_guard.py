"""Tests that saved packed models get the import guard in config.json, and that other models are unaffected."""

import copy
import json
import pickle

import pytest
import transformers as hf
from tiny_models import make_tiny_model

import nuqcodec.torch as nt
from processes import run_python


def save_and_check_guard(model_or_config, directory):
    """Call `save_pretrained`, and return whether config.json has the import guard."""
    model_or_config.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    return "import nuqcodec.torch" in config.get("transformers_weights", "")


def test_import_and_saving_do_not_patch_torch_or_transformers_classes():
    script = """
    import torch, transformers as hf
    classes = [hf.PreTrainedConfig, hf.PreTrainedModel, hf.GPT2Config, hf.GPT2LMHeadModel]
    classes += [torch.Tensor, torch.nn.Module, torch.nn.Linear]
    config = hf.GPT2Config(n_layer=1, n_embd=256, n_head=4, vocab_size=32)
    hf.GPT2LMHeadModel(config).save_pretrained("before")
    originals = {cls: dict(vars(cls)) for cls in classes}

    import nuqcodec.torch
    nuqcodec.torch.quantize_model(hf.GPT2LMHeadModel(config)).save_pretrained("packed")
    hf.GPT2LMHeadModel(config).save_pretrained("after")
    assert type(config) is hf.GPT2Config
    assert open("before/config.json").read() == open("after/config.json").read()
    for cls, original in originals.items():
        patched = [name for name, value in vars(cls).items() if callable(value) and original.get(name) is not value]
        assert not patched, (cls, patched)
    """
    run_python(script)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_of_saved_model_write_guard(duplicate, tmp_path):
    model = nt.quantize_model(make_tiny_model("llama"))
    assert save_and_check_guard(model, tmp_path / "first") and save_and_check_guard(model, tmp_path / "second")
    assert save_and_check_guard(model.config, tmp_path / "config")
    other = duplicate(model)
    assert type(other.config) is hf.LlamaConfig and other.model.config is other.config
    assert other.config == model.config and model.config == other.config
    assert save_and_check_guard(other, tmp_path / "copy")


def test_saved_model_config_remains_usable(tmp_path):
    model = nt.quantize_model(make_tiny_model("llama"))
    expected = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": "float32"}
    model.save_pretrained(tmp_path)
    assert isinstance(hf.AutoModelForCausalLM.from_config(model.config), hf.LlamaForCausalLM)
    assert isinstance(model.config, hf.LlamaConfig) and model.config.to_dict() == expected


def test_dequantized_model_does_not_write_guard(tmp_path):
    model = nt.quantize_model(make_tiny_model("llama"))
    assert save_and_check_guard(model, tmp_path / "packed")
    assert not save_and_check_guard(nt.dequantize_model(model), tmp_path / "dequantized")
