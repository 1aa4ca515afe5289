"""The baseline of the tests and benchmarks: an independent ESDNet that computes as the official code does.

Eager fp32, NCHW, a concatenation per dense layer, and every SAM branch upsampled before it is pooled and weighted.
It shares no code with `uhdm_tools.models`, and its state dict has the official keys.

    python -m tests.support.official_esdnet WEIGHTS.pth OUTPUT_DIRECTORY PHOTO...
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

PAD_COLOR = (0.3827, 0.4141, 0.3912)


def _resize(x: Tensor, factor: float) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


def _make_conv_relu(
    in_channels: int, out_channels: int, size: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, size, stride, dilation * (size // 2), dilation)
    return nn.Sequential(conv, nn.ReLU(True))


class _ConvWrapper(nn.Module):
    """Adds the `.conv` component to the state dict keys."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


class _DenseBlock(nn.Module):
    def __init__(self, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.conv_layers = nn.ModuleList(
            _ConvWrapper(_make_conv_relu(width + 32 * index, 32, 3, dilation=rate))
            for index, rate in enumerate(dilations)
        )
        self.conv_post = _ConvWrapper(nn.Conv2d(width + 32 * len(dilations), width, 1))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.conv_layers:
            x = torch.cat([layer(x), x], dim=1)
        return self.conv_post(x)


class _SAM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.basic_block, self.basic_block_2, self.basic_block_4 = (
            _DenseBlock(width, (1, 2, 3, 2, 1)) for _ in range(3)
        )
        channels, hidden_channels = 3 * width, 3 * width // 4
        sizes = {
            "compress1": (channels, hidden_channels),
            "compress2": (hidden_channels, hidden_channels),
            "excitation": (hidden_channels, channels),
        }
        self.fusion = nn.ModuleDict({name: nn.Conv2d(*size, 1) for name, size in sizes.items()})

    def forward(self, x: Tensor) -> Tensor:
        y0 = self.basic_block(x)
        y2 = _resize(self.basic_block_2(_resize(x, 0.5)), 2)
        y4 = _resize(self.basic_block_4(_resize(x, 0.25)), 4)
        pooled = torch.cat([F.adaptive_avg_pool2d(y, 1) for y in (y0, y2, y4)], dim=1)
        hidden = F.relu(self.fusion["compress2"](F.relu(self.fusion["compress1"](pooled))))
        w0, w2, w4 = torch.sigmoid(self.fusion["excitation"](hidden)).chunk(3, dim=1)
        return x + (y0 * w0 + y2 * w2 + y4 * w4)


class _Level(nn.Module):
    def __init__(self, width: int, sams: int, **extra_modules: nn.Module) -> None:
        super().__init__()
        self.rdb = _DenseBlock(width, (1, 2, 1))
        self.sam_blocks = nn.Sequential(*(_SAM(width) for _ in range(sams)))
        for name, module in extra_modules.items():
            self.add_module(name, module)

    def forward(self, x: Tensor) -> Tensor:
        return self.sam_blocks(self.rdb(x) + x)


class OfficialESDNet(nn.Module):
    """ESDNet, or ESDNet-L with `sams=2`. Returns the full, half and quarter predictions."""

    def __init__(self, sams: int = 1) -> None:
        super().__init__()
        self.encoder = nn.ModuleDict({"conv_first": _make_conv_relu(12, 48, 5)})
        for level, width in ((1, 48), (2, 96)):
            self.encoder[f"encoder_{level}"] = _Level(width, sams, down=_make_conv_relu(width, 2 * width, 3, stride=2))
        self.encoder["encoder_3"] = _Level(192, sams)
        self.decoder = nn.ModuleDict()
        for level, in_channels in ((3, 192), (2, 160), (1, 112)):
            self.decoder[f"preconv_{level}"] = _ConvWrapper(_make_conv_relu(in_channels, 64, 3))
            self.decoder[f"decoder_{level}"] = _Level(64, sams, conv=_ConvWrapper(nn.Conv2d(64, 12, 3, padding=1)))
        for parameter in self.parameters():
            nn.init.normal_(parameter, 0.0, 0.02)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        skips = [self.encoder["encoder_1"](self.encoder["conv_first"](F.pixel_unshuffle(image, 2)))]
        for level in (1, 2):
            down = self.encoder.get_submodule(f"encoder_{level}.down")
            skips.append(self.encoder[f"encoder_{level + 1}"](down(skips[-1])))
        x, predictions = skips[2], []
        for level in (3, 2, 1):
            x = self.decoder[f"decoder_{level}"](self.decoder[f"preconv_{level}"](x))
            predictions.append(F.pixel_shuffle(self.decoder.get_submodule(f"decoder_{level}.conv")(x), 2))
            if level > 1:
                x = torch.cat([skips[level - 2], _resize(x, 2)], dim=1)
        return tuple(reversed(predictions))


@torch.no_grad()
def predict_official(model: OfficialESDNet, image: Tensor) -> Tensor:
    """Pad, run and crop: (1, 3, H, W) in [0, 1] -> the same shape, unclamped."""
    height, width = image.shape[2:]
    extra_rows, extra_columns = -height % 32, -width % 32
    top, left = extra_rows // 2, extra_columns // 2
    margins = (left, extra_columns - left, top, extra_rows - top)
    padded = torch.cat([F.pad(image[:, [c]], margins, value=value) for c, value in enumerate(PAD_COLOR)], dim=1)
    return model(padded)[0][:, :, top : top + height, left : left + width]


def main(weights_path: Path, output_directory: Path, *photo_paths: Path) -> None:
    """Restore each photo on the CPU, and write it as a PNG."""
    model = OfficialESDNet().eval()
    model.load_state_dict(torch.load(weights_path, weights_only=True))
    output_directory.mkdir(parents=True, exist_ok=True)
    for photo_path in photo_paths:
        image = (
            torch.tensor(np.asarray(Image.open(photo_path).convert("RGB"))).permute(2, 0, 1).contiguous()[None] / 255
        )
        output = predict_official(model, image)[0].clamp(0, 1).mul(255).round().byte()
        Image.fromarray(output.permute(1, 2, 0).numpy()).save(output_directory / f"{photo_path.stem}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
