"""Workloads for `indexed_linear` on a GPU, timed by the method of `gpu_workloads`."""

import functools
from typing import Any

import nuqcodec as nq
from asv_benches.support import workloads
from asv_benches.support.gpu_workloads import (
    get_prepared_copies,
    import_cuda_torch,
    measure_graph_microseconds,
    schedule_copies,
)
from asv_benches.support.workloads import ExpertShape

EXPERT_SHAPES = workloads.EXPERT_SHAPES | {
    "Mixtral-8x7B down": ExpertShape(8, 4096, 14336, 2, has_x_per_slot=True),
    "Phi-3.5-MoE up": ExpertShape(16, 6400, 4096, 2),
}


@functools.lru_cache(maxsize=1)
def get_expert_operands(shape: ExpertShape, token_count: int, dtype: str) -> tuple[Any, Any]:
    """Return two inputs and two outputs, for alternate use by consecutive matmuls."""
    torch = import_cuda_torch()
    x_shape = (token_count, shape.top_k if shape.has_x_per_slot else 1, shape.k)
    x, out = (
        torch.randn(2, *lengths, device="cuda", dtype=getattr(torch, dtype))
        for lengths in (x_shape, (token_count, shape.top_k, shape.n))
    )
    return x.unbind(), out.unbind()


@functools.lru_cache(maxsize=4096)
def get_expert_indices(shape: ExpertShape, token_count: int, call_index: int) -> Any:
    """Return the int64 indices of one call, on the GPU."""
    return import_cuda_torch().tensor(workloads.make_routings(shape, token_count, 1, seed=call_index)[0], device="cuda")


def measure_indexed_linear_microseconds(format: str, shape: ExpertShape, token_count: int, dtype: str) -> float:
    """Return the GPU time of one `nq.indexed_linear`, including the grouping of tokens by expert."""
    x, out = get_expert_operands(shape, token_count, dtype)
    schedule = schedule_copies(get_prepared_copies(format, shape[:3]), token_count)
    calls = [
        functools.partial(
            nq.indexed_linear, x[index], weights, get_expert_indices(shape, token_count, call_index), out=out[index]
        )
        for call_index, (index, weights) in enumerate(schedule)
    ]
    return measure_graph_microseconds(calls)
