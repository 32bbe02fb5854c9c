"""Selects the tensor types that meet a size target with the smallest estimated increase in KL divergence."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

from nuqcodec.core.formats import Format
from nuqcodec.files import TensorInfo
from nuqcodec.files.containers import SBS
from nuqcodec.models.planning.recipes import Recipe, find_recipe

_GGML_CANDIDATE_TYPES = (
    ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"),  # for row lengths that are multiples of 256
    ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),  # for other multiples of 32
)
_SBS_CANDIDATE_TYPES = ("NUQ", "SFP")
_BYTES_PER_UNIT = {"": 1} | {
    prefix + binary_suffix: base**exponent
    for exponent, prefix in enumerate("KMGT", 1)
    for binary_suffix, base in (("", 1000), ("I", 1024))
}

CandidateTypes = Mapping[str, tuple[str, ...]]
"""The types that each tensor may be given, by ascending size."""
KlIncreases = Mapping[str, Mapping[str, float]]
"""The estimated increase in KL divergence, by tensor name and then by type."""
_Group = tuple[str, ...]
"""The names of tensors of one shape that get the same type."""


class OutputSize(NamedTuple):
    """The size of a converted model.

    Attributes:
        tensor_bytes: The size of the tensor data alone.
        total_bytes: The size of all output files, with headers, padding and auxiliary files.
    """

    tensor_bytes: int
    total_bytes: int


def parse_size(text: str) -> int:
    """Convert a size such as "900MB", "2GiB" or "4096" to bytes. Raise `ValueError` for any other text."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?([KMGT]I?)?B?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size, such as 900MB, 1.5GB, 2GiB or a number of bytes")
    return int(Decimal(match[1]) * _BYTES_PER_UNIT[match[2] or ""])


def list_candidate_types(shape: tuple[int, ...], container: str) -> tuple[str, ...]:
    """List the types for a tensor of `shape` by ascending size: gemma.cpp's for .sbs, and otherwise llama.cpp's."""
    if container == SBS:
        return _SBS_CANDIDATE_TYPES
    return next((types for types in _GGML_CANDIDATE_TYPES if Format(types[0]).supports_shape(shape)), ("F16",))


def find_dominant_recipe(infos: Mapping[str, TensorInfo], types: Mapping[str, str]) -> Recipe:
    """Find the recipe named after the type in `types` that covers the most weights, to label the output with."""
    weight_counts = Counter[str]()
    for name, type in types.items():
        weight_counts[type] += infos[name].size
    return find_recipe(max(weight_counts, key=weight_counts.__getitem__, default="F16"))


def _allocate_bits(
    infos: Mapping[str, TensorInfo], kl_increases: KlIncreases, groups: Iterable[_Group], available_bytes: int
) -> dict[str, str]:
    """Start from the smallest types, and greedily apply the upgrades with the largest KL reduction per byte."""
    sizes, group_kl = dict[_Group, dict[str, int]](), dict[_Group, dict[str, float]]()
    for group in groups:
        shape, candidate_types = infos[group[0]].shape, kl_increases[group[0]]
        sizes[group] = {type: len(group) * TensorInfo.from_type(type, shape).nbytes for type in candidate_types}
        group_kl[group] = {type: sum(kl_increases[name][type] for name in group) for type in candidate_types}
    types = {group: min(size_by_type, key=size_by_type.__getitem__) for group, size_by_type in sizes.items()}
    upgrades: list[tuple[float, _Group, str, str, int]] = []

    def push_upgrades(group: _Group) -> None:
        current_type = types[group]
        current_kl = group_kl[group][current_type]
        for type, kl in group_kl[group].items():
            if (extra_bytes := sizes[group][type] - sizes[group][current_type]) > 0 and kl < current_kl:
                heapq.heappush(upgrades, ((kl - current_kl) / extra_bytes, group, current_type, type, extra_bytes))

    for group in types:
        push_upgrades(group)
    while upgrades:
        _, group, old_type, new_type, extra_bytes = heapq.heappop(upgrades)
        if types[group] == old_type and extra_bytes <= available_bytes:
            types[group] = new_type
            available_bytes -= extra_bytes
            push_upgrades(group)
    return {name: type for group, type in types.items() for name in group}


class SizeTarget:
    """An upper bound on the size of the output. Exactly one of the arguments must be given.

    Args:
        bits_per_weight: The bound on the mean over all tensors, copied ones included, as the report computes it.
        size: The bound on the size of all output files, in bytes or as text for `parse_size`.

    Raises:
        ValueError: Both are given, or the bound is not positive and finite.
    """

    def __init__(self, bits_per_weight: float | None, size: int | str | None) -> None:
        if bits_per_weight is not None and size is not None:
            raise ValueError("--target-bpw and --target-size cannot be used together")
        self._is_bits_per_weight = size is None
        self._option = "--target-bpw" if self._is_bits_per_weight else "--target-size"
        self._value = parse_size(size) if isinstance(size, str) else size or bits_per_weight or 0
        if not 0 < self._value < math.inf:
            raise ValueError(f"{self._option} must be a positive number, got {self._value}")

    def allocate_types(
        self,
        infos: Mapping[str, TensorInfo],
        candidates: CandidateTypes,
        compute_size: Callable[[dict[str, str]], OutputSize],
        estimate_kl: Callable[[CandidateTypes], KlIncreases],
        group_keys: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """Select one candidate type for each tensor, so that the output does not exceed the target.

        Args:
            infos: All tensors of the model, including those with a fixed type.
            candidates: The tensors to select a type for, with their candidate types.
            compute_size: Maps a selection to the size of the output. Its last call is with the returned selection.
            estimate_kl: Estimates the KL increases. It is slow, so it is called once, and only for a feasible target.
            group_keys: A key for some of the tensors. Those with equal keys and shapes get the same type.

        Returns:
            The selected type of each tensor in `candidates`.

        Raises:
            ValueError: The output exceeds the target even with the smallest types.
        """
        weight_count = sum(info.size for info in infos.values())
        max_bytes = int(self._value * weight_count / 8 if self._is_bits_per_weight else self._value)

        def count_bytes(types: dict[str, str]) -> int:
            size = compute_size(types)
            return size.tensor_bytes if self._is_bits_per_weight else size.total_bytes

        if (min_bytes := count_bytes({name: types[0] for name, types in candidates.items()})) > max_bytes:
            minimum = (
                f"{math.ceil(800 * min_bytes / weight_count) / 100} bits per weight"
                if self._is_bits_per_weight
                else f"{min_bytes:,} bytes"
            )
            raise ValueError(f"{self._option} ({self._value:,}) is below the minimum for this model ({minimum})")
        kl_increases, available_bytes = estimate_kl(candidates), max_bytes - min_bytes
        names_by_key: dict[tuple[str, tuple[int, ...]], list[str]] = {}
        for name in kl_increases:
            names_by_key.setdefault(((group_keys or {}).get(name, name), infos[name].shape), []).append(name)
        # The sizes of the header and the padding depend on the types too, so an allocation may exceed the target.
        while True:
            types = _allocate_bits(infos, kl_increases, map(tuple, names_by_key.values()), available_bytes)
            if (excess := count_bytes(types) - max_bytes) <= 0:
                return types
            available_bytes -= max(excess, 64)
