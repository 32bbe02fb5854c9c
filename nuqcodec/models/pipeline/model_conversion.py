"""Opens a model and rewrites it with new tensor types: the steps that `quantize` and `dequantize` share."""

import copy
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nuqcodec.files import TensorFile, TensorInfo
from nuqcodec.files.containers import GGUF, SAFETENSORS, SBS, WRITERS
from nuqcodec.files.gguf import splits
from nuqcodec.files.tensor_file import UNQUANTIZED_DTYPES
from nuqcodec.files.writer import Writer
from nuqcodec.models.architectures.exports import open_export
from nuqcodec.models.configs import (
    DEQUANTIZED_KEY,
    LAYER_PRECISIONS,
    PRECISION_KEY_PREFIX,
    QUANTIZATION_KEY,
    QUANTIZATION_METHOD,
    add_quantization_config,
    remove_quantization_config,
    replace_dtype,
)
from nuqcodec.models.error_statistics import ErrorStatistics
from nuqcodec.models.formatting import abbreviate_names, format_count
from nuqcodec.models.pipeline.auxiliary_files import fetch_auxiliary_files, list_omitted_entries
from nuqcodec.models.pipeline.chunking import ProgressCallback
from nuqcodec.models.pipeline.input_checks import check_source
from nuqcodec.models.pipeline.model_output import (
    AUXILIARY_DIGESTS_KEY,
    AUXILIARY_NAMES_KEY,
    AuxiliaryFiles,
    ModelOutput,
    check_no_input_overwritten,
)
from nuqcodec.models.pipeline.model_source import ModelSource
from nuqcodec.models.pipeline.quantized_sources import load_weights
from nuqcodec.models.pipeline.sharding import Sharding
from nuqcodec.models.pipeline.tensor_conversion import EncodeOptions, convert_tensors
from nuqcodec.models.pipeline.transposition import (
    TRANSPOSED_KEY,
    TransposedTensorFile,
    find_weights_to_transpose,
    read_transposed_names,
)
from nuqcodec.models.planning import bit_allocation, gemma_rules
from nuqcodec.models.planning.recipes import FLOAT_WEIGHT_TYPES, Recipe

_RECIPE_KEY, _FILE_TYPE_KEY, _VERSION_KEY = "nuqcodec.recipe", "general.file_type", "general.quantization_version"
_QUANTIZATION_VERSION = 2
_UPCAST_TYPES = {
    "BOOL": "I8", "U8": "I16", "U16": "I32", "U32": "I64", "F16": "F32",
    "F8_E4M3": "BF16", "F8_E5M2": "BF16", "F8_E8M0": "BF16",
}  # fmt: skip
"""Maps a type that a container may lack to one that represents all its values."""


class TensorReport(NamedTuple):
    """The result of converting one tensor.

    Attributes:
        before: The tensor's type, shape and size in the source.
        after: Its type, shape and size in the output.
        error: The error of the output against the source; zero in a dry run.
    """

    before: TensorInfo
    after: TensorInfo
    error: ErrorStatistics


class Report(NamedTuple):
    """The result of `quantize` or `dequantize`.

    Attributes:
        tensors: The result for each tensor by name, in output order.
        notes: Messages for the user: fallbacks, options without effect, and limitations of the output.
        paths: The files or the directory that were written; empty for a dry run.
        seconds: The time from opening the model until the output is on disk, excluding downloads.
        allocated_names: The names of the tensors whose types were selected by a size target.
    """

    tensors: dict[str, TensorReport]
    notes: list[str]
    paths: list[Path]
    seconds: float
    allocated_names: tuple[str, ...] = ()


class _OutputLayout(NamedTuple):
    """The output's tensor infos, writers and config, computed from the selected types without tensor data."""

    source: TensorFile
    """The source tensors, in the orientation in which they are written."""
    infos: dict[str, TensorInfo]
    transposed_count: int
    writers: list[Writer]
    config: dict[str, Any]


def _is_dequantized(weights: TensorFile, config: Mapping[str, Any]) -> bool:
    """Return whether the config or the metadata flags the weights as dequantized.

    A config that declares nuqcodec's quantization although no tensor is packed also counts: it comes from a quantized
    model whose weights were all made trainable.
    """
    quantization = config.get(QUANTIZATION_KEY)
    is_declared = isinstance(quantization, dict) and quantization.get("quant_method") == QUANTIZATION_METHOD
    is_flagged = config.get(DEQUANTIZED_KEY) or weights.lazy_metadata.get(DEQUANTIZED_KEY)
    return bool(is_flagged) or (is_declared and not any(info.packed for info in weights.info.values()))


class ModelConversion:
    """A source model and the output to which it is converted.

    The methods that take `types` expect every tensor's output type by name, in output order, with None for a tensor
    that keeps its type.

    Args:
        source: The model. Weights on the hub are downloaded.
        output: The output path. If it is None, nothing can be written, and sizes refer to the source's container.
        keep_split: Whether to write one GGUF shard for each shard of the source.
        split_max_size: The maximum size of one GGUF file, in bytes or as text.
        decodes_source: Whether another tool's quantized weights are read as floats even where GGUF has a type for them.

    Attributes:
        source: The source's files.
        export: The conversion to the names and layouts of llama.cpp or gemma.cpp, or None if the tensors keep theirs.
        tensors: The source tensors, after `export` and with any other tool's quantization decoded.
        oriented_tensors: The source tensors in the orientation in which they are packed: inputs along the last axis.
        infos: The `info` of `oriented_tensors`.
        transposed_names: The weights that the model holds as (inputs, outputs), which are stored transposed if packed.
        is_dequantized: Whether the source's float weights were decoded from packed ones.
        container: The output's container, named by its suffix.
        config: The output's config.json, before the quantization entries are added.
        metadata: The output's metadata, which the caller may edit.
        input_paths: The paths that the output must not overwrite. The caller may add more before `check_output`.
        notes: The messages for the report, to which the caller may append.

    Raises:
        ValueError: The source is an adapter, is in a quantized format that cannot be decoded, or is a language model
            that cannot be exported; or `keep_split` or `split_max_size` is invalid for the source or the output.
        OSError: The weights cannot be found or downloaded.
    """

    def __init__(
        self,
        source: ModelSource,
        output: str | os.PathLike[str] | None,
        keep_split: bool = False,
        split_max_size: int | str | None = None,
        decodes_source: bool = False,
    ) -> None:
        self.source, self._sharding = source, Sharding(keep_split, split_max_size)
        self._output = None if output is None else ModelOutput(output, source, self._sharding)
        self._is_output_checked = False
        check_source(self.source)
        self.export = open_export(source, self._output.container) if self._output else None
        self._writes_directory = self._output.is_directory if self._output else self.source.path.is_dir()
        weight_names = self.source.fetch_weights()
        auxiliary_names = fetch_auxiliary_files(self.source) if self._writes_directory else []

        self._start_time = time.perf_counter()
        writes_gguf = self._output is not None and self._output.container == GGUF
        weights = load_weights(source, keep_ggml_types=writes_gguf and not decodes_source, keep_q4_0=not decodes_source)
        self.is_dequantized = _is_dequantized(weights, source.config)
        self.tensors = self.export.export_tensors(weights) if self.export else weights
        if keep_split and self.tensors.container != GGUF:
            raise ValueError(f"--keep-split supports only GGUF input, got {self.tensors.container}")
        self.container = (self._output or self.tensors).container
        self._sharding.check_container(self.container)
        self.input_paths = [self.source.path, *self.tensors.paths]
        self._auxiliary_files = AuxiliaryFiles(self.source.path, auxiliary_names)

        self.config = {} if self.export else copy.deepcopy(source.config)
        self.metadata = splits.strip_split_keys(self.tensors.metadata)
        remove_quantization_config(self.config)
        self.config.pop(DEQUANTIZED_KEY, None)
        for key in (AUXILIARY_NAMES_KEY, AUXILIARY_DIGESTS_KEY, TRANSPOSED_KEY, DEQUANTIZED_KEY):
            self.metadata.pop(key, None)
        self._is_gemma_cpp_model = gemma_rules.is_gemma_model(self.container, self.metadata)
        self.notes = list(self.export.notes) if self.export else []
        if self._writes_directory and (omitted := list_omitted_entries(self.source, {*weight_names, *auxiliary_names})):
            self.notes.append(f"Not copied: {abbreviate_names(omitted)}")

        self._transposed_in_source = read_transposed_names(self.tensors)
        float_names = find_weights_to_transpose(self.tensors.info, self.config) if self._writes_directory else set()
        self.transposed_names = self._transposed_in_source | float_names
        self.oriented_tensors = TransposedTensorFile(self.tensors, float_names)
        self.infos = self.oriented_tensors.info

    def check_output(self) -> None:
        """Raise `ValueError` if the output would overwrite an input or a user's file.

        `write_output` calls this. Call it before other slow steps to fail early; only the first call does any work.
        """
        if self._output and not self._is_output_checked:
            shard_count = len(self.tensors.paths) if self._sharding.keeps_split else 1
            self._output.check_writable(shard_count, self._auxiliary_files, self.input_paths)
            self._is_output_checked = True

    def record_recipe(self, recipe: Recipe) -> None:
        """Record `recipe` in the metadata, replacing any previous one. A float recipe also sets the config's dtype."""
        if self.container == GGUF or _FILE_TYPE_KEY in self.metadata:
            self.metadata |= {_VERSION_KEY: _QUANTIZATION_VERSION, _FILE_TYPE_KEY: recipe.file_type}
            self.metadata.types |= dict.fromkeys((_VERSION_KEY, _FILE_TYPE_KEY), "uint32")
            if recipe.file_type is None:
                del self.metadata[_FILE_TYPE_KEY]
        self.metadata.pop(_RECIPE_KEY, None)
        if self.container == SAFETENSORS:
            self.metadata[_RECIPE_KEY] = recipe.name
        if recipe.default in FLOAT_WEIGHT_TYPES:
            self.config = replace_dtype(self.config, UNQUANTIZED_DTYPES[recipe.default].name)

    def select_accepted_types(self, types: dict[str, str | None]) -> dict[str, str | None]:
        """Return `types`, with a wider type wherever the program that loads the output (gemma.cpp) requires one."""
        return gemma_rules.select_accepted_types(self.infos, types) if self._is_gemma_cpp_model else types

    def list_candidate_types(self, name: str) -> tuple[str, ...]:
        """List the types that a size target may select for tensor `name`, by ascending size."""
        types = bit_allocation.list_candidate_types(self.infos[name].shape, self.container)
        if not self._is_gemma_cpp_model:
            return types
        return tuple(dict.fromkeys(gemma_rules.select_accepted_type(name, type) for type in types))

    def _make_output_info(self, source_info: TensorInfo, type: str | None) -> TensorInfo:
        type = type or source_info.type
        type = type if WRITERS[self.container].supports_type(type) else _UPCAST_TYPES.get(type, type)
        return source_info if type == source_info.type else TensorInfo.from_type(type, source_info.shape)

    def _compute_layout(self, types: Mapping[str, str | None]) -> _OutputLayout:
        transposed = {
            name for name in self.transposed_names if self._make_output_info(self.infos[name], types[name]).packed
        }
        source = TransposedTensorFile(self.tensors, transposed ^ self._transposed_in_source)
        infos = {name: self._make_output_info(source.info[name], type) for name, type in types.items()}
        metadata, config = self.metadata.copy(), dict(self.config)
        if transposed:
            metadata[TRANSPOSED_KEY] = sorted(transposed)
        if any(info.packed for info in infos.values()):
            add_quantization_config(config, metadata.get(_RECIPE_KEY))
        elif self.is_dequantized or any(self.tensors.get_stored_info(name).packed for name in infos):
            metadata[DEQUANTIZED_KEY], config[DEQUANTIZED_KEY] = "true", True
            for precision in LAYER_PRECISIONS:
                metadata.pop(PRECISION_KEY_PREFIX + precision, None)
        if self._writes_directory:
            metadata |= self._auxiliary_files.make_metadata(config)
        writers = self._sharding.create_writers(self.container, infos, metadata, self.tensors)
        return _OutputLayout(source, infos, len(transposed), writers, config)

    def compute_output_size(self, types: Mapping[str, str | None]) -> bit_allocation.OutputSize:
        """Compute the exact size of the output with `types`, without writing it."""
        layout = self._compute_layout(types)
        total_bytes = self._auxiliary_files.count_bytes(layout.config) + sum(writer.size for writer in layout.writers)
        return bit_allocation.OutputSize(sum(info.nbytes for info in layout.infos.values()), total_bytes)

    def write_output(
        self, types: Mapping[str, str | None], options: EncodeOptions, progress: ProgressCallback, dry_run: bool = False
    ) -> Report:
        """Convert the tensors, and write the output atomically.

        Args:
            types: The output type of each tensor.
            options: The settings for the tensors that are quantized.
            progress: Called with the number of weights processed and their total.
            dry_run: Whether to compute the report alone, without converting or writing anything.

        Returns:
            The report.

        Raises:
            ValueError: The container cannot store a tensor, or the output would overwrite an input or a user's file.
            EncodeError: A value is not finite, or its output type cannot represent it.
        """
        source, infos, transposed_count, writers, config = self._compute_layout(types)
        if transposed_count:
            weights = format_count(transposed_count, "tensor")
            self.notes.append(f"Transposed: {weights}, so that blocks lie along the input axis")
        self.notes += [warning for writer in writers for warning in writer.warnings]
        self.notes += self._sharding.describe_oversized_shards(writers)
        if self.container == GGUF and "general.architecture" not in self.metadata:
            self.notes.append(
                "llama.cpp cannot run this file: the tensors keep their names, since the input is not the directory "
                "or hub name of a language model"
            )
        if self.container == SBS and self.source.config and not self._is_gemma_cpp_model:
            self.notes.append(
                "gemma.cpp cannot run this file: the tensors keep their names, since the input is not Gemma 2 or 3"
            )
        if self._is_gemma_cpp_model and any(info.type == "NUQ" for info in infos.values()):
            self.notes.append("gemma.cpp runs NUQ only if it was built with GEMMA_ENABLE_NUQ=1, as its dev branch is")
        errors, paths = dict.fromkeys(infos, ErrorStatistics()), []
        if self._output and not dry_run:
            self.check_output()
            paths = self._output.list_paths(len(writers))
            check_no_input_overwritten(paths, self.input_paths)  # the shard count may depend on `types`
            self.notes += self._output.describe_stale_files(paths, self.input_paths)
            with self._output.stage_output(len(writers), self._auxiliary_files, config) as weight_paths:
                errors = convert_tensors(source, zip(writers, weight_paths, strict=True), options, progress)
        reports = {name: TensorReport(self.tensors.get_stored_info(name), infos[name], errors[name]) for name in infos}
        return Report(reports, self.notes, paths, time.perf_counter() - self._start_time)
