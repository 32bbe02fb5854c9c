"""Tests that quantizing a directory copies the tokenizer files that transformers reads."""

import ast
from pathlib import Path

import transformers

from checkpoints import list_files, write_checkpoint
from nuqcodec import models


def test_quantize_copies_all_transformers_vocabulary_files(working_directory):
    names = {
        value.value
        for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
        for statement in ast.parse(path.read_bytes()).body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "VOCAB_FILES_NAMES"
        for value in statement.value.values
        if isinstance(value, ast.Constant)
    }
    write_checkpoint({name: {} for name in names})
    models.quantize("model", "output", "Q8_0")
    assert "bpe.codes" in names and names <= set(list_files("output"))
