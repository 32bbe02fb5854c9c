"""Compares `nuqcodec quantize` with llama.cpp's programs, which are run from LLAMA_BIN_DIR."""

import json

import gguf
import numpy as np
import pytest

import llama_types
import nuqcodec as nq
from asv_benches.baselines import llama_programs
from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec.files.imatrix import read_imatrix
from nuqcodec.testing.samples import make_rng

pytestmark = pytest.mark.llamacpp


@pytest.fixture
def text_path(tmp_path, monkeypatch):
    """A file of 2,000 random letters in `tmp_path`, which becomes the working directory."""
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "text.txt").write_text("".join(make_rng().choice(list("etaoinshrdlu"), 2000)))
    return path


def read_header(path):
    reader = gguf.GGUFReader(path)
    fields = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return fields, [(tensor.name, tensor.tensor_type, tensor.shape.tolist()) for tensor in reader.tensors]


@pytest.mark.parametrize("model", llama_types.MODELS)
def test_stored_types_match_llama_quantize(model, tmp_path):
    assert llama_types.record_types(model, tmp_path) == json.loads(llama_types.RECORDED_TYPES_PATH.read_text())[model]


@pytest.mark.parametrize(
    "options",
    [
        "--pure",
        "--leave-output-tensor",
        "--output-tensor-type q8_0",
        "--token-embedding-type q5_k --output-tensor-type f16",
        r"--tensor-type blk\.[01]\.attn_v=q8_0 --tensor-type ffn_down=q5_0 --tensor-type FFN_=q3_k",
        "--override-kv a=int:3 --override-kv b=float:0.25 --override-kv c=bool:false --override-kv d=str:x:y=z",
        "--override-kv llama.attention.head_count_kv=int:1",
    ],
)
@pytest.mark.parametrize("is_tied", [True, False])
def test_header_matches_llama_quantize(options, is_tied, text_path, command):
    source = SyntheticModel(layer_count=8, is_tied=is_tied, max_rows=2).save(text_path.with_name("model.gguf"))
    for recipe in ("Q4_K_M", "Q2_K"):
        llama_programs.run_program("quantize", *options.split(), source, "expected.gguf", recipe)
        command("quantize", *options.split(), source, "actual.gguf", recipe)
        assert read_header("actual.gguf") == read_header("expected.gguf")


@pytest.mark.parametrize("num_experts", [0, 4])
def test_kl_divergence_is_comparable_to_llama_quantize(num_experts, text_path, command):
    source = SyntheticModel(expert_count=num_experts).save(text_path.with_name("model.gguf"))
    llama_programs.run_program("imatrix", "-m", source, "-f", text_path, "-c", 512, "--chunks", 2, "-o", "imatrix.gguf")
    llama_programs.save_logits(source, text_path, logits_path := text_path.with_name("logits"), 3)
    llama_programs.run_program("quantize", "--imatrix", "imatrix.gguf", source, "baseline.gguf", "Q3_K_M")
    command("quantize", "--imatrix", "imatrix.gguf", source, "actual.gguf", "Q3_K_M")
    actual, baseline = (
        llama_programs.measure_kl_divergence(text_path.with_name(name), logits_path)[0]
        for name in ("actual.gguf", "baseline.gguf")
    )
    assert 0 < actual < 1.25 * baseline  # for a random model, rounding alone changes the divergence by about 10%


def test_gguf_and_legacy_imatrix_files_are_equivalent(text_path):
    source = SyntheticModel(expert_count=4).save(text_path.with_name("model.gguf"))
    options = ["-m", source, "-f", text_path.name, "-c", 512, "--chunks", 2]
    for suffix in ("gguf", "dat"):
        llama_programs.run_program("imatrix", *options, "--output-format", suffix, "-o", f"imatrix.{suffix}")
    current, legacy = (read_imatrix(text_path.with_name(f"imatrix.{suffix}")) for suffix in ("gguf", "dat"))
    assert (current.dataset, current.chunks, set(current)) == (legacy.dataset, legacy.chunks, set(legacy))
    assert current.chunks == 2
    for name in current:
        np.testing.assert_allclose(current[name], legacy[name], rtol=1e-5)


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_sharded_models_interoperate_with_llama_cpp(options, text_path, command):
    source = SyntheticModel().save(text_path.with_name("model.gguf"))
    llama_programs.run_program("gguf-split", "--split-max-tensors", 8, *options, source, "input")
    input_shards = sorted(text_path.parent.glob("input-*"))
    command("quantize", "--keep-split", input_shards[1], "output.gguf", "Q8_0")
    command("quantize", source, unsharded_path := text_path.with_name("unsharded.gguf"), "Q8_0")
    output_shards = sorted(text_path.parent.glob("output-*"))
    assert [path.name for path in output_shards] == [path.name.replace("input", "output") for path in input_shards]
    llama_programs.save_logits(source, text_path, logits_path := text_path.with_name("logits"), 2)
    expected = llama_programs.measure_kl_divergence(unsharded_path, logits_path)
    assert llama_programs.measure_kl_divergence(output_shards[0], logits_path) == expected
    llama_programs.run_program("gguf-split", "--merge", output_shards[0], "merged.gguf")
    assert nq.load("merged.gguf").info == nq.load(unsharded_path).info
