"""Exports a transformers checkpoint as the GGUF model that llama.cpp runs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from nuqcodec.files import Metadata, TensorFile
from nuqcodec.files.containers import GGUF
from nuqcodec.models.architectures.families import FAMILIES, find_checkpoint_family
from nuqcodec.models.architectures.family import MTP_LAYER_COUNT, Family
from nuqcodec.models.architectures.general_metadata import read_general_metadata
from nuqcodec.models.architectures.gguf_model import ARCHITECTURE_KEY, GgufModel
from nuqcodec.models.architectures.mapped_tensors import create_mapped_view
from nuqcodec.models.architectures.model_export import ModelExport, explain_export_errors, get_text_config
from nuqcodec.models.architectures.pooling import read_pooling_type
from nuqcodec.models.architectures.rope import export_rope
from nuqcodec.models.architectures.tensor_mapping import Shape
from nuqcodec.models.architectures.tokenizer import export_tokenizer
from nuqcodec.models.pipeline.model_source import ModelSource

_PROGRAM = "llama.cpp"
_TWO_STEP_ADVICE = "convert it with llama.cpp's convert_hf_to_gguf.py first, and quantize the resulting file"
_FLOAT32_MATRIX = re.compile(r"(ffn_gate_inp(_shexp)?|position_embd|token_types|ssm_conv1d)\.weight$")
"""Matches the matrices that llama.cpp's files always hold in float32."""
_LANGUAGE_MODEL_CLASS = re.compile(r"CausalLM|MaskedLM|LMHead")
_CLASSIFIER_CLASS = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice)")
_OTHER_MODALITY_SETTINGS = {"num_mel_bins", "conv_dim", "projection_dim"}
"""Settings that identify models with a vocabulary that are not language models, such as Whisper, Wav2Vec2 and CLIP."""


def is_language_model(config: Mapping[str, Any]) -> bool:
    """Return whether the contents of a config.json describe a language model, or a multimodal model that has one."""
    text_config = get_text_config(config)
    if find_checkpoint_family(config) or _LANGUAGE_MODEL_CLASS.search(str(config.get("architectures"))):
        return True
    return "vocab_size" in text_config and not _OTHER_MODALITY_SETTINGS & config.keys()


def _select_family(config: Mapping[str, Any]) -> Family:
    if (family := find_checkpoint_family(config)) is None:
        model_types = ", ".join(sorted({family.model_type.removesuffix("_text") for family in FAMILIES}))
        raise ValueError(
            f"model type {get_text_config(config).get('model_type')!r} is not one of {model_types}; {_TWO_STEP_ADVICE}"
        )
    if match := _CLASSIFIER_CLASS.search(str(config.get("architectures"))):
        raise ValueError(f"its {match[1]} head is not supported; {_TWO_STEP_ADVICE}")
    return family


class GgufExport(ModelExport):
    """The export of a checkpoint for llama.cpp. The constructor reads the config and the tokenizer, but no weights.

    Raises:
        ValueError: The model's family or one of its settings is not supported, or its tokenizer is missing or unknown.
        OSError: A file cannot be downloaded or read.
    """

    def __init__(self, source: ModelSource) -> None:
        with explain_export_errors(source, _PROGRAM):
            self._family = family = _select_family(source.config)
            config = family.complete_config(get_text_config(source.config))
            super().__init__(source, family.tensors, config)
            family.check_constants(config)
            stores_mscale = "rope.scaling.yarn_log_multiplier" in family.settings
            self._values, self._rope_tensors = (
                export_rope(config, family.rope_types, stores_mscale) if family.rope_types else ({}, {})
            )
            self._values["pooling_type"] = read_pooling_type(source)
            family.export_settings(config, self._values)  # fails before the download if a setting is missing
            self._note_ignored_window()
            vocabulary_size = config["vocab_size"]
        self._general_metadata = read_general_metadata(source)
        self._tokenizer = export_tokenizer(source, family.architecture, vocabulary_size)

    def _note_ignored_window(self) -> None:
        window = self.config.get("sliding_window") if self.config.get("use_sliding_window", True) else None
        if window and not self._family.has_sliding_window and window < self.config["max_position_embeddings"]:
            self.notes.append(
                f"llama.cpp ignores this model's sliding window, so results differ after {window:,} tokens"
            )

    def _count_mtp_layers(self, weights: TensorFile) -> int:
        """Count the stored multi-token prediction layers. transformers saves their setting without their weights."""
        if not any("nextn" in rule.name for group in self.table.groups for rule in group):
            return 0
        matches = (
            re.match(r"layers\.(\d+)\.", name) for name in self.table.normalize_names(weights, self.config).values()
        )
        return sum(layer >= self.config["num_hidden_layers"] for layer in {int(match[1]) for match in matches if match})

    def _check_tensors(self, model: GgufModel) -> None:
        """Raise `ValueError` for what llama.cpp would reject, or would replace silently."""
        names = {name.rpartition(".")[0].partition(".attn_")[0].partition(".ffn_")[0] for name in model.tensors}
        for name in ["token_embd", *(f"blk.{layer}" for layer in range(model["block_count"]))]:
            if name not in names:
                raise ValueError(f"there are no tensors for {name}")
        expected_shapes: dict[str, Shape] = {
            "token_embd.weight": (self.config["vocab_size"], model["embedding_length"])
        }
        expected_shapes |= {name: (model["expert_count"],) for name in model.tensors if "_exps." in name}
        for name, expected in expected_shapes.items():
            if (shape := model.tensors.info[name].shape)[: len(expected)] != expected:
                raise ValueError(f"the tensor for {name} has shape {shape}, but the config implies {expected}")
        tie_settings = {config.get("tie_word_embeddings") for config in (self.source.config, self.config)}
        is_generative = model.get("pooling_type") is None and model.get("attention.causal", True)
        if is_generative and tie_settings - {None} == {False} and "output.weight" not in model.tensors:
            raise ValueError("tie_word_embeddings is false, but there is no lm_head.weight")

    def export_tensors(self, weights: TensorFile) -> TensorFile:
        with explain_export_errors(self.source, _PROGRAM):
            config = {**self.config, MTP_LAYER_COUNT: self._count_mtp_layers(weights)}
            mappings = self.map_weights(weights, config["num_hidden_layers"] + config[MTP_LAYER_COUNT])
            metadata = Metadata({ARCHITECTURE_KEY: self._family.architecture, "general.type": "model"})
            metadata |= self._general_metadata | self._family.export_settings(config, self._values) | self._tokenizer
            if token_types := mappings.get("token_types.weight"):
                metadata["tokenizer.ggml.token_type_count"] = np.uint32(token_types.shape[0])
            tensors = create_mapped_view(weights, mappings, GGUF, metadata, _FLOAT32_MATRIX.search, self._rope_tensors)
            self._check_tensors(GgufModel(tensors))
        return tensors
