"""VGG16's convolutional blocks with ImageNet weights, for the perceptual losses and LPIPS."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import HfFileSystem, cached_assets_path, try_to_load_from_cache
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import write_bytes
from uhdm_tools.metrics.imagenet import load_backbone_weights

# torchvision's IMAGENET1K_V1 weights. With the revision pinned, a cached copy is used without a network request.
HUB_REPOSITORY = "timm/vgg16.tv_in1k"
HUB_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
HUB_FILE = "model.safetensors"
# The SHA-256 of the tensors of the first one to five blocks, in layer order. The hub cannot verify a partial download.
BLOCK_DIGESTS = (
    "2385fedb9560cc640917f04f5154bbe9dae577f9da64280fd149268a1bdda3a3",
    "2d88bcb2a74905b9d7588f0d07c6b4ea2f915b5a3ba73b12e5c0fe76dd5409bc",
    "d4b24e97e55d4f26fa38aaaa8a4d9c662d60a685e07a21e906fb988f46b1f5be",
    "270149c93a611a54614f98b1a3d190c0f988bedcb2ae6ad17c6db036f42d25f1",
    "40acdda7c6b05249f81637b2571671ce938507c5f986db17af374cf62a2f42a6",
)
BLOCK_WIDTHS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
_DOWNLOAD_HINT = (
    f"download model.safetensors from https://huggingface.co/{HUB_REPOSITORY} and give its path as --vgg-weights"
)


class Vgg16(nn.Module):
    """The first `blocks` of VGG16's five blocks (Simonyan and Zisserman, 2015), frozen, with torchvision's keys."""

    def __init__(self, blocks: int = 5) -> None:
        super().__init__()
        self.features = nn.Sequential()
        self.block_ends: list[int] = []  # exclusive indices into `features`
        channels = 3
        for widths in BLOCK_WIDTHS[:blocks]:
            if self.block_ends:
                self.features.append(nn.MaxPool2d(2))
            for width in widths:
                self.features.extend(nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)))
                channels = width
            self.block_ends.append(len(self.features))
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        """ImageNet-normalized (B, 3, H, W) -> each block's output: relu1_2, relu2_2, relu3_3, relu4_3, relu5_3."""
        outputs = []
        for layer_count, layer in enumerate(self.features, 1):
            x = layer(x)
            if layer_count in self.block_ends:
                outputs.append(x)
        return outputs


class VggFeatures(nn.Module):
    """Maps (B, 3, H, W), without normalizing it, to the activations `layers`, such as "relu3_2", in order."""

    def __init__(self, vgg: Vgg16, layers: Sequence[str]) -> None:
        super().__init__()
        names = [
            f"relu{block}_{index + 1}" for block, widths in enumerate(BLOCK_WIDTHS, 1) for index in range(len(widths))
        ]
        relu_indices = [index for index, layer in enumerate(vgg.features) if isinstance(layer, nn.ReLU)]
        self.output_indices = [relu_indices[names.index(name)] for name in layers]
        self.features = nn.Sequential(*list(vgg.features)[: max(self.output_indices) + 1])

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.output_indices:
                outputs.append(x)
        return outputs


def load_vgg_features(weights: Path | None, layers: Sequence[str]) -> VggFeatures:
    """Load as `load_vgg16` does. Up to relu3_3, VGG19 has the same layers and keys, so `weights` may be its file."""
    return VggFeatures(load_vgg16(weights, blocks=max(int(name.removeprefix("relu")[0]) for name in layers)), layers)


def load_vgg16(weights: Path | None = None, blocks: int = 5) -> Vgg16:
    """Load torchvision's VGG16 from a `.safetensors` or `.pth` file, or else from the Hugging Face hub."""
    network = Vgg16(blocks)
    weights = weights or find_cached_weights(blocks) or _download_weights(network.state_dict(), blocks)
    load_backbone_weights(network.features, weights, "VGG16", _DOWNLOAD_HINT)
    return network.eval()


def find_cached_weights(blocks: int) -> Path | None:
    """Return a downloaded file that has at least the first `blocks` blocks, if there is one."""
    if isinstance(full_path := try_to_load_from_cache(HUB_REPOSITORY, HUB_FILE, revision=HUB_REVISION), str):
        return Path(full_path)
    return next(filter(Path.exists, map(_get_cache_path, range(blocks, len(BLOCK_WIDTHS) + 1))), None)


def _get_cache_path(blocks: int) -> Path:
    return cached_assets_path("uhdm-tools", "vgg16", HUB_REVISION) / f"blocks-{blocks}.safetensors"


def _download_weights(keys: Iterable[str], blocks: int) -> Path:
    """Fetch only the byte ranges of the tensors `keys`: three blocks are 7 MB of the 553 MB file."""
    tensors, digest = {}, hashlib.sha256()
    try:
        with HfFileSystem().open(f"{HUB_REPOSITORY}/{HUB_FILE}", revision=HUB_REVISION, cache_type="none") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_size))
            for key in keys:
                start, end = header[key]["data_offsets"]
                file.seek(8 + header_size + start)
                digest.update(content := bytearray(file.read(end - start)))
                tensors[key] = torch.frombuffer(content, dtype=torch.float32).view(header[key]["shape"])
    except Exception as error:  # The hub's client propagates its HTTP library's errors, which share no base class.
        raise UserError(
            f"VGG16's weights could not be downloaded ({type(error).__name__}): {_DOWNLOAD_HINT}."
        ) from error
    if digest.hexdigest() != BLOCK_DIGESTS[blocks - 1]:
        raise UserError(f"The downloaded VGG16 weights are corrupt: run this again, or {_DOWNLOAD_HINT}.")
    write_bytes(_get_cache_path(blocks), safetensors.torch.save(tensors))
    return _get_cache_path(blocks)
