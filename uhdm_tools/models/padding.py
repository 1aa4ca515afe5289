"""Padding an image to a network's size multiple. Every engine and the ONNX graph use the same plan."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from uhdm_tools.models.network import Network, PadColor
from uhdm_tools.models.tiling import TileBounds


@dataclass(frozen=True)
class PaddingPlan:
    """The position of an image in the network's padded input.

    Attributes:
        image_bounds: The image, in the coordinates of the padded input.
        padded_bounds: The padded input, whose top left corner is (0, 0).
    """

    image_bounds: TileBounds
    padded_bounds: TileBounds
    color: PadColor

    def pad(self, images: Tensor) -> Tensor:
        """Return the padded input for floating-point (B, 3, H, W) `images`."""
        return pad_image(images, self.image_bounds.get_margins(self.padded_bounds), self.color)

    def crop(self, padded: Tensor) -> Tensor:
        """Return a view of `padded` without the padding."""
        return self.image_bounds.crop(padded, self.padded_bounds)


def plan_padding(model: Network, height: int, width: int) -> PaddingPlan:
    """Center an image in the next multiple of `model.size_multiple`. An odd extra pixel goes at the bottom or right."""
    top, padded_height = _center_in_multiple(height, model.size_multiple)
    left, padded_width = _center_in_multiple(width, model.size_multiple)
    return PaddingPlan(
        image_bounds=TileBounds(top, left, top + height, left + width),
        padded_bounds=TileBounds(0, 0, padded_height, padded_width),
        color=model.pad_color,
    )


def pad_image(images: Tensor, margins: tuple[int, int, int, int], color: PadColor) -> Tensor:
    """Pad floating-point (B, 3, H, W) `images` by `margins`, which are (left, right, top, bottom) in pixels."""
    if color is None:
        return F.pad(images, margins, mode="replicate")
    channels = [F.pad(images[:, index : index + 1], margins, value=value) for index, value in enumerate(color)]
    return torch.cat(channels, dim=1)


def _center_in_multiple(length: int, multiple: int) -> tuple[int, int]:
    """Return the offset of `length` when centered in the next multiple of `multiple`, and that multiple."""
    # No operand is negative, because ONNX's integer division rounds toward zero.
    offset = (multiple - 1 - (length + multiple - 1) % multiple) // 2
    return offset, (length + multiple - 1) // multiple * multiple
