"""The user's overrides of a recipe and of metadata, and parsers for llama-quantize's syntax for them."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nuqcodec.files.file_access import expand_path
from nuqcodec.models.planning.name_patterns import PatternIndex, compile_pattern
from nuqcodec.models.planning.recipes import validate_weight_type

TensorTypes = Mapping[str, str] | Iterable[tuple[str, str]]
"""Regular expressions for tensor names, each with a type."""

OUTPUT_OPTION, EMBEDDING_OPTION = "--output-tensor-type", "--token-embedding-type"
LEAVE_OUTPUT_OPTION = "--leave-output-tensor"

_MAX_FILE_BYTES = 1 << 24


class Overrides:
    """The options that take precedence over a recipe's rules.

    Args:
        is_pure: Whether to use the recipe's default type in place of its rules.
        tensor_types: Case-insensitive patterns for tensor names, with their types. The first match applies.
        output_type: The type of the output matrix.
        embedding_type: The type of the token embedding.
        leave_output: Whether to copy the output matrix unchanged.

    Attributes:
        options: A description, for messages, of each distinct pattern and of each option that is set, except `is_pure`.

    Raises:
        ValueError: A type is not a weight type, or a pattern is not a regular expression.
    """

    def __init__(
        self,
        is_pure: bool = False,
        tensor_types: TensorTypes = (),
        output_type: str | None = None,
        embedding_type: str | None = None,
        leave_output: bool = False,
    ) -> None:
        self.is_pure, self.leave_output = is_pure, leave_output
        self.output_type = None if output_type is None else validate_weight_type(output_type)
        self.embedding_type = None if embedding_type is None else validate_weight_type(embedding_type)
        pairs = tensor_types.items() if isinstance(tensor_types, Mapping) else tensor_types
        self._patterns = [(pattern, validate_weight_type(type)) for pattern, type in pairs]
        self._pattern_index = PatternIndex(pattern for pattern, _ in self._patterns)
        options = {OUTPUT_OPTION: output_type, EMBEDDING_OPTION: embedding_type, LEAVE_OUTPUT_OPTION: leave_output}
        self.options = list(dict.fromkeys(_describe_pattern(pattern) for pattern, _ in self._patterns))
        self.options += [option for option, value in options.items() if value]

    def match_patterns(self, *names: str) -> tuple[str, str] | None:
        """Find the first pattern that matches any of a tensor's `names`. Return its entry in `options` and its type."""
        matches = map(self._pattern_index.find_first_match, filter(None, names))
        indices = [index for index in matches if index is not None]
        if not indices:
            return None
        pattern, type = self._patterns[min(indices)]
        return _describe_pattern(pattern), type


def _describe_pattern(pattern: str) -> str:
    return f"the pattern {pattern!r}"


def parse_tensor_type(text: str) -> tuple[str, str]:
    """Split `PATTERN=TYPE` into the pattern and the upper-case type. Raise `ValueError` if either is invalid."""
    pattern, _, type = text.rpartition("=")
    if not (pattern and type):
        raise ValueError(f"{text[:100]!r} is not of the form PATTERN=TYPE")
    return compile_pattern(pattern).pattern, validate_weight_type(type)


def format_tensor_type(name: str, type: str) -> str:
    """Return a `PATTERN=TYPE` for tensor `name` alone, escaped to ASCII without whitespace."""
    escapes = {".": r"\."}
    pattern = re.sub(r"[^\w]", lambda match: escapes.get(match[0], f"\\U{ord(match[0]):08x}"), name, flags=re.ASCII)
    return f"^{pattern}$={type}"


def read_tensor_types(path: str | os.PathLike[str]) -> list[tuple[str, str]]:
    """Read a file in the format of llama-quantize's `--tensor-type-file`.

    Args:
        path: A UTF-8 file of whitespace-separated `PATTERN=TYPE` entries.

    Returns:
        The (pattern, type) pairs in order, for the `tensor_types` argument of `quantize`.

    Raises:
        ValueError: The file exceeds 16 MiB, is not UTF-8, or has an invalid entry.
        OSError: The file cannot be read.
    """
    with expand_path(path).open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds the limit of {_MAX_FILE_BYTES:,} bytes for a tensor type file")
    pairs = []
    for line_number, line in enumerate(content.splitlines(), 1):
        try:
            pairs += [parse_tensor_type(entry) for entry in line.decode("utf-8-sig").split()]
        except ValueError as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
            raise ValueError(f"{path}, line {line_number}: {cause}") from None
    return pairs


def parse_metadata_override(text: str) -> tuple[str, Any]:
    """Parse `KEY=TYPE:VALUE`, where TYPE is int, float, bool or str, into the key and the value.

    A float becomes a `numpy.float32`. Raises `ValueError` if the text is malformed or the float overflows.
    """
    key, _, typed_value = text.partition("=")
    value_type, colon, value = typed_value.partition(":")
    parsers: dict[str, Any] = {
        "int": int,
        "float": np.float32,
        "bool": {"true": True, "false": False}.__getitem__,
        "str": str,
    }
    try:
        with np.errstate(over="raise"):
            if key and colon:
                return key, parsers[value_type](value)
    except (KeyError, ValueError, FloatingPointError):
        pass
    raise ValueError(f"{text!r} is not of the form KEY=int:1, KEY=float:0.5, KEY=bool:true or KEY=str:text")
