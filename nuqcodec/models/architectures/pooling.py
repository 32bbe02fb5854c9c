"""Reads how a sentence-transformers model pools its token embeddings, as llama.cpp's `pooling_type`."""

from nuqcodec.files.model_directory import read_json, read_json_object
from nuqcodec.models.pipeline.auxiliary_files import MODULES_NAME, is_visible_relative_path
from nuqcodec.models.pipeline.model_source import ModelSource

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_MODES_BY_FLAG = {"mean_tokens": "mean", "cls_token": "cls"}
_SUPPORTED_MODULES = ("Transformer", "Pooling", "Normalize")  # llama.cpp's programs normalize by default


def read_pooling_type(source: ModelSource) -> int | None:
    """Return the pooling type of an embedding model, or None if `source` has no pooling module.

    Raises:
        ValueError: The model has a module or a pooling mode that llama.cpp lacks, or its files are invalid.
    """
    if not source.has_file(MODULES_NAME):
        return None
    try:
        paths = {
            module["type"].rpartition(".")[2]: module["path"] for module in read_json(source.fetch_file(MODULES_NAME))
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{MODULES_NAME} must list modules with a type and a path") from error
    if module := next((module for module in paths if module not in _SUPPORTED_MODULES), None):
        raise ValueError(f"{MODULES_NAME} has a {module} module, which llama.cpp would not apply")
    if "Pooling" not in paths:
        return None
    if not (is_visible_relative_path(name := f"{paths['Pooling']}/config.json") and source.has_file(name)):
        raise ValueError(f"{name}, which {MODULES_NAME} refers to, is missing")
    config = read_json_object(source.fetch_file(name))
    flags = [
        key.removeprefix("pooling_mode_") for key, value in config.items() if key.startswith("pooling_mode_") and value
    ]
    modes = config.get("pooling_mode") or [_MODES_BY_FLAG.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else " and ".join(map(str, modes))
    if mode not in _POOLING_TYPES:
        raise ValueError(f"the pooling mode is {mode!r}, but llama.cpp supports only {', '.join(_POOLING_TYPES)}")
    return _POOLING_TYPES[mode]
