"""Runs edge_case_shapes.py under NVIDIA's compute-sanitizer."""

import os
import sys
from pathlib import Path

import pytest

from processes import run_command

TEST_DIRECTORY = Path(__file__).parent


@pytest.mark.compute_sanitizer
@pytest.mark.parametrize("format", ["Q2_K", "Q4_K", "Q6_K", "Q5_1", "IQ4_NL", "Q8_0", "NUQ", "SFP"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("kernels", ["dense", "indexed"])
def test_edge_case_shapes_have_no_sanitizer_errors(kernels, tool, format):
    python_path = os.pathsep.join(
        [str(TEST_DIRECTORY.parent / "support"), str(TEST_DIRECTORY.parent.parent), os.environ.get("PYTHONPATH", "")]
    )
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    output = run_command(
        [*command, sys.executable, TEST_DIRECTORY / "edge_case_shapes.py", kernels, format],
        TEST_DIRECTORY,
        600,
        PYTHONPATH=python_path,
    )
    assert "ERROR SUMMARY: 0 errors" in output or "0 hazards displayed (0 errors, 0 warnings)" in output
