"""Runs a short round of fuzz_files.py in a subprocess."""

import sys
from pathlib import Path

from processes import run_command


def test_load_accepts_or_rejects_mutated_files_within_memory_limit(tmp_path):
    output = run_command([sys.executable, Path(__file__).parents[1] / "support/fuzz_files.py", "0", "300"], tmp_path)
    accepted_count, rejected_count = map(int, output.split())
    assert accepted_count > 100 and rejected_count > 100
