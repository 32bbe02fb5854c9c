"""Fixtures of the tests that need a GPU."""

import pytest

import nuqcodec as nq


@pytest.fixture(autouse=True, scope="session")
def _skip_without_gpu():
    if not (status := nq.backends()["cuda"]).available:
        pytest.skip(status.detail)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no CUDA support")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def target_arch(request, monkeypatch):
    """Make kernels take the code paths of the architecture `request.param`."""
    from nuqcodec_cuda.matmul import dispatch
    from nuqcodec_cuda.runtime import streams

    device = streams.get_device_state().device
    if request.param > device.architecture or (request.param == 90 != device.architecture):
        pytest.skip(f"this GPU cannot run the code paths of sm_{request.param}")
    monkeypatch.setattr(device, "target_arch", request.param)
    dispatch.clear_plan_caches()
    yield request.param
    dispatch.clear_plan_caches()
