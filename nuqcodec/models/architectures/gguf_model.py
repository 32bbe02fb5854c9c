"""Reads the hyperparameters of a GGUF model, whose metadata keys start with the name of its architecture."""

from typing import Any

import numpy as np

from nuqcodec.files import TensorFile

ARCHITECTURE_KEY = "general.architecture"


class GgufModel:
    """A GGUF file's tensors and hyperparameters. `model[key]` is like `get`, but raises `KeyError` for a missing key.

    Attributes:
        tensors: The file.
        architecture: Its `general.architecture`.

    Raises:
        ValueError: The file names no architecture.
    """

    def __init__(self, tensors: TensorFile) -> None:
        if not isinstance(architecture := tensors.lazy_metadata.get(ARCHITECTURE_KEY), str):
            raise ValueError(f"{tensors.paths[0]} has no {ARCHITECTURE_KEY}, so it is not a model for llama.cpp")
        self.tensors, self.architecture = tensors, architecture

    def get(self, key: str, default: Any = None) -> Any:
        """Return the metadata value `<architecture>.<key>`, with an array as a list, or `default` if it is absent."""
        value = self.tensors.lazy_metadata.get(f"{self.architecture}.{key}", default)
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(f"{self.architecture}.{key}")
        return value

    def get_length(self, name: str, axis: int) -> int:
        """Return the length of an axis of tensor `name`."""
        return self.tensors.info[name].shape[axis]

    def has_tensor(self, prefix: str, suffix: str) -> bool:
        """Return whether a tensor's name contains `prefix` and ends in `suffix`."""
        return any(prefix in name and name.endswith(suffix) for name in self.tensors)
