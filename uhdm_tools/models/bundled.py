"""The weights that are installed with the package. This module must not import torch."""

from pathlib import Path

DEFAULT_CHECKPOINT_NAME = "default"
DEFAULT_CHECKPOINT_PATH = Path(__file__).with_name("weights") / "default.pt"


def resolve_checkpoint_path(path: Path) -> Path:
    """Return the bundled checkpoint's path for the name `default`, and any other `path` unchanged."""
    return DEFAULT_CHECKPOINT_PATH if path == Path(DEFAULT_CHECKPOINT_NAME) else path
