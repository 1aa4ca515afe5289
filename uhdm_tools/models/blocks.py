"""Layers that the architectures share."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

UNSHUFFLED_CHANNELS = 12  # of an RGB image after `pixel_unshuffle(image, 2)`


def make_module_list[M: nn.Module](modules: Iterable[M]) -> Sequence[M]:
    """Return an `nn.ModuleList` that type checkers see as a sequence of its element type."""
    return cast(Sequence[M], nn.ModuleList(modules))


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, dilation: int = 1, bias: bool = True
) -> nn.Conv2d:
    """Return a zero-padded convolution whose output size is the input size divided by `stride`."""
    padding = dilation * (kernel_size // 2)
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=padding, dilation=dilation, bias=bias)


def resize(x: Tensor, factor: float) -> Tensor:
    """Resize (B, C, H, W) bilinearly by `factor`, without antialiasing, and keep its dtype."""
    if factor == 1:
        return x
    # CUDA's autocast interpolates in fp32, which would propagate to every later sum and concatenation.
    return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=False).to(x.dtype)


class DenseBlock(nn.Module):
    """Densely connected dilated 3 x 3 convolutions with ReLU, then a linear projection of all their outputs.

    Each layer's output is concatenated in front of its input, as in the official ESDNet weights.

    Args:
        growth: Output channels of each 3 x 3 layer.
        dilations: The dilation of each 3 x 3 layer.
        projection_size: Kernel size of the projection.
    """

    def __init__(
        self, in_channels: int, growth: int, dilations: Sequence[int], out_channels: int, projection_size: int = 1
    ) -> None:
        super().__init__()
        self.layers = make_module_list(
            make_conv(in_channels + index * growth, growth, 3, dilation=dilation)
            for index, dilation in enumerate(dilations)
        )
        self.projection = make_conv(in_channels + len(dilations) * growth, out_channels, projection_size)

    def forward(self, x: Tensor) -> Tensor:
        """(B, in_channels, H, W) -> (B, out_channels, H, W)"""
        for layer in self.layers:
            x = torch.cat([layer(x).relu_(), x], dim=1)
        return self.projection(x)
