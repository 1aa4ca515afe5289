"""`publishing.json`: the dataset card's stored options, and the directories that reports and exports were written to.

The stored schema is {"format_version", "card": {"name", "license", "credits"}, "report": [...], "export": [...]}. Paths
are manifest paths.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from uhdm_tools.core.files import write_text
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.journal import Journal
from uhdm_tools.dataset.state_file import read_state_file

PublicationKind = Literal["report", "export"]

FORMAT_VERSION = 1
DEFAULT_REPORT_DIRECTORY = "report"
FIGURE_DIRECTORY = "figures"
SAMPLES_NAME = "samples.jpg"
PDF_NAME = "datasheet.pdf"
_FILE_NAME = "publishing.json"
_LOCK_NAME = ".publishing.lock"


def read_card_options(dataset: Dataset) -> dict[str, str]:
    """Return the values that `record_publication` stored, by option name."""
    return _read_state(dataset).get("card", {})


def record_publication(
    dataset: Dataset, kind: PublicationKind, directory: Path, card_options: Mapping[str, str]
) -> None:
    """Store an output directory and its card's options. A read-only dataset is not modified."""
    if not os.access(dataset.root, os.W_OK):
        return
    with FileLock(dataset.root / _LOCK_NAME):
        old_state = _read_state(dataset)
        directories = sorted({*old_state.get(kind, []), dataset.to_manifest_path(directory.resolve())})
        state = {"format_version": FORMAT_VERSION, **old_state, "card": dict(card_options), kind: directories}
        if state != old_state:
            write_text(dataset.root / _FILE_NAME, json.dumps(state, indent=2) + "\n", durable=True)


def list_exports(dataset: Dataset) -> list[Path]:
    """Return the directories that the dataset was exported to, and that still contain an export."""
    directories = map(dataset.path, _read_state(dataset).get("export", []))
    return [directory for directory in directories if Journal(directory, "export").path.is_file()]


def delete_report_samples(dataset: Dataset) -> list[Path]:
    """Delete the files that show sample pairs from every report of the dataset, and return their paths."""
    deleted_paths = []
    for directory in map(dataset.path, sorted({DEFAULT_REPORT_DIRECTORY, *_read_state(dataset).get("report", [])})):
        journaled_names = Journal(directory, "report").read_entries()
        for name in (f"{FIGURE_DIRECTORY}/{SAMPLES_NAME}", PDF_NAME):
            if name in journaled_names and (directory / name).is_file():
                (directory / name).unlink()
                deleted_paths.append(directory / name)
    return deleted_paths


def _read_state(dataset: Dataset) -> dict[str, Any]:
    return read_state_file(dataset.root / _FILE_NAME, FORMAT_VERSION, "move it, and give --name and --license again")
