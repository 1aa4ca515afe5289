"""Reading of the versioned JSON files in a dataset's root."""

import json
from pathlib import Path
from typing import Any

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.format_version import check_format_version


def read_state_file(path: Path, latest_version: int, hint: str) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if there is no such file.

    Raises:
        UserError: The file is invalid, in which case `hint` says what to do, or is from a newer release.
    """
    try:
        state = json.loads(path.read_bytes())
        check_format_version(path, state["format_version"], latest_version)
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by uhdm: {hint}.") from error
    return state
