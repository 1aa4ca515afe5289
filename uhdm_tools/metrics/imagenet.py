"""Input normalization and weight loading for torchvision's ImageNet backbones."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.runtime.serialization import reject_legacy_format

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def load_backbone_weights(features: nn.Sequential, path: Path, backbone_name: str, hint: str) -> None:
    """Load `features` from the `features.*` keys of a `.safetensors` or `.pth` file. Other keys are ignored.

    Raises:
        UserError: The file is missing or lacks those weights. The message names `backbone_name` and ends with `hint`.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            tensors = load_file(path)
        else:
            reject_legacy_format(path)
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        features.load_state_dict({key: tensors[f"features.{key}"] for key in features.state_dict()})
    except (OSError, EOFError, LookupError, TypeError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        problem = f"does not hold {backbone_name} weights" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}: {hint}.") from error
