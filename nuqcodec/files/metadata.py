"""File metadata, and the inference of the type in which each value is stored."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from nuqcodec.core.dtypes import FLOAT32_MAX

STRING, ARRAY = "string", "array"
_INTEGER_TYPE_NAMES = tuple(f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64))
_FLOAT_TYPE_NAMES = ("float32", "float64")
_NUMERIC_TYPE_NAMES = ("bool", *_INTEGER_TYPE_NAMES, *_FLOAT_TYPE_NAMES)


class Metadata(dict[str, Any]):
    """A file's metadata: a dict of Python scalars, strings, lists and NumPy arrays, with each value's stored type.

    `copy` and `|` preserve the types. When saved, a key keeps its type for any new value that the type can represent.

    Args:
        values: The initial values. If it is a `Metadata`, its types are copied too.

    Attributes:
        types: The stored type by key, such as "uint32" or "array[string]". A missing type is inferred on saving.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        super().__init__(values or {})
        self.types: dict[str, str] = dict(getattr(values, "types", {}))

    def copy(self) -> Self:
        """Return a shallow copy, with the types."""
        return type(self)(self)

    def __or__(self, other: Any) -> Self:  # type: ignore[override]
        return self.copy().__ior__(other)

    def __ror__(self, other: Any) -> Self:  # type: ignore[override]
        return type(self)(other).__ior__(self)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override]
        self.update(other)
        self.types |= getattr(other, "types", {})
        return self

    def get_typed_value(self, key: str) -> tuple[str, Any]:
        """Return the type in which `self[key]` would be saved and the converted value, as `infer_typed_value` does.

        Raises:
            TypeError: No stored type can represent the value. The message names `key`.
        """
        try:
            return infer_typed_value(self[key], self.types.get(key, ""))
        except TypeError as error:
            raise TypeError(f"the metadata {key!r} cannot be stored: {error}") from None


def make_array_type(item_type: str) -> str:
    """Return the name of an array type, such as "array[int32]" for "int32"."""
    return f"{ARRAY}[{item_type}]"


def get_item_type(type_name: str) -> str:
    """Return the item type of an array type, or "" for any other type."""
    return type_name[len(ARRAY) + 1 : -1] if type_name.startswith(f"{ARRAY}[") else ""


def _select_integer_type(values: list[Any], candidates: tuple[str, ...]) -> str:
    """Return the first integer type in `candidates` that can represent all `values`."""
    minimum, maximum = min(values), max(values)
    for name in candidates:
        if name in _INTEGER_TYPE_NAMES and np.iinfo(name).min <= minimum and maximum <= np.iinfo(name).max:
            return name
    raise TypeError("it contains an integer of over 64 bits")


def _select_float_type(values: list[Any], preferred_type: str) -> str:
    """Default to float32, the only float type that llama.cpp reads, unless a value's repr would change."""
    finite = [float(value) for value in values if np.isfinite(value)]
    if preferred_type == "float64" or max(map(abs, finite), default=0) > FLOAT32_MAX:
        return "float64"
    keeps_digits = (value in (float(np.float32(value)), float(str(np.float32(value)))) for value in finite)
    return "float32" if preferred_type == "float32" or all(keeps_digits) else "float64"


def _select_numeric_type(values: list[Any], preferred_type: str, default_integer_type: str) -> str:
    classes = set(map(type, values))
    if len(classes) == 1 and isinstance(values[0], np.generic) and values[0].dtype.name in _NUMERIC_TYPE_NAMES:
        return str(values[0].dtype.name)
    if classes <= {bool, np.bool}:
        return "bool"
    if all(issubclass(cls, int | np.integer) for cls in classes):
        integer_type = _select_integer_type(values, (preferred_type, default_integer_type, "int32", "int64", "uint64"))
        return preferred_type if preferred_type in _FLOAT_TYPE_NAMES else integer_type
    if all(issubclass(cls, int | float | np.integer | np.floating) for cls in classes):
        return _select_float_type(values, preferred_type)
    class_names = " and ".join(sorted(cls.__name__ for cls in classes))
    raise TypeError(f"expected only strings or only numbers, got {class_names}")


def infer_typed_value(value: Any, preferred_type: str = "") -> tuple[str, Any]:
    """Select the type in which to store a metadata value, and convert the value to it.

    Args:
        value: A string, number, bytes object, NumPy array, or a list or tuple of those.
        preferred_type: Used if it can represent `value`, except that NumPy values keep their dtype. The default is the
            type that llama.cpp most often expects.

    Returns:
        The type name, and the value as a string, a NumPy scalar, a 1-D NumPy array, or a list of strings or of arrays.

    Raises:
        TypeError: No stored type can represent `value`.
    """
    if isinstance(value, bytes | bytearray):
        value = np.frombuffer(value, np.uint8)
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.dtype.name in _NUMERIC_TYPE_NAMES:
            return make_array_type(value.dtype.name), value.astype(value.dtype.name, copy=False)
        value = list(value) if value.ndim else value[()]
    if isinstance(value, str):
        return STRING, value
    if not isinstance(value, list | tuple):
        scalar_type = _select_numeric_type([value], preferred_type, "uint32")
        return scalar_type, np.dtype(scalar_type).type(value)
    items, preferred_item_type = list(value), get_item_type(preferred_type)
    if not items:
        if preferred_item_type in _NUMERIC_TYPE_NAMES:
            return make_array_type(preferred_item_type), np.empty(0, preferred_item_type)
        return make_array_type(ARRAY if preferred_item_type == ARRAY else STRING), items
    classes = set(map(type, items))
    if all(issubclass(cls, str) for cls in classes):
        return make_array_type(STRING), items
    if all(issubclass(cls, list | tuple | np.ndarray | bytes) for cls in classes):
        return make_array_type(ARRAY), items
    item_type = _select_numeric_type(items, preferred_item_type, "int32")
    return make_array_type(item_type), np.array(items, item_type)
