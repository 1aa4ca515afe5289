"""LPIPS 0.1 (Zhang et al., CVPR 2018) at full resolution.

Demoiréing papers report the AlexNet variant. The VGG variant has a different scale and is a separate metric.
"""

from importlib.resources import files
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.metrics.imagenet import IMAGENET_MEAN, IMAGENET_STD, load_backbone_weights
from uhdm_tools.metrics.psnr_ssim import ImageArray, require_min_size
from uhdm_tools.metrics.vgg import load_vgg16
from uhdm_tools.runtime.device import disable_tf32
from uhdm_tools.runtime.out_of_memory import translate_memory_errors

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
_ALEXNET_DIGEST = "7be5be79"  # prefix of the file's SHA-256
_ALEXNET_HINT = f"download {ALEXNET_URL} and give its path as --alexnet-weights"
_ALEXNET_STAGE_ENDS = [2, 5, 8, 10, 12]  # after each ReLU
_MIN_IMAGE_SIZE = 32
_STRIP_HEIGHT = 16  # rows compared at a time, which bounds the temporary memory
_NORM_EPSILON = 1e-10


class Lpips:
    """The LPIPS distance on one backbone.

    Args:
        backbone: "alex" or "vgg"; selects the learned channel weights.
        stage_ends: The exclusive indices into `features` at which activations are compared.
    """

    def __init__(self, backbone: str, features: nn.Sequential, stage_ends: list[int], device: torch.device) -> None:
        self.device = device
        self.stages = [features[start:end].to(device) for start, end in pairwise([0, *stage_ends])]
        with files("uhdm_tools.metrics").joinpath("lpips_heads.npz").open("rb") as file, np.load(file) as stored:
            self.heads = [torch.tensor(stored[f"{backbone}{index}"], device=device) for index in range(len(stage_ends))]

    @torch.inference_mode()
    def __call__(self, output: ImageArray, ground_truth: ImageArray) -> float:
        """Return the distance between two RGB (H, W, 3) images, uint8 or floating-point in [0, 1]."""
        require_min_size(ground_truth, _MIN_IMAGE_SIZE)
        memory_message = f"There is not enough {self.device.type} memory for LPIPS: use --metrics psnr,ssim."
        with translate_memory_errors(memory_message), disable_tf32():
            return self._compute_distance(self._normalize_image(output), self._normalize_image(ground_truth))

    def _compute_distance(self, x: Tensor, y: Tensor) -> float:
        total = 0.0
        for stage, head in zip(self.stages, self.heads, strict=True):
            x = stage(x)
            y = stage(y)
            strips = zip(x[0].split(_STRIP_HEIGHT, dim=1), y[0].split(_STRIP_HEIGHT, dim=1), strict=True)
            squared_differences = sum(
                (_normalize_channels(a) - _normalize_channels(b)).square_().sum((1, 2)) for a, b in strips
            )
            total += float((head * squared_differences).sum()) / (x.shape[2] * x.shape[3])
        return total

    def _normalize_image(self, image: ImageArray) -> Tensor:
        x = torch.tensor(image, device=self.device)
        x = x / 255 if x.dtype == torch.uint8 else x.float().clamp_(0, 1)
        return x.sub_(x.new_tensor(IMAGENET_MEAN)).div_(x.new_tensor(IMAGENET_STD))[None].permute(0, 3, 1, 2)


def _normalize_channels(features: Tensor) -> Tensor:
    """Scale each pixel of (C, H, W) `features` to unit length."""
    return features / (features.square().sum(0).sqrt_() + _NORM_EPSILON)


def build_alexnet_features() -> nn.Sequential:
    """Return AlexNet's convolutional layers, with torchvision's indices and untrained weights."""
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 11, stride=4, padding=2), nn.ReLU(True)),
        *(nn.MaxPool2d(3, 2), nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(True)),
        *(nn.MaxPool2d(3, 2), nn.Conv2d(192, 384, 3, padding=1), nn.ReLU(True)),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU(True)),
        *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(True)),
    )


def load_alexnet_lpips(weights: Path | None, device: torch.device, *, download: bool) -> Lpips:
    """Load the backbone from `weights`, or else from torch's cache, downloading it first if `download` allows."""
    features = build_alexnet_features()
    load_backbone_weights(features, weights or _locate_alexnet_weights(download), "AlexNet", _ALEXNET_HINT)
    return Lpips("alex", features, _ALEXNET_STAGE_ENDS, device)


def load_vgg_lpips(weights: Path | None, device: torch.device) -> Lpips:
    """Load the backbone as `load_vgg16` does."""
    vgg = load_vgg16(weights)
    return Lpips("vgg", vgg.features, vgg.block_ends, device)


def _locate_alexnet_weights(download: bool) -> Path:
    """Return the file's path in torch's hub cache, which torchvision and the `lpips` package also use."""
    path = Path(torch.hub.get_dir(), "checkpoints", ALEXNET_URL.rpartition("/")[2])
    if path.exists():
        return path
    if not download:
        raise UserError("AlexNet's weights are not cached: --metrics psnr,ssim,lpips downloads them (233 MB).")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(ALEXNET_URL, str(path), hash_prefix=_ALEXNET_DIGEST)
    except (OSError, RuntimeError) as error:
        raise UserError(f"AlexNet's weights could not be downloaded: {_ALEXNET_HINT}.") from error
    return path
