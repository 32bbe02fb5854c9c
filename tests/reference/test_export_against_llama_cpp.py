"""Compares exported checkpoints with the files of llama.cpp's converter, and llama.cpp's outputs with transformers'."""

from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
import pytest

import nuqcodec as nq
from asv_benches.baselines import llama_programs
from llama_converter import convert_checkpoints
from nuqcodec import models

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

from synthetic_checkpoints import CASES, write_synthetic_checkpoint  # noqa: E402

pytestmark = pytest.mark.llamacpp

HUB_MODELS = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
# With GPT-2's odd vocabulary size, llama-results overflows a buffer unless the token count, 32, is a multiple of 4.
TEXT = (
    "So the quick brown fox doesn't jump; def add(first, second): return first + second 3 33 1234567, "
    "and the end of it all"
)
CONTEXT_LENGTH = 256
OPTIONS = ["--threads", 1, "--fit", "off", "--flash-attn", "off"]  # flash attention accumulates in float16
MAX_ERROR = 6e-3
"""llama.cpp rounds activations to float16, which causes a relative error of 0.0006 in two layers and 0.004 in 62."""

CONVERTER_INPUTS = {
    # The converter rejects the stacked experts of these families, so it reads the same weights in the older layout.
    "mixtral_v5": ("mixtral",),
    "granite_moe_v5": ("granite_moe",),
    "deepseek_v3_v5": ("deepseek_v3",),
    "glm4_moe_v5": ("glm4_moe", "--no-mtp"),
    # By default it declares the config's MTP layer even if the weights lack it, and llama.cpp rejects that file.
    "qwen35_text": ("qwen35_text", "--no-mtp"),
    "qwen35_moe_text": ("qwen35_moe_text", "--no-mtp"),
}
"""The converter's input and options, for the cases that it cannot convert as they are."""
MXFP4_CASE = "gpt_oss_mxfp4"
UNCONVERTED_TENSOR = "per_layer_model_proj.weight"
"""llama-quantize never changes this matrix's type, so it keeps the checkpoint's. The converter writes F16."""
KEYS_THAT_CONVERTER_OMITS = {
    "deepseek_v3_no_q_lora": ["attention.q_lora_rank"],  # llama.cpp requires it, except for certain layer counts
    "gemma4_text_v5": ["final_logit_softcapping"],  # without a 0, llama.cpp would cap the logits at 30
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    directory: Path
    converted_path: Path
    """The converter's F16 file."""
    exported_path: Path
    """Our F16 file."""
    model: torch.nn.Module

    def measure_error(self, path, *arguments):
        pooling = CASES[self.name].pooling if self.name in CASES else {"MiniLM": "mean_tokens"}.get(self.name)
        return measure_error(self.model, pooling, path, *arguments)


@pytest.fixture(scope="module")
def conversions(request, tmp_path_factory):
    """The directory, the converter's file and, for a synthetic one, the model, of each selected checkpoint by name."""
    root, results, jobs = tmp_path_factory.mktemp("export"), {}, []
    items = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    for name in dict.fromkeys(filter(None, (item.callspec.params.get("checkpoint") for item in items))):
        converted_path = root / f"{name}.gguf"
        if name in HUB_MODELS:
            directory = converter_input = models.locate(HUB_MODELS[name])
            model, options, pre_tokenizer = None, [], None
        else:
            model = write_synthetic_checkpoint(directory := root / name, name)
            input_name, *options = CONVERTER_INPUTS.get(name, [name])
            if not (converter_input := root / input_name).exists():
                write_synthetic_checkpoint(converter_input, input_name)
            pre_tokenizer = CASES[name].tokenizer_style.pre
        jobs.append(([converter_input, "--outfile", converted_path, "--outtype", "f16", *options], pre_tokenizer))
        results[name] = directory, converted_path, model
    convert_checkpoints(jobs)
    return results


@pytest.fixture(scope="module", params=[*CASES, *(pytest.param(name, marks=pytest.mark.hub) for name in HUB_MODELS)])
def checkpoint(request, conversions):
    directory, converted_path, model = conversions[request.param]
    if model is None:
        model_class = getattr(hf, hf.AutoConfig.from_pretrained(directory).architectures[0])
        model = model_class.from_pretrained(directory, dtype=torch.float32)
    models.quantize(directory, exported_path := converted_path.with_suffix(".exported.gguf"), "F16")
    yield Checkpoint(request.param, directory, converted_path, exported_path, model)
    exported_path.unlink()


def read_model_metadata(path):
    """Return the types and values of the keys that affect llama.cpp, with its defaults for some optional ones."""
    stored = nq.load(path).metadata
    architecture = stored["general.architecture"]
    prefixes = ("general.architecture", "general.file_type", "general.sampling.", "tokenizer.", f"{architecture}.")
    metadata = {
        key.removeprefix(f"{architecture}."): (
            stored.types[key],
            value.tolist() if isinstance(value, np.ndarray) else value,
        )
        for key, value in stored.items()
        if key.startswith(prefixes)
    }
    head_size = "uint32", metadata["embedding_length"][1] // metadata["attention.head_count"][1]
    defaults = {"attention.key_length": head_size, "attention.value_length": head_size}
    defaults["rope.freq_base"] = "float32", 10000.0
    if metadata["tokenizer.ggml.model"][1] == "gpt2":
        defaults["tokenizer.ggml.add_space_prefix"] = "bool", False
    return defaults | metadata


def test_metadata_matches_converter(checkpoint):
    actual, expected = map(read_model_metadata, (checkpoint.exported_path, checkpoint.converted_path))
    for key in KEYS_THAT_CONVERTER_OMITS.get(checkpoint.name, []):
        assert key not in expected
        del actual[key]
    if checkpoint.name == MXFP4_CASE:  # the converter names the experts' type, and we name the recipe
        expected["general.file_type"] = "uint32", gguf.LlamaFileType.MOSTLY_F16
    assert actual == expected


def test_tensors_match_converter(checkpoint):
    actual, expected = (nq.load(path) for path in (checkpoint.exported_path, checkpoint.converted_path))
    assert sorted(actual) == sorted(expected)
    for name in expected:
        expected_type = "BF16" if name == UNCONVERTED_TENSOR else expected.info[name].type
        assert (actual.info[name].type, actual.info[name].shape) == (expected_type, expected.info[name].shape), name
        if name.endswith(("rope_freqs.weight", ".ssm_a")):  # the converter computes these in float32
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-6)
        elif name == UNCONVERTED_TENSOR:
            np.testing.assert_array_equal(actual[name].astype(np.float16), expected[name])
        else:
            assert np.array_equal(*(file.read_bytes(name, 0, file.info[name].nbytes) for file in (actual, expected))), (
                name
            )


def compute_logits(path, text, context_length):
    """Return llama.cpp's token IDs for `text`, and its logits, of shape (tokens, vocabulary size)."""
    results_path = path.with_suffix(".results")
    llama_programs.run_program("results", "-m", path, "-p", text, "-c", context_length, "-o", results_path, *OPTIONS)
    tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(results_path).tensors)
    results_path.unlink()
    return tokens, logits.reshape(len(tokens), -1)


def compute_embedding(path):
    """Return llama.cpp's token IDs for `TEXT`, and their pooled embedding, which is not normalized."""
    options = ["--embedding", "--embd-normalize", -1, "--save-logits", "--logits-output-dir", path.parent, *OPTIONS]
    llama_programs.run_program("debug", "-m", path, "-p", TEXT, "-c", CONTEXT_LENGTH, *options)
    prefix = path.with_name(f"llamacpp-{path.stem}-embeddings")
    return np.fromfile(f"{prefix}-tokens.bin", np.int32), np.fromfile(f"{prefix}.bin", np.float32)


def compute_relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@torch.no_grad()
def measure_error(model, pooling, path, text=TEXT, context_length=CONTEXT_LENGTH):
    """Run the file `path` in llama.cpp, and return the error of its logits or embedding, relative to `model`'s.

    For logits it is the 90th percentile over the tokens, since rounding can change the experts that a token selects.
    """
    if pooling:
        tokens, actual = compute_embedding(path)
        states = model.base_model(torch.tensor(tokens)[None].long()).last_hidden_state[0].numpy()
        expected = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[pooling]
    else:
        tokens, actual = compute_logits(path, text, context_length)
        expected = model(torch.tensor(tokens)[None].long()).logits[0].numpy()
    assert actual.shape == expected.shape and len(tokens) > 30
    return np.quantile(compute_relative_errors(actual, expected), 0.9)


def test_outputs_match_transformers(checkpoint):
    max_error = 0.02 if checkpoint.name == MXFP4_CASE else MAX_ERROR  # for MXFP4 it rounds activations to 8 bits
    assert checkpoint.measure_error(checkpoint.exported_path) < max_error
    if checkpoint.name in ("phi3_longrope", "phi3_partial_rotary"):  # a longer context selects other frequencies
        assert checkpoint.measure_error(checkpoint.exported_path, 6 * TEXT, 2 * CONTEXT_LENGTH) < MAX_ERROR


@pytest.mark.parametrize(
    ("case_name", "settings"),
    [
        ("ministral3_text", {"rope_parameters": {"mscale": 0.707, "mscale_all_dim": 0.707}}),
        ("ministral3_text", {"rope_parameters": {"mscale": None}}),
        ("qwen35_text", {"layer_types": 2 * ["linear_attention", "full_attention"]}),
        ("glm4_moe_v5", {"n_group": 2, "topk_group": 2}),
        ("gemma3_text", {"sliding_window_pattern": 1}),
        ("gpt2", {"n_inner": 512}),
    ],
)
def test_outputs_match_transformers_with_unusual_settings(case_name, settings, tmp_path):
    config = CASES[case_name].config
    changes = {key: config[key] | value if isinstance(value, dict) else value for key, value in settings.items()}
    model = write_synthetic_checkpoint(
        directory := tmp_path / "model", replace(CASES[case_name], config=config | changes)
    )
    models.quantize(directory, path := tmp_path / "model.gguf", "F16")
    assert measure_error(model, None, path) < MAX_ERROR


def decode_to_float64(tensor):
    return np.asarray(tensor if isinstance(tensor, np.ndarray) else nq.decode(tensor), np.float64)


def test_quantized_export_has_types_of_llama_quantize_and_runs(checkpoint, tmp_path):
    models.quantize(checkpoint.directory, path := tmp_path / "quantized.gguf", "Q4_K_M")
    # llama-quantize needs the keys that the converter omits; the other tests show that the files are otherwise equal.
    has_all_keys = checkpoint.name not in KEYS_THAT_CONVERTER_OMITS
    float_path = checkpoint.converted_path if has_all_keys else checkpoint.exported_path
    expected_types = llama_programs.get_selected_types(float_path, "Q4_K_M")
    actual, expected = nq.load(path), nq.load(float_path)
    # llama-quantize would requantize MXFP4 to a larger type, which can only add error.
    expected_types |= {name: "MXFP4" for name, info in expected.info.items() if info.type == "MXFP4"}
    for name, info in actual.info.items():
        assert info.type == ("BF16" if name == UNCONVERTED_TENSOR else expected_types[name]), name
        if info.type != "MXFP4":
            values = (decode_to_float64(file[name]).ravel() for file in (actual, expected))
            assert compute_relative_errors(*values) < 0.12, name
    assert sorted(actual) == sorted(expected_types)
    # Random layers amplify the error of quantization, up to 1.4, which is that of unrelated outputs.
    assert checkpoint.measure_error(path) < (0.3 if checkpoint.name in HUB_MODELS else 1.3)
    path.unlink()
