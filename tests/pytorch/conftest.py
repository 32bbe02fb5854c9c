"""Fixtures for the PyTorch tests, which are not collected without the `torch` extra."""

from importlib.util import find_spec

import pytest

import nuqcodec as nq

collect_ignore_glob = [] if find_spec("torch") and find_spec("transformers") else ["*.py"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:.*torch.jit:FutureWarning"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not (torch.cuda.is_available() and nq.backends()["cuda"].available):
        pytest.skip("needs a GPU, for the cuda backend and for torch")
    return request.param


@pytest.fixture(autouse=True)
def _torch_seed():
    import torch

    torch.manual_seed(0)
