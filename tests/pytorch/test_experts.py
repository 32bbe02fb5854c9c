"""Tests of mixtures of experts with packed weights, against transformers' eager experts on the decoded weights."""

import contextlib
import copy
import json
import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_models import (
    EXPERT_MODELS,
    TOKENS,
    compute_error,
    compute_logits,
    compute_packed_fraction,
    make_inputs,
    make_reference_model,
    make_tiny_model,
)

import nuqcodec as nq
import nuqcodec.torch as nt
from asv_benches.support.torch_models import GRANITE_MODEL_ID
from nuqcodec import models
from nuqcodec.files.imatrix import ActivationStatistics, write_imatrix
from nuqcodec.testing.matmul_reference import decode_to_float64
from nuqcodec.torch import custom_ops
from nuqcodec.torch.modules import convert_module
from nuqcodec.torch.storage import QuantizedStorage
from nuqcodec.torch.tensor_subclass import make_packed_parameter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
load_model = hf.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def _clean_compiler_cache():
    yield
    torch.compiler.reset()


def make_models(architecture, device="cpu", **options):
    """Return a packed model on `device`, and a CPU model with its decoded weights and eager experts."""
    original = make_tiny_model(architecture, experts_implementation="eager")
    model = nt.quantize_model(copy.deepcopy(original).to(device), **options)
    return model, make_reference_model(model, original)


def assert_same_logits(model, reference):
    """Compare logits, and leave `model` at the precision "exact". Before that, rounding may reroute a few tokens."""
    expected = compute_logits(reference)
    assert ((compute_logits(model) - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.8) < 3e-2
    assert compute_error(compute_logits(nt.set_precision(model, "exact")), expected) < 1e-4


def get_experts(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def get_implementation(model):
    return model.get_experts_implementation()[""]


def make_routing(token_count, device="cpu", dtype=torch.float32):
    """Return the arguments of an experts module. No token selects expert 3, and some select one expert twice."""
    generator = torch.Generator().manual_seed(token_count)
    x, weights = (torch.randn(token_count, width, generator=generator).to(device, dtype) for width in (256, 2))
    return x, torch.randint(3, (token_count, 2), generator=generator).to(device), weights


@contextlib.contextmanager
def forbid_decoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QuantizedStorage, "decode_rows", lambda *_: pytest.fail("an expert was decoded"))
        yield


@pytest.mark.parametrize("architecture", EXPERT_MODELS)
def test_logits_match_decoded_model(device, architecture):
    model, reference = make_models(architecture, device)
    assert get_implementation(model) == "nuqcodec" and compute_packed_fraction(get_experts(model)) > 0.99
    assert_same_logits(model, reference)
    for token_count in (1, 70):
        with torch.no_grad(), forbid_decoding():
            actual = get_experts(model)(*make_routing(token_count, device))
        assert compute_error(actual, get_experts(reference)(*make_routing(token_count))) < 1e-5
    assert get_experts(model)(*make_routing(0, device)).shape == (0, 256)


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [("gpt_oss", "aot_eager"), *(pytest.param(name, "inductor", marks=pytest.mark.inductor) for name in EXPERT_MODELS)],
)
def test_compiled_logits_match_decoded_model(device, architecture, backend):
    model, reference = make_models(architecture, device)
    compiled = torch.compile(nt.set_precision(model, "exact"), backend=backend, fullgraph=True)
    with torch.no_grad():
        assert compute_error(compiled(**make_inputs(model), use_cache=False).logits, compute_logits(reference)) < 1e-4
        other_model, other_reference = make_models(architecture, device, recipe="Q5_K_M")
        model.load_state_dict(nt.set_precision(other_model, "exact").state_dict())
        if backend == "inductor":  # the new formats need a second compilation
            logits = compiled(**make_inputs(model), use_cache=False).logits
            assert compute_error(logits, compute_logits(other_reference)) < 1e-4


def test_export_emits_one_operator_per_projection(device):
    experts, arguments = get_experts(make_models("gpt_oss", device)[0]), make_routing(5, device)
    exported = torch.export.export(experts, arguments)
    operators = [str(node.target) for node in exported.graph.nodes if "nuqcodec" in str(node.target)]
    assert operators == ["nuqcodec.indexed_linear.default"] * 2
    assert torch.equal(exported.module()(*arguments), experts(*arguments))


def test_custom_op_passes_opcheck(device):
    storage = get_experts(nt.set_precision(make_models("granite", device)[0], "exact")).down_proj.quantized_storage
    (x, indices, _), bias = make_routing(3, device), torch.randn(4, 256, device=device, requires_grad=True)
    arguments = (x.requires_grad_(), bias, indices, storage.qdata, storage.descriptor)
    assert set(torch.library.opcheck(torch.ops.nuqcodec.indexed_linear, arguments).values()) == {"SUCCESS"}


def compute_gradients(experts, device, forward=None, order=1):
    """Return the gradients of the input, the routing weights and any biases, of the given `order`."""
    x, indices, weights = make_routing(9, device)
    biases = [weight for name, weight in experts.named_parameters() if name.endswith("bias")]
    operands = [x.requires_grad_(), weights.requires_grad_(), *biases]
    results = [(experts if forward is None else forward)(x, indices, weights)]
    for _ in range(order):
        results = torch.autograd.grad(sum(y.square().sum() for y in results), operands, create_graph=order > 1)
    return results


@pytest.mark.parametrize(
    ("backend", "order"),
    [(None, 1), (None, 2), ("aot_eager", 1), pytest.param("inductor", 1, marks=pytest.mark.inductor)],
)
def test_gradients_match_decoded_model(device, backend, order, monkeypatch):
    monkeypatch.setitem(custom_ops._BACKWARD_CHUNK_ELEMENTS, device, 2 * 96 * 256)  # one or two experts at a time
    model, reference = make_models("gpt_oss", device)
    experts = get_experts(nt.set_precision(model, "exact"))
    mode = "reduce-overhead" if backend == "inductor" else None
    forward = backend and torch.compile(experts, backend=backend, fullgraph=True, mode=mode)
    expected = compute_gradients(get_experts(reference), "cpu", order=order)
    for _ in range(3 if mode else 1):  # the third call replays the CUDA graphs
        actual = compute_gradients(experts, device, forward, order)
        assert len(actual) == 4 and max(map(compute_error, actual, expected)) < 1e-4


def test_function_transforms_match_decoded_model(device):
    def compute_input_gradient(model, device):
        x, indices, weights = make_routing(5, device)
        return torch.func.grad(lambda x: get_experts(model)(x, indices, weights).square().sum())(x)

    model, reference = make_models("gpt_oss", device)
    assert compute_error(compute_input_gradient(model, device), compute_input_gradient(reference, "cpu")) < 1e-4


@pytest.mark.parametrize("float_pattern", ["none", "down_proj"])
@pytest.mark.filterwarnings("ignore:.*does not determine")
def test_autocast_keeps_dtype_and_gradients(device, float_pattern):
    model, reference = make_models("gpt_oss", device, tensor_types={float_pattern: "F32"})
    experts = get_experts(model)
    forward = torch.autocast(device, torch.bfloat16)(experts.forward)
    assert forward(*make_routing(9, device)).dtype == torch.float32
    actual, expected = compute_gradients(experts, device, forward), compute_gradients(get_experts(reference), "cpu")
    assert max(map(compute_error, actual, expected)) < 5e-2


@pytest.mark.parametrize(("format", "activation_format"), [("Q4_K", "Q8_K"), ("Q8_0", "Q8_1"), ("NUQ", None)])
def test_ggml_precision_rounds_input_to_8_bits(device, format, activation_format):
    tensor, (x, indices, _) = nq.encode(torch.randn(3, 40, 256), format), make_routing(5)
    x[:, 7] *= 100
    storage = QuantizedStorage.from_quantized(tensor, device, "ggml")
    rounded = torch.from_numpy(decode_to_float64(nq.encode(x, activation_format))) if activation_format else x.double()
    expected = torch.einsum("tk,tjnk->tjn", rounded, torch.from_numpy(decode_to_float64(tensor))[indices])
    assert compute_error(storage.compute_indexed_linear(x.to(device), indices.to(device), None), expected) < 1e-3


@pytest.mark.parametrize("architecture", ["granite", "gpt_oss"])
@pytest.mark.parametrize("float_pattern", ["gate_up_proj", "down_proj"])
def test_partly_packed_experts_match_decoded_model(device, architecture, float_pattern):
    model, reference = make_models(architecture, device, tensor_types={float_pattern: "F32"})
    experts = get_experts(nt.set_precision(model, "exact"))
    assert 0.3 < compute_packed_fraction(experts) < 0.7
    for token_count in (1, 9):
        expected = get_experts(reference)(*make_routing(token_count))
        assert compute_error(experts(*make_routing(token_count, device)), expected) < 1e-5


def test_experts_without_gate_match_decoded_model(device):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    sizes = {"hidden_size": 256, "moe_intermediate_size": 64, "n_routed_experts": 4}
    original = NemotronHExperts(hf.NemotronHConfig(**sizes, experts_implementation="eager"))
    for weight in original.parameters():
        torch.nn.init.normal_(weight)
    experts = nt.set_precision(nt.quantize_model(copy.deepcopy(original).to(device)), "exact")
    with forbid_decoding():
        actual = experts(*make_routing(9, device))
    assert compute_error(actual, make_reference_model(experts, original)(*make_routing(9))) < 1e-5


def test_llama4_multiplies_by_packed_experts(device):
    settings = EXPERT_MODELS["granite"][1] | {"intermediate_size_mlp": 256}
    original = hf.Llama4ForCausalLM(hf.Llama4TextConfig(**settings)).eval()
    model = nt.quantize_model(copy.deepcopy(original).to(device))
    with forbid_decoding():
        get_experts(model)(make_routing(8, device)[0])
    assert_same_logits(model, make_reference_model(model, original))


def test_experts_packed_along_output_axis_still_run(device, tmp_path):
    """Version 0.1.0 quantized gpt-oss's experts along their last axis, and did not list them as transposed."""
    reference = make_tiny_model("gpt_oss", experts_implementation="eager")
    model = nt.quantize_model(copy.deepcopy(reference), tensor_types={"experts": "F32"})
    for name in ("gate_up_proj", "down_proj"):
        tensor = nq.encode(getattr(get_experts(model), name), "Q8_0")
        setattr(get_experts(model), name, make_packed_parameter(tensor, torch.float32, "cpu"))
    convert_module(get_experts(model))
    model.save_pretrained(tmp_path)
    loaded, reference = load_model(tmp_path, device_map=device), make_reference_model(model, reference)
    assert not get_experts(loaded).down_proj.is_transposed
    assert_same_logits(loaded, reference)
    assert compute_error(get_experts(loaded)(*make_routing(1, device)), get_experts(reference)(*make_routing(1))) < 1e-5


@pytest.mark.parametrize("intermediate_size", [96, 256])
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_keeps_quantization_axis_of_experts(device, intermediate_size, assign):
    """With 256, `down_proj` is square. Version 0.1.0 quantized it along the last axis, and wrote no `transposed`."""
    original = make_tiny_model("gpt_oss", intermediate_size=intermediate_size)
    model = nt.quantize_model(original.to(device))
    experts, state_dict = get_experts(model), get_experts(model).state_dict()
    expected = experts.down_proj.dequantize()
    tensor = nq.encode(torch.randn(expected.shape), "Q8_0")
    entry = json.dumps({"format": "Q8_0", "shape": tensor.shape, "scale": 1.0}).encode()
    version1_entries = {"down_proj": torch.tensor(tensor.data), "down_proj_format": torch.tensor(list(entry)).byte()}
    experts.load_state_dict(state_dict | version1_entries, assign=assign)
    np.testing.assert_array_equal(experts.down_proj.dequantize().cpu(), nq.decode(tensor))
    experts.load_state_dict(state_dict, assign=assign)
    assert experts.down_proj.is_transposed and torch.equal(experts.down_proj.dequantize(), expected)


@pytest.mark.parametrize("architecture", EXPERT_MODELS)
def test_packed_directory_matches_model_quantized_in_memory(device, architecture, tmp_path):
    (original := make_tiny_model(architecture)).save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "Q4_K_M")
    model = load_model(tmp_path / "packed", device_map=device)
    assert get_implementation(model) == "nuqcodec"
    assert torch.equal(compute_logits(model), compute_logits(nt.quantize_model(original.to(device))))
    model.save_pretrained(tmp_path / "saved")
    assert "experts_implementation" not in (tmp_path / "saved" / "config.json").read_text()
    assert torch.equal(compute_logits(load_model(tmp_path / "saved", device_map=device)), compute_logits(model))
    models.dequantize(tmp_path / "saved", tmp_path / "dequantized")
    assert_same_logits(model, load_model(tmp_path / "dequantized", experts_implementation="eager"))


def test_transposed_experts_are_stored_along_input_axis(tmp_path, monkeypatch):
    monkeypatch.setattr("nuqcodec.models.pipeline.transposition._WEIGHTS_PER_READ", 5000)
    make_tiny_model("gpt_oss", intermediate_size=1056).save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "Q8_0")
    original, stored = nq.load(tmp_path / "original"), nq.load(tmp_path / "packed")
    names = stored.metadata["nuqcodec.transposed"]
    assert len(names) == 2
    for name in names:
        np.testing.assert_array_equal(stored[name].data, nq.encode(original[name].mT, "Q8_0").data)
    assert all(result.error.relative < 0.01 for result in models.compare(original, stored) if result.name in names)


def save_mixed_format_directory(architecture, root, up_type="Q6_K"):
    """Return a directory whose up projections have another format than its gates, and a model with its weights."""
    make_tiny_model(architecture).save_pretrained(root / "original")
    models.quantize(root / "original", root / "packed", "Q4_K_M", tensor_types={"ffn_up_exps": up_type})
    models.dequantize(root / "packed", root / "dequantized")
    return root / "packed", load_model(root / "dequantized", experts_implementation="eager")


@pytest.mark.parametrize(("architecture", "up_type"), [("qwen3_moe", "Q6_K"), ("sparse_mixtral", "NUQ")])
def test_gate_and_up_of_different_formats_stay_packed(device, architecture, up_type, tmp_path):
    directory, reference = save_mixed_format_directory(architecture, tmp_path, up_type)
    model = load_model(directory, device_map=device)
    assert get_experts(model).gate_up_proj.format == f"Q4_K+{up_type}"
    assert_same_logits(model, reference)
    with forbid_decoding():
        get_experts(model)(*make_routing(9, device))
    actual, expected = compute_gradients(get_experts(model), device), compute_gradients(get_experts(reference), "cpu")
    assert max(map(compute_error, actual, expected)) < 1e-4

    model.save_pretrained(tmp_path / "saved")
    models.dequantize(tmp_path / "saved", tmp_path / "saved_dequantized")
    assert torch.equal(
        compute_logits(load_model(tmp_path / "saved_dequantized", experts_implementation="eager")),
        compute_logits(reference),
    )
    (restored := make_models(architecture, device)[0]).load_state_dict(model.state_dict())
    expected = compute_logits(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), load_model(tmp_path / "saved").to(device)]
    assert all(torch.equal(compute_logits(duplicate), expected) for duplicate in (restored, *copies))
    model.set_experts_implementation("eager")
    assert_same_logits(model, reference)
    assert compute_error(compute_logits(nt.dequantize_model(model)), expected) < 1e-4


@pytest.mark.inductor
def test_gate_and_up_of_different_formats_compile(device, tmp_path):
    directory, reference = save_mixed_format_directory("qwen3_moe", tmp_path)
    experts = get_experts(nt.set_precision(load_model(directory, device_map=device), "exact"))
    actual = torch.compile(experts, fullgraph=True)(*make_routing(9, device))
    assert compute_error(actual, get_experts(reference)(*make_routing(9))) < 1e-5


def test_size_target_gives_experts_of_a_projection_one_type(tmp_path):
    make_tiny_model("sparse_mixtral").save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", target_bpw=4.1)
    assert compute_packed_fraction(get_experts(load_model(tmp_path / "packed"))) == 1


@pytest.mark.parametrize("architecture", ["granite", "gpt_oss"])
@pytest.mark.parametrize("up_name", ["up", "gate_up"])
def test_fused_experts_use_their_imatrix_entries(architecture, up_name, tmp_path):
    original, entries = make_tiny_model(architecture), {}
    experts = get_experts(original)
    matrices = {"gate_up_proj": experts.gate_up_proj, "down_proj": experts.down_proj}
    matrices = {name: weight.mT if architecture == "gpt_oss" else weight for name, weight in matrices.items()}
    importance = {
        name: np.random.default_rng(0).lognormal(0, 2, (4, weight.shape[2])) for name, weight in matrices.items()
    }
    for name, entry_name in zip(matrices, (up_name, "down"), strict=True):
        entries[f"blk.0.ffn_{entry_name}_exps.weight"] = [ActivationStatistics(row, 1) for row in importance[name]]
    write_imatrix(tmp_path / "imatrix.gguf", entries, "text", 1, 1)
    model = nt.quantize_model(copy.deepcopy(original), "IQ4_NL", imatrix=tmp_path / "imatrix.gguf", pure=True)
    for name, weight in matrices.items():
        expected = nq.encode(weight, "IQ4_NL", importance[name].astype(np.float32))
        np.testing.assert_array_equal(getattr(get_experts(model), name).quantized().data, expected.data)


def test_router_stays_float_but_loads_if_stored_packed(device, tmp_path):
    """Version 0.1.0 quantized Granite's router."""
    make_tiny_model("granite").save_pretrained(tmp_path / "original")
    models.quantize(tmp_path / "original", tmp_path / "packed", "Q4_K_M")
    stored = nq.load(tmp_path / "packed")
    [name] = [name for name in stored if "router" in name]
    assert stored.info[name].type == "F32"
    nq.save(tmp_path / "packed" / "model.safetensors", {**stored, name: nq.encode(stored[name], "Q4_K")})
    models.dequantize(tmp_path / "packed", tmp_path / "dequantized")
    model = load_model(tmp_path / "packed", device_map=device)
    assert model.model.layers[0].block_sparse_moe.router.weight.format == "Q4_K"
    assert_same_logits(model, load_model(tmp_path / "dequantized"))


def test_copies_keep_implementation_and_dequantizing_restores_default(device):
    model = make_models("gpt_oss")[0]
    expected = compute_logits(model.to(device))
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu().to(device)):
        assert get_implementation(duplicate) == "nuqcodec" and torch.equal(compute_logits(duplicate), expected)
    assert get_implementation(nt.dequantize_model(model)) == get_implementation(make_tiny_model("gpt_oss"))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_explicit_implementation_is_kept(device, implementation, tmp_path):
    model, reference = make_models("gpt_oss")
    model.save_pretrained(tmp_path)
    model = load_model(tmp_path, device_map=device, experts_implementation=implementation)
    assert get_implementation(model) == implementation
    assert_same_logits(model, reference)


@pytest.mark.parametrize(
    ("architecture", "parameters"),
    [
        ("qwen3_moe", None),
        ("qwen3_moe", ["experts.down_proj"]),
        ("gpt_oss", ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_gradients_match_decoded_model(device, architecture, parameters):
    peft = pytest.importorskip("peft")
    packed_model, reference = make_models(architecture, device)
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False)
    model, reference = (
        peft.get_peft_model(base, config) for base in (nt.set_precision(packed_model, "exact"), reference)
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))
    for adapted in (model, reference):
        adapted(TOKENS.to(adapted.device), labels=TOKENS.to(adapted.device)).loss.backward()
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert len(adapters) == 2 + 2 * len(parameters or ()) and compute_packed_fraction(model) > 0.9
    assert all(
        compute_error(weight.grad, reference.get_parameter(name).grad) < 1e-4 for name, weight in adapters.items()
    )


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("architecture", "tensor_types"), [("qwen3_moe", {}), ("gpt_oss", {}), ("granite", {"down_proj": "F32"})]
)
def test_forward_does_not_wait_for_device(device, architecture, tensor_types):
    experts = get_experts(make_models(architecture, device, tensor_types=tensor_types)[0].bfloat16())
    for token_count in (1, 300):
        arguments, graph = make_routing(token_count, device, torch.bfloat16), torch.cuda.CUDAGraph()
        with torch.no_grad():
            experts(*arguments)
            torch.cuda.set_sync_debug_mode("error")
            try:
                experts(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            with torch.cuda.graph(graph):  # this also detects a wait outside torch
                y = experts(*arguments)
            arguments[1].add_(1)
            graph.replay()
            assert compute_error(y, experts(*arguments)) < 1e-2


@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("architecture", ["qwen3_moe", "granite"])
def test_static_cache_generation_uses_cuda_graphs(device, architecture):
    from torch._dynamo.utils import counters

    model, reference = make_models(architecture, device)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    counters.clear()
    actual = nt.set_precision(model, "exact").generate(TOKENS.to(device), cache_implementation="static", **options)
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]
    assert compute_error(torch.stack(actual.logits), torch.stack(reference.generate(TOKENS, **options).logits)) < 1e-4


@pytest.mark.hub
def test_pretrained_granite_matches_decoded_model(device, tmp_path):
    models.quantize(GRANITE_MODEL_ID, tmp_path, "Q4_K_M")
    types = {name: info.type for name, info in nq.load(tmp_path).info.items() if "layers.0.block_sparse_moe" in name}
    assert [types[name] for name in sorted(types)] == ["Q4_K", "Q6_K", "BF16"]  # input, output, router
    model, reference = (load_model(tmp_path, dtype=torch.float32, device_map=target) for target in (device, "cpu"))
    nt.dequantize_model(reference).set_experts_implementation("eager")
    tokens = hf.AutoTokenizer.from_pretrained(tmp_path)("The capital of France is", return_tensors="pt").input_ids
    with torch.no_grad():
        expected = reference(tokens).logits
        assert compute_error(model(tokens.to(device)).logits, expected) < 5e-2
        for forward in (nt.set_precision(model, "exact"), torch.compile(model, backend="aot_eager", fullgraph=True)):
            assert compute_error(forward(tokens.to(device), use_cache=False).logits, expected) < 1e-4
