"""DMCNN: five parallel branches at scales 1 to 1/16, whose RGB outputs are summed.

Sun, Yu and Wang, "Moiré Photo Restoration Using Multiresolution Convolutional Neural Networks", IEEE TIP 2018.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from uhdm_tools.models.architectures.esdnet.network import ScaleAwareModule
from uhdm_tools.models.blocks import make_conv, make_module_list
from uhdm_tools.models.network import Network
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.training_defaults import TrainingDefaults


@dataclass(frozen=True, kw_only=True)
class DMCNNConfig:
    width: int = 32  # of the full-scale branch; the other branches have twice as many channels
    depth: int = 5  # convolutions in each branch's body
    sam: bool = False  # a scale-aware module after each branch's body (UHDM paper, Table 10)


class Branch(nn.Module):
    """One scale. `entry` also feeds the next branch; `upsampling_widths` has one item per halving of the scale."""

    def __init__(
        self, entry_widths: tuple[int, int, int], upsampling_widths: tuple[int, ...], config: DMCNNConfig
    ) -> None:
        super().__init__()
        input_width, hidden_width, width = entry_widths
        stride = 2 if upsampling_widths else 1
        self.entry = nn.Sequential(
            make_conv(input_width, hidden_width, 3, stride=stride),
            nn.ReLU(inplace=True),
            make_conv(hidden_width, width, 3),
        )
        self.body = nn.Sequential()
        for _ in range(config.depth):
            self.body.extend([make_conv(width, width, 3), nn.ReLU(inplace=True)])
        self.sam = ScaleAwareModule(width, growth=config.width) if config.sam else nn.Identity()
        self.upsampling = nn.Sequential()
        for inputs, outputs in pairwise((width, *upsampling_widths)):
            self.upsampling.extend([nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1), nn.ReLU(inplace=True)])
        self.head = make_conv(config.width, 3, 3)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The previous branch's features -> this branch's features (B, C, H / s, W / s) and output (B, 3, H, W)."""
        features = self.entry(x)
        return features, self.head(self.upsampling(self.sam(self.body(features))))


@register_network({"dmcnn": DMCNNConfig(), "dmcnn-sam": DMCNNConfig(sam=True)})
class DMCNN(Network):
    """DMCNN (Sun et al., IEEE TIP 2018)."""

    size_multiple = 16
    activations_per_pixel = 170
    training_defaults = TrainingDefaults(loss="l1")  # as in Table 4 of the UHDM paper

    def __init__(self, config: DMCNNConfig) -> None:
        super().__init__()
        self.config = config
        if config.sam:
            self.size_multiple = 64  # SAM's pyramid halves the coarsest branch twice more.
            self.activations_per_pixel = 750
        narrow, wide = config.width, 2 * config.width
        self.branches = make_module_list(
            [
                Branch((3, narrow, narrow), (), config),
                Branch((narrow, narrow, wide), (narrow,), config),
                Branch((wide, wide, wide), (wide, narrow), config),
                Branch((wide, wide, wide), (wide, narrow, narrow), config),
                Branch((wide, wide, wide), (wide, narrow, narrow, narrow), config),
            ]
        )

    def forward(self, image: Tensor) -> Tensor:
        """RGB in [0, 1], (B, 3, H, W) -> (B, 3, H, W)"""
        features, prediction = image, torch.zeros_like(image)
        for branch in self.branches:
            features, output = branch(features)
            prediction = prediction + output
        return prediction
