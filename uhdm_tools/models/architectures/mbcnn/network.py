"""MBCNN (Zheng et al., CVPR 2020): three branches of learnable bandpass filters and tone mapping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.models.architectures.esdnet.network import ScaleAwareModule
from uhdm_tools.models.architectures.mbcnn import tiled
from uhdm_tools.models.blocks import UNSHUFFLED_CHANNELS, DenseBlock, make_conv
from uhdm_tools.models.network import Network, Predictions
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.tiling import LazyFeatureMap, Tiler
from uhdm_tools.models.training_defaults import TrainingDefaults

DILATIONS = (1, 2, 3, 2, 1)
COARSEST_DILATIONS = (1, 2, 2, 2, 1)
INITIAL_RESIDUAL_SCALE = 0.1


@dataclass(frozen=True, kw_only=True)
class MBCNNConfig:
    """The defaults are the paper's MBCNN.

    Attributes:
        width: Channels of each branch.
        growth: Output channels of each dense layer.
        dct_size: Block size of the implicit DCT, which has `dct_size`² frequencies.
        dct: False is the paper's nDDT ablation: a learned 1 x 1 convolution replaces the passband and inverse DCT.
        learn_passband: False is the paper's nLP ablation: every passband gain is fixed at 1.
        sam: Add a scale-aware module after each texture block (UHDM paper, Table 10).
    """

    width: int = 128
    growth: int = 64
    dct_size: int = 8
    dct: bool = True
    learn_passband: bool = True
    sam: bool = False


def make_inverse_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal 2-D inverse DCT, as (size² pixels, size² frequencies)."""
    index = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi * (index[:, None] + 0.5) * index / size) * math.sqrt(2 / size)
    basis[:, 0] /= math.sqrt(2)
    return torch.kron(basis, basis).float()


class TextureBlock(nn.Module):
    """The moiré texture removal block: estimates a DCT spectrum, filters it, and adds its inverse transform."""

    inverse_dct: Tensor

    def __init__(self, dilations: Sequence[int], config: MBCNNConfig) -> None:
        super().__init__()
        frequency_count = config.dct_size**2
        self.spectrum = DenseBlock(config.width, config.growth, dilations, frequency_count, projection_size=3)
        self.passband = nn.Parameter(torch.ones(frequency_count)) if config.dct and config.learn_passband else None
        self.register_buffer("inverse_dct", make_inverse_dct_matrix(config.dct_size), persistent=False)
        self.learned_transform = None if config.dct else make_conv(frequency_count, frequency_count, 1)
        self.project = make_conv(frequency_count, config.width, 1)
        self.scale = nn.Parameter(torch.tensor(INITIAL_RESIDUAL_SCALE))
        self.sam = ScaleAwareModule(config.width, config.growth // 2) if config.sam else None

    def fuse_linear_layers(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of one 1 x 1 convolution equal to passband, inverse DCT, `project` and `scale`."""
        weight, bias = self.project.weight.flatten(1), self.project.bias
        assert bias is not None
        if self.learned_transform is not None:
            assert self.learned_transform.bias is not None
            transform = self.learned_transform.weight.flatten(1)
            bias = bias + (weight * self.learned_transform.bias).sum(1)
        elif self.passband is not None:
            # `abs` keeps the gains non-negative and, unlike a clamp, still has a gradient after one crosses zero.
            transform = self.inverse_dct * self.passband.abs()
        else:
            transform = self.inverse_dct
        return (self.scale * (weight @ transform))[:, :, None, None], self.scale * bias

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        x = x + F.conv2d(self.spectrum(x), *self.fuse_linear_layers())
        return x if self.sam is None else self.sam(x)


class GlobalToneBlock(nn.Module):
    """The global tone mapping block: scales each channel by a gain computed from a global average."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.downsample = make_conv(width, 2 * width, 3, stride=2)
        self.gains = nn.Sequential(
            nn.Linear(2 * width, 8 * width),
            nn.ReLU(),
            nn.Linear(8 * width, 4 * width),
            nn.ReLU(),
            nn.Linear(4 * width, 2 * width),
        )
        self.expand = make_conv(width, 2 * width, 1)
        self.reduce = make_conv(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        gains = self.gains(self.downsample(x).relu_().mean((2, 3)))
        return self.reduce(self.expand(x).relu_() * gains[:, :, None, None]).relu_()


class Branch(nn.Module):
    """One scale. `encode` runs from fine to coarse, and `decode` from coarse to fine."""

    def __init__(self, entry: nn.Conv2d, config: MBCNNConfig, *, is_coarsest: bool = False) -> None:
        super().__init__()
        width = config.width
        dilations = COARSEST_DILATIONS if is_coarsest else DILATIONS
        self.entry = entry
        self.texture = TextureBlock(dilations, config)
        if not is_coarsest:
            self.merge = make_conv(3 + width, width, 1)
            self.merged_tone = GlobalToneBlock(width)
            self.merged_texture = TextureBlock(dilations, config)
        self.global_tone = GlobalToneBlock(width)
        self.local_tone = DenseBlock(width, config.growth, dilations, width)
        self.head = make_conv(width, UNSHUFFLED_CHANNELS, 3)

    def encode(self, x: Tensor) -> Tensor:
        """The unshuffled image or the finer branch's features -> (B, C, H, W)"""
        return self.texture(self.entry(x).relu_())

    def decode(self, x: Tensor, coarser_prediction: Tensor | None) -> Tensor:
        """(B, C, H, W) and the coarser branch's prediction (B, 3, H, W) -> (B, 3, 2H, 2W)"""
        if coarser_prediction is not None:
            x = self.merge(torch.cat([coarser_prediction, x], dim=1)).relu_()
            x = self.merged_texture(self.merged_tone(x))
        x = self.local_tone(self.global_tone(x)).relu_()
        return F.pixel_shuffle(self.head(x), 2)


@register_network(
    {
        "mbcnn": MBCNNConfig(),
        "mbcnn-light": MBCNNConfig(width=64, growth=32),
        "mbcnn-sam": MBCNNConfig(sam=True),
        "mbcnn-nlp": MBCNNConfig(learn_passband=False),
        "mbcnn-nddt": MBCNNConfig(dct=False),
        **{f"mbcnn-{size}": MBCNNConfig(dct_size=size) for size in (6, 8, 10, 12)},
    }
)
class MBCNN(Network):
    """MBCNN (Zheng et al., CVPR 2020)."""

    size_multiple = 8
    activations_per_pixel = 600
    is_static = True
    training_defaults = TrainingDefaults(
        loss="sobel", schedule="plateau", crop_size=128, batch_size=16, learning_rate=1e-4, second_stage=True
    )

    def __init__(self, config: MBCNNConfig) -> None:
        super().__init__()
        self.config = config
        if config.sam:
            self.size_multiple = 32  # SAM's pyramid halves the coarsest branch twice more.
            self.activations_per_pixel = 800
        self.fine = Branch(make_conv(UNSHUFFLED_CHANNELS, config.width, 3), config)
        self.middle = Branch(make_conv(config.width, config.width, 3, stride=2), config)
        self.coarse = Branch(make_conv(config.width, config.width, 3, stride=2), config, is_coarsest=True)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, image: Tensor) -> Predictions:
        """(B, 3, H, W) -> (B, 3, H, W), (B, 3, H/2, W/2), (B, 3, H/4, W/4)"""
        fine = self.fine.encode(F.pixel_unshuffle(image, 2))
        middle = self.middle.encode(fine)
        quarter = self.coarse.decode(self.coarse.encode(middle), None)
        half = self.middle.decode(middle, quarter)
        return self.fine.decode(fine, half), half, quarter

    def get_training_defaults(self, protocol: BenchmarkProtocol) -> TrainingDefaults:
        defaults = super().get_training_defaults(protocol)
        return replace(defaults, crop_size=256, batch_size=4, second_stage=False) if protocol == "tip2018" else defaults

    def forward_tiled(self, image: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
        return tiled.predict_tiled(self, image, tiler)

    def estimate_tiled_bytes(self, pixel_count: int) -> int:
        return tiled.estimate_stored_bytes(self, pixel_count)
