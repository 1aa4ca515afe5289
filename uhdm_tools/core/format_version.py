"""The version check of every stored format."""

from pathlib import Path

from uhdm_tools.core.errors import UserError


def check_format_version(path: Path, version: object, latest_version: int) -> None:
    """Raise `UserError` unless `version`, read from `path`, is an integer from 1 to `latest_version`."""
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} has the invalid format_version {version!r}: restore the file from a backup.")
    if version > latest_version:
        raise UserError(
            f"{path} has format_version {version}, from a newer release, and this one reads up to {latest_version}: "
            "upgrade uhdm-tools."
        )
