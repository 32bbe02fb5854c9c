"""Opens a GGUF file, a model directory or a hub model as a causal language model, for calibration and evaluation."""

import functools
import os
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from nuqcodec.files.model_directory import CONFIG_NAME
from nuqcodec.models.architectures.families import find_checkpoint_family
from nuqcodec.models.architectures.model_export import ModelExport
from nuqcodec.models.configs import remove_quantization_config
from nuqcodec.models.pipeline.auxiliary_files import fetch_auxiliary_files
from nuqcodec.models.pipeline.model_source import open_source
from nuqcodec.models.pipeline.quantized_sources import load_weights
from nuqcodec.models.pipeline.transposition import find_weights_to_transpose, read_transposed_names
from nuqcodec.torch.calibration.datasets import tokenize_into_chunks
from nuqcodec.torch.hf._compat import get_weight_transforms
from nuqcodec.torch.hf.checkpoint_reader import TensorGroup, group_tensors
from nuqcodec.torch.hf.gguf_config import read_gguf_config
from nuqcodec.torch.hf.gguf_loader import build_gguf_meta_model
from nuqcodec.torch.hf.gguf_tokenizer import get_added_bos_id, load_gguf_tokenizer
from nuqcodec.torch.hf.model_builder import build_meta_model, materialize_model
from nuqcodec.torch.hf.table_groups import group_exported_tensors
from nuqcodec.torch.storage import DeviceLike


class _UpcastToFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _upcast_parameters(model: nn.Module) -> None:
    """Make the model compute in float32. Matrices keep their dtype in memory, and are upcast on each access."""
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype != torch.float32 and weight.dim() > 1:
                parametrize.register_parametrization(module, name, _UpcastToFloat32(), unsafe=True)
            elif weight.dtype != torch.float32:
                weight.data = weight.data.float()


def _find_model_class(config: PreTrainedConfig) -> Any:
    """Return the class that predicts text for `config`, or None."""
    # Mistral 3 has no causal class, and Qwen3.5's takes only the text model's config.
    multimodal_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if multimodal_class and config.get_text_config() is not config and find_checkpoint_family(config.to_dict()):
        return multimodal_class
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


class LanguageModel:
    """The config, tokenizer and stored tensors of a causal language model. The constructor reads no weights.

    Args:
        source: A GGUF file, a model directory or a hub name, or a `ModelExport`. An export is its checkpoint's text
            model, with that checkpoint's config and tokenizer.

    Attributes:
        name: The model's name, for messages.
        tensors: Its stored tensors, memory-mapped, or the exported view of them. Other tools' quantization is decoded.
        files: The paths of its weight files and auxiliary files.
        is_gguf: Whether it is stored as GGUF.
        config: Its transformers config, without quantization settings.

    Raises:
        ValueError: `source` cannot be opened, has no config, or is not a causal language model.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._export = source if isinstance(source, ModelExport) else None
        opened = self._export.source if self._export else open_source(source)
        self.name, self._path, self.is_gguf, weights = opened.name, opened.path, opened.is_gguf(), load_weights(opened)
        self.tensors = self._export.export_tensors(weights) if self._export else weights
        self.files = [*self.tensors.paths, *(self._path / name for name in fetch_auxiliary_files(opened))]
        if not (self.is_gguf or (self._path / CONFIG_NAME).is_file()):
            raise ValueError(
                f"{self.name} cannot be run: it is neither a GGUF file nor a directory with a {CONFIG_NAME}"
            )
        self.config = read_gguf_config(self.tensors) if self.is_gguf else self._read_directory_config()
        self._model_class = _find_model_class(self.config)
        if self._model_class is None or self._has_bidirectional_attention():
            raise ValueError(f"{self.name} is a {self.config.model_type} model, not a causal language model")

    def _read_directory_config(self) -> PreTrainedConfig:
        config: PreTrainedConfig = AutoConfig.from_pretrained(self._path, trust_remote_code=False)
        if self._export:
            config = config.get_text_config()
            config.tie_word_embeddings = True  # an exported output matrix takes precedence
        for part in (config, config.get_text_config()):
            remove_quantization_config(vars(part))
        return config

    def _has_bidirectional_attention(self) -> bool:
        """Return whether the model has an encoder. BERT, for example, has a causal class but was not trained as one."""
        is_masked_lm = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return self.config.is_encoder_decoder or (is_masked_lm and not getattr(self.config, "is_decoder", False))

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, loaded on first access."""
        if self.is_gguf:
            return load_gguf_tokenizer(self.tensors)
        return AutoTokenizer.from_pretrained(self._path, trust_remote_code=False)

    @property
    def bos_token_id(self) -> int | None:
        """The ID of the BOS token, if the model expects one at the start of every text."""
        if self.is_gguf:
            return get_added_bos_id(self.tensors.metadata)
        token_id: int | None = self.tokenizer.bos_token_id
        # Gemma 4 needs the token, but its chat template adds it, not its tokenizer.
        is_gemma4 = self.config.model_type.startswith("gemma4")
        return token_id if is_gemma4 or self.tokenizer("a").input_ids[:1] == [token_id] else None

    @property
    def max_context_length(self) -> int | None:
        """The maximum number of tokens in a sequence, if the config has one."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def transposed_weight_names(self) -> set[str]:
        """The names of the stored weights that transformers holds as (K, N): those of `Conv1D`, and some experts."""
        return read_transposed_names(self.tensors) | find_weights_to_transpose(self.tensors.info, self.config.to_dict())

    def tokenize_text(
        self, text: str, context_length: int, max_chunk_count: int | None, allow_short_chunk: bool = False
    ) -> Tensor:
        """Call `datasets.tokenize_into_chunks` with this model's tokenizer and BOS token.

        Returns:
            Token IDs, int64 of shape (chunk count, context length).

        Raises:
            ValueError: The text has too few tokens, or a token ID is outside the model's vocabulary.
        """
        token_ids = tokenize_into_chunks(
            text, self.tokenizer, self.bos_token_id, context_length, max_chunk_count, allow_short_chunk
        )
        if (max_id := int(token_ids.max())) >= (vocabulary_size := self.config.get_text_config().vocab_size):
            raise ValueError(
                f"the tokenizer of {self.name} produces token ID {max_id:,}, "
                f"but the model's vocabulary size is {vocabulary_size:,}"
            )
        return token_ids

    def build_meta_model(self) -> tuple[PreTrainedModel, list[TensorGroup]]:
        """Return the model on the meta device, and the stored tensors from which each of its parameters is built."""
        if self.is_gguf:
            return build_gguf_meta_model(self.tensors, None, {})
        meta_model = build_meta_model(self._model_class, self.config, None)
        if export := self._export:
            return meta_model, group_exported_tensors(export.table, export.config, meta_model, self.tensors)
        return meta_model, group_tensors(self.tensors, get_weight_transforms(meta_model), meta_model)

    def load_model(self, device: DeviceLike) -> PreTrainedModel:
        """Load the whole model onto `device`. It computes in float32, but holds its matrices in their stored types.

        Raises:
            ValueError: A tensor is missing, has the wrong shape or cannot be decoded.
        """
        meta_model, groups = self.build_meta_model()
        _upcast_parameters(model := materialize_model(meta_model, self.tensors, groups, None, device))
        return model
