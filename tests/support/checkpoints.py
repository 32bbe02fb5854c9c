"""Writes small synthetic checkpoints."""

import json
from pathlib import Path

import numpy as np

import nuqcodec as nq
from nuqcodec.files import create_writer
from nuqcodec.files.gguf import splits
from nuqcodec.testing.samples import sample_normal

MATRIX_NAME, MATRIX = "model.layers.0.mlp.up_proj.weight", sample_normal(8, 256)


def write_files(directory, files):
    """Write `files`, which maps each name to tensors if it ends in .safetensors, and otherwise to text or JSON."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            nq.save(path, content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), newline="")


def write_checkpoint(files, directory="model"):
    """Write a model directory with one matrix and a minimal config. `files` adds or replaces files."""
    write_files(directory, {"model.safetensors": {MATRIX_NAME: MATRIX}, "config.json": {"model_type": "tiny"}} | files)


def write_split_gguf(prefix, shard_count, value):
    """Write GGUF shards that each contain one matrix filled with `value`. Return the first shard's path."""
    paths, matrix = splits.make_shard_paths(Path(prefix), shard_count), np.full((2, 32), value, np.float32)
    for index, path in enumerate(paths):
        name = f"blk.{index}.ffn_up.weight"
        metadata = splits.make_shard_metadata(nq.Metadata(), index, shard_count, shard_count)
        writer = create_writer(".gguf", {name: nq.TensorInfo.from_tensor(matrix, name)}, metadata)
        with writer.open_for_write(path):
            writer.write(name, matrix)
    return paths[0]


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def read_files(directory):
    return {name: Path(directory, name).read_bytes() for name in list_files(directory)}
