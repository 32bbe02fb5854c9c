import contextlib
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import nuqcodec as nq
from nuqcodec import codec
from nuqcodec.cli import main
from nuqcodec.testing.base import HYPOTHESIS_SETTINGS

sys.path.append(str(Path(__file__).parent.parent))  # for asv_benches; last, so the installed package has precedence

settings.register_profile("seeded", HYPOTHESIS_SETTINGS)
settings.load_profile("seeded")


@contextlib.contextmanager
def _use_isa(isa):
    previous = codec.get_isa()
    codec.set_isa(isa)
    try:
        yield
    finally:
        codec.set_isa(previous)


@pytest.fixture(params=codec.get_supported_isas(), scope="module")
def isa(request):
    with _use_isa(request.param):
        yield request.param


@pytest.fixture(params=[*(f"cpu-{isa}" for isa in codec.get_supported_isas()), "cuda"], scope="module")
def backend(request):
    """The name of each built-in backend; `cpu` is repeated for each ISA."""
    if request.param.startswith("cpu-"):
        with _use_isa(request.param.removeprefix("cpu-")):
            yield "cpu"
    elif (status := nq.backends()[request.param]).available:
        yield request.param
    else:
        pytest.skip(status.detail)


@pytest.fixture(autouse=True)
def _restore_threads():
    previous = nq.get_num_threads()
    yield
    nq.set_num_threads(previous)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(capsys):
    """A function that runs the CLI and returns its standard output, or the last error line if `status` is nonzero."""

    def run_command(*arguments, status=0):
        try:
            exit_status = main(list(map(str, arguments)))
        except SystemExit as system_exit:
            exit_status = system_exit.code
        captured = capsys.readouterr()
        assert exit_status == status, captured.err
        return captured.err.splitlines()[-1] if status else captured.out

    return run_command
