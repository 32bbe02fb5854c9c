"""Keeps a command running when a standard stream is closed or is a broken pipe."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


def open_closed_streams() -> None:
    """Point closed streams at the null device. An output file could otherwise take their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def discard_output(stream: TextIO) -> None:
    """Redirect `stream` to the null device. Python would otherwise fail again when it flushes on exit."""
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())


@contextlib.contextmanager
def tolerate_closed_stderr() -> Iterator[None]:
    """Suppress a failed write to standard error, which holds only progress and messages."""
    try:
        yield
    except OSError:
        discard_output(sys.stderr)
