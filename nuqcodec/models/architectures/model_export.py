"""`ModelExport`, the base class of the conversions from a checkpoint to the file that another program runs."""

import abc
import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nuqcodec.files import TensorFile
from nuqcodec.files.model_directory import CONFIG_NAME
from nuqcodec.models.architectures.mapped_tensors import get_parameter_shapes
from nuqcodec.models.architectures.tensor_mapping import Config, TensorMapping, TensorTable, map_tensors
from nuqcodec.models.formatting import format_count
from nuqcodec.models.pipeline.model_source import ModelSource

_OTHER_MODALITY = re.compile(r"vision|visual|audio|projector|connector|image_newline")


def get_text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the text model's part of a multimodal config.json, or all of any other."""
    return text_config if isinstance(text_config := config.get("text_config"), dict) else config


class ModelExport(abc.ABC):
    """The export of one checkpoint. A subclass's constructor rejects all that it can without reading the weights.

    Args:
        source: The checkpoint.
        table: The tensor rules of its family.
        config: The settings of its text model, with the defaults that config.json omits.

    Attributes:
        source: As given.
        table: As given.
        config: As given.
        notes: Messages for the user, about what the export omits or the program computes differently.
    """

    def __init__(self, source: ModelSource, table: TensorTable, config: Config) -> None:
        self.source, self.table, self.config = source, table, config
        self.notes: list[str] = []

    def __fspath__(self) -> str:
        return os.fspath(self.source)

    @abc.abstractmethod
    def export_tensors(self, weights: TensorFile) -> TensorFile:
        """Return a view of `weights`, the checkpoint's tensors, with the exported names, layouts and metadata.

        Raises:
            ValueError: A tensor is missing or unexpected, or its shape contradicts the config.
        """

    def map_weights(self, weights: TensorFile, layer_count: int) -> dict[str, TensorMapping]:
        """Map the checkpoint's tensors for `layer_count` layers, and note those of other modalities.

        Raises:
            ValueError: A tensor is missing or unexpected, or its shape contradicts the config.
        """
        if layer_count > len(weights):
            raise ValueError(f"{CONFIG_NAME} declares {layer_count:,} layers, but there are {len(weights):,} tensors")
        mappings = map_tensors(self.table, self.config, get_parameter_shapes(weights), layer_count)
        used_names = {name for mapping in mappings.values() for name in mapping.source_names}
        names = self.table.normalize_names((name for name in weights if name not in used_names), self.config)
        omitted = [stored for stored, name in names.items() if not re.search(self.table.ignored, name)]
        if unexpected_name := next((name for name in omitted if not _OTHER_MODALITY.search(name)), None):
            raise ValueError(
                f"unexpected tensor {unexpected_name!r}: {self.config['model_type']} models have no such weight"
            )
        note = f"Text model only: omitted {format_count(len(omitted), 'tensor')} for images or audio"
        if omitted and note not in self.notes:
            self.notes.append(note)
        return mappings


@contextlib.contextmanager
def explain_export_errors(source: ModelSource, program: str) -> Iterator[None]:
    """Convert the errors that a checkpoint's config or tensors cause in the `with` block to one `ValueError`.

    The tables compute with the values of config.json as they are, so an invalid one can raise several exception types.
    """
    prefix = f"cannot export {source.name} for {program}"
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{prefix}: {CONFIG_NAME} has no {error}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError) as error:
        raise ValueError(f"{prefix}: {CONFIG_NAME} has an invalid value ({error})") from error
    except ValueError as error:
        raise ValueError(f"{prefix}: {error}") from error
