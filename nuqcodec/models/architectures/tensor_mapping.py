"""The rules that relate an exported file's tensors to a checkpoint's, and their resolution for given tensor shapes.

Every exported tensor is a selection of the rows of checkpoint tensors, in the orientation (outputs, inputs). The
elements of a bias or another vector count as its rows. `mapped_tensors.py` applies a mapping, and `restore_arrays`
inverts it.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuqcodec.models.pipeline.transposition import transpose_shape

Config = Mapping[str, Any]
"""The settings of a text model, under transformers' names."""
Shape = tuple[int, ...]
Indices = NDArray[np.int64]
Selection = Callable[[Indices, Config], Indices]
"""Takes the indices of an axis in ascending order, and returns those to export, in the exported order and shape."""

_MODEL_PREFIX = re.compile(r"^((model|language_model|text_model|transformer|bert)\.)*")
_SUFFIXES = {
    ".weight": ".weight",
    "": ".weight",
    ".gamma": ".weight",
    ".bias": ".bias",
    "_bias": ".bias",
    ".beta": ".bias",
}
"""The exported suffix for each suffix of a checkpoint's parameter."""


class ValueTransform(NamedTuple):
    """An elementwise function on float32 arrays, which an export applies, and its inverse."""

    apply: Callable[[NDArray[np.float32]], NDArray[np.float32]]
    invert: Callable[[NDArray[np.float32]], NDArray[np.float32]]


class TensorRule(NamedTuple):
    """How one exported tensor is built from a checkpoint. A rule whose sources are absent has no effect.

    Attributes:
        name: The exported name, without `.weight` or `.bias`. `{layer}` stands for the layer index.
        source: The checkpoint's name, without that suffix or a prefix such as `model.`, or several names whose rows
            are concatenated. `{expert}` stands for each expert index, and stacks the tensors along a new first axis.
        rows: Selects the rows of each matrix. The default is all.
        columns: Permutes the columns of a weight.
        values: Transforms the values.
        is_source_transposed: Whether the checkpoint holds the weight as (inputs, outputs).
        is_transposed: Whether the last two axes of the exported weight are swapped, after the selections.
        is_exact: Whether `name` and `source` are complete, so that no suffix is added.
        is_load_only: Whether the rule describes an alternative layout, which is loaded but never exported.
    """

    name: str
    source: str | tuple[str, ...]
    rows: Selection | None = None
    columns: Selection | None = None
    values: ValueTransform | None = None
    is_source_transposed: bool = False
    is_transposed: bool = False
    is_exact: bool = False
    is_load_only: bool = False


class TensorTable(NamedTuple):
    """All tensor rules of a model family.

    Attributes:
        groups: The rules. A layer that has one weight of a group must have all, though a weight may have alternative
            rules for different checkpoint layouts.
        ignored: A regular expression for the checkpoint tensors that are not exported.
        rename: Maps a checkpoint's name, without its prefix, to the name that the rules use.
    """

    groups: Sequence[Sequence[TensorRule]]
    ignored: str = r"\.inv_freq$"
    rename: Callable[[str, Config], str] = lambda name, config: name

    def normalize_names(self, names: Iterable[str], config: Config) -> dict[str, str]:
        """Map each of a checkpoint's `names` to the name that the rules use."""
        return {name: self.rename(_MODEL_PREFIX.sub("", name), config) for name in names}


class TensorMapping(NamedTuple):
    """A `TensorRule` that is resolved for one tensor.

    Attributes:
        sources: The checkpoint's names. If experts are stacked there is one tuple for each, and otherwise one in all.
        source_shapes: The shapes of the tensors of one such tuple, in the checkpoint's orientation.
        batch_shape: The leading axes, which the mapping keeps.
        row_counts: The number of rows that each tensor of the tuple has for one batch index.
        row_indices: The selection from those concatenated rows.
        column_indices: The permutation of the columns, or None.
        column_count: The length of a row, or None for a vector.
        rule: The rule, without the transpositions if the tensor is a vector.
    """

    sources: tuple[tuple[str, ...], ...]
    source_shapes: tuple[Shape, ...]
    batch_shape: Shape
    row_counts: tuple[int, ...]
    row_indices: Indices
    column_indices: Indices | None
    column_count: int | None
    rule: TensorRule

    @property
    def source_names(self) -> tuple[str, ...]:
        """All names in `sources`."""
        return tuple(itertools.chain(*self.sources))

    @property
    def shape(self) -> Shape:
        """The shape of the exported tensor, before `rule.is_transposed` is applied."""
        columns = () if self.column_count is None else (self.column_count,)
        return (*self.batch_shape, *self.row_indices.shape, *columns)

    @property
    def is_renaming(self) -> bool:
        """Whether the exported tensor equals its one source, apart from the rule's transpositions."""
        rule = self.rule
        shape = transpose_shape(self.shape) if rule.is_source_transposed else self.shape
        is_whole_tensor = len(self.source_names) == 1 and shape == self.source_shapes[0]
        return is_whole_tensor and not (rule.rows or rule.columns or rule.values)


def _find_sources(patterns: Sequence[str], layer: int, stored_names: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
    """Return the stored names for `patterns`: one tuple, or one for each consecutive expert; none if absent."""
    sources = []
    for expert in itertools.count() if "{expert}" in patterns[0] else [0]:
        names = [pattern.format(layer=layer, expert=expert) for pattern in patterns]
        if not all(name in stored_names for name in names):
            break
        sources.append(tuple(stored_names[name] for name in names))
    return tuple(sources)


def _resolve_rule(
    rule: TensorRule, is_bias: bool, sources: tuple[tuple[str, ...], ...], shapes: Mapping[str, Shape], config: Config
) -> TensorMapping:
    source_shapes = tuple(shapes[name] for name in sources[0])
    for names in sources:
        for name, expected in zip(names, source_shapes, strict=True):
            if shapes[name] != expected:
                raise ValueError(f"tensor {name!r} has shape {shapes[name]}, but the first expert's is {expected}")
    if is_vector := is_bias or len(source_shapes[0]) < 2:
        rule = rule._replace(columns=None, is_source_transposed=False, is_transposed=False)
        oriented = [(*(shape or (1,)), 1) for shape in source_shapes]
    else:
        oriented = [transpose_shape(shape) if rule.is_source_transposed else shape for shape in source_shapes]
        oriented = [shape[::2] if shape[1:-1] == (1,) else shape for shape in oriented]  # a depthwise convolution
    *batch_shape, _, column_count = oriented[0]
    row_counts = tuple(shape[-2] for shape in oriented)
    row_indices = np.arange(sum(row_counts))
    try:
        if not all(oriented[0]) or any((*shape[:-2], shape[-1]) != (*batch_shape, column_count) for shape in oriented):
            raise ValueError("the tensors are empty, or cannot be concatenated")
        row_indices = rule.rows(row_indices, config) if rule.rows else row_indices
        column_indices = rule.columns(np.arange(column_count), config) if rule.columns else None
    except ValueError as error:
        raise ValueError(
            f"tensor {sources[0][0]!r} has shape {source_shapes[0]}, which contradicts the config"
        ) from error
    if "{expert}" in str(rule.source):
        batch_shape.insert(0, len(sources))
    row_length = None if is_vector else column_count
    return TensorMapping(
        sources, source_shapes, tuple(batch_shape), row_counts, row_indices, column_indices, row_length, rule
    )


def _iterate_rules(rules: Iterable[TensorRule], layer: int) -> Iterator[tuple[TensorRule, str, list[str]]]:
    """Yield each rule once for each suffix, with its exported name and its source patterns."""
    for rule in rules:
        patterns = [rule.source] if isinstance(rule.source, str) else rule.source
        for source_suffix, suffix in ({"": ""} if rule.is_exact else _SUFFIXES).items():
            yield rule, rule.name.format(layer=layer) + suffix, [pattern + source_suffix for pattern in patterns]


def map_tensors(
    table: TensorTable,
    config: Config,
    shapes: Mapping[str, Shape],
    layer_count: int,
    exported_names: Collection[str] | None = None,
) -> dict[str, TensorMapping]:
    """Resolve a family's rules for a checkpoint, or for the state dict of a transformers model.

    Args:
        table: The rules.
        config: The model's settings.
        shapes: The shape of each tensor of the checkpoint, as transformers holds it.
        layer_count: The number of layers to map.
        exported_names: To load a file, the names of its tensors. Only those are mapped, and nothing is required.

    Returns:
        The mapping of each exported tensor, by name. A tensor of the checkpoint may be the source of several, or none.

    Raises:
        ValueError: A shape contradicts the config, or a tensor of a group is missing.
    """
    stored_names = {name: stored for stored, name in table.normalize_names(shapes, config).items()}
    mappings: dict[str, TensorMapping] = {}
    for group in table.groups:
        rules = [rule for rule in group if exported_names is not None or not rule.is_load_only]
        for layer in range(layer_count if "{layer}" in rules[0].name else 1):
            matched_names = set()
            for rule, name, patterns in _iterate_rules(rules, layer):
                is_expected = name not in mappings and (exported_names is None or name in exported_names)
                if is_expected and (sources := _find_sources(patterns, layer, stored_names)):
                    mappings[name] = _resolve_rule(rule, name.endswith(".bias"), sources, shapes, config)
                    matched_names.add(rule.name)
            missing_rule = next((rule for rule in rules if rule.name not in matched_names), None)
            if exported_names is None and matched_names and missing_rule:
                missing_name = str(missing_rule.source).format(layer=layer, expert=0)
                raise ValueError(f"the tensor for {missing_name} is missing")
    return mappings


def restore_arrays(
    mappings: Mapping[str, TensorMapping], arrays: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Convert exported tensors back to a checkpoint's.

    Args:
        mappings: The mappings by exported name.
        arrays: Exported tensors by name. They must have the same sources, and together cover all of their rows. Unless
            the rule permutes or transposes their columns, they may have any number of columns.

    Returns:
        The arrays by their names in the checkpoint.
    """
    first, rows = mappings[next(iter(arrays))], None
    for name, array in arrays.items():
        mapping = mappings[name]
        if mapping.rule.is_transposed:
            array = array.swapaxes(-1, -2)
        if mapping.rule.values:
            array = mapping.rule.values.invert(array.astype(np.float32))
        if mapping.column_indices is not None:
            array = array[..., np.argsort(mapping.column_indices)]
        column_count = 1 if mapping.column_count is None else array.shape[-1]
        array = array.reshape(*mapping.batch_shape, mapping.row_indices.size, column_count)
        if mapping.rule.rows is None:
            rows = array
            continue
        if rows is None:
            has_one_dtype = len({other.dtype for other in arrays.values()}) == 1
            shape = (*mapping.batch_shape, sum(mapping.row_counts), column_count)
            rows = np.zeros(shape, array.dtype if has_one_dtype else np.float32)
        rows[..., mapping.row_indices.reshape(-1), :] = array
    assert rows is not None
    results = {}
    for names, matrices in zip(first.sources, rows if first.sources[1:] else [rows], strict=True):
        parts = np.split(matrices, np.cumsum(first.row_counts[:-1], dtype=np.int64), axis=-2)
        for name, shape, part in zip(names, first.source_shapes, parts, strict=True):
            if first.column_count is None:
                results[name] = part.reshape(shape)
            elif first.rule.is_source_transposed:
                results[name] = part.swapaxes(-1, -2)
            else:
                results[name] = part.reshape(*shape[:-1], -1)
    return results
