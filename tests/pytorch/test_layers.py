"""Tests of `QuantLinear`, `QuantEmbedding` and `PackedWeight`."""

import copy
import io
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from tiny_models import compute_error, decode_reference_weight, make_linear_layer
from torch import nn
from torch.nn import functional

import nuqcodec as nq
import nuqcodec.torch as nt
from processes import run_python

FORMATS = ["Q4_K", "Q6_K", "Q5_0", "NUQ", "SFP"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_linear_matches_decoded_weights(device, format, dtype):
    layer, values = make_linear_layer(format, device=device)
    layer.to(dtype)
    for shape in [(512,), (1, 512), (2, 9, 512)]:
        x = torch.randn(shape, device=device).to(dtype)
        for grad_mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with grad_mode():
                y = layer(x)
            assert (y.dtype, y.device) == (dtype, x.device)
            assert compute_error(y, functional.linear(x.float(), values, layer.bias.float())) < 1.5e-2
    assert layer(x[:0]).shape == (0, 9, 72)


def test_linear_supports_strided_input_and_autocast(device):
    layer, values = make_linear_layer(device=device, bias=False)
    x = torch.randn(512, 10, device=device).T[::2]
    assert compute_error(layer(x), x @ values.T) < 1e-2
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.requires_grad_())
    assert y.dtype == torch.bfloat16 and compute_error(y, x @ values.T) < 1.5e-2
    y.sum().backward()
    assert compute_error(x.grad, values.sum(0).expand(5, -1)) < 1e-2


@pytest.mark.parametrize("format", FORMATS)
def test_linear_computes_input_and_bias_gradients(device, format):
    layer, values = make_linear_layer(format, rows=9001, device=device)
    x, grad_output = torch.randn(2, 3, 512, device=device, requires_grad=True), torch.randn(2, 3, 9001, device=device)
    (layer(x) * grad_output).sum().backward()
    assert compute_error(x.grad, grad_output @ values) < 1e-5
    assert compute_error(layer.bias.grad, grad_output.sum((0, 1))) < 1e-5
    assert layer.weight.grad is None and not layer.weight.requires_grad


def test_linear_supports_double_backward_and_torch_func(device):
    layer, values = make_linear_layer(device=device, bias=False)
    nt.set_precision(layer, "exact")
    x = torch.randn(3, 512, device=device, requires_grad=True)
    [first_gradient] = torch.autograd.grad(layer(x).square().sum() / 2, x, create_graph=True)
    [second_gradient] = torch.autograd.grad(first_gradient.sum(), x)
    assert compute_error(second_gradient, (values.T @ values).sum(0).expand(3, -1)) < 1e-4
    assert compute_error(torch.vmap(layer, in_dims=1)(x.detach().T), x @ values.T) < 1e-5
    assert compute_error(torch.func.grad(lambda x: layer(x).sum())(x[0].detach()), values.sum(0)) < 1e-5
    assert compute_error(torch.func.jvp(layer, (x.detach(),), (x.detach(),))[1], x @ values.T) < 1e-5
    assert compute_error(torch.func.functional_call(layer, {"weight": 2 * values}, x), 2 * x @ values.T) < 1e-5


@pytest.mark.parametrize("format", FORMATS)
def test_embedding_matches_decoded_rows(device, format):
    table = nt.QuantEmbedding(nq.encode(torch.randn(203, 256), format), device)
    indices = torch.tensor([[202, 0, 7], [8, 200, 7]], device=device)
    expected = decode_reference_weight(table.weight)[indices.cpu()]
    assert torch.equal(table(indices).cpu(), expected)
    assert torch.equal(table.bfloat16()(indices.int().T).cpu(), expected.bfloat16().transpose(0, 1))
    assert table(indices[:0]).shape == (0, 3, 256) and table(indices[0, 0]).shape == (256,)


@pytest.mark.parametrize("index", [-1, 16])
def test_embedding_handles_out_of_range_index(device, index):
    table = nt.QuantEmbedding(nq.encode(torch.randn(16, 256), "Q4_K"), device)
    if device == "cuda":
        assert table(torch.tensor([index], device=device)).isnan().all()
    else:
        with pytest.raises(IndexError, match="out of range"):
            table(torch.tensor([index]))


def make_tied_model(format="Q4_K", factor=1):
    """Return a quantized embedding and linear layer that share one weight, scaled by `factor`."""
    model = nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 300))
    model[1].weight = model[0].weight = nn.Parameter(factor * model[0].weight)
    return nt.quantize_model(model, format, pure=True)


def save_and_load_object(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("format", ["Q4_K", "NUQ"])
def test_move_copy_and_pickle_preserve_values_and_tied_weights(device, format):
    model, tokens = nt.set_precision(make_tied_model(format), "exact"), torch.arange(5)
    expected, expected_bytes = model(tokens), model[0].weight.quantized().data.tobytes()
    model.to(device)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), save_and_load_object(model, weights_only=False)]
    for other in [model, *copies]:
        assert other[0].weight is other[1].weight and isinstance(other[0].weight, nn.Parameter)
        assert (other[0].weight.qdata.data_ptr() == model[0].weight.qdata.data_ptr()) == (other is model)
        assert other[0].weight.device.type == other[1].weight.qdata.device.type == device
        assert compute_error(other(tokens.to(device)), expected) < 1e-5
        assert other.state_dict()["1.weight"].numpy().tobytes() == expected_bytes
    assert torch.equal(save_and_load_object(model, weights_only=False, map_location="cpu")(tokens), expected)
    assert torch.equal(model.cpu()(tokens), expected) and model[0].weight is model[1].weight


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("source_format", "target_format"), [("Q4_K", "Q4_K"), ("NUQ", "NUQ"), ("Q4_0", "Q4_K"), ("Q8_0", "NUQ")]
)
def test_load_state_dict_restores_format_and_scale(device, source_format, target_format, assign):
    source, target, tokens = (
        make_tied_model(source_format, factor=100).to(device),
        make_tied_model(target_format).to(device),
        torch.arange(5),
    )
    target(tokens.to(device))
    target.load_state_dict(save_and_load_object(source.state_dict(), weights_only=True), assign=assign)
    assert torch.equal(target(tokens.to(device)), source(tokens.to(device)))
    assert target[1].weight.format == source_format


def test_meta_model_loads_state_dict_with_assign():
    source = make_tied_model("NUQ")
    with torch.device("meta"):
        target = make_tied_model("NUQ")
    assert target(torch.arange(5, device="meta")).shape == (5, 300)
    target.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(target(torch.arange(5)), source(torch.arange(5)))


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda state: state.update(weight=torch.zeros(72, 512)), "the parameter is packed"),
        (lambda state: state.pop("weight_format"), "ends in _format"),
        (lambda state: state.update(weight=state["weight"][:-144]), "must have 20736 bytes"),
        (
            lambda state: state.update(make_linear_layer(rows=144, columns=256, bias=False)[0].state_dict()),
            "size mismatch",
        ),
    ],
)
def test_load_state_dict_rejects_invalid_entries(mutate, message):
    (layer, values), state = make_linear_layer(), make_linear_layer()[0].state_dict()
    mutate(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(layer.weight.dequantize(), values)


def test_packed_weight_operations_match_decoded_values(device):
    layer, values = make_linear_layer(device=device)
    weight, x = nt.set_precision(layer, "exact").weight, torch.randn(3, 512, device=device)
    assert (weight.shape, weight.dtype, weight.numel() * weight.element_size()) == ((72, 512), torch.float32, 20736)
    operations = [
        lambda w: x @ w.T,
        lambda w: functional.linear(x[None], w, layer.bias),
        lambda w: torch.addmm(x[:, :72], x, w.t()),
        lambda w: x[:, :72] @ w,
        lambda w: w[torch.tensor([-1, 3])],
        lambda w: w[5, 3:] * 2,
        lambda w: torch.cat([w, w]).norm(dim=1),
    ]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert all(compute_error(operation(weight), operation(values)) < 1e-5 for operation in operations)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda w: w.add_(1),
        lambda w: w.data.zero_(),
        lambda w: w.copy_(torch.ones(72, 512)),
        lambda w: setattr(w, "data", torch.ones(72, 512)),
        lambda w: w.__setitem__(0, 1),
        lambda w: torch._foreach_mul_([w], 2),
    ],
)
def test_packed_weight_rejects_mutation(mutate):
    with pytest.raises(RuntimeError, match="dequantize_model"), torch.no_grad():
        mutate(make_linear_layer()[0].weight)


def test_packed_weight_exports_decoded_values():
    layer, values = make_linear_layer()
    weight = layer.share_memory().weight
    assert weight.tolist() == weight.numpy().tolist() == np.from_dlpack(weight).tolist() == values.tolist()
    assert weight.T.contiguous().is_contiguous()


def test_data_setter_accepts_packed_weight(device):
    table, indices = nt.QuantEmbedding(nq.encode(torch.randn(8, 256), "Q4_K")), torch.arange(8, device=device)
    other = nt.QuantEmbedding(nq.encode(torch.randn(8, 256), "NUQ"), device, torch.bfloat16)
    table.weight.data = other.weight
    assert isinstance(table.weight, nn.Parameter) and torch.equal(table(indices), other(indices))
    assert table(indices).dtype == torch.bfloat16


def test_modifying_state_dict_does_not_affect_later_state_dicts():
    layer, values = make_linear_layer()
    changed = layer.state_dict()["weight"].zero_()
    assert not torch.equal(layer.state_dict()["weight"], changed)
    assert torch.equal(copy.deepcopy(layer).weight.dequantize(), values)


def test_assigning_float_weight_restores_linear_class():
    layer, x = make_linear_layer(bias=False)[0], torch.randn(512)
    layer.weight = nn.Parameter(torch.ones(72, 512))
    assert type(layer) is nn.Linear and compute_error(layer(x), x.sum().expand(72)) < 1e-5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer: layer(torch.ones(2, 256)), ValueError, "does not match"),
        (lambda layer: layer(torch.ones(2, 512, dtype=torch.int64)), TypeError, "must be float"),
        (lambda layer: nt.set_precision(layer, "high"), ValueError, "precision must be"),
        (lambda layer: nt.QuantLinear(layer.weight.quantized(), torch.ones(3)), ValueError, "bias of shape"),
        (lambda layer: nt.QuantLinear(torch.ones(3, 256)), TypeError, "QuantizedTensor"),
    ],
)
def test_layers_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message), torch.no_grad():
        call(make_linear_layer()[0])


def test_concurrent_forward_calls_match():
    layer, x, results = make_linear_layer(rows=2048, bias=False)[0], torch.randn(4, 512), []
    threads = [threading.Thread(target=lambda: results.extend(layer(x) for _ in range(20))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 80 and all(torch.equal(result, layer(x)) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_layers_use_torch_threads_except_after_fork():
    script = """
import os, torch, nuqcodec as nq, nuqcodec.torch as nt
nq.set_num_threads(1)
layer, x = nt.QuantLinear(nq.encode(torch.randn(2048, 512), "Q4_K")), torch.randn(4, 512)
torch.set_num_threads(3), nq.set_num_threads(3), torch.ones(1 << 20).exp()
before, y = len(os.listdir("/proc/self/task")), layer(x).numpy()
print(len(os.listdir("/proc/self/task")) - before)
if not os.fork():
    os._exit(int((layer(x).numpy() != y).any()))
print(os.wait()[1])
"""
    assert run_python(script).split() == ["0", "0"]
