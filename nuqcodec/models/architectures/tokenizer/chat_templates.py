"""Collects a checkpoint's chat templates."""

import re
from pathlib import PurePosixPath
from typing import Any

from nuqcodec.models.architectures.tokenizer.tokenizer_files import SETTINGS_NAME, TokenizerFiles

_KEY = "tokenizer.chat_template"
_DEFAULT = "default"
_TEMPLATE_NAME, _PROCESSOR_TEMPLATE_NAME = "chat_template.jinja", "chat_template.json"
_NAMED_TEMPLATE_DIRECTORY = "additional_chat_templates/"


def _parse_templates(files: TokenizerFiles, file_name: str, value: object) -> dict[str, str]:
    """Return the templates in the `chat_template` value of a JSON file, by name."""
    templates = {}
    for entry in value if isinstance(value, list) else [{"name": _DEFAULT, "template": value or ""}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise files.make_corruption_error(
                    file_name, "chat_template is not a string or a list of named templates"
                )
    return templates


def _read_templates(files: TokenizerFiles) -> dict[str, str]:
    if value := files.settings.get("chat_template"):
        return _parse_templates(files, SETTINGS_NAME, value)
    if files.source.has_file(_TEMPLATE_NAME):
        paths = map(PurePosixPath, files.source.list_entries(_NAMED_TEMPLATE_DIRECTORY))
        file_names = {_DEFAULT: _TEMPLATE_NAME} | {path.stem: str(path) for path in paths if path.match("[!.]*.jinja")}
        return {name: files.read_text(file_name) for name, file_name in file_names.items()}
    return _parse_templates(
        files, _PROCESSOR_TEMPLATE_NAME, files.read_object(_PROCESSOR_TEMPLATE_NAME).get("chat_template")
    )


def export_chat_templates(files: TokenizerFiles) -> dict[str, Any]:
    """Return the metadata of the default chat template and of the named ones, by full key."""
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in _read_templates(files).items() if text}
    values: dict[str, Any] = {_KEY if name == _DEFAULT else f"{_KEY}.{name}": text for name, text in templates.items()}
    if names := [name for name in templates if name != _DEFAULT]:
        values[f"{_KEY}s"] = names
    return values
