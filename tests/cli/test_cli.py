import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors

import nuqcodec as nq
from nuqcodec import models
from nuqcodec.models.pipeline.chunking import MAX_CHUNK_SIZE
from nuqcodec.testing.oracles import compute_squared_error
from nuqcodec.testing.samples import sample_normal

TENSORS = {
    "embed_tokens.weight": sample_normal(16, 256),
    "layers.0.up.weight": sample_normal(8, 256, seed=1).astype(ml_dtypes.bfloat16),
    "layers.0.down.weight": sample_normal(8, 96, seed=2).astype(np.float16),
    "layers.0.odd.weight": sample_normal(8, 33, seed=3),
    "layers.0.norm.weight": sample_normal(256),
    "position_ids": np.arange(512).reshape(2, 256),
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "model"
    directory.mkdir()
    nq.save(directory / "model.safetensors", TENSORS, {"format": "pt"})
    (directory / "config.json").write_text('{"model_type": "tiny"}')
    for name in ("tokenizer.json", "merges.txt", "pytorch_model.bin", ".env", "token.json"):
        (directory / name).write_text(name)
    return directory


def read_directory(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_quantize_directory_writes_weights_config_and_tokenizer(model, command):
    summary = command("quantize", model, "new/out", "q4_k", 1)
    output = model.parent / "new/out"
    assert set(read_directory(output)) == {"model.safetensors", "config.json", "tokenizer.json", "merges.txt"}
    config = json.loads((output / "config.json").read_text())
    assert "import nuqcodec.torch" in config.pop("transformers_weights")
    assert config == {"model_type": "tiny", "quantization_config": {"quant_method": "nuqcodec", "recipe": "Q4_K_M"}}
    with safetensors.safe_open(output / "model.safetensors", "np") as file:
        assert set(file.keys()) == set(TENSORS) and file.metadata()["format"] == "pt"
    tensors = nq.load(output)
    formats = {"embed_tokens.weight": "Q6_K", "layers.0.up.weight": "Q4_K", "layers.0.down.weight": "Q5_0"}
    for name, original in TENSORS.items():
        if name in formats:
            np.testing.assert_array_equal(tensors[name].data, nq.encode(original, formats[name]).data)
        else:
            expected = original.astype(np.float16) if "odd" in name else original
            np.testing.assert_array_equal(tensors[name], expected, strict=True)
    assert "Q5_0 for 1 tensor whose row length (96) is not a multiple of the Q4_K block size" in summary
    assert "F16 for 1 tensor whose row length (33) is not a multiple of the Q4_K block size" in summary
    error = sum(compute_squared_error(TENSORS[name], nq.decode(tensors[name])) for name in formats)
    changed = [*formats, "layers.0.odd.weight"]
    assert f"Error: {(error / sum(compute_squared_error(TENSORS[name], 0) for name in changed)) ** 0.5:.2%}" in summary
    bits = 8 * sum(tensor.nbytes for tensor in tensors.values()) / sum(array.size for array in TENSORS.values())
    assert f"{bits:.2f} bits per weight" in summary and "threads: 1" in summary


@pytest.mark.parametrize("recipe", ["NUQ", "SFP", "Q4_0"])
def test_chunked_tensor_matches_single_encode_call(model, command, recipe):
    weights = np.resize(sample_normal(7001), (MAX_CHUNK_SIZE // 96 + 3, 96))
    weights[-1, -1] = 5
    nq.save("in.safetensors", {"w": weights})
    command("quantize", "in.safetensors", "out.safetensors", recipe, "--effort", "fast")
    written, expected = nq.load("out.safetensors")["w"], nq.encode(weights, recipe, effort="fast")
    assert written.scale == expected.scale and np.array_equal(written.data, expected.data)
    [comparison] = models.compare(nq.load("in.safetensors"), nq.load("out.safetensors"))
    assert comparison.error.squared == pytest.approx(compute_squared_error(weights, nq.decode(expected)), rel=1e-4)


@pytest.mark.parametrize("recipe", ["NUQ", "Q4_K"])
def test_nan_weight_is_reported_and_output_is_unchanged(model, command, recipe):
    command("quantize", model, "out", "Q8_0")
    weights = np.zeros((MAX_CHUNK_SIZE // 256 + 9, 256), np.float16)
    weights[-2, 5] = np.nan
    nq.save(model / "model.safetensors", {**TENSORS, "bad.weight": weights})
    before = read_directory(model.parent)
    for output in ("out", "fresh", "fresh.safetensors"):
        message = command("quantize", model, output, recipe, status=1)
        assert f"({len(weights) - 2}, 5) of tensor 'bad.weight' is NaN" in message
    assert read_directory(model.parent) == before


def test_overwriting_output_keeps_user_files(model, command):
    command("quantize", model, "out", "Q8_0")
    (model.parent / "out/notes.md").write_text("mine")
    (model / "merges.txt").unlink()
    command("quantize", model, "out", "NUQ")
    assert set(read_directory(model.parent / "out")) == {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "notes.md",
    }
    assert nq.load("out")["layers.0.up.weight"].format == "NUQ"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model", "model", "NUQ"), "is the input"),
        (("model", "link", "NUQ"), "is the input"),
        (("model", "model/model.safetensors", "NUQ"), "is the input"),
        (("model/model.safetensors", "link/model.safetensors", "NUQ"), "is the input"),
        (("model", "other", "NUQ"), "already contains model.safetensors"),
        (("model", "model/merges.txt", "NUQ"), "is an existing file"),
        (
            ("model", "out.gguf", "NUQ"),
            ".gguf has no type for NUQ, the type of tensor 'layers.0.up.weight'; write .safetensors or .sbs",
        ),
        (("model", "out.sbs", "Q4_K"), "write .gguf or .safetensors"),
        (("model", "out.sbs", "NUQ"), "no type for I64"),
        (("model/model.safetensors", "out", "NUQ"), "must be .safetensors"),
        (("model", "out", "Q8_K"), "for activations"),
        (("model", "out", "Q7"), "the recipes are Q2_K"),
        (("model", "out", "NUQ", "9999"), "thread count"),
        (("model", "out", "NUQ", "--backend", "nowhere"), "no backend named"),
        (("missing", "out", "NUQ"), "neither a file"),
        (("directory/missing.safetensors", "out", "NUQ"), "neither a file"),
        (("done", "out", "Q8_0"), "already quantized"),
        (("done/model.safetensors", "out.safetensors", "Q8_0"), "already quantized"),
    ],
)
def test_quantize_rejects_invalid_arguments_without_writing(model, command, arguments, message):
    (model.parent / "link").symlink_to(model)
    (model.parent / "other").mkdir()
    nq.save("other/model.safetensors", TENSORS)
    command("quantize", model, "done", "NUQ")
    before = read_directory(model.parent)
    assert message in command("quantize", *arguments, status=1)
    assert read_directory(model.parent) == before


INTERRUPTIONS = {
    "full_disk": ("resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))", 1),
    "terminate": ("os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM),
    "hangup": (
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); os.fsync = lambda _: signal.raise_signal(signal.SIGHUP)",
        128 + signal.SIGHUP,
    ),
    "interrupt": ("os.fsync = lambda _: signal.default_int_handler(2, None)", 128 + signal.SIGINT),
    "kill": ("os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL),
}


@pytest.mark.skip_under_sanitizers
@pytest.mark.parametrize("interruption", INTERRUPTIONS)
@pytest.mark.parametrize("output", ["out", "fresh", "out/model.safetensors"])
def test_interrupted_quantize_preserves_previous_output(model, command, interruption, output):
    command("quantize", model, "out", "Q8_0")
    before = read_directory(model.parent)
    setup, expected_status = INTERRUPTIONS[interruption]
    source = f"import os, resource, signal; from nuqcodec.cli import main; {setup}; raise SystemExit(main())"
    result = subprocess.run([sys.executable, "-B", "-c", source, "quantize", model, output, "NUQ"], capture_output=True)
    assert result.returncode == expected_status and b"Traceback" not in result.stderr
    after = read_directory(model.parent)
    assert {name: after[name] for name in after if interruption != "kill" or ".partial" not in name} == before


@pytest.mark.parametrize(("type", "dtype"), [("F32", "float32"), ("f16", "float16"), ("bfloat16", "bfloat16")])
def test_dequantize_writes_float_directory(model, command, type, dtype):
    command("quantize", model, "packed", "NUQ")
    command("dequantize", "packed", "dequantized", "--type", type)
    assert json.loads(Path("dequantized/config.json").read_text()) == {
        "model_type": "tiny",
        "nuqcodec_dequantized": True,
    }
    dequantized = nq.load("dequantized")
    for name, tensor in nq.load("packed").items():
        expected = nq.decode(tensor, dtype) if isinstance(tensor, nq.QuantizedTensor) else tensor
        np.testing.assert_array_equal(dequantized[name], expected, strict=True)
    command("quantize", "--allow-requantize", "dequantized", "again", "Q8_0")


def test_quantize_rejects_third_party_quantization(model, command):
    (model / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    assert "by another tool" in command("quantize", "--allow-requantize", model, "out", "Q8_0", status=1)


def test_safetensors_to_gguf_preserves_tensors_and_reports_limits(model, command):
    long_name = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_out.0.weight"
    extra = {
        long_name: sample_normal(4, 256),
        "patch.weight": sample_normal(2, 2, 2, 2, 2),
        "mask": np.eye(3, dtype=bool),
    }
    nq.save("in.safetensors", TENSORS | extra)
    summary = command("quantize", "in.safetensors", "out.gguf", "Q4_K_M")
    assert "llama.cpp cannot run this file" in summary and "63 bytes in a name" in summary and "4 dimensions" in summary
    written = nq.load("out.gguf")
    assert [(name, t.shape) for name, t in written.items()] == [
        (name, t.shape) for name, t in (TENSORS | extra).items()
    ]
    assert (written.info[long_name].type, written.info["patch.weight"].type) == ("Q4_K", "F16")
    np.testing.assert_array_equal(written["mask"], np.eye(3, dtype=np.int8), strict=True)


def test_sbs_output_uses_only_nuq_and_sfp(model, command):
    nq.save(
        "in.sbs",
        {"c_embedding": sample_normal(8, 256), "att_w_0": sample_normal(3, 99), "lm_head": sample_normal(8, 256)},
        {"config": b"x"},
    )
    command("quantize", "in.sbs", "out.sbs", "NUQ")
    written = nq.load("out.sbs")
    assert (written["att_w_0"].format, written["lm_head"].format, written.metadata) == ("NUQ", "SFP", {"config": b"x"})
    assert written["att_w_0"].scale == nq.encode(sample_normal(3, 99), "NUQ").scale


def test_inspect_lists_tensors_and_totals(model, command):
    command("quantize", model, "out", "NUQ")
    listing = command("inspect", "out")
    assert re.search(r"layers.0.up.weight +NUQ +8 x 256 +1.2 kB +4.50", listing)
    assert re.search(r"total +6 +7,944", listing)


def test_inspect_escapes_control_characters_in_names(model, command):
    nq.save("odd.safetensors", {"a\x1b[2J\nb": sample_normal(2)})
    assert r"a\x1b[2J\nb" in command("inspect", "odd.safetensors")


def test_compare_reports_measured_and_unmeasured_tensors(model, command):
    packed = nq.encode(TENSORS["embed_tokens.weight"], "Q4_K")
    changes = {
        "embed_tokens.weight": packed,
        "layers.0.odd.weight": sample_normal(3),
        "position_ids": np.ones((2, 256), int),
    }
    nq.save("other.safetensors", TENSORS | changes | {"extra": sample_normal(1)})
    listing = command("compare", model, "other.safetensors")
    difference = nq.decode(packed) - TENSORS["embed_tokens.weight"]
    relative = np.linalg.norm(difference) / np.linalg.norm(TENSORS["embed_tokens.weight"])
    assert re.search(rf"embed_tokens.weight +Q4_K +{relative:.3%} +{abs(difference).max():.3g}", listing)
    for pattern in ("norm.weight .* identical", "odd.weight .* shapes differ", "ids .* differs", "extra .* only in"):
        assert re.search(pattern, listing)
    assert "Not measured: 3 tensors" in listing


def test_backends_lists_cpu_backend(command):
    assert re.search(
        rf"cpu: {nq.codec.get_isa()}.*\n  encode, feedback, decode, linear, indexed_linear: all formats",
        command("backends"),
    )


@pytest.mark.hub
def test_quantize_hub_model(model, command):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command("quantize", name, "smol-nuq", "NUQ")
    original, quantized = nq.load(models.locate(name)), nq.load("smol-nuq")
    assert list(quantized) == list(original) and (model.parent / "smol-nuq/tokenizer.json").exists()
    for name, tensor in quantized.items():
        if original[name].ndim == 2:
            assert tensor.format == ("Q8_0" if "embed" in name else "NUQ")
            assert compute_squared_error(original[name], nq.decode(tensor)) < 0.01 * compute_squared_error(
                original[name], 0
            )
