"""The U-Net of 7x7 bottleneck units that MopNet and FHDe²Net share."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.models.blocks import make_conv, make_module_list


def upsample_nearest(x: Tensor, factor: int) -> Tensor:
    """(B, C, H, W) -> (B, C, factor H, factor W), in the dtype of `x` even under autocast."""
    return x if factor == 1 else F.interpolate(x, scale_factor=factor, mode="nearest").to(x.dtype)


class BottleneckUnit(nn.Module):
    """Pre-activated 1x1 and 7x7 convolutions, whose output is concatenated with the input and projected."""

    def __init__(self, input_width: int, width: int, *, batch_norm: bool = False) -> None:
        super().__init__()

        def make_layer(inputs: int, outputs: int, kernel_size: int) -> nn.Sequential:
            norm = nn.BatchNorm2d(inputs) if batch_norm else nn.Identity()
            return nn.Sequential(norm, nn.ReLU(), make_conv(inputs, outputs, kernel_size, bias=False))

        self.expansion = make_layer(input_width, 4 * width, 1)
        self.spatial = make_layer(4 * width, width, 7)
        self.projection = make_layer(input_width + width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """(B, input_width, H, W) -> (B, width, H, W)"""
        return self.projection(torch.cat([x, self.spatial(self.expansion(x))], dim=1))


class BottleneckUNet(nn.Module):
    """Three encoder and three decoder units.

    `attention` maps the index of a unit (0 to 5) to a module that transforms its output, skip connection included.
    """

    OUTPUT_STRIDES = (2, 4, 8, 4, 2, 1)

    def __init__(
        self, width: int, attention: Mapping[int, nn.Module] | None = None, *, batch_norm: bool = False
    ) -> None:
        super().__init__()
        self.output_widths = (width, width, width, 2 * width, 2 * width, width)
        input_widths = (width, *self.output_widths[:-1])
        self.units = make_module_list(BottleneckUnit(inputs, width, batch_norm=batch_norm) for inputs in input_widths)
        self.attention = make_module_list(
            (attention or {}).get(index, nn.Identity()) for index in range(len(self.units))
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        """(B, width, H, W) -> each unit's output, (B, output_widths[i], H / OUTPUT_STRIDES[i], W / ...)."""
        outputs: list[Tensor] = []
        for index, (unit, attention) in enumerate(zip(self.units, self.attention, strict=True)):
            x = F.avg_pool2d(unit(x), 2) if index < 3 else upsample_nearest(unit(x), 2)
            if index in (3, 4):
                x = torch.cat([x, outputs[4 - index]], dim=1)
            x = attention(x)
            outputs.append(x)
        return outputs
