"""Rebuilds the extensions for Arm, with sanitizers and with clang, and runs the kernel tests in each build."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import build_subsets
import fingerprints
from processes import run_command

# File names, which are looked up in any directory under tests/.
CONFORMANCE_TEST_FILE = "test_conformance.py"
KERNEL_TEST_FILES = [
    CONFORMANCE_TEST_FILE,
    "test_cpu_matmul.py",
    "test_cpu_gptq.py",
    "test_reference_vectors.py",
    "test_convert.py",
    "test_scaled_codes.py",
    "test_nuq.py",
    "test_arguments.py",
    "test_linear_arguments.py",
]
SANITIZER_TEST_FILES = [*KERNEL_TEST_FILES, "test_threads.py", "test_cli.py", "test_gguf.py"]
SANITIZER_FLAGS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
ROOT = next(parent for parent in Path(__file__).parents if (parent / "setup.py").exists())


@pytest.fixture
def source_tree(tmp_path):
    """A copy of the repository without build outputs."""
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "smol-*")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def find_test_file(source_tree, file_name):
    paths = list((source_tree / "tests").rglob(file_name))
    assert len(paths) == 1, f"expected one {file_name} under tests/, found {paths}"
    return paths[0]


def build_extensions(source_tree, python_command, extra_import_paths=(), **build_environment):
    """Build in place, and return the environment variables that make Python import this build."""
    import_paths = [source_tree, source_tree / "backends/cpu", source_tree / "backends/cuda", *extra_import_paths]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, import_paths))}
    command = [*python_command, "setup.py", "egg_info", "build_ext", "--inplace"]
    run_command(command, source_tree, 1200, **environment, **build_environment)
    return environment


def verify_fingerprints(source_tree, python_command, environment):
    """Assert that the build encodes the same bytes as this process, and return the report of fingerprints.py."""
    script = Path(fingerprints.__file__).relative_to(ROOT)
    report = json.loads(run_command([*python_command, script], source_tree, 600, **environment))
    assert report["digests"] == fingerprints.compute_fingerprints()
    assert all(Path(path).is_relative_to(source_tree) for path in report["modules"])
    return report


def run_tests(source_tree, python_command, environment, file_names, subset, *pytest_options):
    """Run the tests in `file_names` that are in `subset`, a key of `build_subsets.SUBSETS`. Return pytest's output."""
    paths = [find_test_file(source_tree, file_name) for file_name in file_names]
    options = ["-qx", "-p", build_subsets.__name__, f"--build-subset={subset}", *pytest_options]
    return run_command([*python_command, "-m", "pytest", *options, *paths], source_tree, 2400, **environment)


def assert_compiled_by_clang(extension_path):
    """Check the ELF `.comment` section, which names each object's compiler. The C runtime always adds GCC to it."""
    compilers = run_command(["readelf", "--string-dump=.comment", extension_path])
    assert "clang version" in compilers, f"{extension_path} was not compiled by clang: {compilers}"


def test_selected_test_files_exist():
    """Detects a renamed test file without running this module's slow build tests."""
    for file_name in SANITIZER_TEST_FILES:
        find_test_file(ROOT, file_name)


@pytest.mark.qemu
def test_neon_build_passes_and_encodes_same_bytes(source_tree):
    arm_root = Path(os.environ["ARM_ROOT"])
    neon_python, dotprod_python = (
        ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", arm_root / "bin/python3"]
        for cpu in ("cortex-a53", "cortex-a76")
    )
    compiler = "aarch64-linux-gnu-gcc"
    run_command([sys.executable, "setup.py", "--version"], source_tree)  # runs Cython, which is slow when emulated
    environment = build_extensions(
        source_tree, neon_python, [arm_root / "packages"], CC=compiler, LDSHARED=f"{compiler} -shared"
    )
    assert verify_fingerprints(source_tree, neon_python, environment)["backend"].startswith("neon kernels")
    run_tests(source_tree, neon_python, environment, KERNEL_TEST_FILES, "neon")
    assert verify_fingerprints(source_tree, dotprod_python, environment)["backend"].startswith("neon+dotprod")
    run_tests(source_tree, dotprod_python, environment, [CONFORMANCE_TEST_FILE], "neon-dotprod")


@pytest.mark.sanitizers
def test_sanitizer_build_reports_no_errors(source_tree):
    flags = {"CC": "gcc", "CFLAGS": f"{SANITIZER_FLAGS} -fno-wrapv -DNQ_COMPACT", "LDFLAGS": SANITIZER_FLAGS}
    runtimes = [run_command(["gcc", f"-print-file-name={name}"]).strip() for name in ("libasan.so", "libstdc++.so")]
    environment = build_extensions(source_tree, [sys.executable], **flags)
    environment |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    for path in verify_fingerprints(source_tree, [sys.executable], environment)["modules"]:
        assert b"__asan_report" in Path(path).read_bytes(), f"{path} is not instrumented"
    run_tests(source_tree, [sys.executable], environment, SANITIZER_TEST_FILES, "sanitizers", "-s")


@pytest.mark.clang
def test_clang_build_passes_and_encodes_same_bytes(source_tree):
    environment = build_extensions(source_tree, [sys.executable], CC="clang")
    report = verify_fingerprints(source_tree, [sys.executable], environment)
    assert report["backend"]
    for path in report["modules"]:
        assert_compiled_by_clang(path)
    run_tests(source_tree, [sys.executable], environment, KERNEL_TEST_FILES, "all")
