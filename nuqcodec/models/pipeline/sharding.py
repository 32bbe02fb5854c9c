"""Distributes the tensors of an output over its files: one file, or the shards of a split GGUF model."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from nuqcodec.files import Metadata, TensorFile, TensorInfo
from nuqcodec.files.containers import GGUF, create_writer
from nuqcodec.files.gguf.splits import make_shard_metadata
from nuqcodec.files.writer import Writer
from nuqcodec.models.formatting import abbreviate_names
from nuqcodec.models.planning.bit_allocation import parse_size

_Shard = dict[str, TensorInfo]


def _group_by_source_file(infos: Mapping[str, TensorInfo], source: TensorFile) -> list[_Shard]:
    shards: dict[Path, _Shard] = {path: {} for path in source.paths}
    for name, info in infos.items():
        shards[source.locations[name].path][name] = info
    return list(shards.values())


def _group_by_size(infos: Mapping[str, TensorInfo], metadata: Metadata, max_bytes: int) -> list[_Shard]:
    """Fill the shards in tensor order. The first has no tensor if none fits beside the metadata."""
    first_metadata, other_metadata = (make_shard_metadata(metadata, index, 2, len(infos)) for index in range(2))
    shards: list[_Shard] = [{}]
    shard_bytes = create_writer(GGUF, {}, first_metadata).size
    for name, info in infos.items():
        # The size of a shard with only this tensor is an upper bound on what the tensor adds to any shard.
        tensor_bytes = create_writer(GGUF, {name: info}, other_metadata).size
        if shard_bytes + tensor_bytes > max_bytes:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = info
        shard_bytes += tensor_bytes
    return shards


class Sharding:
    """The options that split a GGUF output. With neither, the output is one file.

    Args:
        keep_split: Whether to write one shard for each shard of the source.
        max_size: The maximum size of one file, header included, in bytes or as text for `parse_size`.

    Attributes:
        keeps_split: The value of `keep_split`.

    Raises:
        ValueError: Both options are given, or `max_size` is not a positive size.
    """

    def __init__(self, keep_split: bool, max_size: int | str | None) -> None:
        self.keeps_split = keep_split
        self._max_bytes = parse_size(max_size) if isinstance(max_size, str) else max_size
        if self._max_bytes is not None:
            if keep_split:
                raise ValueError("--keep-split and --split-max-size cannot be used together")
            if not self._max_bytes > 0:
                raise ValueError(f"--split-max-size must be a positive number, got {max_size}")

    def check_container(self, container: str) -> None:
        """Raise `ValueError` if an option is set and the output's `container` is not GGUF."""
        if container != GGUF and (self.keeps_split or self._max_bytes):
            option = "--keep-split" if self.keeps_split else "--split-max-size"
            raise ValueError(f"{option} supports only GGUF output, got {container}")

    def create_writers(
        self, container: str, infos: Mapping[str, TensorInfo], metadata: Metadata, source: TensorFile
    ) -> list[Writer]:
        """Create one writer for each file of the output. A single file has no `split.*` keys.

        Args:
            container: The output's container.
            infos: The output's tensors, in order.
            metadata: The output's metadata.
            source: The source tensors, whose files are the shards for `keep_split`.

        Raises:
            ValueError: The container cannot represent the tensors, the metadata or the shard count.
        """
        if self.keeps_split and len(source.paths) > 1:
            shards = _group_by_source_file(infos, source)
        else:
            writer = create_writer(container, infos, metadata)
            if not self._max_bytes or writer.size <= self._max_bytes:
                return [writer]
            shards = _group_by_size(infos, metadata, self._max_bytes)
        return [
            create_writer(GGUF, shard, make_shard_metadata(metadata, index, len(shards), len(infos)))
            for index, shard in enumerate(shards)
        ]

    def describe_oversized_shards(self, writers: Iterable[Writer]) -> list[str]:
        """Return a note if a shard exceeds `max_size`, which happens only if it has one tensor or only metadata."""
        names = [
            next(iter(writer.infos), "the metadata")
            for writer in writers
            if self._max_bytes and writer.size > self._max_bytes
        ]
        return [f"Larger than --split-max-size, in one shard each: {abbreviate_names(names)}"] if names else []
