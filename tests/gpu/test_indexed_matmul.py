"""`indexed_linear` on a GPU: every kernel configuration, indices in device memory, and CUDA graphs."""

import numpy as np
import pytest

import nuqcodec as nq
from nuqcodec.testing.matmul_reference import assert_indexed_matmul_close, get_test_weights
from nuqcodec.testing.samples import FORMATS, make_rng, sample_normal

pytest.importorskip("cuda.bindings")

from gpu_kernel_configs import TARGET_ARCHS, list_selectable_indexed_configs

TOKEN_COUNTS = [1, 4, 40, 700]
"""With eight experts and a top_k of 2, these select a matvec, and small, medium and large tiles."""


def check_kernel_accuracy(config, format, group_sizes):
    from asv_benches.support.kernel_override import force_kernel_config

    k = 1280 if nq.Format(format).block_size == 256 and format != "NUQ" else 1184
    tensor, weights = get_test_weights(format, len(group_sizes), 211, k)
    indices = make_rng().permutation(np.repeat(range(len(group_sizes)), group_sizes)).reshape(-1, 1)
    x, bias = sample_normal(len(indices), k), sample_normal(len(group_sizes), 211)
    with force_kernel_config(config):
        result = nq.indexed_linear(x, nq.prepare(tensor, "cuda"), indices, bias)
    precision = "exact" if config.name == "exact" else "fine"
    assert_indexed_matmul_close(result - bias[indices], x, weights, indices, precision)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("target_arch", TARGET_ARCHS, indirect=True)
def test_every_kernel_config_is_accurate(target_arch, format):
    configs = list_selectable_indexed_configs(format, target_arch)
    assert configs, f"no kernel configuration for {format} on sm_{target_arch}"
    if format not in ("Q4_K", "NUQ"):  # no format has code that depends on the tile shape
        configs = {config.name: config for config in configs}.values()
    for config in configs:
        check_kernel_accuracy(config, format, [1, 0, 19, 2, 8, 5, 3, 16, 0])
        check_kernel_accuracy(config, format, [16, 17, 0, 48, 63, 80, 100, 129, 161, 200, 225, 256, 257])


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_out_of_range_index_gives_nan_in_its_row_only(torch, token_count, precision, index_dtype):
    (tensor, _), x = get_test_weights("Q4_K", 8, 48, 512), torch.randn(token_count, 512, device="cuda")
    prepared, bias = nq.prepare(tensor, "cuda"), torch.randn(8, 48, device="cuda")
    indices = make_rng().randint(0, 8, (token_count, 2)).astype(index_dtype)
    valid_result = nq.indexed_linear(x, prepared, indices, bias, precision).get()
    limits = np.iinfo(index_dtype)
    for invalid_index in (-1, 8, limits.min, limits.max, limits.max // 2 + 2):
        indices[::3, 1] = invalid_index
        expected = np.where((indices == invalid_index)[..., None], np.nan, valid_result)
        result = nq.indexed_linear(x, prepared, torch.tensor(indices, device="cuda"), bias, precision)
        np.testing.assert_array_equal(result.get(), expected)


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_captured_graph_is_right_for_any_later_routing(torch, token_count):
    (up, up_values), (down, down_values) = get_test_weights("Q4_K", 8, 256, 512), get_test_weights("Q6_K", 8, 64, 256)
    up, down = nq.prepare(up, "cuda"), nq.prepare(down, "cuda")
    x, scores = torch.randn(token_count, 512, device="cuda"), torch.zeros(token_count, 8, device="cuda")
    hidden, out = (torch.empty(token_count, 2, n, device="cuda") for n in (256, 64))

    def run_layer():
        indices = scores.argsort(stable=True)[:, :2].contiguous()
        nq.indexed_linear(x, up, indices, out=hidden)
        nq.indexed_linear(hidden, down, indices, out=out)
        return indices

    run_layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices = run_layer()
    for skew in (0, 0.2, 100, -100, 0):
        x.normal_()
        scores.copy_(torch.rand_like(scores) + skew * torch.arange(8, device="cuda"))
        graph.replay()
        host_x, host_hidden, host_out, host_indices = (array.cpu().numpy() for array in (x, hidden, out, indices))
        assert_indexed_matmul_close(host_hidden, host_x, up_values, host_indices)
        assert_indexed_matmul_close(host_out, host_hidden, down_values, host_indices)


@pytest.mark.parametrize("token_count", [1, 2, 40])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_overlapped_previous_kernel_may_write_the_indices(torch, token_count, precision):
    """With PDL, `indexed_linear` starts before a slow `linear` has copied the indices from its bias to its output."""
    (tensor, weights), x = get_test_weights("Q4_K", 8, 48, 512), torch.randn(token_count, 512, device="cuda")
    prepared, out = nq.prepare(tensor, "cuda"), torch.empty(token_count, 2, 48, device="cuda")
    zeros = torch.zeros(1 << 18, device="cuda")
    long_weights = nq.prepare(nq.encode(zeros.expand(80, -1), "Q4_0"))
    source, copy = torch.zeros(2, 80, device="cuda", dtype=torch.int32)
    indices = copy[: 2 * token_count].view(token_count, 2)

    def run_kernels():
        nq.linear(zeros, long_weights, source.view(torch.float32), out=copy.view(torch.float32))
        nq.indexed_linear(x, prepared, indices, precision=precision, out=out)

    run_kernels()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_kernels()
    for stale_index in (0, 3, 1 << 20):
        source.random_(8)
        copy.fill_(stale_index)
        graph.replay()
        assert torch.equal(copy, source)
        assert_indexed_matmul_close(out.cpu().numpy(), x.cpu().numpy(), weights, indices.cpu().numpy(), precision)


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_strided_device_arguments_give_the_same_result(torch, token_count):
    tensor, weights = get_test_weights("Q4_K", 8, 48, 512)
    prepared, indices = nq.prepare(tensor, "cuda"), torch.randint(8, (token_count, 5), device="cuda")[:, :2]
    values = torch.randn(token_count, 2, 1030, device="cuda", dtype=torch.float16)
    for x in (values[:, 0, :512], values[:, 0, 1:513], values[..., :512], values[:, :1, :512].expand(-1, 2, -1)):
        result = nq.indexed_linear(x, prepared, indices).get()
        assert_indexed_matmul_close(result, x.cpu().numpy(), weights, indices.cpu().numpy())


def test_output_must_not_overlap_an_input(torch):
    prepared = nq.prepare(get_test_weights("Q4_K", 2, 256, 256)[0], "cuda")
    out, x = torch.zeros(2, 2, 1, 256, device="cuda")
    indices = torch.zeros(2, 1, device="cuda", dtype=torch.int32)
    for name, arguments in [
        ("x", (out, prepared, indices)),
        ("indices", (x, prepared, out.view(-1)[:2].view(torch.int32).view(2, 1))),
        ("the bias", (x, prepared, indices, out.view(2, 256))),
    ]:
        with pytest.raises(ValueError, match=f"overlap.* {name}"):
            nq.indexed_linear(*arguments, out=out)


def test_cached_launch_of_linear_does_not_replace_validation(torch):
    prepared, x = nq.prepare(get_test_weights("Q4_K", 2, 256, 256)[0], "cuda"), torch.zeros(2, 1, 256, device="cuda")
    nq.linear(x, prepared)
    with pytest.raises(ValueError, match="indices must have shape"):
        nq.indexed_linear(x, prepared, None)


def test_more_experts_than_can_be_grouped():
    tensor, weights = get_test_weights("Q4_0", 9000, 2, 32)
    x, indices = sample_normal(30000, 32), make_rng().randint(0, 9000, (30000, 3))
    assert_indexed_matmul_close(nq.indexed_linear(x, tensor, indices, backend="cuda"), x, weights, indices)


@pytest.mark.large
@pytest.mark.parametrize("format", ["Q8_0", "NUQ"])
def test_experts_beyond_int32_offsets(torch, format):
    """The last expert starts after 2**32 weights, and is the only one that is not zero."""
    last, weights = get_test_weights(format, 1, 4096, 2048)
    data = torch.zeros(514, last.nbytes, dtype=torch.uint8, device="cuda")
    data[-1] = torch.tensor(last.data)
    prepared = nq.prepare(nq.QuantizedTensor(data, format, (514, 4096, 2048), last.scale))
    for token_count in (1, 100, 3000):
        x, indices = sample_normal(token_count, 2048), np.tile([513, 1], (token_count, 1))
        result = nq.indexed_linear(x, prepared, indices)
        assert_indexed_matmul_close(result[:, :1], x, weights, 0 * indices[:, :1])
        assert not result[:, 1].any()
