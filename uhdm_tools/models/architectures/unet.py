"""A residual U-Net (Ronneberger et al., MICCAI 2015), sized for quality per CPU second. It is not in the papers.

It has no normalization and no global pooling, so its output depends on a neighborhood only, and not on the image size.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.models.blocks import UNSHUFFLED_CHANNELS, make_conv, make_module_list
from uhdm_tools.models.network import Network
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.tiling import LazyFeatureMap, TileBounds, Tiler
from uhdm_tools.models.training_defaults import TrainingDefaults

RELATIVE_WIDTHS = (1, 1.5, 2, 3, 4)  # at 1/2, 1/4, 1/8, 1/16 and 1/32 of the resolution
# These give the input and the predicted corrections roughly unit variance.
INPUT_GAIN = 4.0
OUTPUT_GAIN = 0.1


@dataclass(frozen=True, kw_only=True)
class UNetConfig:
    """`width` is the number of channels at the finest level."""

    width: int = 32


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions with a ReLU between them, initialized to the identity.

    Adam changes a wider layer's output faster, so the residual is divided by `relative_width`. Otherwise the coarse
    levels diverge at learning rates that suit the fine ones.
    """

    def __init__(self, width: int, relative_width: float) -> None:
        super().__init__()
        self.residual_scale = 1 / relative_width
        self.first = make_conv(width, width, 3)
        self.second = make_conv(width, width, 3)
        nn.init.kaiming_normal_(self.first.weight)
        for parameter in self.second.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self._add_residual(x, self.second(self.first(x).relu_()))

    def forward_tiled(self, x: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
        """Overwrite the stored map `x` with the block's output."""
        residual = x.convolve(self.first).apply_pointwise(Tensor.relu_).convolve(self.second)
        return tiler.store(x.apply_pointwise(self._add_residual, residual), out=x)

    def _add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        return x.add(residual, alpha=self.residual_scale)


@register_network({"unet": UNetConfig()})
class UNet(Network):
    """A residual U-Net.

    It predicts a gain and an offset for each input value, and is initialized to the identity.
    """

    activations_per_pixel = 80
    training_defaults = TrainingDefaults(
        loss="sobel", schedule="one-cycle", crop_size=128, batch_size=8, learning_rate=5e-4
    )

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        widths = [round(config.width * factor) for factor in RELATIVE_WIDTHS]
        self.stem = make_conv(UNSHUFFLED_CHANNELS, widths[0], 3)
        # All four lists run from the finest level to the coarsest.
        self.encoder = make_module_list(map(ResidualBlock, widths, RELATIVE_WIDTHS))
        self.decoder = make_module_list(map(ResidualBlock, widths, RELATIVE_WIDTHS))
        self.downsamplers = make_module_list(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in pairwise(widths))
        self.upsamplers = make_module_list(nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in pairwise(widths))
        self.head = make_conv(widths[0], 2 * UNSHUFFLED_CHANNELS, 3)
        for layer in (self.stem, *self.downsamplers):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        """(B, 3, H, W) -> one scale of the same shape."""
        x = self.encoder[0](self.stem(F.pixel_unshuffle(_normalize(image), 2)))
        skips = []
        for level, downsample in enumerate(self.downsamplers, 1):
            skips.append(x)
            x = self.encoder[level](downsample(x))
        x = self.decoder[-1](x)
        for level, upsample in reversed(list(enumerate(self.upsamplers))):
            x = self.decoder[level](upsample(x) + skips.pop())
        return (_apply_correction(image, F.pixel_shuffle(self.head(x), 2)),)

    def forward_tiled(self, image: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
        dtype = self.get_dtype()
        x = image.apply_pointwise(lambda tile: _normalize(tile).to(dtype)).pixel_unshuffle().convolve(self.stem)
        x = self.encoder[0].forward_tiled(tiler.store(x), tiler)
        skips = []
        for level, downsample in enumerate(self.downsamplers, 1):
            skips.append(x)
            x = self.encoder[level].forward_tiled(tiler.store(_resample(x, downsample, 1 / 2)), tiler)
        x = self.decoder[-1].forward_tiled(x, tiler)
        for level, upsample in reversed(list(enumerate(self.upsamplers))):
            skip = skips.pop()
            x = tiler.store(_resample(x, upsample, 2).apply_pointwise(torch.add, skip), out=skip)
            x = self.decoder[level].forward_tiled(x, tiler)
        return image.apply_pointwise(_apply_correction, x.convolve(self.head).pixel_shuffle())

    def estimate_tiled_bytes(self, pixel_count: int) -> int:
        """One map is stored at each level."""
        channels = sum(self.config.width * factor / 4**level for level, factor in enumerate(RELATIVE_WIDTHS, 1))
        return int(pixel_count * channels * self.get_dtype().itemsize)


def _normalize(image: Tensor) -> Tensor:
    return (image - 0.5) * INPUT_GAIN


def _apply_correction(image: Tensor, correction: Tensor) -> Tensor:
    """Moiré is multiplicative, so a gain removes it from detailed content more easily than an offset does."""
    offset, gain = correction.to(image.dtype).chunk(2, dim=1)
    return image.add(offset.addcmul(gain, image), alpha=OUTPUT_GAIN)


def _resample(x: LazyFeatureMap, layer: nn.Module, factor: float) -> LazyFeatureMap:
    """Apply `layer`, which changes the size by `factor` and needs no halo, since its kernel size is its stride."""

    def read(region: TileBounds) -> Tensor:
        source = region.scale(1 / factor)
        return region.crop(layer(x.read(source).contiguous(memory_format=torch.channels_last)), source.scale(factor))

    return LazyFeatureMap(x.bounds.scale(factor), read)
