"""Tests what `import nuqcodec` loads. `lint-imports` checks the layers, with the contracts in pyproject.toml."""

import ast
import pkgutil
from pathlib import Path

import pytest

import nuqcodec as nq
from processes import run_python

SLOW_OR_OPTIONAL_MODULES = {
    "nuqcodec.files", "nuqcodec.models", "nuqcodec.cli", "nuqcodec.testing", "nuqcodec_cpu", "nuqcodec_cuda",
    "nuqcodec.ops", "nuqcodec.backend", "nuqcodec.core.tensors", "dataclasses",
    "torch", "huggingface_hub", "tqdm", "importlib.metadata", "json", "pkgutil", "shutil", "tempfile",
}  # fmt: skip


def test_import_loads_no_slow_or_optional_module():
    source = """
        import sys, numpy, ml_dtypes
        preloaded = set(sys.modules)
        import nuqcodec
        print(*set(sys.modules) - preloaded)
    """
    loaded = set(run_python(source).split())
    assert "nuqcodec.codec" in loaded
    assert not loaded & SLOW_OR_OPTIONAL_MODULES


def test_import_registers_bfloat16_and_operations_load_no_file_reader():
    source = """
        import sys, numpy as np, nuqcodec as nq
        dtype = np.dtype("bfloat16")
        print(nq.decode(nq.encode(np.ones(32), "Q8_0"), dtype).dtype, "nuqcodec.files" in sys.modules)
    """
    assert run_python(source).split() == ["bfloat16", "False"]


def test_command_line_imports_exports_on_first_use():
    assert run_python("import sys, nuqcodec.cli; print('msgspec' in sys.modules)").strip() == "False"


def test_lazy_names_can_first_be_used_from_several_threads():
    source = """
        import sys, nuqcodec as nq
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(len(nq.__all__)) as pool:
            print(len(list(pool.map(lambda name: getattr(nq, name), nq.__all__))))
    """
    assert int(run_python(source)) == len(nq.__all__)


def test_backend_package_is_an_attribute_without_its_own_import():
    assert run_python("import nuqcodec; print(nuqcodec.backend.Backend.__name__)").strip() == "Backend"


def test_lazy_names_are_listed_before_use_and_support_star_import():
    source = """
        import sys, nuqcodec
        print(set(nuqcodec.__all__) <= set(dir(nuqcodec)), "nuqcodec.files" in sys.modules)
        from nuqcodec import *
        print(load.__module__)
    """
    assert run_python(source).split() == ["True", "False", "nuqcodec.files"]


def test_public_names_are_those_that_type_checkers_see():
    nodes = ast.walk(ast.parse(Path(nq.__file__).read_text()))
    modules = {alias.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    for name in set(nq.__all__) - {"get_include"}:
        assert getattr(nq, name) is pkgutil.resolve_name(f"{modules[name]}:{name}")
    with pytest.raises(AttributeError, match="'nuqcodec' has no attribute 'read_file'"):
        _ = nq.read_file


def test_example_backend_imports_only_public_modules():
    """import-linter analyzes only packages, and this backend is a single module."""
    nodes = list(ast.walk(ast.parse((Path(__file__).parents[1] / "backends/example/nuqcodec_example.py").read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in modules if module.startswith("nuqcodec")} == {"nuqcodec", "nuqcodec.backend"}
