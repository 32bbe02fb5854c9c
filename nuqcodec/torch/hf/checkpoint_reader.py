"""Reads a file's tensors as the parameters of a transformers model, one parameter at a time."""

import functools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from nuqcodec.core.arrays import get_host_view
from nuqcodec.core.tensors import QuantizedTensor, UnsupportedTensor
from nuqcodec.files import TensorFile
from nuqcodec.models.formatting import format_count
from nuqcodec.models.pipeline.transposition import read_transposed_names
from nuqcodec.torch.concatenated_storage import concatenate_storages
from nuqcodec.torch.hf import _compat
from nuqcodec.torch.hf.row_tracing import ArrayConverter, PackedSource, WeightSource, convert_sources, dequantize_source
from nuqcodec.torch.permuted_storage import ColumnGrid, permute_storage, restore_column_order
from nuqcodec.torch.storage import DeviceLike, QuantizedStorage, to_tensor
from nuqcodec.torch.tensor_subclass import PackedWeight


class TensorGroup(NamedTuple):
    """Stored tensors that are converted together into one parameter, or split into several.

    Attributes:
        target: The name of the parameter, or of the first one if there are several.
        sources: The names of the stored tensors.
        conversion: The function from the stored arrays to the parameters' arrays, or None for a plain renaming.
        transposed_sources: The stored tensors whose last axis is the output axis of the parameter.
        column_grid: The permutation of a renamed matrix's columns, if any. `read_groups` does not undo it.
    """

    target: str
    sources: list[str]
    conversion: ArrayConverter | None = None
    transposed_sources: Collection[str] = ()
    column_grid: ColumnGrid | None = None


def _convert_arrays(converter: _compat.TensorConverter, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    results = converter({name: functools.partial(to_tensor, array) for name, array in arrays.items()})
    return {name: get_host_view(tensor, name) for name, tensor in results.items()}


def group_tensors(names: Iterable[str], transforms: list[Any], model: PreTrainedModel) -> list[TensorGroup]:
    """Group the stored tensors `names` by parameter of `model`, according to transformers' weight `transforms`."""
    groups: dict[str, TensorGroup] = {}
    for name, target, converter in _compat.resolve_transforms(names, transforms, model):
        conversion = None if converter is None else functools.partial(_convert_arrays, converter)
        groups.setdefault(target, TensorGroup(target, [], conversion)).sources.append(name)
    return list(groups.values())


def map_parameter_names(groups: Iterable[TensorGroup]) -> dict[str, str]:
    """Map the name of each stored tensor to the name of its parameter."""
    return {name: group.target for group in groups for name in group.sources}


def _read_source(tensors: TensorFile, name: str, transposed: Collection[str]) -> WeightSource:
    if isinstance(tensor := tensors[name], UnsupportedTensor):
        raise tensor.make_decode_error()
    return PackedSource((tensor,), name in transposed) if isinstance(tensor, QuantizedTensor) else tensor


def read_groups(tensors: TensorFile, groups: Iterable[TensorGroup]) -> Iterator[tuple[TensorGroup, str, WeightSource]]:
    """Read and convert groups of tensors. A group's file pages are released when the next group is requested.

    Issues a `UserWarning` at the end if a conversion had to dequantize packed tensors.

    Yields:
        The group, the name of a parameter, and its values.

    Raises:
        ValueError: A tensor has an unsupported type.
    """
    transposed, dequantized_names = read_transposed_names(tensors), []
    # A group is briefly resident twice, mapped and copied. Reading the largest first minimizes peak memory.
    for group in sorted(groups, key=lambda group: -sum(tensors.info[name].nbytes for name in group.sources)):
        sources = {name: _read_source(tensors, name, transposed) for name in group.sources}
        has_packed_source = any(isinstance(source, PackedSource) for source in sources.values())
        if group.conversion:
            results = convert_sources(sources, group.conversion)
        else:
            results = {group.target: sources[group.sources[-1]]}
        for name, result in results.items():
            if has_packed_source and not isinstance(result, PackedSource):
                dequantized_names.append(name)
            yield group, name, result
        for name in group.sources:
            tensors.release_pages(name, 0, tensors.info[name].nbytes)
    if dequantized_names:
        warnings.warn(
            f"{format_count(len(dequantized_names), 'packed weight')} had to be dequantized to match the model's "
            f"parameters, such as {dequantized_names[0]}",
            stacklevel=2,
        )


def get_parameter_dtypes(model: PreTrainedModel) -> dict[str, torch.dtype]:
    """Return the dtype to load each state dict entry in. Some models keep a few layers in float32."""
    float32_patterns = _compat.list_float32_patterns(model)
    return {
        name: torch.float32
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in float32_patterns)
        else tensor.dtype
        for name, tensor in model.state_dict().items()
    }


def resolve_tied_names(model: PreTrainedModel, stored: Collection[str]) -> dict[str, str]:
    """Map each parameter name in `stored` to itself, and the name of a parameter tied to one of those to that one."""
    names = {name: name for name in stored}
    for tied_pair in _compat.get_tied_weight_names(model).items():
        if stored_name := next((names[name] for name in tied_pair if name in names), None):
            names = dict.fromkeys(tied_pair, stored_name) | names
    return names


def make_weight(
    source: WeightSource, dtype: torch.dtype | None, device: DeviceLike, column_grid: ColumnGrid | None = None
) -> Tensor:
    """Return `source` on `device`: as a packed parameter if it is packed and not 1-D, and otherwise as a plain tensor.

    If `dtype` is None, float values keep their stored dtype and a packed weight reports float32. The result undoes
    the permutation `column_grid`.
    """
    if isinstance(source, PackedSource) and len(source.shape) > 1:
        storage = concatenate_storages([QuantizedStorage.from_quantized(part, device) for part in source.parts])
        storage = permute_storage(storage, column_grid) if column_grid else storage
        return PackedWeight(storage, dtype or torch.float32, source.is_transposed).as_parameter()
    weight = to_tensor(dequantize_source(source)).to(device, dtype).contiguous()
    return restore_column_order(weight, column_grid) if column_grid else weight
