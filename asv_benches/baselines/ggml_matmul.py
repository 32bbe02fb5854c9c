"""Runs `ggml_mul_mat` and `ggml_mul_mat_id` on ggml's CPU backend."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from typing import Any, Self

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
    read_tensor,
    write_tensor,
)
from nuqcodec import QuantizedTensor


def _find_repack_buffer_type(backend: c_void_p) -> c_void_p | None:
    registry = call_ggml_pointer("backend_cpu_reg")
    address = call_ggml_pointer("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    get_extra_buffer_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)
    null_terminated = get_extra_buffer_types(call_ggml_pointer("backend_get_device", backend))
    for buffer_type in map(c_void_p, itertools.takewhile(bool, null_terminated)):
        if call_ggml("backend_buft_name", buffer_type, restype=c_char_p) == b"CPU_REPACK":
            return buffer_type
    return None


class GgmlMatmul:
    """Computes `nq.linear` or `nq.indexed_linear` with ggml. Use it as a context manager, or call `close`.

    Args:
        x: float32 activations of shape (m, k); with `routings`, (tokens, k) or (tokens, top_k, k).
        weights: Weights of shape (n, k), or (experts, n, k) with `routings`, in a format of `TYPE_IDS`.
        repack: Whether to store the weights in ggml's interleaved CPU_REPACK layout, if the build has it.
        copy_count: The number of copies of the weights that `run_next` cycles through.
        routings: Expert indices of shape (tokens, top_k) that `run_next` cycles through, at least `copy_count` arrays.
            A token's indices must be distinct.
        thread_count: The number of threads.

    Attributes:
        is_supported: False if ggml cannot repack these weights. Only `close` may then be called.
    """

    def __init__(
        self,
        x: NDArray[np.float32],
        weights: QuantizedTensor,
        repack: bool = False,
        copy_count: int = 1,
        routings: Sequence[NDArray[Any]] = (),
        thread_count: int = 1,
    ) -> None:
        self._result_shape = (*(routings[0].shape if routings else x.shape[:1]), weights.shape[-2])
        self._backend = call_ggml_pointer("backend_cpu_init")
        call_ggml("backend_cpu_set_n_threads", self._backend, thread_count)
        self._contexts = [create_context(copy_count + len(routings)) for _ in range(2)]
        weight_context, compute_context = self._contexts
        copies = [create_tensor(weight_context, TYPE_IDS[weights.format], weights.shape) for _ in range(copy_count)]
        x_shape = (len(x), 1, x.shape[1]) if routings and x.ndim == 2 else x.shape
        activations = create_tensor(compute_context, GGML_TYPE_F32, x_shape)
        index_tensors = [create_tensor(compute_context, GGML_TYPE_I32, indices.shape) for indices in routings]
        results = [
            call_ggml_pointer("mul_mat_id", compute_context, copy, activations, index_tensor)
            for copy, index_tensor in zip(itertools.cycle(copies), index_tensors)
        ] or [call_ggml_pointer("mul_mat", compute_context, copy, activations) for copy in copies]
        self._first_result = results[0]
        default_buffer_type = call_ggml_pointer("backend_cpu_buffer_type")
        weight_buffer_type = (repack and _find_repack_buffer_type(self._backend)) or default_buffer_type
        self._buffers = [
            call_ggml_pointer("backend_alloc_ctx_tensors_from_buft", weight_context, weight_buffer_type),
            call_ggml_pointer("backend_alloc_ctx_tensors_from_buft", compute_context, default_buffer_type),
        ]
        # Checked before the weights are written, since ggml crashes on weights that it cannot repack.
        self.is_supported = bool(call_ggml("backend_supports_op", self._backend, self._first_result, restype=c_bool))
        if not self.is_supported:
            return
        graphs = [call_ggml_pointer("new_graph_custom", compute_context, c_size_t(8), False) for _ in results]
        for result, graph in zip(results, graphs, strict=True):
            call_ggml("build_forward_expand", graph, result)
        for copy in copies:
            write_tensor(copy, weights.data)
        for index_tensor, indices in zip(index_tensors, routings, strict=True):
            write_tensor(index_tensor, np.ascontiguousarray(indices, np.int32))
        write_tensor(activations, np.ascontiguousarray(x, np.float32))
        self._first_graph, self._graphs = graphs[0], itertools.cycle(graphs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def run_next(self) -> None:
        """Run the matmul on the next copy of the weights and the next routing, without reading the result."""
        call_ggml("backend_graph_compute", self._backend, next(self._graphs))

    def compute_result(self) -> NDArray[np.float32]:
        """Run the matmul with the first routing, and return the result of shape (m, n) or (tokens, top_k, n)."""
        call_ggml("backend_graph_compute", self._backend, self._first_graph)
        out = np.empty(self._result_shape, np.float32)
        read_tensor(self._first_result, out)
        return out

    def close(self) -> None:
        """Free ggml's buffers, contexts and backend."""
        for buffer, context in zip(self._buffers, self._contexts, strict=True):
            call_ggml("backend_buffer_free", buffer)
            call_ggml("free", context)
        call_ggml("backend_free", self._backend)
