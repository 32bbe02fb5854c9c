"""Maps a model's weight matrices to the rows of stored tensors, and hooks the matmuls that use those matrices."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from nuqcodec.models.pipeline.transposition import TransposedTensorFile, read_transposed_names, transpose_shape
from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec.torch.hf._compat import has_transposed_matrices
from nuqcodec.torch.hf.row_tracing import RowLayout, trace_rows


class RowMapping(NamedTuple):
    """The rows that a model matrix takes from one stored matrix. transformers may merge, split and permute those.

    Attributes:
        name: The name of the stored tensor.
        matrix_index: The index of the matrix along the stored tensor's batch dimensions; 0 for a 2-D tensor.
        stored_rows: Row indices in the stored matrix.
        rows: The corresponding row indices in the model matrix.
    """

    name: str
    matrix_index: int
    stored_rows: NDArray[np.int64]
    rows: NDArray[np.int64]


class ModelMatrix:
    """One weight matrix of a model: that of a linear layer, of an embedding or of one expert.

    Attributes:
        module: The module that owns the parameter.
        expert: The index along the parameter's first axis, or None if the parameter is 2-D.
        row_mappings: The stored rows that the matrix consists of, except for those that are stored as columns.
        row_count: The number of rows, N.
        column_count: The number of columns, K.
    """

    def __init__(self, module: nn.Module, attribute: str, expert: int | None, mappings: list[RowMapping]) -> None:
        self.module, self._attribute, self.expert, self.row_mappings = module, attribute, expert, mappings
        self.row_count, self.column_count = self.weight.shape

    @property
    def weight(self) -> Tensor:
        """A detached view of the parameter, of shape `(N, K)`."""
        weight: Tensor = getattr(self.module, self._attribute).detach()
        matrix = weight if self.expert is None else weight[self.expert]
        return matrix.T if has_transposed_matrices(self.module) else matrix


def _build_row_mappings(
    row_indices: NDArray[np.int64], layouts: dict[str, RowLayout], excluded: Collection[str]
) -> list[RowMapping]:
    """Group `row_indices`, which index the concatenated rows of all `layouts`, by stored matrix, except `excluded`."""
    mappings, offset = [], 0
    for name, (shape, _) in layouts.items():
        row_count = math.prod(shape[:-1])
        rows = np.flatnonzero((offset <= row_indices) & (row_indices < offset + row_count))
        matrix_indices, stored_rows = np.divmod(row_indices[rows] - offset, shape[-2])
        for index in set(matrix_indices):
            mask = matrix_indices == index
            mappings.append(RowMapping(name, int(index), stored_rows[mask], rows[mask]))
        offset += row_count
    return [mapping for mapping in mappings if mapping.name not in excluded]


def _rename_array(target: str, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {target: [*arrays.values()][-1]}


def find_matrices(layerwise_model: LayerwiseModel, transposed: Collection[str]) -> list[ModelMatrix]:
    """Find the model's matrices whose rows are whole rows of stored tensors, so that both have the same K axis.

    Args:
        layerwise_model: The model, whose weights need not be loaded.
        transposed: The names of the stored tensors that are quantized as the transpose of their parameter.
    """
    tensors, matrices = layerwise_model.tensors, []
    infos = TransposedTensorFile(tensors, set(transposed) - read_transposed_names(tensors)).info
    for group in layerwise_model.groups.values():
        layouts = {name: RowLayout(infos[name].shape, name in transposed) for name in group.sources}
        # DeepSeek's attn_k_b is quantized along the model's output axis. It is traced, for the sake of attn_v_b.
        layouts |= {name: RowLayout(transpose_shape(infos[name].shape), True) for name in group.transposed_sources}
        map_rows = functools.partial(_build_row_mappings, layouts=layouts, excluded=group.transposed_sources)
        origins = trace_rows(layouts, group.conversion or functools.partial(_rename_array, group.target)) or {}
        for stored_name, (row_indices, is_transposed) in origins.items():
            for name in [name for name, source in layerwise_model.source_names.items() if source == stored_name]:
                module_name, _, attribute = name.rpartition(".")
                module = layerwise_model.model.get_submodule(module_name)
                if is_transposed != has_transposed_matrices(module):
                    continue
                is_dense_layer = isinstance(module, nn.Linear | nn.Embedding | Conv1D) and ".experts." not in name
                if is_dense_layer and row_indices.ndim == 1:
                    matrices.append(ModelMatrix(module, attribute, None, map_rows(row_indices)))
                elif module_name.endswith("experts") and row_indices.ndim == 2:
                    matrices += [
                        ModelMatrix(module, attribute, expert, map_rows(expert_rows))
                        for expert, expert_rows in enumerate(row_indices)
                    ]
    return matrices


MatmulHook = Callable[[ModelMatrix, Tensor, Tensor], None]
"""A forward hook, called with a matrix, its input and its output."""


class _ExpertMatmulMode(TorchFunctionMode):
    """Calls a hook for matmuls with experts, which are slices of one parameter and have no modules of their own."""

    def __init__(self, matrices: list[ModelMatrix], hook: MatmulHook) -> None:
        super().__init__()
        self._matrices_by_address, self._hook = {matrix.weight.data_ptr(): matrix for matrix in matrices}, hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (functional.linear, Tensor.matmul) and args[1:]:
            weight = args[1] if func is functional.linear else args[1].mT
            matrix = self._matrices_by_address.get(weight.data_ptr())
            if matrix and weight.shape == (matrix.row_count, matrix.column_count):
                self._hook(matrix, args[0], result)
        return result


def _run_hooked_experts(
    matrices: list[ModelMatrix], hook: MatmulHook, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _ExpertMatmulMode(matrices, hook):
        return forward(*args, **kwargs)


@contextlib.contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace `module.forward(...)` with `wrapper(original_forward, ...)` inside the context."""
    forward = module.forward
    module.forward = functools.partial(wrapper, forward)
    try:
        yield
    finally:
        module.forward = forward


@contextlib.contextmanager
def hook_matmuls(matrices: list[ModelMatrix], hook: MatmulHook) -> Iterator[None]:
    """Call `hook` after each matmul with, or embedding lookup in, one of `matrices` inside the context."""

    def run_hooked_layer(
        matrix: ModelMatrix, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        hook(matrix, x, y := forward(x, *args, **kwargs))
        return y

    experts_by_module: dict[nn.Module, list[ModelMatrix]] = {}
    with contextlib.ExitStack() as stack:
        for matrix in matrices:
            if matrix.expert is None:
                stack.enter_context(wrap_forward(matrix.module, functools.partial(run_hooked_layer, matrix)))
            else:
                experts_by_module.setdefault(matrix.module, []).append(matrix)
        for module, experts in experts_by_module.items():
            stack.enter_context(wrap_forward(module, functools.partial(_run_hooked_experts, experts, hook)))
        yield
