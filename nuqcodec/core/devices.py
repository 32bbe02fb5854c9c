"""Identifies where data is stored and where an operation runs."""

import functools
from typing import Any, NamedTuple


class Device(NamedTuple):
    """A processor and its memory. `str(device)` is "cpu:0", "cuda:1", or only the type if the index is unknown.

    Attributes:
        type: "cpu" for host memory, "cuda" for NVIDIA GPUs, or the `memory` of another backend. The backend with this
            name is the default for data on the device, and copies that data to the host.
        index: The index among the devices of that type, or None if the data's library does not report it.
    """

    type: str
    index: int | None = None  # type: ignore[assignment]  # hides tuple.index

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"


CPU = Device("cpu", 0)
"""The device of all data in host memory."""
CUDA = Device("cuda")
"""A CUDA device whose index is unknown."""

intern_device = functools.cache(Device)
"""Return a shared `Device(type, index)`. This is several times faster than constructing one in each operation."""

Stream = Any
"""A stream as a backend receives it: None if the caller gave none, and the integer handle of a CUDA stream. A backend
for another device type receives its own stream object, which has its `Device` as attribute `__nuqcodec_device__`."""


def get_stream_device(stream: Stream) -> Device:
    """Return the device of a result of `get_stream_handle`."""
    return CUDA if type(stream) is int else stream.__nuqcodec_device__
