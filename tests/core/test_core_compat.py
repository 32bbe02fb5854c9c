"""Tests the private API of torch that `nuqcodec.core._compat` wraps. tests/gpu/test_cuda_devices.py calls it."""

from pathlib import Path

import pytest

from nuqcodec.core import _compat

torch = pytest.importorskip("torch")


def test_torch_declares_raw_stream_function():
    """Checks the declaration only, since a torch build without CUDA lacks the function."""
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs
    assert hasattr(torch._C, "_cuda_getCurrentRawStream") or not torch.backends.cuda.is_built()


def test_get_torch_stream_passes_device_index(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {0: 0, 1: 77}.get, raising=False)
    assert _compat.get_torch_stream(torch, 1) == 77
