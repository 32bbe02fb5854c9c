"""Expands user-supplied paths, memory-maps files for parsing, and identifies files that are in another format."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path

from nuqcodec.errors import FileFormatError
from nuqcodec.files._mapping import map_file

_FAILED_DOWNLOAD = "not the weights; the download failed"
_FILE_KINDS_BY_PREFIX = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the weights; run `git lfs pull`",
    (b"<!doctype html", b"<html", b"<head", b"<body"): f"an HTML page, {_FAILED_DOWNLOAD}",
    (b"<?xml",): f"an XML page, {_FAILED_DOWNLOAD}",
    (b'{"error"', b"entry not found", b"repository not found", b"invalid username"): (
        f"a server's error page, {_FAILED_DOWNLOAD}"
    ),
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch checkpoint, which cannot be read",
    (b"lmgg", b"fmgg", b"tjgg"): "a GGML file from before GGUF, which cannot be read",
}
"""Files that users mistake for weights, by their first bytes in lower case."""


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~user`. An unknown `~user` is kept as a file name; `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_file[Parsed](path: Path, parse: Callable[[Path, mmap.mmap], Parsed]) -> Parsed:
    """Memory-map a file, read-only, and return `parse(path, memory)`.

    Raises:
        FileFormatError: The file is empty or not a regular file, or `parse` raised `ValueError` or `RecursionError`.
            The message names `path` and, if it can be identified, what the file is instead.
        OSError: The file does not exist or cannot be mapped.
    """
    if path.exists() and not path.is_file():
        raise FileFormatError(f"{path} is not a regular file")
    if not path.stat().st_size:
        raise FileFormatError(f"{path} is empty")
    with path.open("rb") as file:
        memory = map_file(file.fileno(), os.fstat(file.fileno()).st_size)
    try:
        return parse(path, memory)
    except (ValueError, RecursionError) as error:
        head = memory[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        causes = (f"this is {kind}" for prefixes, kind in _FILE_KINDS_BY_PREFIX.items() if head.startswith(prefixes))
        raise FileFormatError(f"{path}: {next(causes, error)}") from error
