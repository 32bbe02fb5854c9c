"""Tests of packed layers under `torch.compile`, `torch.export` and CUDA graphs."""

import pytest
import torch
from tiny_models import TOKENS, compute_error, compute_logits, make_inputs, make_linear_layer, make_tiny_model

import nuqcodec.torch as nt

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.fixture(autouse=True)
def _clean_compiler_cache():
    yield
    torch.compiler.reset()


def test_custom_ops_pass_opcheck(device):
    storage = nt.set_precision(make_linear_layer("NUQ", device=device)[0], "exact").weight.quantized_storage
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 512), 72])
    weights = (storage.qdata, storage.descriptor)
    for operator, arguments in [
        (torch.ops.nuqcodec.linear, (x, bias, *weights)),
        (torch.ops.nuqcodec.decode, (torch.tensor([[3, 1]], device=device), torch.float16, *weights)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("architecture", "recipe"), [("llama", "Q4_K_M"), ("gpt2", "NUQ"), ("gemma3", "NUQ"), ("t5", "Q6_K")]
)
def test_models_compile_without_graph_breaks(device, backend, architecture, recipe):
    model = nt.set_precision(nt.quantize_model(make_tiny_model(architecture).to(device), recipe), "exact")
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, fullgraph=True)(**make_inputs(model), use_cache=False).logits
    assert compute_error(compiled, compute_logits(model)) < 1e-4
    assert compute_error(compute_logits(model.to("cpu", torch.float64)), compiled) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_layer_supports_gradients_dynamic_batch_and_reloading(device, backend):
    layer, values = make_linear_layer("NUQ", device=device)
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for batch in (2, 7):
        x = torch.randn(batch, 512, device=device, requires_grad=True)
        compiled(x).sum().backward()
        assert compute_error(x.grad, values.sum(0).expand(batch, -1)) < 1e-5
    other = make_linear_layer("Q4_K", device=device)[0]
    layer.load_state_dict(other.state_dict())
    assert torch.equal(compiled(x), other(x))


def test_export_emits_one_operator_per_layer(device):
    layer, x = make_linear_layer(device=device)[0], torch.randn(3, 512, device=device)
    exported = torch.export.export(layer, (x,))
    assert [str(node.target) for node in exported.graph.nodes if node.op == "call_function"] == [
        "nuqcodec.linear.default"
    ]
    assert torch.equal(exported.module()(x), layer(x))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("format", ["Q4_K", "NUQ"])
def test_cuda_graph_replay_uses_new_inputs_and_weights(device, format):
    (layer, _), (other, _) = (make_linear_layer(format, device=device) for _ in range(2))
    x, graph = torch.zeros(8, 512, device=device), torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
        x.normal_()
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert torch.equal(y, other(x))


@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_static_cache_generation_uses_cuda_graphs(device):
    from torch._dynamo.utils import counters

    model, prompt = nt.set_precision(nt.quantize_model(make_tiny_model("llama").to(device)), "exact"), TOKENS.to(device)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    counters.clear()
    expected, actual = (
        model.generate(prompt, **options),
        model.generate(prompt, cache_implementation="static", **options),
    )
    assert (
        counters["stats"]["unique_graphs"]
        and not counters["graph_break"]
        and not counters["inductor"]["cudagraph_skips"]
    )
    assert compute_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
