"""Layers, models and state dicts saved by 0.1.0 still load. The files in data/version1 are frozen."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from nuqcodec.torch import NuqcodecConfig, PackedWeight, dequantize_model, quantize_model, set_precision
from processes import run_command
from reference_data import DATA_DIRECTORY

DATA = DATA_DIRECTORY / "version1"
EXPECTED = {name: torch.from_numpy(array) for name, array in np.load(DATA / "expected.npz").items()}


@pytest.fixture
def modules(device):
    return torch.load(DATA / "modules.pt", map_location=device, weights_only=False)


def assert_sequential_output(model, device):
    set_precision(model, "exact")
    torch.testing.assert_close(model(torch.arange(16, device=device)).cpu(), EXPECTED["sequential_output"])


def assert_gpt2_logits(model):
    set_precision(model, "exact")
    torch.testing.assert_close(model(torch.arange(8)[None]).logits, EXPECTED["gpt2_logits"], atol=1e-4, rtol=1e-4)


def test_pickled_layers_keep_weights_and_precision(modules, device):
    output = modules["linear"](torch.eye(256, device=device) + 2**-12)  # 8-bit activations would drop the offset
    weights = EXPECTED["values_Q4_K"]
    torch.testing.assert_close(output.cpu(), weights.T + weights.sum(1) * 2**-12 + torch.arange(11))
    assert torch.equal(modules["embedding"](torch.arange(3, device=device)).cpu(), EXPECTED["values_NUQ"])
    assert isinstance(modules["weight"], PackedWeight)
    assert torch.equal(modules["weight"].dequantize().cpu(), EXPECTED["values_Q8_0"])
    assert isinstance(modules["config"], NuqcodecConfig) and modules["config"].recipe == "Q5_K_M"


def test_pickled_model_runs_saves_and_dequantizes(modules, device):
    model = modules["model"]
    assert model[0].weight is model[3].weight
    for name, tensor in torch.load(DATA / "state_dict.pt").items():
        if not name.endswith("_format"):  # these entries now hold the precision too
            assert torch.equal(model.state_dict()[name].cpu(), tensor)
    assert_sequential_output(model, device)
    model.load_state_dict(model.state_dict())
    dequantize_model(model)
    assert type(model[2]) is Conv1D
    torch.testing.assert_close(model(torch.arange(16, device=device)).cpu(), EXPECTED["sequential_output"])


def test_state_dict_loads_into_new_model(device):
    model = nn.Sequential(nn.Embedding(16, 64), nn.Linear(64, 32), Conv1D(64, 32), nn.Linear(64, 16, bias=False))
    quantize_model(model.to(device), "Q8_0")
    model.load_state_dict(torch.load(DATA / "state_dict.pt"))
    assert_sequential_output(model, device)


def test_pickle_loads_before_nuqcodec_is_imported(tmp_path):
    source = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)['weight'].format)"
    assert run_command([sys.executable, "-c", source, DATA / "modules.pt"], tmp_path).strip() == "Q8_0"


def test_saved_transformers_model_loads():
    assert_gpt2_logits(AutoModelForCausalLM.from_pretrained(DATA / "gpt2"))


def test_pickled_transformers_model_runs_and_saves(tmp_path):
    model = torch.load(DATA / "gpt2.pt", weights_only=False)
    assert_gpt2_logits(model)
    model.save_pretrained(tmp_path)
    assert_gpt2_logits(AutoModelForCausalLM.from_pretrained(tmp_path))
