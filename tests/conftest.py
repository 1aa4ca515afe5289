import os
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from uhdm_tools.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, which the subprocesses of the Ctrl-C tests would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party files, which are never committed."""
    directory = os.environ.get("UHDM_SHARED")
    if not directory or not Path(directory, "real").is_dir():
        pytest.skip("UHDM_SHARED is not set to the directory of real files")
    return Path(directory).resolve()


@pytest.fixture(autouse=True)
def unset_dataset_variable(monkeypatch):
    monkeypatch.delenv("UHDM_DATASET", raising=False)


@pytest.fixture(autouse=True)
def seed_torch():
    """A network's initial weights must not depend on which tests ran before."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def uhdm():
    """Run the command in this process: `uhdm("align", "--captures", path)`. It must succeed unless `ok=False`."""

    def run(*arguments, input=None, ok=True):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.output
        return result

    return run


@pytest.fixture
def stub_session(tmp_path, monkeypatch):
    """Four aligned photos of four sources, with the stand-in registration. The working directory is the session's."""
    from tests.support.stub_alignment import StubSession, install_stubs

    install_stubs(monkeypatch)
    monkeypatch.chdir(tmp_path)
    session = StubSession(tmp_path)
    for index in range(4):
        session.write_source(index)
        session.write_photo(index)
    session.align()
    return session
