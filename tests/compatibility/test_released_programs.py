"""Programs written from the documentation of 0.1.0 run unchanged. They are read from the git history."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nuqcodec as nq

RELEASED_COMMIT = "84a9ce9"


def read_released_file(path):
    result = subprocess.run(
        ["git", "show", f"{RELEASED_COMMIT}:{path}"], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    if result.returncode:
        pytest.skip(f"needs a git checkout with commit {RELEASED_COMMIT}")
    return result.stdout


def read_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", read_released_file(page), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/gpu.md", "docs/pytorch.md"])
def test_released_python_examples_run(page, working_directory):
    if "gpu" in page and not (nq.backends()["cuda"].available and pytest.importorskip("torch").cuda.is_available()):
        pytest.skip("needs a GPU, for the cuda backend and for torch")
    if "pytorch" in page:
        pytest.importorskip("nuqcodec.torch")
    exec(read_code_blocks(page, "python"), {})


def test_released_c_example_decodes_block(working_directory):
    main = """
        #include <stdio.h>
        int main(void) {
            uint8_t block[144];
            float values[NQ_TILE];
            if (!fread(block, sizeof block, 1, stdin)) return 1;
            decode_q4_k_block(block, values);
            return !fwrite(values, sizeof values, 1, stdout);
        }"""
    Path("example.c").write_text(read_code_blocks("docs/backends.md", "c") + main)
    subprocess.run(
        ["cc", "-ffp-contract=off", f"-I{nq.get_include()}", "example.c", "-o", "example", "-lm"], check=True
    )
    tensor = nq.encode(np.linspace(-1, 2, 256), "Q4_K")
    assert subprocess.check_output(["./example"], input=tensor.data.tobytes()) == nq.decode(tensor).tobytes()


@pytest.mark.plugin
def test_released_example_backend_passes_conformance_suite(working_directory):
    Path("released_example.py").write_text(read_released_file("backends/example/nuqcodec_example.py"))
    Path("test_example.py").write_text(
        read_released_file("backends/example/test_example.py").replace('"example"', '"released"')
    )
    distribution = Path("released_example-0.1.0.dist-info")
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: released-example\nVersion: 0.1.0\n")
    (distribution / "entry_points.txt").write_text("[nuqcodec.backends]\nreleased = released_example:ExampleBackend\n")
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", "test_example.py"], capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout
