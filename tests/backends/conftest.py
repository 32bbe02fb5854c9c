"""Fixtures of the tests that install backend plugins."""

import pytest

from nuqcodec.backend import registry
from nuqcodec.core import plugins


def clear_backend_caches():
    for function in (plugins.load_plugin, registry.load_backend, registry.resolve_backend):
        function.cache_clear()


@pytest.fixture
def install_entry_points(tmp_path, monkeypatch):
    """A function that installs a distribution in `tmp_path`, whose entry points are attributes of one module."""
    monkeypatch.syspath_prepend(tmp_path)

    def install_distribution(module_name, distribution_name, **attributes_by_backend):
        dist_info = tmp_path / f"{distribution_name}-1.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution_name}\nVersion: 1\n")
        lines = [f"{name} = {module_name}:{attribute}" for name, attribute in attributes_by_backend.items()]
        (dist_info / "entry_points.txt").write_text("\n".join(["[nuqcodec.backends]", *lines]))
        clear_backend_caches()

    yield install_distribution
    clear_backend_caches()
