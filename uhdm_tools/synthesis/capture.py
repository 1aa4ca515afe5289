"""Renders (photo, target) pairs from clean crops. Both get the camera's tones; only the photo is degraded."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.synthesis.jpeg import JpegCodec, transform_colors
from uhdm_tools.synthesis.moire import MoireRenderer
from uhdm_tools.synthesis.parameters import IspParameters, MoireParameters

MIN_LEVEL = 0.05  # keeps ratios and noise finite in black regions


class CaptureRenderer(nn.Module):
    """The panel, the optics and the image signal processor (ISP), without host synchronization."""

    def __init__(self) -> None:
        super().__init__()
        self.moire = MoireRenderer()
        self.jpeg = JpegCodec()

    def forward(self, source: Tensor, noise: Tensor, moire: MoireParameters, isp: IspParameters) -> Tensor:
        """Return uint8 (N, 2, S, S, 3) pairs of photo and target.

        Args:
            source: (N, 3, S, S) clean crops from 0 to 1.
            noise: (N, 4, S, S) white noise of unit variance.
            moire: Parameters of the pattern.
            isp: Parameters of the tones and of the other degradations.
        """
        target = _apply_exposure(source, isp)
        level = target.amax(1, keepdim=True).add_(MIN_LEVEL)
        pattern = self.moire(target, noise[:, 1:], moire)
        # The concave tone curve adds harmonics and intermodulation products. Their mean would change the exposure.
        second_order = (pattern / level).square_().clamp_(max=1)
        second_order -= second_order.mean((2, 3), keepdim=True)
        pattern.addcmul_(second_order, level * _per_sample(isp.curvature), value=-1)
        pattern *= 1 - _per_sample(isp.is_clean)

        detail_gain = torch.addcmul(_per_sample(isp.sharpening), _per_sample(isp.detail_noise), noise[:, 1:2])
        photo = torch.lerp(target, _blur(target), -detail_gain).add_(pattern)
        shot_noise = noise * level.sqrt()
        photo.addcmul_(shot_noise[:, :1], _per_sample(isp.luma_noise))
        photo += _blur(_alias_detail(target, isp).addcmul_(shot_noise[:, 1:], _per_sample(isp.chroma_noise)))

        photo, target = _apply_s_curve(photo, isp), _apply_s_curve(target, isp)
        compressed = self.jpeg(photo, isp.jpeg_quality.clamp(min=1))
        photo = torch.where(_per_sample(isp.jpeg_quality > 0), compressed.clamp_(0, 1), photo)
        target = torch.where(_per_sample(isp.is_clean > 0), photo, target)
        pairs = torch.stack([photo, target], 1).mul_(255).round_().permute(0, 1, 3, 4, 2)
        return pairs.to(torch.uint8, memory_format=torch.contiguous_format)


def _per_sample(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _apply_exposure(source: Tensor, isp: IspParameters) -> Tensor:
    ramp = torch.linspace(-1, 1, source.shape[-1], device=source.device)
    shading = 1 + _per_sample(isp.shading[:, 0]) * ramp + _per_sample(isp.shading[:, 1]) * ramp[:, None]
    emitted = source.clamp(min=1e-4).log_().mul_(_per_sample(isp.gamma)).exp_()
    black_level = isp.black_level[..., None, None]
    return torch.addcmul(
        black_level, transform_colors(isp.color_matrix, emitted).mul_(shading), 1 - black_level
    ).relu_()


def _apply_s_curve(image: Tensor, isp: IspParameters) -> Tensor:
    image = image.clamp(0, 1)
    return image.lerp_((3 - 2 * image).mul_(image).mul_(image), _per_sample(isp.s_curve))


def _blur(image: Tensor) -> Tensor:
    """A 3 x 3 binomial filter, as two 2 x 2 box filters."""
    image = F.pad(image, (1, 1, 1, 1), mode="reflect")
    for _ in range(2):
        image = image[..., 1:] + image[..., :-1]
        image = image[..., 1:, :] + image[..., :-1, :]
    return image.div_(16)


def _alias_detail(image: Tensor, isp: IspParameters) -> Tensor:
    """Demodulate the green channel at the three chroma carriers. Low-pass filtered, this is false color at edges."""
    signs = 1 - 2 * (torch.arange(image.shape[-1], device=image.device) % 2)
    carriers = torch.stack(torch.broadcast_tensors(signs, signs[:, None], signs * signs[:, None]))
    return transform_colors(isp.false_color, image[:, 1:2] * carriers)
