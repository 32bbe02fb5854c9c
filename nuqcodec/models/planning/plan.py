"""The planning step, which `nuqcodec.models.quantize` and `nuqcodec.torch.quantize_model` share.

It classifies the tensors, infers the hyperparameters, matches the imatrix and selects the types, from names and shapes.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nuqcodec.core.dtypes import Float32Array
from nuqcodec.files import TensorInfo
from nuqcodec.files.imatrix import Imatrix
from nuqcodec.models.planning.hyperparameters import ModelHyperparameters, infer_hyperparameters
from nuqcodec.models.planning.importance import ImatrixLookup, estimate_importance_from_norm
from nuqcodec.models.planning.overrides import Overrides
from nuqcodec.models.planning.recipes import Recipe
from nuqcodec.models.planning.tensor_roles import TensorClassification, TensorRole, classify_tensors, sort_by_layer
from nuqcodec.models.planning.type_selection import TypeSelection, select_types

_VOCABULARY_ROLES = (TensorRole.EMBEDDING, TensorRole.OUTPUT)


class QuantizationPlan(NamedTuple):
    """The type of each tensor of a model, and the source of its importance.

    Attributes:
        infos: The tensors' shapes by name, in the orientation in which they are encoded.
        recipe: The recipe that selected the types.
        classifications: The role and layer of each tensor, in the order in which the recipe's rules were applied.
        hyperparameters: The model's hyperparameters.
        selections: The type of each tensor, in the order of `classifications`.
        imatrix_lookup: The imatrix entry of each tensor, or None without an imatrix.
        unused_options: Descriptions, for messages, of the overrides that apply to no tensor.
    """

    infos: Mapping[str, TensorInfo]
    recipe: Recipe
    classifications: dict[str, TensorClassification]
    hyperparameters: ModelHyperparameters
    selections: dict[str, TypeSelection]
    imatrix_lookup: ImatrixLookup | None
    unused_options: list[str]

    def read_imatrix_entry(self, name: str) -> Float32Array | None:
        """Read a tensor's importance from the imatrix.

        Args:
            name: The tensor's name.

        Returns:
            A float32 array of shape (matrices, columns), or None if there is no imatrix or no entry for the tensor.

        Raises:
            ValueError: The entry's size does not match the tensor's shape.
        """
        return self.imatrix_lookup.read_importance(name) if self.imatrix_lookup else None

    def get_importance(self, name: str, read_tensor: Callable[[str], NDArray[Any]]) -> Float32Array | None:
        """Return a tensor's imatrix entry or, if it has none, an estimate from the preceding norm's weights.

        Args:
            name: The tensor's name.
            read_tensor: Returns the values of a tensor, given its name. It is called only for a norm.

        Returns:
            A float32 array of shape (matrices, columns), or None if all columns are to be weighted equally.

        Raises:
            ValueError: The size of the imatrix entry does not match the tensor's shape.
        """
        if (importance := self.read_imatrix_entry(name)) is not None:
            return importance
        classification = self.classifications[name]
        return estimate_importance_from_norm(name, self.infos, classification, self.hyperparameters, read_tensor)

    def list_missing_importance(self, types: Mapping[str, str]) -> list[str]:
        """List the tensors for which the recipe requires an imatrix entry that is missing.

        As in llama-quantize, a recipe with `needs_imatrix` requires an entry for each tensor of its default type,
        except the token embedding and the output matrix.

        Args:
            types: The tensors to check, with their final types. A size target may have changed those of `selections`.

        Returns:
            The tensors' names, in the order of `types`.

        Raises:
            ValueError: The size of an imatrix entry does not match its tensor's shape.
        """
        return [
            name
            for name, type in types.items()
            if self.recipe.needs_imatrix and type == self.recipe.default
            if self.classifications[name].role not in _VOCABULARY_ROLES and self.read_imatrix_entry(name) is None
        ]


def plan_quantization(
    infos: Mapping[str, TensorInfo],
    recipe: Recipe,
    overrides: Overrides,
    *,
    metadata: Mapping[str, Any],
    config: Mapping[str, Any],
    imatrix: Imatrix | None = None,
    include_filters: Collection[str] = (),
    exclude_filters: Collection[str] = (),
    transposed_names: Collection[str] = (),
    is_calibrated: bool = False,
    keep_order: bool = False,
) -> QuantizationPlan:
    """Select a type for each tensor of a model, as llama-quantize does, without reading any weights.

    Args:
        infos: The tensors' types and shapes by name, with matrices as (outputs, inputs).
        recipe: The default type and the rules.
        overrides: The options that take precedence over the recipe's rules.
        metadata: The GGUF metadata; may be empty.
        config: The contents of config.json; may be empty.
        imatrix: The importance matrix, if any.
        include_filters: If not empty, only imatrix entries whose names contain one of these strings are used.
        exclude_filters: Imatrix entries whose names contain one of these strings are ignored.
        transposed_names: The weights that the model holds as (inputs, outputs), and `infos` describes transposed.
        is_calibrated: Whether the tensors will be encoded with GPTQ. The recipe's rules treat that as an imatrix.
        keep_order: Whether to apply the rules in the order of `infos` instead of by layer and name, as llama-quantize
            does with `--keep-split`.

    Returns:
        The plan.

    Raises:
        ValueError: The imatrix has no entry for any tensor, or is for a model with another layer count.
    """
    classifications = classify_tensors(infos)
    if not keep_order:
        classifications = {name: classifications[name] for name in sort_by_layer(classifications)}
    hyperparameters = infer_hyperparameters(infos, classifications, metadata, config)
    imatrix_lookup = None
    if imatrix is not None:
        imatrix_lookup = ImatrixLookup(
            imatrix, infos, classifications, hyperparameters, transposed_names, include_filters, exclude_filters
        )
    has_imatrix = is_calibrated or bool(imatrix_lookup and imatrix_lookup.selected_entries)
    selections, unused_options = select_types(infos, classifications, hyperparameters, recipe, overrides, has_imatrix)
    selections |= {name: TypeSelection() for name, info in infos.items() if not info.is_supported}
    return QuantizationPlan(infos, recipe, classifications, hyperparameters, selections, imatrix_lookup, unused_options)
