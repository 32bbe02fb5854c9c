"""Formats counts and lists of names for messages."""

from collections.abc import Sequence

_MAX_LISTED_NAMES = 40


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1: "1,024 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def abbreviate_names(names: Sequence[str]) -> str:
    """Join the first 40 names with commas, and append the number of omitted ones."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
