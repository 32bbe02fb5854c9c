"""Tests GPTQ calibration, sensitivities and imatrix measurement on small synthetic models."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from synthetic_text import TEXT, save_gguf, save_tokenizer
from tiny_models import make_tiny_model

import nuqcodec as nq
import nuqcodec.torch as nt
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec import models
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.torch.calibration import layerwise_model


@pytest.fixture(scope="module")
def model_root(tmp_path_factory):
    """A directory of small models, a calibration text and a held-out text."""
    model_root = tmp_path_factory.mktemp("calibrate")
    torch.manual_seed(0)
    settings = {
        "gpt2": {"n_positions": 256},
        "mixtral": {"num_hidden_layers": 1},
        # With two experts of four, a few rerouted tokens change the KL divergence by more than calibration does.
        "gpt_oss": {"num_experts_per_tok": 4},
    }
    for kind in ("llama", "gpt2", "gemma3", "mixtral", "gpt_oss", "bert"):
        make_tiny_model(kind, initializer_range=0.05, **settings.get(kind, {})).save_pretrained(model_root / kind)
        save_tokenizer(model_root / kind)
    make_tiny_model("mixtral", num_hidden_layers=1, num_experts_per_tok=1).save_pretrained(model_root / "sparse")
    save_tokenizer(model_root / "sparse")
    save_gguf(model_root / "model.gguf", SyntheticModel(kv_head_count=2, is_tied=False))
    (model_root / "text").write_text(TEXT)
    (model_root / "held_out").write_text(" ".join(reversed(TEXT.split())))
    return model_root


def measure_kl_divergence(model_root, original, quantized):
    return nt.evaluate(
        original, quantized, model_root / "held_out", chunks=2, context=128, precision="fine"
    ).kl_divergence.value


def make_output_path(source, directory, name):
    return directory / f"{name}{source.suffix}"


@pytest.mark.parametrize(
    ("source", "recipe", "dtype"),
    [
        ("model.gguf", "Q3_K_M", torch.float32),
        ("llama", "NUQ", None),
        ("gpt2", "Q2_K", None),
        ("gemma3", "IQ4_NL", None),
        ("mixtral", "Q4_0", None),
        ("gpt_oss", "Q4_0", None),
    ],
)
def test_calibration_reduces_kl_divergence_on_held_out_text(
    model_root, tmp_path, monkeypatch, device, source, recipe, dtype
):
    if dtype:
        monkeypatch.setattr(layerwise_model, "select_matmul_dtype", lambda device: dtype)
    source = model_root / source
    uncalibrated, calibrated = (
        make_output_path(source, tmp_path, "uncalibrated"),
        make_output_path(source, tmp_path, "calibrated"),
    )
    uncalibrated_tensors = models.quantize(source, uncalibrated, recipe).tensors
    report = models.quantize(
        source, calibrated, recipe, calibration=nt.Calibration(model_root / "text", 4, device=device)
    )
    assert {name: tensor.after.type for name, tensor in report.tensors.items()} == {
        name: tensor.after.type for name, tensor in uncalibrated_tensors.items()
    }
    quantized_count = sum(tensor.after.packed for tensor in report.tensors.values())
    is_tied = not any("lm_head" in name or name == "output.weight" for name in uncalibrated_tensors)
    assert any(
        note.startswith(f"Calibrated: {quantized_count - (not is_tied)} of {quantized_count} ") for note in report.notes
    )
    assert measure_kl_divergence(model_root, source, calibrated) < 0.95 * measure_kl_divergence(
        model_root, source, uncalibrated
    )


def test_calibration_handles_lm_head_with_fewer_rows_than_columns(model_root, tmp_path):
    make_tiny_model("llama", hidden_size=512, num_hidden_layers=1, tie_word_embeddings=False).save_pretrained(
        tmp_path / "wide"
    )
    save_tokenizer(tmp_path / "wide")
    report = models.quantize(
        tmp_path / "wide", tmp_path / "out", "Q8_0", calibration=nt.Calibration(model_root / "text", 2)
    )
    assert report.tensors["lm_head.weight"].error.relative < 0.02


def test_calibration_rejects_model_that_uses_unloaded_weight(model_root, tmp_path, monkeypatch):
    def forward_without_lm_head_call(self, tokens, **options):
        return self.model(tokens).last_hidden_state @ self.lm_head.weight.T

    monkeypatch.setattr(hf.LlamaForCausalLM, "forward", forward_without_lm_head_call)
    with pytest.raises(ValueError, match="cannot be calibrated"):
        models.quantize(
            model_root / "llama", tmp_path / "out", "Q8_0", calibration=nt.Calibration(model_root / "text", 1)
        )


def test_calibration_loads_at_most_two_layers(model_root, tmp_path):
    source = save_gguf(tmp_path / "deep.gguf", SyntheticModel(layer_count=4))
    session, loaded_layer_counts = nt.Calibration(model_root / "text", 1).open_session(source, ()), []
    for _ in session.iter_gptq_tasks(session.names):
        loaded_layer_counts.append(
            sum(not layer.mlp.up_proj.weight.is_meta for layer in session.layerwise_model.layers)
        )
    assert len(loaded_layer_counts) == 29 and max(loaded_layer_counts) == 2
    assert all(weight.is_meta for weight in session.layerwise_model.model.parameters())


def test_calibration_ignores_bom_and_crlf(command, model_root, tmp_path):
    (tmp_path / "windows").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n").encode())
    for text in (model_root / "text", tmp_path / "windows"):
        arguments = (
            "--calibrate",
            text,
            "--chunks",
            1,
            model_root / "model.gguf",
            tmp_path / f"{text.name}.gguf",
            "Q2_K_S",
        )
        assert "on 512 tokens" in command("quantize", *arguments)
    assert (tmp_path / "text.gguf").read_bytes() == (tmp_path / "windows.gguf").read_bytes()


def test_two_token_text_does_not_increase_weight_error(model_root, tmp_path):
    (tmp_path / "text").write_text("w5")
    source = model_root / "sparse"  # a mixture-of-experts model, calibrated on two tokens
    models.quantize(source, tmp_path / "uncalibrated", "Q4_K_M")
    models.quantize(source, tmp_path / "short", "Q4_K_M", calibration=nt.Calibration(tmp_path / "text"))
    short, uncalibrated = (
        models.compare(nq.load(source), nq.load(tmp_path / name)) for name in ("short", "uncalibrated")
    )
    assert all(
        actual.error.relative < 1.02 * reference.error.relative
        for actual, reference in zip(short, uncalibrated, strict=True)
        if reference.error
    )


@pytest.mark.parametrize(
    ("content", "source", "options", "message"),
    [
        (b"\xef\xbb\xbf\r\n", "llama", [], "is empty"),
        (b"caf\xe9 au lait", "llama", [], "not UTF-8"),
        (None, "llama", ["--chunks", 0], "chunks must be at least 1, got 0"),
        (None, "llama", ["--device", "abacus"], "the device 'abacus' cannot be used"),
        (None, "bert", [], "not a causal language model"),
        (None, "llama/model.safetensors", [], "neither a GGUF file nor a directory"),
        (None, "gpt2", [], "cannot be calibrated: the input dimension of its layers is not the last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calibration_rejects_invalid_input(command, model_root, tmp_path, content, source, options, message):
    (tmp_path / "text").write_bytes(content or TEXT.encode())
    arguments = (
        "--calibrate",
        tmp_path / "text",
        *options,
        model_root / source,
        tmp_path / "out.safetensors",
        "Q4_K_M",
    )
    assert message in command("quantize", *arguments, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_interrupt_removes_output_and_restores_torch_state(model_root, tmp_path):
    def raise_interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibration = nt.Calibration(model_root / "text", 1)
        models.quantize(
            model_root / "llama", tmp_path / "out", "Q4_K_M", calibration=calibration, progress=raise_interrupt
        )
    assert not list(tmp_path.iterdir()) and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_sensitivity_predicts_kl_divergence_from_weight_noise(model_root, device):
    session = nt.Calibration(model_root / "text", 4, device=device).open_session(model_root / "llama", ())
    measured, model = session.measure_sensitivities(), hf.AutoModelForCausalLM.from_pretrained(model_root / "llama")
    with torch.no_grad():
        original = model(session.chunks).logits.log_softmax(-1)
        for name in (
            "embed_tokens",
            "layers.0.mlp.up_proj",
            "layers.1.self_attn.q_proj",
            "layers.1.mlp.down_proj",
        ):
            weight = model.get_parameter(name := f"model.{name}.weight")
            weight += (noise := 0.002 * torch.randn_like(weight))
            actual = (original.exp() * (original - model(session.chunks).logits.log_softmax(-1))).sum(-1).mean()
            weight -= noise
            rows, columns = measured[name]
            assert rows @ noise.square().numpy() @ columns == pytest.approx(
                float(actual),
                rel=0.25
                if "layers.1" in name
                else 0.5,  # errors in earlier layers are also correlated across tokens by attention
            )


def test_target_size_gives_lower_kl_divergence_than_recipe(command, model_root, tmp_path, device):
    source, options = model_root / "model.gguf", ("--calibrate", model_root / "text", "--chunks", 2, "--device", device)
    command("quantize", *options, source, tmp_path / "recipe.gguf", "Q3_K_M")
    size = (tmp_path / "recipe.gguf").stat().st_size
    report = json.loads(
        command("quantize", *options, "--target-size", size, source, tmp_path / "allocated.gguf", "--json")
    )
    assert 0.97 * size < (tmp_path / "allocated.gguf").stat().st_size <= size
    assert any("measured on the text" in note for note in report["notes"])
    assert measure_kl_divergence(model_root, source, tmp_path / "allocated.gguf") < measure_kl_divergence(
        model_root, source, tmp_path / "recipe.gguf"
    )


def test_imatrix_matches_mean_squares_of_inputs(command, model_root, tmp_path, device):
    assert "on 1,024 tokens" in command(
        "imatrix",
        model_root / "llama",
        tmp_path / "out",
        "--text",
        model_root / "text",
        "--chunks",
        2,
        "--device",
        device,
    )
    model, entries = hf.AutoModelForCausalLM.from_pretrained(model_root / "llama"), read_imatrix(tmp_path / "out")
    chunks = (
        hf.AutoTokenizer.from_pretrained(model_root / "llama")(TEXT, return_tensors="pt")
        .input_ids[0, :1024]
        .view(2, 512)
    )
    chunks[:, 0] = 1
    mean_squares, layer = {}, model.model.layers[1]
    hooked_modules = {
        "blk.1.attn_k": layer.self_attn.k_proj,
        "blk.1.ffn_down": layer.mlp.down_proj,
        "token_embd": model.lm_head,
    }
    for name, module in hooked_modules.items():
        module.register_forward_pre_hook(
            lambda _, x, name=name: mean_squares.update({name: x[0].square().mean((0, 1))})
        )
    with torch.no_grad():
        model(chunks)
    assert len(entries) == 15 and (entries.dataset, entries.chunks) == ("text", 2)
    for name in hooked_modules:
        assert entries[f"{name}.weight"] == pytest.approx(mean_squares[name].numpy(), rel=0.03)


@pytest.mark.parametrize(("source", "count"), [("gpt2", "9 of 9"), ("mixtral", "14 of 15"), ("gpt_oss", "7 of 8")])
def test_quantize_matches_imatrix_entries_to_source_model(model_root, tmp_path, source, count):
    nt.save_imatrix(model_root / source, tmp_path / "imatrix.gguf", model_root / "text", chunks=1)
    report = models.quantize(model_root / source, None, "Q4_K_M", imatrix=tmp_path / "imatrix.gguf", dry_run=True)
    assert f"Importance: for {count} quantized tensors" in report.notes


def test_imatrix_of_fused_experts_has_llama_cpp_entries(model_root, tmp_path):
    nt.save_imatrix(model_root / "gpt_oss", tmp_path / "imatrix.gguf", model_root / "text", chunks=1)
    entries = read_imatrix(tmp_path / "imatrix.gguf")
    assert [entries[f"blk.0.ffn_{role}_exps.weight"].size for role in ("gate", "up", "down")] == [1024, 1024, 384]


@pytest.mark.parametrize("output", ["text", "model.gguf", "llama"])
def test_imatrix_rejects_input_file_or_directory_as_output(command, model_root, output):
    assert "the output" in command(
        "imatrix", model_root / "model.gguf", model_root / output, "--text", model_root / "text", status=1
    )


@pytest.mark.llamacpp
@pytest.mark.parametrize("experts", [0, 4])
def test_imatrix_matches_llama_imatrix_and_loads_in_llama_quantize(model_root, tmp_path, experts):
    source, actual_path, expected_path = model_root / "model.gguf", tmp_path / "actual.gguf", tmp_path / "expected.gguf"
    if experts:
        norms = {f"blk.{i}.attn_{kind}_norm.weight": np.ones(64, np.float32) for i in range(2) for kind in "qk"}
        tensors = nq.load(
            save_gguf(
                tmp_path / "without_norms.gguf", SyntheticModel("qwen3moe", expert_count=experts, intermediate_size=768)
            )
        )
        settings = {"qwen3moe.attention.key_length": 64, "qwen3moe.expert_feed_forward_length": 768}
        nq.save(source := tmp_path / "experts.gguf", {**tensors, **norms}, tensors.metadata | settings)
    nt.save_imatrix(source, actual_path, model_root / "text", chunks=3)
    llama_programs.save_imatrix(source, model_root / "text", expected_path, 3)
    entries = read_imatrix(actual_path)
    for name, values in read_imatrix(expected_path).items():
        if "gate_inp" not in name:
            assert np.linalg.norm(entries[name] - values) < 0.1 * np.linalg.norm(values)
    llama_programs.run_program("quantize", "--imatrix", actual_path, source, tmp_path / "quantized.gguf", "Q2_K_S")
    assert nq.load(tmp_path / "quantized.gguf").metadata["quantize.imatrix.entries_count"] == len(entries)


@pytest.mark.llamacpp
def test_calibration_gives_lower_kl_divergence_than_llama_quantize(model_root, tmp_path):
    source, quantized, logits = model_root / "model.gguf", tmp_path / "quantized.gguf", tmp_path / "logits"
    llama_programs.save_logits(source, model_root / "held_out", logits, 2)
    llama_programs.save_imatrix(source, model_root / "text", tmp_path / "imatrix.gguf", 4)
    llama_programs.run_program("quantize", "--imatrix", tmp_path / "imatrix.gguf", source, quantized, "Q3_K_M")
    reference_divergence, size = llama_programs.measure_kl_divergence(quantized, logits)[0], quantized.stat().st_size
    for options in ({"recipe": "Q3_K_M"}, {"target_size": size}):
        models.quantize(source, quantized, calibration=nt.Calibration(model_root / "text", 4), **options)
        assert llama_programs.measure_kl_divergence(quantized, logits)[0] < 0.7 * reference_divergence
