"""Checks on files that `torch.save` wrote."""

import pickle
from pathlib import Path

import torch

from uhdm_tools.core.errors import UserError

_LEGACY_TORCH_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def reject_legacy_format(path: Path) -> None:
    """Raise `UserError` if `path` is in torch's pre-1.6 format, which `weights_only=True` does not support."""
    with path.open("rb") as file:
        header = file.read(len(_LEGACY_TORCH_HEADER))
    if header == _LEGACY_TORCH_HEADER:
        raise UserError(
            f"{path} is in the format of PyTorch before 1.6, which cannot be loaded without the risk of running code. "
            "If you trust the file, convert it in Python with "
            f"`torch.save(torch.load({str(path)!r}, map_location='cpu', weights_only=False), 'converted.pth')`."
        )
