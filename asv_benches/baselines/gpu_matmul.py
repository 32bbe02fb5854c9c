"""Times the GPU matmuls of ggml, cuBLAS, bitsandbytes and Humming by the method of `gpu_workloads`.

`shape` is the weights' (n, k), and `m` is the number of activation rows.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from ctypes import c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

from asv_benches.baselines.ggml_api import (
    GGML_TYPE_F32,
    GGML_TYPE_I32,
    TYPE_IDS,
    call_ggml,
    call_ggml_pointer,
    create_context,
    create_tensor,
    load_library,
    write_tensor,
)
from asv_benches.support import workloads
from asv_benches.support.gpu_experts import get_expert_indices, get_expert_operands
from asv_benches.support.gpu_workloads import (
    get_copy_count,
    get_double_buffers,
    import_cuda_torch,
    measure_async_seconds,
    measure_graph_microseconds,
    schedule_copies,
)
from asv_benches.support.workloads import ExpertShape

_GGML_BUFFER_USAGE_WEIGHTS = 1


@functools.cache
def _get_ggml_backend() -> c_void_p:
    init_backend = load_library("ggml-cuda").ggml_backend_cuda_init
    init_backend.restype = c_void_p
    return c_void_p(init_backend(0))


@contextlib.contextmanager
def _create_ggml_weights(format: str, shape: tuple[int, ...]) -> Iterator[list[c_void_p]]:
    """Yield enough copies of random weights of shape (..., n, k) to fill the working set."""
    tensor = workloads.get_random_tensor(format, (math.prod(shape[:-1]), shape[-1]))
    context = create_context(copy_count := get_copy_count(tensor.nbytes))
    copies = [create_tensor(context, TYPE_IDS[format], shape) for _ in range(copy_count)]
    buffer = call_ggml_pointer("backend_alloc_ctx_tensors", context, _get_ggml_backend())
    call_ggml("backend_buffer_set_usage", buffer, _GGML_BUFFER_USAGE_WEIGHTS)
    write_tensor(copies[0], tensor.data)
    for destination in copies[1:]:
        call_ggml("backend_tensor_copy", copies[0], destination)
    yield copies
    call_ggml("backend_buffer_free", buffer)
    call_ggml("free", context)


def _measure_ggml_graph(
    schedule: list[tuple[int, c_void_p]],
    x_shape: tuple[int, ...],
    out_size: int,
    indices: Sequence[NDArray[np.int32]] = (),
) -> float:
    """Return the microseconds per matmul of one ggml graph that runs `schedule`.

    The operation is `mul_mat_id` if there are `indices`, one array for each matmul, and otherwise `mul_mat`.
    """
    backend, context = _get_ggml_backend(), create_context(2 * len(schedule) + 64)
    x = [create_tensor(context, GGML_TYPE_F32, x_shape) for _ in range(2)]
    index_tensors = [create_tensor(context, GGML_TYPE_I32, array.shape) for array in indices]
    input_buffer = call_ggml_pointer("backend_alloc_ctx_tensors", context, backend)
    values = np.resize(workloads.make_activations(64, x_shape[-1]), x_shape)
    for tensor, array in zip([*x, *index_tensors], [values, values, *indices], strict=True):
        write_tensor(tensor, array)
    out_buffer = call_ggml_pointer("backend_alloc_buffer", backend, c_size_t(2 * 4 * out_size))
    out_address = call_ggml("backend_buffer_get_base", out_buffer, restype=c_void_p)
    graph = call_ggml_pointer("new_graph", context)
    for call_index, (index, weights) in enumerate(schedule):
        if indices:
            result = call_ggml_pointer("mul_mat_id", context, weights, x[index], index_tensors[call_index])
        else:
            result = call_ggml_pointer("mul_mat", context, weights, x[index])
        call_ggml("backend_tensor_alloc", out_buffer, result, c_void_p(out_address + index * 4 * out_size))
        call_ggml("build_forward_expand", graph, result)
    seconds = measure_async_seconds(
        lambda: call_ggml("backend_graph_compute_async", backend, graph),
        lambda: call_ggml("backend_synchronize", backend),
        warmup_count=3,  # ggml captures a CUDA graph itself after it has run the same graph a few times
    )
    for buffer in (input_buffer, out_buffer):
        call_ggml("backend_buffer_free", buffer)
    call_ggml("free", context)
    return 1e6 * seconds / len(schedule)


def measure_ggml_microseconds(format: str, shape: tuple[int, int], m_values: tuple[int, ...]) -> list[float]:
    """Return the time of `ggml_mul_mat` with float32 activations and results, for each of `m_values`."""
    n, k = shape
    with _create_ggml_weights(format, shape) as copies:
        return [_measure_ggml_graph(schedule_copies(copies, m), (m, k), m * n) for m in m_values]


def measure_ggml_indexed_microseconds(format: str, shape: ExpertShape, token_counts: Sequence[int]) -> list[float]:
    """Return the time of `ggml_mul_mat_id` with float32 activations and results, for each of `token_counts`."""
    times = []
    with _create_ggml_weights(format, shape[:3]) as copies:
        for token_count in token_counts:
            schedule = schedule_copies(copies, token_count)
            x, out = get_expert_operands(shape, token_count, "float32")
            indices = [get_expert_indices(shape, token_count, i).int().cpu().numpy() for i in range(len(schedule))]
            times.append(_measure_ggml_graph(schedule, x[0].shape, out[0].numel(), indices))
    return times


def measure_humming_indexed_microseconds(shape: ExpertShape, token_counts: Sequence[int]) -> list[float]:
    """Return the time of Humming's indexed matmul on int4 weights and bfloat16 activations, for each token count.

    Humming takes tokens that are already sorted by expert, and the time of that sort is not included. Each time is the
    lower of those with and without PDL.
    """
    from humming.config import GemmType
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    torch = import_cuda_torch()
    layer = HummingLayer(
        shape.n,
        shape.k,
        {"dtype": "int4", "group_size": 32},
        num_experts=shape.expert_count,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.weight.random_(-(2**31), 2**31)
    layer.weight_scale.uniform_(0.004, 0.008)
    layer.transform()
    layers = [copy.deepcopy(layer) for _ in range(get_copy_count(layer.weight.nbytes + layer.weight_scale.nbytes))]
    times = []
    for token_count in token_counts:
        x, out = get_expert_operands(shape, token_count, "bfloat16")
        config = get_heuristics_config(layer.humming_config, token_count * shape.top_k, gemm_type="indexed")
        calls = []
        for call_index, (index, weights) in enumerate(schedule_copies(layers, token_count)):
            indices = get_expert_indices(shape, token_count, call_index).int()
            routing = generate_moe_tensors(indices, shape.expert_count, GemmType.INDEXED, config["block_shape"][0])
            call = functools.partial(
                weights,
                x[index].flatten(0, 1),
                out[index].flatten(0, 1),
                **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routing[2:], strict=True)),
                top_k=1 if shape.has_x_per_slot else shape.top_k,
                compute_config={"gemm_type": "indexed"},
            )
            calls.append(call)
        variants = [
            [functools.partial(call, tuning_config=config | {"use_pdl": use_pdl}) for call in calls]
            for use_pdl in (False, True)
        ]
        times.append(min(map(measure_graph_microseconds, variants)))
    return times


def measure_cublas_microseconds(shape: tuple[int, int], m: int) -> float:
    """Return the time of `torch.mm` with bfloat16 weights and activations."""
    torch, (x, out) = import_cuda_torch(), get_double_buffers(shape, m, "bfloat16")
    copies = torch.randn(get_copy_count(2 * shape[0] * shape[1]), *shape, device="cuda", dtype=torch.bfloat16)
    schedule = schedule_copies(copies.unbind(), m)
    calls = [functools.partial(torch.mm, x[index], weights.T, out=out[index]) for index, weights in schedule]
    return measure_graph_microseconds(calls)


def measure_nf4_microseconds(shape: tuple[int, int], m: int) -> float:
    """Return the time of bitsandbytes' NF4 matmul with bfloat16 activations and results."""
    import bitsandbytes

    torch, (x, _) = import_cuda_torch(), get_double_buffers(shape, m, "bfloat16")
    matrix = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    copy_count = get_copy_count(matrix.numel() * 9 // 16)  # NF4 takes 4.5 bits per weight
    copies = [bitsandbytes.functional.quantize_4bit(matrix, quant_type="nf4") for _ in range(copy_count)]
    calls = [
        functools.partial(bitsandbytes.matmul_4bit, x[index], weights.t(), quant_state)
        for index, (weights, quant_state) in schedule_copies(copies, m)
    ]
    return measure_graph_microseconds(calls)
