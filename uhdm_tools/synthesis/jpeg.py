"""The lossy steps of baseline JPEG (ITU-T T.81) with 4:2:0 chroma, on batches of tensors."""

import io
import math

import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor, nn
from torch.nn import functional as F

BLOCK_SIZE = 8
MACROBLOCK_SIZE = 16
RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def transform_colors(matrix: Tensor, image: Tensor) -> Tensor:
    """Multiply each pixel of `image`, (N, 3, H, W), by `matrix`, (3, 3) or (N, 3, 3)."""
    return torch.bmm(matrix.expand(len(image), 3, 3), image.flatten(2)).view_as(image)


class JpegCodec(nn.Module):
    """Compresses and decompresses each image at its own quality."""

    rgb_to_ycbcr: Tensor
    ycbcr_to_rgb: Tensor
    dct: Tensor
    base_tables: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rgb_to_ycbcr", torch.tensor(RGB_TO_YCBCR))
        self.register_buffer("ycbcr_to_rgb", self.rgb_to_ycbcr.inverse())
        indices = torch.arange(BLOCK_SIZE)
        basis = F.normalize(torch.cos(math.pi * indices[:, None] * (indices + 0.5) / BLOCK_SIZE))
        self.register_buffer("dct", torch.kron(basis, basis))
        # At quality 50, libjpeg writes the standard's luma and chroma tables unscaled.
        buffer = io.BytesIO()
        Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=50)
        tables = JpegImageFile(io.BytesIO(buffer.getvalue())).quantization
        self.register_buffer("base_tables", torch.tensor([tables[0], tables[1]], dtype=torch.float32))

    def forward(self, image: Tensor, quality: Tensor) -> Tensor:
        """`image` is (N, 3, H, W) from 0 to 1, and `quality` is (N,) from 1 to 100. The result is not clamped."""
        height, width = image.shape[2:]
        scale = torch.where(quality < 50, 50 / quality, 2 - quality / 50)
        steps = (self.base_tables * scale[:, None, None] + 0.5).floor().clamp(1, 255) / 255
        if height % MACROBLOCK_SIZE or width % MACROBLOCK_SIZE:
            image = F.pad(image, (0, -width % MACROBLOCK_SIZE, 0, -height % MACROBLOCK_SIZE), mode="replicate")
        ycbcr = transform_colors(self.rgb_to_ycbcr, image)
        luma = self._quantize(ycbcr[:, :1] - 128 / 255, steps[:, 0]) + 128 / 255
        chroma = self._quantize(F.avg_pool2d(ycbcr[:, 1:], 2), steps[:, 1])
        ycbcr = torch.cat([luma, F.interpolate(chroma, scale_factor=2, mode="bilinear")], 1)
        return transform_colors(self.ycbcr_to_rgb, ycbcr)[..., :height, :width]

    def _quantize(self, planes: Tensor, steps: Tensor) -> Tensor:
        blocks = planes.unflatten(3, (-1, BLOCK_SIZE)).unflatten(2, (-1, BLOCK_SIZE)).transpose(3, 4)
        coefficients = blocks.reshape(len(planes), -1, BLOCK_SIZE**2) @ self.dct.T
        coefficients = coefficients.div_(steps[:, None]).round_().mul_(steps[:, None])
        return (coefficients @ self.dct).view(blocks.shape).transpose(3, 4).reshape(planes.shape)
