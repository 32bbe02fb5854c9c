"""Compares encoding, decoding and matmul with ggml's shared libraries, which are loaded from GGML_LIB_DIR."""

import functools
from pathlib import Path

import numpy as np
import pytest

import ggml_errors
import nuqcodec as nq
from asv_benches.baselines import ggml_codec
from asv_benches.baselines.ggml_matmul import GgmlMatmul
from nuqcodec.models import locate
from nuqcodec.testing.matmul_reference import compute_relative_error, get_test_weights
from nuqcodec.testing.oracles import compute_weighted_error
from nuqcodec.testing.samples import (
    GGML_FORMATS,
    GGML_WEIGHT_FORMATS,
    WEIGHT_SAMPLES,
    make_rng,
    sample_bytes,
    sample_normal,
)

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
README_PATH = Path(__file__).parents[2] / "README.md"
pytestmark = pytest.mark.llamacpp


@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_weighted_error_does_not_exceed_ggml(format):
    assert not ggml_errors.find_higher_errors(ggml_errors.measure_errors(ggml_codec.encode_weights, format), format)


@pytest.mark.hub
@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_weighted_error_does_not_exceed_ggml_on_pretrained_weights(format):
    tensors = nq.load(locate(MODEL_ID))
    for name in [name for name in tensors if "down_proj" in name]:
        weights = tensors[name][:48].astype(np.float32)
        for importance in (None, make_rng().lognormal(0, 1, weights.shape[1])):
            ggml_data = ggml_codec.encode_weights(weights, format, importance)
            ggml_values = ggml_codec.decode_weights(ggml_data, format, np.empty_like(weights))
            ggml_error = compute_weighted_error(weights, ggml_values, importance)
            values = nq.decode(nq.encode(weights, format, importance))
            assert compute_weighted_error(weights, values, importance) <= ggml_error, name


@pytest.mark.parametrize("format", [format for format in GGML_FORMATS if format != "Q8_1"])  # ggml has no Q8_1 decoder
def test_decode_is_bit_identical_to_ggml(format):
    data = sample_bytes(format, 1 << 18)
    expected = ggml_codec.decode_weights(data, format, np.empty(1 << 18, np.float32))
    actual, is_not_nan = nq.decode(nq.QuantizedTensor(data, format, [1 << 18])), ~np.isnan(expected)
    np.testing.assert_array_equal(actual[is_not_nan].view(np.uint32), expected[is_not_nan].view(np.uint32))


@pytest.mark.parametrize("format", ["Q8_1", "Q8_K"])
@pytest.mark.parametrize("distribution", WEIGHT_SAMPLES)
def test_activation_formats_match_ggml_bytes(format, distribution):
    values = WEIGHT_SAMPLES[distribution]
    np.testing.assert_array_equal(nq.encode(values, format).data, ggml_codec.encode_weights(values, format))


@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
@pytest.mark.parametrize("x_shape", [(1, 512), (70, 512), (70, 3, 512)], ids=str)
def test_indexed_linear_matches_ggml_mul_mat_id(format, x_shape):
    (tensor, _), x = get_test_weights(format, 6, 40, 512), sample_normal(*x_shape)
    indices = np.argsort(make_rng().uniform(size=(len(x), 6)))[:, :3]
    with GgmlMatmul(x, tensor, routings=[indices]) as ggml_matmul:
        expected = ggml_matmul.compute_result()
    exact = nq.indexed_linear(x, tensor, indices, precision="exact")
    ggml_error = compute_relative_error(expected, exact)  # from rounding x to 8 bits
    assert compute_relative_error(nq.indexed_linear(x, nq.prepare(tensor), indices), exact) < 1.1 * ggml_error < 1.5e-2


@pytest.fixture(scope="module")
def pretrained_operands():
    """The (weight, input) pairs of selected linear layers by name, for the first 64 tokens of the README."""
    import torch
    import transformers

    directory = locate(MODEL_ID)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    token_ids = tokenizer(README_PATH.read_text(), return_tensors="pt").input_ids
    operands = {}

    def record_operands(name, module, args):
        operands[name] = (module.weight.detach(), args[0][0].numpy())

    for name, module in model.model.layers.named_modules():
        if name.split(".")[0] in ("0", "2", "11", "28", "29") and name.endswith(("down_proj", "up_proj", "o_proj")):
            module.register_forward_pre_hook(functools.partial(record_operands, name))
    with torch.no_grad():
        model(token_ids[:, :64])
    return operands


@pytest.mark.hub
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("format", GGML_WEIGHT_FORMATS)
def test_linear_is_as_accurate_as_ggml_on_pretrained_activations(pretrained_operands, format):
    operands = {
        name: pair for name, pair in pretrained_operands.items() if nq.Format(format).supports_shape(pair[0].shape)
    }
    assert max(abs(x).max() / np.median(abs(x)) for _, x in operands.values()) > 1000  # the inputs contain outliers
    for name, (weights, x) in operands.items():
        tensor = nq.encode(weights, format)
        expected = x.astype(np.float64) @ nq.decode(tensor).T
        with GgmlMatmul(x, tensor) as ggml_matmul:
            ggml_error = np.linalg.norm(ggml_matmul.compute_result() - expected)
        actual_error = np.linalg.norm(nq.linear(x, tensor) - expected)
        assert actual_error <= 1.1 * ggml_error < 0.1 * np.linalg.norm(expected), name
