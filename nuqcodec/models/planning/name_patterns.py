"""Finds the first of many regular expressions that matches a tensor name, without trying each of them.

A file of tensor types has a line for each tensor, so trying every pattern on every name would take quadratic time.
"""

import re
from collections.abc import Iterable

_CHARACTER = r"[^\\^$*+?{}\[\]|()]|\\\W|\\U000[0-9a-fA-F]{5}"
_LITERAL_PATTERN = re.compile(rf"(\^?)((?:{_CHARACTER})*+)(\$?)")
"""Literal text and `.` wildcards, with optional anchors."""


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a case-insensitive regular expression. Raise `ValueError` if it is invalid."""
    try:
        return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def _split_at_wildcards(body: str) -> tuple[str, ...]:
    """Return the literal fragments between the wildcards, unescaped and in lower case."""
    fragments: list[list[str]] = [[]]
    for token in re.findall(_CHARACTER, body):
        if token == ".":
            fragments.append([])
        else:
            fragments[-1].append(chr(int(token[2:], 16)) if token.startswith(r"\U") else token[-1])
    return tuple("".join(fragment).lower() for fragment in fragments)


class PatternIndex:
    """An ordered list of case-insensitive regular expressions, indexed for fast lookup.

    Literal patterns with the same fragment lengths and anchors share one template expression. It captures fragments of
    those lengths from a name, and a dict maps them to the pattern's index. Other patterns are tried one by one.

    Raises:
        ValueError: One of `patterns` is not a regular expression.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._general_patterns: list[tuple[int, re.Pattern[str]]] = []
        by_template: dict[str, dict[tuple[str, ...], int]] = {}
        for index, pattern in enumerate(patterns):
            if literal := _LITERAL_PATTERN.fullmatch(pattern):
                fragments = _split_at_wildcards(literal[2])
                groups = ".".join(f"((?s:.){{{len(fragment)}}})" for fragment in fragments)
                by_template.setdefault(f"{literal[1]}(?={groups}{literal[3]})", {}).setdefault(fragments, index)
            else:
                self._general_patterns.append((index, compile_pattern(pattern)))
        self._templates = [(re.compile(template), indices) for template, indices in by_template.items()]

    def find_first_match(self, name: str) -> int | None:
        """Return the index of the first pattern that matches anywhere in `name`, or None if none does."""
        matches = [
            indices[fragments]
            for template, indices in self._templates
            for match in template.finditer(name.lower())
            if (fragments := match.groups()) in indices
        ]
        general = next((index for index, pattern in self._general_patterns if pattern.search(name)), None)
        return min(matches if general is None else [*matches, general], default=None)
