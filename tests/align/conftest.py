import pytest

from tests.support.capture_session import CaptureSession, write_source_page
from tests.support.synthetic_datasets import make_scene
from uhdm_tools.imaging.write import write_image


@pytest.fixture(scope="package")
def aligned_session(tmp_path_factory):
    """Four aligned photos. Tests must not modify it."""
    session = CaptureSession(tmp_path_factory.mktemp("session"))
    write_source_page(session.sources_directory, "code", 1)
    write_source_page(session.sources_directory, "spreadsheet", 2)
    for seed in (1, 2):
        write_image(session.sources_directory / f"scene {seed}.png", make_scene(seed, 960, 540))
    session.simulate(seed=3)
    session.align()
    return session


@pytest.fixture
def session(aligned_session, tmp_path):
    """A modifiable copy of `aligned_session`."""
    return aligned_session.copy_to(tmp_path)
