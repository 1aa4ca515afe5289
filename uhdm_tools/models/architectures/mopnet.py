"""MopNet: a multi-scale restoration network, guided by predicted edges and three moiré pattern attributes.

He, Wang, Shi and Duan, "Mop Moiré Patterns Using MopNet", ICCV 2019. Internally, images are in [-1, 1].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.models.architectures.attention import DenseAttention, GridAttention, NonLocalBlock, SqueezeExcitation
from uhdm_tools.models.architectures.bottleneck_unet import BottleneckUNet, upsample_nearest
from uhdm_tools.models.architectures.feature_loss import FeatureExtractor, compute_feature_l1, compute_l1
from uhdm_tools.models.blocks import make_conv, make_module_list
from uhdm_tools.models.network import Network, VggLoader
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.training_defaults import TrainingDefaults

# The released code's loss.
VGG_LAYERS = ("relu1_2", "relu2_2")
VGG_LAYER_WEIGHTS = (1.8, 1.8)
EDGE_WEIGHT = 0.1

SOBEL_KERNEL = ((1.0, 0.0, -1.0), (2.0, 0.0, -2.0), (1.0, 0.0, -1.0))
ATTRIBUTE_COUNT = 3  # curvature, color, thickness
CLASSIFIER_POOL_SIZE = 7
CLASSIFIER_POOLED_WIDTH = 24
NEGATIVE_SLOPE = 0.2


@dataclass(frozen=True, kw_only=True)
class MopNetConfig:
    width: int = 64
    classifier_size: int = 256  # the classifiers' inputs are resized to this many pixels square


class MopNetOutput(NamedTuple):
    prediction: Tensor  # (B, 3, H, W), RGB in [0, 1]
    edges: Tensor  # (B, 3, H, W), the predicted edge map of the clean image


class SobelEdges(nn.Module):
    """tanh(|horizontal Sobel| + |vertical Sobel|) of each color."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        kernel = torch.tensor(SOBEL_KERNEL)
        self.register_buffer("kernels", torch.stack([kernel, kernel.T] * 3).unsqueeze(1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, 3, H, W)"""
        responses = F.conv2d(image, self.kernels, padding=1, groups=3).abs()
        return (responses[:, 0::2] + responses[:, 1::2]).tanh()


def make_layer(input_width: int, output_width: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(make_conv(input_width, output_width, kernel_size), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))


class EdgePredictor(nn.Module):
    """A U-Net with non-local attention at every scale. All attention cells are H / 8 x W / 8."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = make_conv(6, width, 3)
        self.stem = nn.Sequential(make_conv(width, width, 3), GridAttention(width, width // 2, grid_size=8))
        attention = {
            0: GridAttention(width, width // 2, grid_size=4),
            1: GridAttention(width, width // 2, grid_size=2),
            2: DenseAttention(NonLocalBlock(width, width // 2), width),
            3: GridAttention(2 * width, width, grid_size=2),
            4: GridAttention(2 * width, width, grid_size=4),
        }
        self.unet = BottleneckUNet(width, attention, batch_norm=True)
        self.projection = make_layer(width, width, 1)
        self.head = make_conv(width, 3, 3)

    def forward(self, image: Tensor, edges: Tensor) -> Tensor:
        """The moiré image and its edge map -> the clean image's edge map; all are (B, 3, H, W)."""
        features = self.entry(torch.cat([image, edges], dim=1))
        return self.head(features + self.projection(self.unet(self.stem(features))[-1])).tanh()


class AttributeClassifier(nn.Module):
    """Binary labels. They have no ground truth, so they are trained through the restoration loss."""

    def __init__(self, label_count: int, config: MopNetConfig) -> None:
        super().__init__()
        width, self.input_size = config.width, config.classifier_size
        flattened_width = CLASSIFIER_POOLED_WIDTH * (self.input_size // CLASSIFIER_POOL_SIZE) ** 2
        self.stem = nn.Sequential(make_conv(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())
        self.heads = make_module_list(
            nn.Sequential(
                make_conv(width, CLASSIFIER_POOLED_WIDTH, 3),
                nn.ReLU(),
                nn.AvgPool2d(CLASSIFIER_POOL_SIZE),
                nn.Flatten(),
                nn.Linear(flattened_width, 8 * width),
                nn.ReLU(),
                nn.Linear(8 * width, 2),
            )
            for _ in range(label_count)
        )

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, label_count), each 0 or 1."""
        features = self.stem(F.interpolate(image, size=(self.input_size, self.input_size), mode="bilinear"))
        logits = torch.stack([head(features) for head in self.heads], dim=1)
        probabilities = logits.softmax(2)[:, :, 1]
        # Straight-through estimator (Bengio et al., 2013): the argmax's value with the softmax's gradient.
        return logits.argmax(2).to(probabilities.dtype) + (probabilities - probabilities.detach())


def make_fusion(input_width: int, hidden_width: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        SqueezeExcitation(input_width, hidden_width), make_layer(input_width, width, 1), make_layer(width, width, 3)
    )


class RestorationNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.image_entry = make_conv(3, width, 3)
        self.edge_entry = make_conv(3, width, 3)
        self.edge_fusion = nn.Sequential(SqueezeExcitation(2 * width, width), make_conv(2 * width, width, 3))
        self.unet = BottleneckUNet(width, batch_norm=True)
        self.projections = make_module_list(make_layer(inputs, width, 1) for inputs in self.unet.output_widths)
        self.scale_fusion = make_fusion(7 * width, 220 * width // 64, width)  # 220 hidden channels at width 64
        self.attribute_fusion = make_fusion(width + ATTRIBUTE_COUNT, width // 2, width)
        self.head = make_conv(width, 3, 3)

    def forward(self, image: Tensor, edges: Tensor, attributes: Tensor) -> Tensor:
        """`image` and `edges` (B, 3, H, W), `attributes` (B, 3) -> (B, 3, H, W)"""
        features = self.image_entry(image)
        x = self.edge_fusion(torch.cat([features, self.edge_entry(edges)], dim=1))
        scales = zip(self.projections, self.unet(x), self.unet.OUTPUT_STRIDES, strict=True)
        x = torch.cat([x, *(upsample_nearest(project(output), stride) for project, output, stride in scales)], dim=1)
        x = self.scale_fusion(x)
        planes = attributes.to(x.dtype)[:, None, None].expand(-1, *x.shape[2:], -1).contiguous().permute(0, 3, 1, 2)
        return self.head(features + self.attribute_fusion(torch.cat([x, planes], dim=1))).to(image.dtype).tanh()


@register_network({"mopnet": MopNetConfig()})
class MopNet(Network):
    """MopNet (He et al., ICCV 2019)."""

    size_multiple = 16
    activations_per_pixel = 1800
    tile_size = 512  # Attention cells grow with the input, at quadratic cost, so inputs stay near the training size.
    tile_overlap = 64
    training_defaults = TrainingDefaults(loss="native", crop_size=384)

    def __init__(self, config: MopNetConfig) -> None:
        super().__init__()
        self.config = config
        self.sobel = SobelEdges()
        self.edge_predictor = EdgePredictor(config.width)
        self.color_classifier = AttributeClassifier(1, config)
        self.geometry_classifier = AttributeClassifier(2, config)
        self.restoration = RestorationNetwork(config.width)

    def forward(self, image: Tensor) -> MopNetOutput:
        """RGB in [0, 1], (B, 3, H, W)"""
        image = 2 * image - 1
        moire_edges = self.sobel(image)
        edges = self.edge_predictor(image, moire_edges)
        curvature, thickness = self.geometry_classifier(moire_edges).chunk(2, dim=1)
        attributes = torch.cat([curvature, self.color_classifier(image), thickness], dim=1)
        return MopNetOutput((self.restoration(image, edges, attributes) + 1) / 2, edges)

    def build_loss(self, load_vgg: VggLoader) -> nn.Module:
        return MopNetLoss(load_vgg(VGG_LAYERS))


class MopNetLoss(nn.Module):
    """L1 of pixels and VGG features, for the image and for its edge map. `vgg` gives `VGG_LAYERS`."""

    def __init__(self, vgg: FeatureExtractor) -> None:
        super().__init__()
        self.vgg = vgg
        self.sobel = SobelEdges()

    def forward(self, output: MopNetOutput, target: Tensor) -> Tensor:
        """`target` is RGB in [0, 1], (B, 3, H, W)."""
        target = 2 * target - 1
        edge_loss = self._compute_distance(output.edges, self.sobel(target))
        return self._compute_distance(2 * output.prediction - 1, target) + EDGE_WEIGHT * edge_loss

    def _compute_distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        return compute_l1(prediction, target) + compute_feature_l1(self.vgg, prediction, target, VGG_LAYER_WEIGHTS)
