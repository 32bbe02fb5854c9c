"""Tests `compare` on checkpoints that must be exported or decoded first."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nuqcodec as nq
from checkpoints import MATRIX, MATRIX_NAME, write_checkpoint, write_files
from synthetic_tokenizers import write_tokenizer

pytestmark = pytest.mark.usefixtures("working_directory")

SIZE, VOCABULARY_SIZE, QUERY = 64, 320, "model.layers.0.self_attn.q_proj.weight"


def write_llama(directory, query_factor=1):
    rng = np.random.default_rng(0)
    matrices = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    shapes = {"embed_tokens": (VOCABULARY_SIZE, SIZE), **{f"layers.0.{name}_proj": (SIZE, SIZE) for name in matrices}}
    shapes |= dict.fromkeys(("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), (SIZE,))
    tensors = {f"model.{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors[QUERY] *= query_factor
    config = {"model_type": "llama", "vocab_size": VOCABULARY_SIZE, "hidden_size": SIZE, "intermediate_size": SIZE}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    write_files(directory, {"config.json": config, "model.safetensors": tensors})
    write_tokenizer(Path(directory), "llama", VOCABULARY_SIZE)


def list_differences(command, *models):
    rows = json.loads(command("compare", "--json", *models))["tensors"]
    return {row["name"]: row["relative_error"] for row in rows if row["remark"] != "identical"}


def test_checkpoint_is_compared_with_its_gguf_file_in_either_order(command):
    write_llama("model")
    write_llama("scaled", query_factor=2)
    command("quantize", "scaled", "scaled.gguf", "F32")
    assert list_differences(command, "model", "scaled.gguf") == {"blk.0.attn_q.weight": pytest.approx(1)}
    assert list_differences(command, "scaled.gguf", "model") == {"blk.0.attn_q.weight": pytest.approx(0.5)}
    nq.save("unexported.gguf", nq.load("scaled"))
    assert list_differences(command, "model", "unexported.gguf") == {QUERY: pytest.approx(1)}


def test_fp8_checkpoint_is_decoded_and_unsupported_method_is_read_as_stored(command):
    codes = MATRIX.astype(ml_dtypes.float8_e4m3fn)
    write_checkpoint({"model.safetensors": {MATRIX_NAME: 2 * codes.astype(np.float32)}})
    tensors = {MATRIX_NAME: codes, f"{MATRIX_NAME}_scale_inv": np.full((1, 1), 3, np.float32)}
    for method in ("fp8", "unknown"):
        write_files(
            method, {"model.safetensors": tensors, "config.json": {"quantization_config": {"quant_method": method}}}
        )
    assert list_differences(command, "model", "fp8") == {MATRIX_NAME: pytest.approx(0.5)}
    assert list_differences(command, "unknown", "unknown") == {}
