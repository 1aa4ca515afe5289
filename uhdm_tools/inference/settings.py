"""Settings of `uhdm restore`, `uhdm export onnx` and `uhdm export weights`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import REQUIRED, Settings, option, require_suffix
from uhdm_tools.imaging.discovery import IMAGE_SUFFIXES, JPEG_SUFFIXES
from uhdm_tools.models.bundled import DEFAULT_CHECKPOINT_NAME
from uhdm_tools.models.options import MODEL_HELP, ModelSource
from uhdm_tools.runtime.options import CHECKPOINT_HELP, DEVICE_HELP, DeviceName, Precision

OutputFormat = Literal["png", "png16", "jpg"]


@dataclass(frozen=True, kw_only=True)
class RestoreSettings(Settings):
    """Settings of `uhdm restore`."""

    inputs: tuple[Path, ...] = option(REQUIRED, "Photos, or directories of photos.", positional=True)
    checkpoint: Path = option(DEFAULT_CHECKPOINT_NAME, f"{CHECKPOINT_HELP} `default` is the bundled one.")
    model: ModelSource | None = option(None, MODEL_HELP)
    out: Path | None = option(
        None, "Output directory, or a .png or .jpg file for one photo. Default: NAME-restored.png beside each photo."
    )
    format: OutputFormat | None = option(
        None, "8-bit PNG, 16-bit PNG, or JPEG of quality 98. Default: that of the --out file, or png."
    )
    device: DeviceName = option("auto", DEVICE_HELP)
    precision: Precision = option("auto", "auto is bf16 where the hardware supports it, else fp32.")

    @property
    def output_file(self) -> Path | None:
        """`out`, if it names an image file and not a directory."""
        return self.out if self.out and self.out.suffix.lower() in IMAGE_SUFFIXES and not self.out.is_dir() else None

    @property
    def output_format(self) -> OutputFormat:
        """`format`, with its default applied."""
        is_jpeg_file = self.output_file is not None and self.output_file.suffix.lower() in JPEG_SUFFIXES
        return self.format or ("jpg" if is_jpeg_file else "png")

    def check(self) -> None:
        if self.output_file:
            suffixes = sorted(JPEG_SUFFIXES) if self.output_format == "jpg" else [".png"]
            require_suffix(self.output_file, "--out", *suffixes)
        elif self.out and self.out.is_file():
            raise UserError(f"--out is {self.out}, which is a file: name a directory, or a new .png or .jpg file.")


@dataclass(frozen=True, kw_only=True)
class OnnxSettings(Settings):
    """Settings of `uhdm export onnx`."""

    checkpoint: Path = option(REQUIRED, CHECKPOINT_HELP)
    model: ModelSource | None = option(None, MODEL_HELP)
    out: Path = option(REQUIRED, "The .onnx file to write.")


@dataclass(frozen=True, kw_only=True)
class WeightsSettings(Settings):
    """Settings of `uhdm export weights`."""

    checkpoint: Path = option(REQUIRED, "An ESDNet or ESDNet-L checkpoint.")
    model: ModelSource | None = option(None, "The network, such as esdnet-l, if the checkpoint is a bare state dict.")
    out: Path = option(REQUIRED, "The file to write: .pth is a bare state dict, .tar stores it under state_dict.")

    def check(self) -> None:
        require_suffix(self.out, "--out", ".pth", ".pt", ".tar")
