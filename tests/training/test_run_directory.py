import json

import pytest

from uhdm_tools.core.errors import UserError
from uhdm_tools.training.run_directory import RunDirectory


@pytest.mark.parametrize("name", ["settings.json", "metrics.csv", "last.pt"])
def test_unrelated_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"{name} already exists"), RunDirectory(tmp_path).acquire_lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_run_from_a_newer_release_is_rejected(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"format": "uhdm-tools run", "format_version": 99}))
    with pytest.raises(UserError, match="format_version 99"), RunDirectory(tmp_path).acquire_lock():
        pass
