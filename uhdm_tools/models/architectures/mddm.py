"""MDDM: six branches at scales 1 to 1/32, with dynamic feature encoding by adaptive instance normalization.

Cheng, Fu and Yang, "Multi-scale Dynamic Feature Encoding Network for Image Demoiréing", ICCV Workshops 2019.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from uhdm_tools.models.architectures.attention import GridAttention, SqueezeExcitation
from uhdm_tools.models.architectures.esdnet.network import ScaleAwareModule
from uhdm_tools.models.blocks import make_conv, make_module_list
from uhdm_tools.models.network import Network
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.training_defaults import TrainingDefaults

# For the branches at scales 1/2 to 1/32, the encoder's stride in each stage.
ENCODER_STRIDES = ((1, 2, 2), (1, 2, 2), (1, 2, 2, 2, 2), (1, 2) * 4, (1, 2) * 4)
FIRST_ATTENTION_LEVEL = 4  # the branch at scale 1/16
VARIANCE_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class MDDMConfig:
    width: int = 64
    sam: bool = False  # a scale-aware module before each branch's upsampling (UHDM paper, Table 10)


def compute_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """(B, C, H, W) -> the spatial mean and unbiased standard deviation, float32 (B, C, 1, 1)."""
    x = x.float()
    mean = x.mean((2, 3), keepdim=True)
    # A 1 x 1 map gets zero variance, where the unbiased estimate is NaN. The count is a tensor to stay dynamic in ONNX.
    pixel_count = torch.ones_like(x[:1, :1]).sum()
    variance = (x - mean).square().sum((2, 3), keepdim=True) / (pixel_count - 1).clamp(min=1)
    return mean, (variance + VARIANCE_EPSILON).sqrt()


def transfer_statistics(x: Tensor, reference: Tensor) -> Tensor:
    """AdaIN (Huang and Belongie, ICCV 2017): give each channel of `x` the mean and deviation of `reference`."""
    mean, deviation = compute_statistics(x)
    reference_mean, reference_deviation = compute_statistics(reference)
    return torch.addcmul(reference_mean, x - mean, reference_deviation / deviation).to(x.dtype)


class AttentionResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            make_conv(width, width, 3, bias=False),
            nn.PReLU(),
            make_conv(width, width, 3, bias=False),
            SqueezeExcitation(width, max(width // 16, 1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        return x + self.layers(x)


class Branch(nn.Module):
    """The branch at scale 1 / 2 ** `level`. Its downsampler also feeds the next branch."""

    def __init__(self, level: int, encoder_strides: Sequence[int], config: MDDMConfig) -> None:
        super().__init__()
        width = config.width
        self.downsampler = nn.Sequential(
            make_conv(3 if level == 1 else width, width // 2, 3, bias=False),
            nn.PReLU(),
            make_conv(width // 2, width // 2, 3, stride=2, bias=False),
            make_conv(width // 2, width, 3, bias=False),
        )
        self.entry = nn.Sequential(make_conv(width, width, 3, bias=False), nn.PReLU())
        self.stages = make_module_list(
            nn.Sequential(AttentionResidual(width), AttentionResidual(width)) for _ in encoder_strides
        )
        self.encoders = make_module_list(
            make_conv(width, width, 3, stride=stride, bias=False) for stride in encoder_strides
        )
        self.attention = (
            GridAttention(width, max(width // 8, 1), grid_size=2) if level >= FIRST_ATTENTION_LEVEL else nn.Identity()
        )
        self.upsampling = nn.Sequential()
        for _ in range(level):
            self.upsampling.extend([make_conv(width, 4 * width, 3), nn.PixelShuffle(2), nn.PReLU()])
        self.head = make_conv(width, 3, 3, bias=False)
        self.apply(initialize_convolution)
        # Created last, to keep PyTorch's default initialization.
        self.sam = ScaleAwareModule(width, growth=width // 2) if config.sam else nn.Identity()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The previous branch's features -> this branch's features (B, C, H / s, W / s) and output (B, 3, H, W)."""
        features = self.downsampler(x)
        x = encoded = skip = self.entry(features)
        for stage, encoder in zip(self.stages, self.encoders, strict=True):
            encoded = encoder(encoded)
            x = transfer_statistics(stage(x), encoded)
        return features, self.head(self.upsampling(self.sam(skip + self.attention(x))))


def initialize_convolution(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, mode="fan_out")
        if module.bias is not None:
            nn.init.zeros_(module.bias)


@register_network({"mddm": MDDMConfig(), "mddm-sam": MDDMConfig(sam=True)})
class MDDM(Network):
    """MDDM (Cheng et al., ICCV Workshops 2019)."""

    size_multiple = 128  # At scale 1/32, attention splits the map into quadrants and pools each by 2.
    activations_per_pixel = 300
    training_defaults = TrainingDefaults(loss="l1")  # as in Table 4 of the UHDM paper

    def __init__(self, config: MDDMConfig) -> None:
        super().__init__()
        self.config = config
        self.full_scale = nn.Sequential(make_conv(3, 3, 3, bias=False), nn.PReLU(), make_conv(3, 3, 3, bias=False))
        self.full_scale.apply(initialize_convolution)
        self.branches = make_module_list(
            Branch(level, strides, config) for level, strides in enumerate(ENCODER_STRIDES, 1)
        )
        self.branch_weights = nn.Parameter(torch.ones(1 + len(self.branches)))

    def forward(self, image: Tensor) -> Tensor:
        """RGB in [0, 1], (B, 3, H, W) -> (B, 3, H, W)"""
        # Weights of shape (1, 1, 1) promote the sum to their dtype under autocast; scalars would not.
        weights = self.branch_weights.view(-1, 1, 1, 1)
        features, prediction = image, weights[0] * self.full_scale(image)
        for level, branch in enumerate(self.branches, 1):
            features, output = branch(features)
            prediction = prediction + weights[level] * output
        return prediction
