"""Reads entries from the YAML front matter of a model card, README.md."""

import contextlib
import re
from collections.abc import Iterable

from nuqcodec.models.pipeline.model_source import ModelSource

_CARD_NAME = "README.md"
_NULL_SPELLINGS = ("", "~", "null")


def _read_front_matter(source: ModelSource) -> str:
    text = ""
    with contextlib.suppress(OSError):  # transformers does not download the card, so a cache used offline may lack it
        if source.has_file(_CARD_NAME):
            text = source.fetch_file(_CARD_NAME).read_text("utf-8-sig", "replace")
    match = re.match(r"\s*--- *(\n.*?)\n--- *(\n|$)", text, re.DOTALL)
    return match[1].replace("\t", "  ") if match else ""  # YAML forbids tabs, but published cards have them


def _parse_entry(front_matter: str, key: str) -> list[str]:
    # Each entry is parsed alone: another may be malformed, or have benchmark results that take seconds to parse.
    if not (match := re.search(rf"\n{key} *:.*(\n([ #-].*|(?=\n)))*", front_matter)):
        return []
    import yaml  # slow to import

    try:
        entry = yaml.load(match[0], yaml.BaseLoader)  # which keeps scalars as strings, such as the language code "no"
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        return []
    value = entry.get(key) if isinstance(entry, dict) else None
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.isprintable() and item not in _NULL_SPELLINGS]


def read_model_card(source: ModelSource, keys: Iterable[str]) -> dict[str, list[str]]:
    """Return the strings under each of the top-level `keys`. An absent or malformed card or entry gives none."""
    front_matter = _read_front_matter(source)
    return {key: _parse_entry(front_matter, key) for key in keys}
