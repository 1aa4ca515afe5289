"""FHDe²Net: global (GDN) and local (LRN) moiré removal, then detail recovery (FDN) and fusion (FRN).

He, Wang, Shi and Duan, "FHDe²Net: Full High Definition Demoireing Network", ECCV 2020. Internally, images are in
[-1, 1].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from uhdm_tools.core.errors import UserError
from uhdm_tools.models.architectures.attention import (
    DenseAttention,
    SqueezeExcitation,
    compute_attention,
    make_zero_projection,
)
from uhdm_tools.models.architectures.bottleneck_unet import BottleneckUNet, BottleneckUnit
from uhdm_tools.models.architectures.feature_loss import FeatureExtractor, compute_feature_l1
from uhdm_tools.models.architectures.mbcnn.network import make_inverse_dct_matrix
from uhdm_tools.models.blocks import make_conv, make_module_list
from uhdm_tools.models.network import FrameContext, Network, VggLoader
from uhdm_tools.models.registry import register_network
from uhdm_tools.models.tiling import TileBounds
from uhdm_tools.models.training_defaults import TrainingDefaults

LOCAL_STAGE_FRAME_SIZE = 1024  # the "local" stage crops from frames enlarged to this many pixels square

# The released code's losses.
VGG_LAYERS = ("relu1_2", "relu2_2", "relu3_2")
LUMA_LAYER_WEIGHTS = (1.0, 1.0)
COBI_BANDWIDTH = 0.5
COBI_EPSILON = 1e-5
COBI_CHUNK_ROWS = 512

RGB_TO_YUV = ((0.299, 0.587, 0.114), (-0.169, -0.331, 0.5), (0.5, -0.419, -0.081))
YUV_TO_RGB = ((1.0, 0.0, 1.403), (1.0, -0.344, -0.714), (1.0, 1.773, 0.0))
DCT_SIZE = 8
DCT_STRIDE = 4
DCT_PADDING = 2
FDN_DILATIONS = (2, 4, 8, 16)
NEGATIVE_SLOPE = 0.2


@dataclass(frozen=True, kw_only=True)
class FHDe2NetConfig:
    width: int = 64
    global_size: int = 384  # GDN reads the full frame at this many pixels square

    def __post_init__(self) -> None:
        if self.global_size % 8 or self.global_size < 16:
            raise UserError(f"global_size is {self.global_size}, but must be a multiple of 8 and at least 16.")


class FHDe2NetOutput(NamedTuple):
    prediction: Tensor  # (B, 3, H, W), RGB in [0, 1]
    luma: Tensor | None = None  # (B, 1, H, W), in [-1, 1]: FDN's output, in the "detail" stage


def resize_image(image: Tensor, height: int, width: int) -> Tensor:
    """Bilinear, not antialiased: (B, C, H, W) -> (B, C, height, width)."""
    return F.interpolate(image, size=(height, width), mode="bilinear", align_corners=False)


def sample_box(thumbnail: Tensor, box: Tensor, height: int, width: int) -> Tensor:
    """Equals enlarging `thumbnail` bilinearly and cropping `box`, without computing the rest of the frame."""
    left, top, right, bottom = (2 * box.float() - 1)[:, :, None, None].unbind(1)
    x = left + (right - left) * (torch.arange(width, device=box.device) + 0.5) / width
    y = top + (bottom - top) * (torch.arange(height, device=box.device)[:, None] + 0.5) / height
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)
    return F.grid_sample(thumbnail.float(), grid, padding_mode="border", align_corners=False).to(thumbnail.dtype)


def resize_box(box: Tensor, size: float) -> Tensor:
    """Return square boxes of edge `size`. A uniformly random position in the frame stays uniformly random."""
    start, end = box.chunk(2, dim=1)
    start = start / (1 - (end - start)).clamp(min=1e-6) * (1 - size)
    return torch.cat([start, start + size], dim=1)


def convert_color(image: Tensor, matrix: tuple[tuple[float, float, float], ...]) -> Tensor:
    """(B, 3, H, W) -> (B, len(matrix), H, W). Elementwise, so that autocast does not reduce its precision."""
    first, second, third = image.split(1, dim=1)
    return torch.cat([row[0] * first + row[1] * second + row[2] * third for row in matrix], dim=1)


class Gate(nn.Module):
    """The first and only step of the released code's recurrent cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = make_conv(width, width, 1)
        self.candidate = make_conv(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        return F.leaky_relu(self.gate(x).sigmoid() * self.candidate(x).tanh(), NEGATIVE_SLOPE)


class GatedNonLocalBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner, hidden = width // 2, width // 4
        self.query = nn.Sequential(make_conv(width, inner, 1), SqueezeExcitation(inner, hidden), Gate(inner))
        self.value = nn.Sequential(
            make_conv(width, inner, 1), nn.MaxPool2d(2), SqueezeExcitation(inner, hidden), Gate(inner)
        )
        self.key = nn.Sequential(make_conv(width, inner, 1), nn.MaxPool2d(2))
        self.bypass = make_conv(width, inner, 1)
        self.shared_excitation = SqueezeExcitation(inner, hidden)
        self.projection = make_zero_projection(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        attended = compute_attention(self.query(x), self.shared_excitation(self.key(x)), self.value(x))
        return x + self.projection(attended + self.shared_excitation(self.bypass(x)))


class ResidualUNet(nn.Module):
    """The layout of GDN and LRN: `projection` precedes the residual sum, and `head` maps that sum to RGB."""

    def __init__(self, width: int, unet: BottleneckUNet, projection: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.entry = make_conv(3, width, 3)
        self.stem = make_conv(width, width, 3)
        self.unet, self.projection, self.head = unet, projection, head

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, 3, H, W)"""
        features = self.entry(image)
        return self.head(features + self.projection(self.unet(self.stem(features))[-1])).to(image.dtype).tanh()


def make_gdn(width: int) -> ResidualUNet:
    """The global demoiréing network, with attention at its coarsest scale."""
    unet = BottleneckUNet(width, {2: DenseAttention(GatedNonLocalBlock(width), width)})
    projection = nn.Sequential(make_conv(width, width, 1), nn.LeakyReLU(NEGATIVE_SLOPE))
    return ResidualUNet(width, unet, projection, head=make_conv(width, 3, 3))


def make_lrn(width: int) -> ResidualUNet:
    """The local refinement network."""
    head = nn.Sequential(make_conv(width, width, 3), nn.ReLU(), make_conv(width, 3, 3))
    return ResidualUNet(width, BottleneckUNet(width), nn.Identity(), head)


def make_layer(input_width: int, output_width: int, kernel_size: int = 3, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(make_conv(input_width, output_width, kernel_size, dilation=dilation), nn.PReLU(init=0.1))


class FDN(nn.Module):
    """The frequency disentangling network, which corrects the DCT coefficients of overlapping luma patches."""

    dct_kernels: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        frequencies = DCT_SIZE**2
        kernels = make_inverse_dct_matrix(DCT_SIZE).T.reshape(frequencies, 1, DCT_SIZE, DCT_SIZE)
        self.register_buffer("dct_kernels", kernels.contiguous(), persistent=False)
        self.stem = nn.Sequential(
            make_layer(2 * frequencies, width, 1),
            SqueezeExcitation(width, width // 2),
            *(make_layer(width, width) for _ in range(3)),
        )
        self.paths = make_module_list(
            nn.Sequential(make_layer(width, width, dilation=dilation), *(make_layer(width, width) for _ in range(3)))
            for dilation in FDN_DILATIONS
        )
        self.head = nn.Sequential(
            make_layer(len(FDN_DILATIONS) * width, width, 1),
            make_layer(width, width),
            make_layer(width, width // 2),
            make_conv(width // 2, frequencies, 3),
        )

    def forward(self, luma: Tensor, guide: Tensor) -> Tensor:
        """The luma of the moiré image and of LRN's output -> the restored luma; all are (B, 1, H, W)."""
        spectra = [F.conv2d(x, self.dct_kernels, stride=DCT_STRIDE, padding=DCT_PADDING) for x in (luma, guide)]
        x = self.stem(torch.cat(spectra, dim=1))
        correction = self.head(torch.cat([path(x) for path in self.paths], dim=1))
        overlap_sum = F.conv_transpose2d(correction, self.dct_kernels, stride=DCT_STRIDE, padding=DCT_PADDING)
        patch_count = F.conv_transpose2d(
            torch.ones_like(correction[:, :1]),
            torch.ones_like(self.dct_kernels[:1]),
            stride=DCT_STRIDE,
            padding=DCT_PADDING,
        )
        # The transform is linear and invertible, so the residual connection can bypass it.
        return luma + overlap_sum / patch_count


class FRN(nn.Module):
    """The fusion refinement network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(make_conv(3, width, 3), nn.ReLU())
        self.body = nn.Sequential(*(BottleneckUnit(width, width) for _ in range(3)), nn.LeakyReLU(NEGATIVE_SLOPE))
        self.head = make_conv(width, 3, 3)

    def forward(self, image: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, 3, H, W)"""
        features = self.entry(image)
        return self.head(features + self.body(features)).to(image.dtype).tanh()


@register_network({"fhde2net": FHDe2NetConfig()})
class FHDe2Net(Network):
    """FHDe²Net (He et al., ECCV 2020)."""

    size_multiple = 8
    activations_per_pixel = 1100
    training_defaults = TrainingDefaults(loss="native", crop_size=384)
    stages = ("global", "local", "detail")  # They train GDN, then LRN, then FDN and FRN.
    stage = "detail"

    def __init__(self, config: FHDe2NetConfig) -> None:
        super().__init__()
        self.config = config
        self.context_size = config.global_size
        self.gdn = make_gdn(config.width)
        self.lrn = make_lrn(config.width)
        self.fdn = FDN(config.width)
        self.frn = FRN(config.width)

    def forward(self, image: Tensor) -> FHDe2NetOutput:
        """The full frame, RGB in [0, 1], (B, 3, H, W). Before the last stage, the untrained parts are skipped."""
        return self._refine_image(image, resize_image(self._restore_thumbnail(image), *image.shape[2:]))

    def forward_training(self, moire: Tensor, target: Tensor, context: FrameContext | None) -> tuple[Any, Tensor]:
        """The first two stages learn from the reduced frames, and only the last from the crops."""
        if context is None:
            return self(moire), target
        coarse = self._restore_thumbnail(context.moire)
        if self.stage == "global":
            return self._refine_image(moire, coarse), context.target
        height, width = moire.shape[2:]
        box = context.box
        if self.stage == "local":
            box = resize_box(box, min(1.0, height / LOCAL_STAGE_FRAME_SIZE))
            target = sample_box(context.target, box, height, width)
        return self._refine_image(moire, sample_box(coarse, box, height, width)), target

    def make_tile_predictor(self, images: Tensor) -> Callable[[TileBounds], Tensor]:
        """GDN runs once, on the full frame."""
        frame = TileBounds(0, 0, *images.shape[2:])
        coarse = resize_image(self._restore_thumbnail(images), frame.height, frame.width)
        return lambda tile: self._refine_image(tile.crop(images, frame), tile.crop(coarse, frame)).prediction

    def build_loss(self, load_vgg: VggLoader) -> nn.Module:
        return FHDe2NetLoss(load_vgg(VGG_LAYERS))

    def _train_only_in(self, stage: str) -> torch.set_grad_enabled:
        """Return a context that freezes its layers in every other stage."""
        return torch.set_grad_enabled(torch.is_grad_enabled() and self.stage == stage)

    def _restore_thumbnail(self, frame: Tensor) -> Tensor:
        """Reduce RGB in [0, 1] to `global_size` and apply GDN. The result is in [-1, 1]."""
        with self._train_only_in("global"):
            return self.gdn(2 * resize_image(frame, self.config.global_size, self.config.global_size) - 1)

    def _refine_image(self, image: Tensor, coarse: Tensor) -> FHDe2NetOutput:
        """Apply all that follows GDN. `image` is in [0, 1], and `coarse` is GDN's output for the same pixels."""
        if self.stage == "global":
            return FHDe2NetOutput((coarse + 1) / 2)
        with self._train_only_in("local"):
            refined = self.lrn(coarse)
        if self.stage == "local":
            return FHDe2NetOutput((refined + 1) / 2)
        luma, chroma = convert_color(refined, RGB_TO_YUV).split([1, 2], dim=1)
        luma = self.fdn(convert_color(2 * image - 1, RGB_TO_YUV[:1]), luma)
        fused = self.frn(convert_color(torch.cat([luma, chroma], dim=1), YUV_TO_RGB))
        return FHDe2NetOutput((fused + 1) / 2, luma)


def compute_affinity(distances: Tensor) -> Tensor:
    """(M, N) distances from predicted to target positions -> affinities whose rows sum to 1."""
    relative = distances / (distances.amin(1, keepdim=True) + COBI_EPSILON)
    return ((1 - relative) / COBI_BANDWIDTH).softmax(1)


def compute_max_affinity(predicted: Tensor, expected: Tensor, positions: Tensor, rows: slice) -> Tensor:
    """Unit vectors (C, N) at `positions` (N, 2) -> each target's highest affinity with the predicted `rows`, (N,)."""
    feature_distances = (1 - predicted[:, rows].T @ expected).relu() / 2
    y, x = positions.unbind(1)
    spatial_distances = (y[rows, None] - y).square() + (x[rows, None] - x).square()
    return (compute_affinity(feature_distances) + compute_affinity(spatial_distances)).max(0).values / 2


def compute_cobi_loss(predicted: Tensor, expected: Tensor) -> Tensor:
    """The contextual bilateral loss (Zhang et al., CVPR 2019) of (B, C, H, W) features.

    The (HW, HW) matrices, 340 MB each for a 384 px crop, are computed in chunks and recomputed in the backward pass.
    """
    with torch.autocast(expected.device.type, enabled=False):
        axes = [torch.arange(length, device=expected.device) / (length + 1) for length in expected.shape[2:]]
        positions = torch.cartesian_prod(*axes)
        chunks = [slice(start, start + COBI_CHUNK_ROWS) for start in range(0, len(positions), COBI_CHUNK_ROWS)]
        mean = expected.float().mean((0, 2, 3), keepdim=True)
        predicted, expected = (F.normalize(x.float() - mean, dim=1).flatten(2) for x in (predicted, expected))
        losses = []
        for vectors in zip(predicted, expected, strict=True):
            maxima = [
                checkpoint(compute_max_affinity, *vectors, positions, rows, use_reentrant=False) for rows in chunks
            ]
            losses.append(-torch.stack(maxima).max(0).values.mean().log())
        return torch.stack(losses).mean()


class FHDe2NetLoss(nn.Module):
    """CoBi at relu3_2; the "detail" stage adds L1 of the luma's VGG features. `vgg` gives `VGG_LAYERS`."""

    def __init__(self, vgg: FeatureExtractor) -> None:
        super().__init__()
        self.vgg = vgg

    def forward(self, output: FHDe2NetOutput, target: Tensor) -> Tensor:
        """`target` is RGB in [0, 1], (B, 3, H, W)."""
        target = 2 * target - 1
        loss = compute_cobi_loss(self.vgg(2 * output.prediction - 1)[-1], self.vgg(target)[-1])
        if output.luma is None:
            return loss
        predicted, expected = (luma.expand_as(target) for luma in (output.luma, convert_color(target, RGB_TO_YUV[:1])))
        return loss + compute_feature_l1(self.vgg, predicted, expected, LUMA_LAYER_WEIGHTS)
