"""Settings of `uhdm eval` and `uhdm benchmark`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.core.settings import REQUIRED, DatasetSettings, option, require_suffix
from uhdm_tools.runtime.options import CHECKPOINT_HELP, DEVICE_HELP, DeviceName, Precision

Metric = Literal["psnr", "psnr-tone", "ssim", "lpips", "lpips-vgg"]

INPUT_ROLE = "input"


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(DatasetSettings):
    """The settings that `uhdm eval` and `uhdm benchmark` share.

    From Python, `model` may also be a module instance or class, or a mapping from method names to those.
    """

    model: tuple[str, ...] | Mapping[str, Any] | Callable[..., Any] = option(
        (),
        "Your own network, as FILE.py:NAME or package.module:NAME. Required for a checkpoint of one. Repeat it for "
        "several; the prefix METHOD= assigns one to a method.",
    )
    split: Literal["test", "val", "train"] = option("test", "The split to score.")
    metrics: tuple[Metric, ...] = option(
        (),
        "Comma-separated. psnr-tone is PSNR after a fit of color and exposure. Naming an LPIPS variant downloads its "
        "backbone once. Default: psnr and ssim, and lpips if its weights are cached.",
    )
    protocol: BenchmarkProtocol | None = option(
        None, "The benchmark whose PSNR and SSIM definitions to use. Default: a published dataset's own, else uhdm."
    )
    alexnet_weights: Path | None = option(None, "torchvision's AlexNet weights as a .pth file, for lpips.")
    vgg_weights: Path | None = option(None, "VGG16 weights as a .safetensors or .pth file, for lpips-vgg.")
    device: DeviceName = option("auto", DEVICE_HELP)
    precision: Precision = option(
        "fp32", "Published scores are in fp32; auto is faster on hardware that supports bf16."
    )

    @property
    def metric_names(self) -> list[Metric]:
        """`metrics`, with its default applied."""
        defaults: list[Metric] = ["psnr", "ssim", "lpips"]
        if self.vgg_weights:
            defaults.append("lpips-vgg")
        return list(dict.fromkeys(self.metrics or defaults))

    @property
    def downloads_alexnet(self) -> bool:
        return "lpips" in self.metrics


@dataclass(frozen=True, kw_only=True)
class EvalSettings(ScoringSettings):
    """Settings of `uhdm eval`. Without `checkpoint` and `outputs`, a module instance in `model` is scored as it is."""

    checkpoint: Path | None = option(
        None, f"{CHECKPOINT_HELP} With neither this nor --outputs, only the input is scored."
    )
    outputs: Path | None = option(None, "A directory of any method's outputs, named after the pairs' moiré images.")
    against: tuple[Path, ...] = option(
        (), "Baseline for a paired comparison: another checkpoint or directory of outputs. Repeat it for several."
    )
    csv: Path | None = option(None, "Write per-pair scores to this file.")

    def check(self) -> None:
        require_suffix(self.csv, "--csv", ".csv")
        if self.checkpoint and self.outputs:
            raise UserError("Give --checkpoint or --outputs, not both: to compare the two, name one with --against.")
        if self.against and not (self.checkpoint or self.outputs or callable(self.model)):
            raise UserError("--against needs a method to compare with: add --checkpoint or --outputs.")


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings(ScoringSettings):
    """Settings of `uhdm benchmark`. `method` may also map names to paths or, from Python, to module instances."""

    metrics: tuple[Metric, ...] = option(
        (),
        "Comma-separated. psnr-tone is PSNR after a fit of color and exposure. An LPIPS variant downloads its backbone "
        "once. Default: psnr, ssim and lpips.",
    )
    method: tuple[str, ...] | Mapping[str, Any] = option(
        REQUIRED, "NAME=PATH, where PATH is a checkpoint or a directory of outputs. Repeat it for each method."
    )
    out: Path = option(REQUIRED, "Directory for the tables and figures.")
    sample: tuple[str, ...] = option(
        (), "A pair for the figure of crops, by its name or its photo's. Repeat it for several. Default: four pairs."
    )

    @property
    def downloads_alexnet(self) -> bool:
        return True

    def check(self) -> None:
        if not self.method:
            raise UserError("--method is missing: add NAME=PATH for each method.")
        # In a recipe the paths do not exist yet, so a text with several `=` cannot be split before the stage runs.
        if isinstance(self.method, Mapping) or all(text.count("=") < 2 for text in self.method):
            self.parse_methods()

    def parse_methods(self) -> dict[str, Any]:
        """Return each method's path or module instance, by name."""
        items = self.method.items() if isinstance(self.method, Mapping) else map(_split_method, self.method)
        methods = {}
        for name, source in items:
            if not isinstance(name, str) or not name.strip() or not name.isprintable():
                raise UserError(f"A method cannot be named {name!r}: use one line of text.")
            if name.casefold() == INPUT_ROLE:
                raise UserError(f"A method cannot be named {name!r}, since the unprocessed input is: rename it.")
            if name in methods:
                raise UserError(f"Two methods are named {name!r}: rename one.")
            if isinstance(source, str | os.PathLike) and source != "":
                source = Path(os.path.expanduser(source))
            elif isinstance(source, type) or not hasattr(source, "forward"):
                raise UserError(f"The method {name} is {source!r}: use a path, or from Python a module instance.")
            methods[name] = source
        return methods


def _split_method(text: str) -> tuple[str, str]:
    """Split NAME=PATH. Either part may contain `=`, so prefer the first split whose path exists."""
    parts = ((text[:index].strip(), text[index + 1 :].strip()) for index, char in enumerate(text) if char == "=")
    splits = [(name, path) for name, path in parts if name and path]
    if not splits:
        raise UserError(f"--method cannot be {text!r}: write NAME=PATH, such as ESDNet=runs/esdnet/last.pt.")
    return next((split for split in splits if os.path.exists(os.path.expanduser(split[1]))), splits[0])
