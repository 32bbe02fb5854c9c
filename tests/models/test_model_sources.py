"""Tests which files of a model directory or hub repository are read, copied and rejected."""

import json
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import nuqcodec as nq
from checkpoints import MATRIX, MATRIX_NAME, list_files, write_checkpoint, write_files
from mock_hub import serve_hub
from nuqcodec import models
from nuqcodec.models.pipeline.auxiliary_files import fetch_auxiliary_files
from nuqcodec.models.pipeline.model_source import ModelSource, open_source

pytestmark = pytest.mark.usefixtures("working_directory")

PREFIX = MATRIX_NAME.removesuffix("weight")
FP8, CODES, SCALE = MATRIX.astype(ml_dtypes.float8_e4m3fn), np.ones((8, 128), np.uint8), np.ones((8, 1), np.float32)
NEGATED = {MATRIX_NAME: -MATRIX}

REQUIRED_FILES = {
    "modules.json": [
        {"path": "", "type": "custom_st.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
        {"path": "../outside", "type": "x"},
    ],
    "custom_st.py": "",
    "sentence_bert_config.json": {},
    "1_Pooling/config.json": {},
    "2_Dense/config.json": {},
    "2_Dense/model.safetensors": {"linear.weight": MATRIX},
    "additional_chat_templates/tool_use.jinja": "",
    "qformer_tokenizer/vocab.txt": "",
    "bpe.codes": "",
    "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["owner/tiny--splitter.Splitter", None]}},
    "splitter.py": 'VOCAB_FILES_NAMES = {"vocab_file": "pieces[1].bin", "other": "../outside/config.json"}',
    "pieces[1].bin": "",
    "network.py": "\ufeffimport os\r\nfrom .layers.rotary import apply\r\nfrom . import (\r\n    norms,\r\n)",
    "layers/__init__.py": "",
    "layers/rotary.py": "def apply():\n    from ..kernels import run\n",
    "norms.py": "from .network import cycle",
    "kernels.py": "",
}
OMITTED_FILES = dict.fromkeys(
    (".env", "2_Dense/token.txt", "layers/unused.py", "runs/1/config.json", "train.py", "wandb_config.json"), "secret"
)
CONFIG = {"model_type": "tiny", "text_config": {"auto_map": {"AutoModel": "network.Network"}}}


def test_quantize_copies_required_files_and_reports_others():
    write_checkpoint(REQUIRED_FILES | OMITTED_FILES | {"config.json": CONFIG})
    write_files("outside", {"config.json": {}})
    report = models.quantize("model", "output", "Q8_0")
    assert set(list_files("output")) == {*REQUIRED_FILES, "config.json", "model.safetensors"}
    assert all(Path("output", name).read_bytes() == Path("model", name).read_bytes() for name in REQUIRED_FILES)
    assert report.notes == ["Not copied: .env, 2_Dense/token.txt, layers/unused.py, runs/, train.py, wandb_config.json"]


SHARDS = {"model-00001-of-00002.safetensors": NEGATED, "model-00002-of-00002.safetensors": {"norm.weight": MATRIX[0]}}
CONSOLIDATED = {"consolidated.safetensors": {"layers.0.feed_forward.w3.weight": MATRIX}}


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"transformers_weights": "tuned.safetensors"}, "model.safetensors": {MATRIX_NAME: MATRIX}}
        | {"tuned.safetensors": NEGATED},
        {"config.json": {"transformers_weights": "b.safetensors.index.json"}, "b.safetensors": NEGATED}
        | {"b.safetensors.index.json": {"weight_map": {MATRIX_NAME: "b.safetensors"}}}
        | CONSOLIDATED,
        SHARDS | CONSOLIDATED,
        SHARDS
        | CONSOLIDATED
        | {"consolidated.safetensors.index.json": {"weight_map": {"a": "consolidated.safetensors"}}},
        {"weights.safetensors": NEGATED} | CONSOLIDATED,
        {"consolidated.safetensors": NEGATED},
        {"diffusion_pytorch_model.safetensors": NEGATED, "diffusion_pytorch_model.fp16.safetensors": NEGATED},
    ],
    ids=["declared", "declared_index", "shards", "consolidated_index", "other_name", "consolidated", "variant"],
)
def test_quantize_reads_same_weight_files_as_transformers(files):
    write_files("model", files)
    models.quantize("model", "output", "Q8_0")
    assert set(nq.load("output")) <= {MATRIX_NAME, "norm.weight"}
    np.testing.assert_array_equal(nq.load("output")[MATRIX_NAME].data, nq.encode(-MATRIX, "Q8_0").data)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": NEGATED, "adapter_config.json": {}}, "an adapter (adapter_config.json)"),
        ({"adapter_model.safetensors": NEGATED}, "an adapter (adapter_model.safetensors)"),
        ({"style.safetensors": {"lora_unet_a.lora_down.weight": MATRIX}}, "an adapter (tensor"),
        ({"pytorch_model.bin": "", "value_head.safetensors": NEGATED}, "weights in pytorch_model.bin"),
        ({"config.json": {"transformers_weights": "../a.safetensors"}}, "points outside"),
        ({"config.json": {"text_config": {"quantization_config": {"quant_method": "hqq"}}}}, "with hqq"),
    ],
)
def test_directory_without_usable_weights_is_rejected(command, files, message):
    write_files("model", files)
    assert message in command("quantize", "model", "output", "Q8_0", status=1)
    assert not Path("output").exists()


@pytest.mark.parametrize(
    ("tensors", "method"),
    [
        ({"weight": FP8, "weight_scale_inv": SCALE}, "FP8"),
        ({"weight": FP8}, "FP8"),
        ({"weight": MATRIX, "weight_scale": SCALE}, "separate weight scales"),
        ({"weight": CODES, "weight_scale": FP8, "weight_scale_2": SCALE[0]}, "NVFP4"),
        ({"qweight": CODES.view(np.int32), "scales": SCALE}, "GPTQ or AWQ"),
        ({"weight": CODES, "weight.absmax": SCALE[:, 0]}, "bitsandbytes"),
        ({"weight_packed": CODES.view(np.int32), "weight_scale": SCALE}, "compressed-tensors"),
        ({"down_proj_blocks": CODES, "down_proj_scales": CODES}, "MXFP4"),
        ({"weight": CODES.view(np.uint32), "scales": SCALE}, "U32 codes"),
        ({"packed": CODES.view(np.int8), "row_scale": SCALE}, "I8 codes"),
    ],
)
def test_third_party_quantization_is_detected_from_tensors(command, tensors, method):
    write_checkpoint({"model.safetensors": {PREFIX + name: tensor for name, tensor in tensors.items()}})
    assert f"with {method} (tensor" in command("quantize", "--allow-requantize", "model", "output", "Q8_0", status=1)
    assert f"with {method} (tensor" in command("dequantize", "model/model.safetensors", "output.gguf", status=1)


@pytest.fixture
def downloaded_files(monkeypatch):
    """Serves the directory `model` as the repository owner/tiny, and returns a function that lists the downloads."""
    with serve_hub(monkeypatch, {"owner/tiny": {"main": "model"}}) as hub:
        yield lambda: set(hub.downloaded_names)


def test_hub_source_downloads_only_required_files(command, downloaded_files):
    index = {"weight_map": {name: shard for shard, tensors in SHARDS.items() for name in tensors}}
    weights = SHARDS | {"model.safetensors.index.json": index}
    unused = OMITTED_FILES | CONSOLIDATED | {"model.fp16.safetensors": NEGATED}
    write_files("model", weights | REQUIRED_FILES | unused | {"config.json": CONFIG})
    command("inspect", "owner/tiny")
    assert downloaded_files() == {*weights, "config.json"}
    summary = json.loads(command("quantize", "owner/tiny", "output", "Q8_0", "--json"))
    assert downloaded_files() == {*weights, *REQUIRED_FILES, "config.json"}
    assert set(list_files("output")) == {*REQUIRED_FILES, "config.json", "model.safetensors"}
    assert "consolidated.safetensors, layers/unused.py, model.fp16.safetensors, runs/" in summary["notes"][0]
    assert "'owner/absent' is not a local path" in command("inspect", "owner/absent", status=1)


def test_adapter_is_rejected_before_download(command, downloaded_files):
    write_checkpoint({"adapter_config.json": {}})
    assert "an adapter" in command("quantize", "owner/tiny", "output", "Q8_0", status=1)
    assert downloaded_files() == {"config.json"}


@pytest.mark.parametrize("output", ["output", "output.gguf"])
def test_calibration_downloads_and_scans_auxiliary_files_once(downloaded_files, monkeypatch, output):
    write_checkpoint({"tokenizer_config.json": {}})
    Path("text.txt").write_text("text")
    scanned_names, fetch_file = [], ModelSource.fetch_file

    def record_scanned_name(source, name):
        scanned_names.append(name)
        return fetch_file(source, name)

    def open_calibration(source, transposed):
        assert fetch_auxiliary_files(open_source(source)) == ["config.json", "tokenizer_config.json"]

    monkeypatch.setattr(ModelSource, "fetch_file", record_scanned_name)
    calibration = SimpleNamespace(
        path=Path("text.txt"), backend="cpu", device_index=None, open_session=open_calibration
    )
    models.quantize("owner/tiny", output, "Q8_0", calibration=calibration)
    assert "tokenizer_config.json" in downloaded_files()
    assert scanned_names.count("tokenizer_config.json") == 1
