"""Resuming a run with the settings that it saved."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.runtime.user_code import is_import_reference
from uhdm_tools.training.run_directory import RunDirectory
from uhdm_tools.training.settings import TrainSettings

# The options of a group express one quantity, so giving one of them discards the saved values of all.
_OPTION_GROUPS = ({"steps", "epochs"}, {"batch", "accumulate"})
_CODE_OPTIONS = ("model", "loss")


def apply_saved_settings(settings: TrainSettings, run_directory: RunDirectory) -> TrainSettings:
    """Return `settings` with each option that was not given taken from the run's settings.json.

    Raises:
        UserError: The run uses the user's code and `settings` does not name it. A run directory may come from someone
            else, so like a checkpoint it never causes an import.
    """
    content = run_directory.read_settings()
    if content is None:
        return settings
    given_names = settings.given_names.union(*(group for group in _OPTION_GROUPS if group & settings.given_names))
    inherited_names = {field.name for field in fields(settings)} - given_names - {"out"}
    saved = {name: value for name, value in content["given"].items() if name in inherited_names}
    if references := [name for name in _CODE_OPTIONS if is_import_reference(saved.get(name) or "")]:
        options = " ".join(f"--{name} {quote_shell_argument(saved[name])}" for name in references)
        raise UserError(
            f"The run in {run_directory.root} uses your own code, which is imported only when it is named: add "
            f"{options} to resume it."
        )
    original_directory = Path(content["resolved"].get("working_directory", ""))
    for name in saved.keys() & {"dataset", "synthetic", "vgg_weights"}:
        saved[name] = _locate_paths(saved[name], original_directory)
    try:
        return TrainSettings(**saved | {name: getattr(settings, name) for name in given_names})
    except UserError as error:
        raise UserError(
            f"These options conflict with the saved settings of the run in {run_directory.root}, so use another --out "
            f"to start a new run. {error}"
        ) from error


def _locate_paths(value: Any, original_directory: Path) -> Any:
    """Resolve saved relative paths that do not exist here against the directory in which they were given."""
    if isinstance(value, list):
        return [_locate_paths(item, original_directory) for item in value]
    is_elsewhere = value is not None and not Path(value).exists() and (original_directory / value).exists()
    return original_directory / value if is_elsewhere else value
