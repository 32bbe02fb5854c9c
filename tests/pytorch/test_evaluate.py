"""Tests `nuqcodec.torch.evaluate` and the evaluate command on small synthetic models."""

import json
import math

import numpy as np
import pytest
import torch
import transformers as hf
from synthetic_text import TEXT, save_gguf, save_tokenizer
from tiny_models import make_tiny_model
from torch.nn import functional

import nuqcodec.torch as nt
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models


@pytest.fixture(scope="module")
def model_root(tmp_path_factory):
    """A directory of small models and a text."""
    model_root = tmp_path_factory.mktemp("evaluate")
    save_tokenizer(model_root / "original")
    torch.manual_seed(0)
    make_tiny_model("llama", initializer_range=0.05).bfloat16().save_pretrained(model_root / "original")
    make_tiny_model("bert").save_pretrained(model_root / "bert")
    make_tiny_model("llama", vocab_size=352).save_pretrained(model_root / "other_vocabulary")
    models.quantize(model_root / "original", model_root / "quantized", "Q3_K_S")
    models.dequantize(model_root / "quantized", model_root / "dequantized")
    (model_root / "text").write_text(TEXT)
    return model_root


def test_evaluate_matches_reference_metrics(device, model_root):
    result = nt.evaluate(
        model_root / "original",
        model_root / "quantized",
        model_root / "text",
        chunks=3,
        context=64,
        device=device,
        precision="exact",
    )
    chunks = (
        hf.AutoTokenizer.from_pretrained(model_root / "original")(TEXT, return_tensors="pt")
        .input_ids[0, :192]
        .view(3, 64)
    )
    chunks[:, 0] = 1
    with torch.no_grad():
        loaded = (
            hf.AutoModelForCausalLM.from_pretrained(model_root / name, dtype=torch.float32)
            for name in ("original", "dequantized")
        )
        original_log_probabilities, quantized_log_probabilities = (
            model(chunks).logits[:, 32:-1].flatten(0, 1).double().log_softmax(-1) for model in loaded
        )
    divergences = (
        functional.kl_div(quantized_log_probabilities, original_log_probabilities, log_target=True, reduction="none")
        .sum(-1)
        .numpy()
    )
    nll = functional.nll_loss(quantized_log_probabilities, chunks[:, 33:].flatten(), reduction="none").numpy()
    assert (result.tokens, result.chunks, result.precision) == (93, 3, "exact")
    assert result.kl_divergence == pytest.approx(
        (divergences.mean(), divergences.std(ddof=1) / math.sqrt(93)), rel=1e-3
    )
    assert result.perplexity == pytest.approx(
        np.exp(nll.mean()) * np.array([1, nll.std(ddof=1) / math.sqrt(93)]), rel=1e-3
    )
    assert result.perplexity_ratio.value == pytest.approx(result.perplexity.value / result.original_perplexity.value)
    assert result.top_token_agreement.value == pytest.approx(
        (original_log_probabilities.argmax(-1) == quantized_log_probabilities.argmax(-1)).numpy().mean()
    )


def test_evaluate_command_ignores_bom_and_crlf(command, model_root, tmp_path):
    (tmp_path / "windows").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n").encode())
    arguments = ("evaluate", model_root / "original", model_root / "quantized", "--context", 1024, "--text")
    expected = json.loads(command(*arguments, model_root / "text", "--json"))
    assert expected["chunks"] == 3 and expected == json.loads(command(*arguments, tmp_path / "windows", "--json"))
    assert expected["precision"] == "per-layer"
    assert f"{expected['kl_divergence']['value']:.6f}" in command(*arguments, model_root / "text")


@pytest.mark.parametrize(
    ("content", "quantized", "options", "message"),
    [
        (b" \n", "quantized", [], "is empty"),
        (b"caf\xe9 au lait", "quantized", [], "not UTF-8"),
        (TEXT.encode("utf-16-le"), "quantized", [], "not UTF-8"),
        (b"w3 w4", "quantized", [], "has 3 tokens, fewer than one chunk of 512"),
        (None, "quantized", ["--context", 4096], "exceeds the model's maximum context length (2,048)"),
        (None, "quantized", ["--chunks", 0], "chunks must be at least 1, got 0"),
        (None, "quantized", ["--device", "gpu"], "'gpu' cannot be used"),
        (None, "other_vocabulary", [], "vocabulary sizes differ: 320 and 352"),
        (None, "bert", [], "not a causal language model"),
        (None, "quantized/model.safetensors", [], "neither a GGUF file nor a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_evaluate_command_rejects_invalid_input(command, model_root, tmp_path, content, quantized, options, message):
    (tmp_path / "text").write_bytes(content or TEXT.encode())
    assert message in command(
        "evaluate", model_root / "original", model_root / quantized, "--text", tmp_path / "text", *options, status=1
    )


@pytest.mark.llamacpp
def test_evaluate_matches_llama_perplexity(tmp_path):
    original, quantized = (
        save_gguf(tmp_path / "original.gguf", SyntheticModel(kv_head_count=2)),
        tmp_path / "quantized.gguf",
    )
    models.quantize(original, quantized, "Q3_K_M")
    (tmp_path / "text").write_text(TEXT)
    llama_programs.save_logits(original, tmp_path / "text", tmp_path / "logits", 4)
    result = nt.evaluate(original, quantized, tmp_path / "text", chunks=4)
    for name, (value, error) in llama_programs.evaluate_model(quantized, tmp_path / "logits").items():
        assert abs(getattr(result, name).value - value) < error
        assert getattr(result, name).standard_error == pytest.approx(error, rel=0.1)
