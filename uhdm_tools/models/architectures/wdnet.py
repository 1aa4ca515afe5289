"""WDNet: dense and dilated branches that predict a residual in the Haar wavelet domain.

Liu et al., "Wavelet-Based Dual-Branch Network for Image Demoiréing", ECCV 2020.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.core.errors import UserError
from uhdm_tools.models.architectures.feature_loss import FeatureExtractor, compute_feature_l1, compute_l1
from uhdm_tools.models.blocks import make_conv, make_module_list
from uhdm_tools.models.network import Network, VggLoader
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.training_defaults import TrainingDefaults

# The released code's loss. Pixel and VGG terms are on the 0-255 scale, wavelet terms on the 0-1 scale.
VGG_LAYERS = ("relu1_2", "relu2_2")
VGG_LAYER_WEIGHTS = (1 / 2.6, 1 / 4.8)
VGG_MEAN = (123.68, 116.779, 103.939)
PIXEL_WEIGHT = 2.0
APPROXIMATION_WEIGHT = 10.0
DETAIL_WEIGHT = 100.0
TEXTURE_WEIGHT = 5.0
TEXTURE_ENERGY_RATIO = 1.2

HAAR_VECTORS = {"a": (1, 1, 1, 1), "b": (1, 1, -1, -1), "c": (1, -1, 1, -1), "d": (1, -1, -1, 1)}
# Each band is named by its vertical and horizontal vector.
HAAR_BANDS = ("aa", "ab", "ba", "bb", "ac", "ad", "bc", "bd", "ca", "cb", "da", "db", "cc", "cd", "dc", "dd")
COEFFICIENT_COUNT = 3 * len(HAAR_BANDS)
DENSE_LAYER_COUNT = 4
RESIDUAL_SCALE = 0.2
NEGATIVE_SLOPE = 0.2


@dataclass(frozen=True, kw_only=True)
class WDNetConfig:
    width: int = 64
    growth: int = 32
    dilations: tuple[int, ...] = (1, 2, 5, 7, 12, 19, 31)  # one per block

    def __post_init__(self) -> None:
        if not all(isinstance(dilation, int) and dilation > 0 for dilation in self.dilations):
            raise UserError(f"dilations is {list(self.dilations)}, but must contain only positive integers.")


class HaarTransform(nn.Module):
    """The orthonormal two-level Haar packet transform. A coefficient's channel index is 3 x band + color."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        vectors = torch.tensor([[HAAR_VECTORS[name] for name in band] for band in HAAR_BANDS]) / 2
        kernels = torch.einsum("by,bx,oi->boiyx", vectors[:, 0], vectors[:, 1], torch.eye(3))
        self.register_buffer("kernels", kernels.flatten(0, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, 48, H / 4, W / 4)"""
        return F.conv2d(image, self.kernels, stride=4)

    def reconstruct_image(self, coefficients: Tensor) -> Tensor:
        """(B, 48, H / 4, W / 4) -> (B, 3, H, W)"""
        return F.conv_transpose2d(coefficients, self.kernels, stride=4)


def make_layer(input_width: int, output_width: int, kernel_size: int, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(
        make_conv(input_width, output_width, kernel_size, dilation=dilation), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)
    )


class DenseUnit(nn.Module):
    """Unlike `DenseBlock`, it concatenates oldest first, which the identity initialization depends on."""

    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.layers = make_module_list(
            make_layer(width + index * growth, growth, 3) for index in range(DENSE_LAYER_COUNT)
        )
        self.projection = make_conv(width + DENSE_LAYER_COUNT * growth, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        for layer in self.layers:
            x = torch.cat([x, layer(x)], dim=1)
        return RESIDUAL_SCALE * self.projection(x)


class DualBranchBlock(nn.Module):
    def __init__(self, dilation: int, config: WDNetConfig) -> None:
        super().__init__()
        self.first_dense = DenseUnit(config.width, config.growth)
        self.second_dense = DenseUnit(config.width, config.growth)
        self.dilated = make_layer(config.width, config.width, 3, dilation)
        self.refinement = make_layer(config.width, config.width, 3)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        dense = self.second_dense(x + self.first_dense(x))
        dilated = self.dilated(x)
        return dilated + RESIDUAL_SCALE * (dense + self.refinement(dilated))


@register_network({"wdnet": WDNetConfig()})
class WDNet(Network):
    """WDNet (Liu et al., ECCV 2020)."""

    size_multiple = 4
    activations_per_pixel = 80
    training_defaults = TrainingDefaults(loss="native")

    def __init__(self, config: WDNetConfig) -> None:
        super().__init__()
        self.config = config
        self.transform = HaarTransform()
        self.stem = nn.Sequential(
            make_layer(COEFFICIENT_COUNT, config.width, 1), make_layer(config.width, config.width, 3)
        )
        self.blocks = nn.Sequential(*(DualBranchBlock(dilation, config) for dilation in config.dilations))
        self.head = make_conv(config.width, COEFFICIENT_COUNT, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.dirac_(module.weight)

    def forward(self, image: Tensor) -> Tensor:
        """RGB in [0, 1], (B, 3, H, W) -> (B, 3, H, W)"""
        return image + self.transform.reconstruct_image(self.head(self.blocks(self.stem(self.transform(image)))))

    def build_loss(self, load_vgg: VggLoader) -> nn.Module:
        return WDNetLoss(load_vgg(VGG_LAYERS))


class WDNetLoss(nn.Module):
    """L1 of pixels, VGG features and wavelet bands, plus a hinge on lost detail energy. `vgg` gives `VGG_LAYERS`."""

    vgg_mean: Tensor

    def __init__(self, vgg: FeatureExtractor) -> None:
        super().__init__()
        self.vgg = vgg
        self.transform = HaarTransform()
        self.register_buffer("vgg_mean", torch.tensor(VGG_MEAN).view(3, 1, 1), persistent=False)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Both are RGB in [0, 1], (B, 3, H, W)."""
        prediction = prediction.float()
        # Detail coefficients are small differences of pixels, which bfloat16 inputs would round away.
        with torch.autocast(target.device.type, enabled=False):
            predicted, expected = (self.transform(image).unflatten(1, (-1, 3)) for image in (prediction, target))
        predicted_energy, expected_energy = (bands[:, 1:].square().sum(2) for bands in (predicted, expected))
        vgg_prediction, vgg_target = (255 * image - self.vgg_mean for image in (prediction, target))
        return (
            PIXEL_WEIGHT * 255 * compute_l1(prediction, target)
            + compute_feature_l1(self.vgg, vgg_prediction, vgg_target, VGG_LAYER_WEIGHTS)
            + APPROXIMATION_WEIGHT * compute_l1(predicted[:, 0], expected[:, 0])
            + DETAIL_WEIGHT * compute_l1(predicted[:, 1:], expected[:, 1:])
            + TEXTURE_WEIGHT * (TEXTURE_ENERGY_RATIO * expected_energy - predicted_energy).relu().mean()
        )
