"""Finds backends through entry points, and instantiates each on its first use.

It imports no backend and does not use the protocol, which `nuqcodec.backend.registry` checks. The data types use it
for what only a backend can do, such as copying a device array to the host.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nuqcodec.core.devices import CPU, CUDA
from nuqcodec.errors import BackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "nuqcodec.backends"
_RESERVED_NAMES = (CPU.type, CUDA.type)


def _get_distribution_name(entry: "EntryPoint") -> str:
    return entry.dist.name if entry.dist else entry.module


def list_entry_points() -> dict[str, list["EntryPoint"]]:
    """Return the entry points by name. A plugin that uses a reserved name is listed as "name (distribution)"."""
    from importlib.metadata import entry_points  # slow to import, and many programs never need it

    by_name: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        distribution = _get_distribution_name(entry)
        uses_reserved_name = entry.name in _RESERVED_NAMES and distribution != "nuqcodec"
        by_name.setdefault(f"{entry.name} ({distribution})" if uses_reserved_name else entry.name, []).append(entry)
    return by_name


def _get_entry_point(name: str) -> "EntryPoint":
    installed = list_entry_points()
    if name not in installed:
        raise BackendError(
            f"no backend named {name!r} is installed; installed backends: {', '.join(installed) or 'none'}"
        )
    entry, *duplicates = installed[name]
    if entry.name != name:
        raise BackendError(
            f"the backend of {_get_distribution_name(entry)} is ignored: the name {entry.name!r} is reserved"
        )
    if duplicates:
        packages = ", ".join(sorted(map(_get_distribution_name, installed[name])))
        raise BackendError(f"several packages register the backend {name!r}: {packages}")
    return entry


@contextlib.contextmanager
def convert_plugin_errors(name: str) -> Iterator[None]:
    """Raise any exception from the code of the backend called `name` as a BackendError."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BackendError(f"the backend {name!r} cannot run: {str(error) or type(error).__name__}") from error


@functools.cache
def load_plugin(name: str) -> Any:
    """Return the object that the entry point `name` creates. It is imported and instantiated on the first call.

    Raises:
        BackendError: The backend is not installed, its name is ambiguous or reserved, or it fails to load.
    """
    entry = _get_entry_point(name)
    with convert_plugin_errors(name):
        return entry.load()()
