"""Maps between a container's numeric tensor type IDs and type names."""

import re


class TypeIdTable:
    """The type IDs of one container. An unknown ID gets a name such as "GGML_99", so that its tensors can be copied.

    Attributes:
        known_names: The name of each known ID.
    """

    def __init__(self, unknown_prefix: str, known_names: dict[int, str]) -> None:
        self._unknown_prefix, self.known_names = unknown_prefix, known_names
        self._known_ids = {name: type_id for type_id, name in known_names.items()}

    def get_name(self, type_id: int) -> str:
        """Return the name of a known or unknown type ID."""
        return self.known_names.get(type_id, f"{self._unknown_prefix}_{type_id}")

    def get_id(self, name: str) -> int | None:
        """Return the ID of a type name, or None if the container has no such type."""
        match = re.fullmatch(rf"{self._unknown_prefix}_([0-9]{{1,10}})", name)
        return int(match[1]) if match and int(match[1]) < 2**32 else self._known_ids.get(name)
