"""`split.json`: the options of the latest split, and a fingerprint of the rows that it assigned."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

from uhdm_tools.core.files import write_text
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.state_file import read_state_file
from uhdm_tools.splitting.settings import SplitSettings

FORMAT_VERSION = 1
_FILE_NAME = "split.json"
# The stored schema of "options". Each key is a documented flag, and therefore a `SplitSettings` field.
_OPTION_KEYS = ("train", "test", "val", "seed", "hold_out_camera", "hold_out_screen", "random")
_COUNT_KEYS = ("train", "test", "val")
_UNFINISHED_FINGERPRINT = "unfinished"


def read_split_settings(dataset: Dataset) -> SplitSettings:
    """Return the settings of the latest split, or the defaults if the dataset was never split."""
    options = _read_state(dataset).get("options", {})
    return SplitSettings(dataset=dataset.root, **{key: options[key] for key in _OPTION_KEYS if key in options})


def apply_stored_options(dataset: Dataset, settings: SplitSettings) -> SplitSettings:
    """Return `settings` with each option that it does not set taken from the latest split, unless it is `fresh`."""
    if settings.fresh:
        return settings
    stored, defaults = read_split_settings(dataset), SplitSettings()
    keys = [key for key in _OPTION_KEYS if getattr(settings, key) == getattr(defaults, key)]
    if settings.reset_counts:
        keys = [key for key in keys if key not in _COUNT_KEYS]
    if settings.hold_out_camera or settings.hold_out_screen:
        keys = [key for key in keys if not key.startswith("hold_out")]  # A new holdout replaces the stored one.
    return dataclasses.replace(settings, **{key: getattr(stored, key) for key in keys})


def has_split_state(dataset: Dataset) -> bool:
    """Return whether `uhdm split` has ever run on the dataset."""
    return (dataset.root / _FILE_NAME).exists()


def is_split_current(dataset: Dataset, kept_rows: Iterable[Row]) -> bool:
    """Return whether the latest split finished, and covered exactly `kept_rows` as they are now."""
    return _read_state(dataset).get("pairs") == _compute_fingerprint(kept_rows)


def write_split_state(dataset: Dataset, settings: SplitSettings, kept_rows: Iterable[Row] | None) -> None:
    """Write `split.json`. `kept_rows` are the rows after the split, or None while it is in progress."""
    old_state = _read_state(dataset)  # Raises an error instead of overwriting an unrelated file of that name.
    state = {
        "format_version": FORMAT_VERSION,
        "options": {key: getattr(settings, key) for key in _OPTION_KEYS} | {"seed": settings.seed or 0},
        "pairs": _UNFINISHED_FINGERPRINT if kept_rows is None else _compute_fingerprint(kept_rows),
    }
    if json.dumps(state) != json.dumps(old_state):
        write_text(dataset.root / _FILE_NAME, json.dumps(state, indent=2) + "\n", durable=True)


def _compute_fingerprint(rows: Iterable[Row]) -> str:
    cells = sorted((row.id, row.source, row.source_hash, row.camera, row.screen, row.split, row.number) for row in rows)
    return hashlib.sha256(repr(cells).encode()).hexdigest()


def _read_state(dataset: Dataset) -> dict[str, Any]:
    return read_state_file(dataset.root / _FILE_NAME, FORMAT_VERSION, "move it, and run `uhdm split` again")
