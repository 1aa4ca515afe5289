"""Atomic writes and the format version check."""

from pathlib import Path

import pytest

from uhdm_tools import UserError
from uhdm_tools.core import files
from uhdm_tools.core.files import atomic_path
from uhdm_tools.core.format_version import check_format_version


def test_interrupted_write_preserves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "a") as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("version", "message"), [(3, "upgrade"), (0, "invalid"), (None, "invalid"), ("1", "invalid")])
def test_unsupported_format_version_is_rejected(version, message):
    with pytest.raises(UserError, match=message):
        check_format_version(Path("state.json"), version, latest_version=2)


def test_replace_waits_for_a_reader_as_on_windows(tmp_path, monkeypatch):
    replace, errors = Path.replace, [PermissionError(), PermissionError()]

    def replace_unless_open(source, destination):
        if errors:
            raise errors.pop()
        return replace(source, destination)

    monkeypatch.setattr(files, "_REPLACE_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(Path, "replace", replace_unless_open)
    files.write_text(tmp_path / "a", "new")
    assert (tmp_path / "a").read_text() == "new"
