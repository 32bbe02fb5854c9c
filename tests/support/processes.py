"""Runs commands and Python source in subprocesses."""

import os
import subprocess
import sys
import tempfile
import textwrap


def run_command(command, cwd=None, timeout=120, **environment):
    """Run `command` with additional environment variables, assert that it succeeds, and return its stdout."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def run_python(source, **environment):
    """Run the dedented `source` in a new interpreter, and return its stdout."""
    with tempfile.TemporaryDirectory() as directory:  # so that the checkout does not shadow the installed package
        return run_command([sys.executable, "-c", textwrap.dedent(source)], directory, **environment)
