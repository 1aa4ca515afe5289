"""ESDNet (Yu et al., ECCV 2022): an encoder-decoder with a scale-aware module (SAM) at each of three levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.models.architectures.esdnet import tiled
from uhdm_tools.models.blocks import UNSHUFFLED_CHANNELS, DenseBlock, make_conv, make_module_list, resize
from uhdm_tools.models.network import Network, Predictions
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.tiling import LazyFeatureMap, Tiler

REFINE_DILATIONS = (1, 2, 1)
SAM_DILATIONS = (1, 2, 3, 2, 1)
INITIAL_WEIGHT_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class ESDNetConfig:
    """The defaults are the paper's ESDNet.

    Attributes:
        encoder_width: Channels of the finest encoder level; they double at each level.
        encoder_growth: Output channels of each dense layer in the encoder.
        decoder_width: Channels of every decoder level.
        decoder_growth: Output channels of each dense layer in the decoder.
        sams: Number of SAMs per level.
        sam_growth: Output channels of each dense layer in a SAM, or 0 for the growth of its level.
        pyramid: A SAM also has branches at half and quarter resolution.
        shared_branches: The branches of a SAM share their weights.
        fusion: The branches are weighted by channel attention before they are summed.
        global_residual: Add the input to the output, and initialize to the identity. Not in the paper.
    """

    encoder_width: int = 48
    encoder_growth: int = 32
    decoder_width: int = 64
    decoder_growth: int = 32
    sams: int = 1
    sam_growth: int = 0
    pyramid: bool = True
    shared_branches: bool = False
    fusion: bool = True
    global_residual: bool = False


PAPER_CONFIG = ESDNetConfig()


class Fusion(nn.Module):
    """Cross-scale dynamic fusion: channel attention over the concatenated branches of a SAM."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.compress1 = make_conv(channels, channels // 4, 1)
        self.compress2 = make_conv(channels // 4, channels // 4, 1)
        self.excitation = make_conv(channels // 4, channels, 1)

    def forward(self, means: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each branch's global average (B, C, 1, 1) -> each branch's weights (B, C, 1, 1)"""
        hidden = self.compress2(self.compress1(torch.cat(list(means), dim=1)).relu()).relu()
        return self.excitation(hidden).sigmoid().chunk(len(means), dim=1)


class ScaleAwareModule(nn.Module):
    """The semantic-aligned scale-aware module (SAM): a residual sum of dense blocks over a feature pyramid."""

    def __init__(self, width: int, growth: int, config: ESDNetConfig = PAPER_CONFIG) -> None:
        super().__init__()
        self.scale_factors = (1, 2, 4) if config.pyramid else (1,)
        block_count = 1 if config.shared_branches else len(self.scale_factors)
        self.branches = make_module_list(DenseBlock(width, growth, SAM_DILATIONS, width) for _ in range(block_count))
        self.fusion = Fusion(width * len(self.scale_factors)) if config.fusion else None

    def get_branch(self, index: int) -> DenseBlock:
        """Return the dense block for `scale_factors[index]`."""
        return self.branches[index % len(self.branches)]

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        branches = [self.get_branch(index)(resize(x, 1 / factor)) for index, factor in enumerate(self.scale_factors)]
        if self.fusion is not None:
            # Bilinear upsampling preserves the mean and commutes with the weights, so pool and weight before it.
            weights = self.fusion([branch.mean((2, 3), keepdim=True) for branch in branches])
            branches = [branch * weight for branch, weight in zip(branches, weights, strict=True)]
        for branch, factor in zip(branches, self.scale_factors, strict=True):
            x = x + resize(branch, factor)
        return x


class Level(nn.Module):
    """One encoder or decoder level: `entry` with ReLU, a dilated residual dense block, and the SAMs."""

    def __init__(self, entry: nn.Conv2d, growth: int, config: ESDNetConfig) -> None:
        super().__init__()
        width = entry.out_channels
        self.entry = entry
        self.refine = DenseBlock(width, growth, REFINE_DILATIONS, width)
        self.sams = make_module_list(
            ScaleAwareModule(width, config.sam_growth or growth, config) for _ in range(config.sams)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x).relu_()
        x = x + self.refine(x)
        for sam in self.sams:
            x = sam(x)
        return x


@register_network(
    {
        "esdnet": PAPER_CONFIG,
        "esdnet-l": ESDNetConfig(sams=2),
        "esdnet-ws": ESDNetConfig(shared_branches=True),
        "esdnet-a": ESDNetConfig(pyramid=False, fusion=False),
        # The paper gives only the size of model A+, so this definition is ours.
        "esdnet-a-plus": ESDNetConfig(pyramid=False, fusion=False, sam_growth=72),
        "esdnet-b": ESDNetConfig(shared_branches=True, fusion=False),
        "esdnet-c": ESDNetConfig(shared_branches=True),
        "esdnet-d": ESDNetConfig(fusion=False),
        "esdnet-e": PAPER_CONFIG,
        "esdnet-tiny": ESDNetConfig(encoder_width=32, encoder_growth=16, decoder_width=32, decoder_growth=16, sams=0),
    }
)
class ESDNet(Network):
    """ESDNet (Yu et al., ECCV 2022)."""

    size_multiple = 32
    pad_color = (0.3827, 0.4141, 0.3912)  # as in the official code
    activations_per_pixel = 400
    is_static = True

    def __init__(self, config: ESDNetConfig) -> None:
        super().__init__()
        self.config = config
        width, decoder_width = config.encoder_width, config.decoder_width
        encoder_entries = [
            make_conv(UNSHUFFLED_CHANNELS, width, 5),
            make_conv(width, 2 * width, 3, stride=2),
            make_conv(2 * width, 4 * width, 3, stride=2),
        ]
        decoder_entries = [
            make_conv(width + decoder_width, decoder_width, 3),
            make_conv(2 * width + decoder_width, decoder_width, 3),
            make_conv(4 * width, decoder_width, 3),
        ]
        # All three lists run from the finest level to the coarsest.
        self.encoder = make_module_list(Level(entry, config.encoder_growth, config) for entry in encoder_entries)
        self.decoder = make_module_list(Level(entry, config.decoder_growth, config) for entry in decoder_entries)
        self.heads = make_module_list(make_conv(decoder_width, UNSHUFFLED_CHANNELS, 3) for _ in decoder_entries)
        if config.global_residual:
            for head in self.heads:
                for parameter in head.parameters():
                    nn.init.zeros_(parameter)
        else:
            for parameter in self.parameters():
                nn.init.normal_(parameter, 0.0, INITIAL_WEIGHT_STD)

    def forward(self, image: Tensor) -> Predictions:
        """(B, 3, H, W) -> (B, 3, H, W), (B, 3, H/2, W/2), (B, 3, H/4, W/4)"""
        fine = self.encoder[0](F.pixel_unshuffle(image, 2))
        middle = self.encoder[1](fine)
        coarse = self.decoder[2](self.encoder[2](middle))
        middle = self.decoder[1](torch.cat([middle, resize(coarse, 2)], dim=1))
        fine = self.decoder[0](torch.cat([fine, resize(middle, 2)], dim=1))
        full, half, quarter = (
            F.pixel_shuffle(head(x), 2) for head, x in zip(self.heads, (fine, middle, coarse), strict=True)
        )
        if self.config.global_residual:
            return full + image, half + resize(image, 1 / 2), quarter + resize(image, 1 / 4)
        return full, half, quarter

    def forward_tiled(self, image: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
        return tiled.predict_tiled(self, image, tiler)

    def estimate_tiled_bytes(self, pixel_count: int) -> int:
        return tiled.estimate_stored_bytes(self, pixel_count)
