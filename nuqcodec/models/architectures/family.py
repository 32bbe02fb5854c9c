"""`Family`, the table that relates a transformers model type to a GGUF architecture, and its two readings."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nuqcodec.core.dtypes import FLOAT32_MAX
from nuqcodec.models.architectures.gguf_model import GgufModel
from nuqcodec.models.architectures.rope import normalize_rope, read_rope
from nuqcodec.models.architectures.tensor_mapping import Config, TensorTable

MTP_LAYER_COUNT = "mtp_layer_count"
"""The setting, which an export adds, that counts the multi-token prediction layers after the ordinary ones."""

_FLOAT_KEY = re.compile(r"epsilon$|softcapping$|[._]scale$|factor$|freq_base|\.yarn_")
"""Matches the keys that llama.cpp reads as float32. Other numbers are uint32, and arrays of numbers int32."""


def _convert_value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return np.array(value, bool if isinstance(value[0], bool) else np.int32)
    if isinstance(value, bool) or key.endswith(".type"):
        return value
    is_float = bool(_FLOAT_KEY.search(key))
    if is_float and isinstance(value, int | float) and abs(value) <= FLOAT32_MAX:
        return np.float32(value)
    if isinstance(value, int) and 0 <= value < 2**32:
        return np.uint32(value)
    raise ValueError(f"the config gives {value!r} for {key}, expected a {'finite float32' if is_float else 'uint32'}")


@dataclasses.dataclass(frozen=True)
class Family:
    """How the models of one transformers model type are stored as GGUF. Metadata keys omit the architecture's prefix.

    Attributes:
        model_type: transformers' name for the text model.
        architecture: llama.cpp's name.
        tensors: The tensor rules.
        settings: For each metadata key, the name of the config's setting, which is copied in both directions, or a
            function of the config, which is only exported. A value of None is omitted.
        inferred: The settings that loading derives from the file, each with its function.
        constants: The settings that llama.cpp does not store. An export requires their values, and loading sets those
            that it does not infer. Each is a value, a tuple of accepted values of which the first is set, or a
            function of the config.
        defaults: transformers' defaults for settings that config.json may omit, as values or functions of the config.
        rope_types: The RoPE types that llama.cpp implements for the architecture. It is empty if there is no RoPE.
        has_sliding_window: Whether llama.cpp applies the config's `sliding_window`.
        matches: Whether a GGUF model of the architecture is of this model type.
    """

    model_type: str
    architecture: str
    tensors: TensorTable
    settings: Mapping[str, str | Callable[[Config], Any]]
    inferred: Mapping[str, Callable[[GgufModel], Any]] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    has_sliding_window: bool = False
    matches: Callable[[GgufModel], object] = lambda model: True

    def derive(self, model_type: str, architecture: str, **changes: Any) -> "Family":
        """Return a related family. A change to one of the dicts is merged into it, and any other replaces the field."""
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **change} for name, change in changes.items() if isinstance(change, dict)
        }
        return dataclasses.replace(self, model_type=model_type, architecture=architecture, **changes | merged)

    def _get_accepted_values(self, name: str, config: Config) -> tuple[Any, ...]:
        value = constant(config) if callable(constant := self.constants[name]) else constant
        return value if isinstance(value, tuple) else (value,)

    def complete_config(self, text_config: Config) -> dict[str, Any]:
        """Return the text model's part of config.json with its defaults, and with RoPE's parameters in one layout."""
        config = dict(text_config)
        for name, default in self.defaults.items():
            if callable(default) and config.get(name) is None:
                config[name] = default(config)
            config.setdefault(name, default)
        return config | normalize_rope(config) | {"model_type": self.model_type, MTP_LAYER_COUNT: 0}

    def check_constants(self, config: Config) -> None:
        """Raise `ValueError` if a setting of `config` differs from the value that llama.cpp would assume."""
        for name in self.constants:
            if config.get(name) is not None and config[name] not in (
                accepted := self._get_accepted_values(name, config)
            ):
                raise ValueError(f"{name} is {config[name]!r}, but llama.cpp would use {accepted[0]!r}")

    def export_settings(self, config: Config, further_values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metadata for `config` and for `further_values`, with full keys and in llama.cpp's types."""
        values = dict(further_values) | {
            key: config[setting] if isinstance(setting, str) else setting(config)
            for key, setting in self.settings.items()
        }
        return {
            f"{self.architecture}.{key}": _convert_value(key, value)
            for key, value in values.items()
            if value is not None
        }

    def read_config(self, model: GgufModel) -> dict[str, Any]:
        """Return the arguments of the transformers config for a GGUF model, apart from its special tokens.

        Raises:
            KeyError: A required metadata key or tensor is missing.
            ValueError: The RoPE scaling is not supported.
        """
        stored = {setting: model.get(key) for key, setting in self.settings.items() if isinstance(setting, str)}
        config = {"model_type": self.model_type} | {name: value for name, value in stored.items() if value is not None}
        if self.rope_types:
            config["rope_parameters"] = read_rope(model, model["context_length"])
        for name, infer in self.inferred.items():
            value = infer(model)
            config[name] = (
                config[name] | value if name == "rope_parameters" and "full_attention" not in value else value
            )
        return {name: self._get_accepted_values(name, config)[0] for name in self.constants} | config
