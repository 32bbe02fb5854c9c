"""Checks backends against the protocol, and selects the backend and the device for each call."""

import functools
from typing import Any, Literal, NamedTuple, cast, overload

from nuqcodec.backend.protocol import (
    PROTOCOL_VERSION,
    Backend,
    DecodingBackend,
    EncodingBackend,
    FeedbackBackend,
    IndexedLinearBackend,
    LinearBackend,
    MultiDeviceBackend,
    Operation,
)
from nuqcodec.core.devices import CPU, CUDA, Device
from nuqcodec.core.formats import Format
from nuqcodec.core.plugins import convert_plugin_errors, list_entry_points, load_plugin
from nuqcodec.errors import BackendError

HOST_BACKEND = CPU.type

_REQUIRED_METHODS: dict[Operation, tuple[str, ...]] = {
    "encode": ("encode",),
    "feedback": ("encode", "encode_with_feedback"),
    "decode": ("decode",),
    "linear": ("prepare", "unprepare", "linear"),
    "indexed_linear": ("prepare", "unprepare", "indexed_linear"),
}
_ACTIONS = {"feedback": "run GPTQ for", "linear": "multiply by", "indexed_linear": "run indexed_linear on"}
"""How an error message names an operation, if not by its own name."""

SupportedFormats = dict[Operation, tuple[Format, ...]]


class BackendStatus(NamedTuple):
    """The result of trying to load one backend.

    Attributes:
        name: The name by which a `backend` argument selects it.
        available: Whether it loaded and can run.
        detail: Its hardware and kernels if it is available, and otherwise the reason why it is not.
        offers: The formats that it supports, by operation. Unsupported operations are omitted.
    """

    name: str
    available: bool
    detail: str
    offers: SupportedFormats


def _get_supported_formats(backend: Backend) -> SupportedFormats:
    supported = {
        operation: tuple(format for format in Format if backend.supports(operation, format))
        for operation in _REQUIRED_METHODS
    }
    return {operation: formats for operation, formats in supported.items() if formats}


def _find_protocol_violation(name: str, backend: Backend) -> str | None:
    if backend.protocol_version != PROTOCOL_VERSION:
        return f"implements protocol {backend.protocol_version}, but nuqcodec requires protocol {PROTOCOL_VERSION}"
    if backend.memory not in ("host", CUDA.type, name):
        return f"has memory={backend.memory!r}, expected 'host', 'cuda' or its own name"
    if backend.memory == name != "host" and not hasattr(backend, "download"):
        return f"has memory={backend.memory!r}, but has no method download"
    for operation in _get_supported_formats(backend):
        if missing := next((method for method in _REQUIRED_METHODS[operation] if not hasattr(backend, method)), None):
            return f"declares support for {operation!r}, but has no method {missing}"
    return None


@functools.cache
def load_backend(name: str) -> Backend:
    """Return an installed backend, which is imported and instantiated on the first call.

    Args:
        name: The name of its entry point.

    Raises:
        BackendError: The backend is not installed, its name is ambiguous or reserved, it fails to load, or it does
            not follow the protocol.
    """
    backend: Backend = load_plugin(name)
    with convert_plugin_errors(name):
        violation = _find_protocol_violation(name, backend)
    if violation:
        raise BackendError(f"the backend {name!r} {violation}")
    return backend


def resolve_backend_name(name: str | None, devices: tuple[Device, ...]) -> str:
    """Return `name` or, if it is None, the default backend: the one named after the type of the first of `devices`."""
    return name if name is not None else devices[0].type if devices else HOST_BACKEND


def _check_devices(name: str, backend: Backend, devices: tuple[Device, ...]) -> None:
    """Check that all `devices` have the type `backend.memory`, and that their known indices are equal."""
    for device in devices:
        if device.type != backend.memory:
            raise BackendError(
                f"the backend {name!r} works in {backend.memory} memory, and accepts no array or stream on {device}"
            )
    known_devices = sorted({device for device in devices if device.index is not None})
    if len(known_devices) > 1:
        raise ValueError(f"all arguments must be on one device, got {' and '.join(map(str, known_devices))}")


def _select_device(name: str, backend: Backend, index: int, devices: tuple[Device, ...]) -> Backend:
    """Return `backend` bound to its device `index`, which must exist and agree with `devices`."""
    is_multi_device = hasattr(backend, "select_device")
    if not is_multi_device and backend.memory != "host":
        raise BackendError(f"the backend {name!r} cannot select a device, so device must be None, got {index}")
    multi_device_backend = cast(MultiDeviceBackend, backend)
    device_count = multi_device_backend.count_devices() if is_multi_device else 1
    if not 0 <= index < device_count:
        raise ValueError(f"device must be in range({device_count}) for the backend {name!r}, got {index}")
    for device in devices:
        if device.index not in (None, index):
            raise ValueError(f"device is {index}, but an argument is on {device}")
    return multi_device_backend.select_device(index) if is_multi_device else backend


@overload
def resolve_backend(
    name: str | None,
    operation: Literal["encode"],
    format: Format,
    devices: tuple[Device, ...] = ...,
    device_index: int | None = ...,
) -> EncodingBackend: ...
@overload
def resolve_backend(
    name: str | None,
    operation: Literal["feedback"],
    format: Format,
    devices: tuple[Device, ...] = ...,
    device_index: int | None = ...,
) -> FeedbackBackend: ...
@overload
def resolve_backend(
    name: str | None,
    operation: Literal["decode"],
    format: Format,
    devices: tuple[Device, ...] = ...,
    device_index: int | None = ...,
) -> DecodingBackend: ...
@overload
def resolve_backend(
    name: str | None,
    operation: Literal["linear"],
    format: Format,
    devices: tuple[Device, ...] = ...,
    device_index: int | None = ...,
) -> LinearBackend: ...
@overload
def resolve_backend(
    name: str | None,
    operation: Literal["indexed_linear"],
    format: Format,
    devices: tuple[Device, ...] = ...,
    device_index: int | None = ...,
) -> IndexedLinearBackend: ...
@functools.cache
def resolve_backend(
    name: str | None,
    operation: Operation,
    format: Format,
    devices: tuple[Device, ...] = (),
    device_index: int | None = None,
) -> Any:
    """Return the backend that runs one call.

    Args:
        name: The caller's `backend` argument, or None for the default.
        operation: The operation that the backend must support.
        format: The format that it must support for that operation.
        devices: The devices of the call's device arrays and stream. Host arrays have no entry.
        device_index: The caller's `device` argument. Unless it is None, the result is bound to that device.

    Raises:
        BackendError: The backend cannot be loaded; does not support the operation, the format or the type of one of
            `devices`; or cannot select a device.
        ValueError: `device_index` is out of range, or the indices in `devices` differ from it or from each other.
    """
    name = resolve_backend_name(name, devices)
    backend = load_backend(name)
    _check_devices(name, backend, devices)
    if not backend.supports(operation, format):
        raise BackendError(f"the backend {name!r} cannot {_ACTIONS.get(operation, operation)} {format}")
    return backend if device_index is None else _select_device(name, backend, device_index, devices)


def _get_backend_status(name: str) -> BackendStatus:
    try:
        backend = load_backend(name)
        return BackendStatus(name, True, str(backend.describe()), _get_supported_formats(backend))
    except Exception as error:
        return BackendStatus(name, False, str(error), {})


def backends() -> dict[str, BackendStatus]:
    """Load every installed backend, and report its status.

    Returns:
        A `BackendStatus` for each backend name, sorted by name. A backend that fails to load raises no exception: its
        status has `available=False`, and the reason in `detail`.
    """
    return {name: _get_backend_status(name) for name in sorted(list_entry_points())}
