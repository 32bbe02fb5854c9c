"""Tests that the index in `--device cuda:N` reaches the encoder, with a mock backend in place of the GPUs."""

import pytest
import torch
from synthetic_text import TEXT, save_gguf

from asv_benches.support.synthetic_models import SyntheticModel
from nuqcodec.torch.calibration import session
from nuqcodec.torch.calibration.layerwise_model import LayerwiseModel
from nuqcodec_cpu import CpuBackend

ENCODER_CALLS = set()
"""The method name and the device index of each call to `MockGpuBackend`."""


class MockGpuBackend(CpuBackend):
    """Encodes on the CPU, and records which device was selected."""

    device_index = None

    def count_devices(self):
        return 3

    def select_device(self, index):
        backend = MockGpuBackend()
        backend.device_index = index
        return backend

    def describe(self):
        return f"mock device {self.device_index}"

    def encode(self, *args):
        ENCODER_CALLS.add(("encode", self.device_index))
        return super().encode(*args)

    def encode_with_feedback(self, *args):
        ENCODER_CALLS.add(("encode_with_feedback", self.device_index))
        return super().encode_with_feedback(*args)


@pytest.fixture(autouse=True)
def _mock_gpus(working_directory, monkeypatch):
    """Install `MockGpuBackend` under two names, make "mock_gpu" the backend for CUDA, and run models on the CPU."""
    (distribution := working_directory / "mock_gpu-1.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: mock_gpu\nVersion: 1\n")
    entry_points = (f"{name} = {__name__}:MockGpuBackend" for name in ("mock_gpu", "other_gpu"))
    (distribution / "entry_points.txt").write_text("\n".join(["[nuqcodec.backends]", *entry_points]))
    monkeypatch.syspath_prepend(working_directory)
    monkeypatch.setattr(session, "BACKEND_BY_DEVICE_TYPE", {"cuda": "mock_gpu"})
    monkeypatch.setattr(session, "validate_device", torch.device)
    monkeypatch.setattr(session, "LayerwiseModel", lambda source, device: LayerwiseModel(source, torch.device("cpu")))
    ENCODER_CALLS.clear()


@pytest.mark.parametrize(
    ("options", "expected_index"),
    [("--device cuda:1", 1), ("--device cuda:2 --backend mock_gpu", 2), ("--device cuda:1 --backend other_gpu", None)],
)
def test_device_index_reaches_the_encoder_of_its_backend(command, working_directory, options, expected_index):
    # An untied token embedding has no Hessian, so it is encoded without GPTQ.
    save_gguf(working_directory / "model.gguf", SyntheticModel(layer_count=1, is_tied=False))
    (working_directory / "text").write_text(TEXT)
    summary = command(*f"quantize model.gguf output.gguf Q4_0 --calibrate text --chunks 1 {options}".split())
    assert {("encode", expected_index), ("encode_with_feedback", expected_index)} == ENCODER_CALLS
    assert f"(mock device {expected_index})" in summary
