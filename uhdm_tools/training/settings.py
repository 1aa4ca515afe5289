"""The settings of `uhdm train`. `config.resolve_config` replaces each None with its default."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import DatasetSettings, Settings, option
from uhdm_tools.models.options import ModelSource, parse_config_option
from uhdm_tools.models.training_defaults import LossName, ScheduleName
from uhdm_tools.runtime.options import DeviceName, Precision
from uhdm_tools.runtime.user_code import is_import_reference

MIN_CROP_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """The options of `train_model`. Unset hyperparameters default to those of the network's paper."""

    dataset: tuple[Path, ...] = option(
        (),
        "The dataset directory. Repeat it to mix several; val and test pairs come from the first. Default: "
        "$UHDM_DATASET, or ./dataset; with --synthetic, none.",
    )
    synthetic: tuple[Path, ...] = option(
        (), "Train on moiré synthesized from the clean images in this directory. Repeat it for several directories."
    )
    mix: tuple[float, ...] = option(
        (), "Comma-separated relative number of batches from each --dataset, then from --synthetic. Default: equal."
    )
    augment: bool = option(False, "Randomly flip the datasets' crops and rotate them by multiples of 90 degrees.")

    model: ModelSource | None = option(
        None,
        "A network that `uhdm models` lists, or your own as FILE.py:NAME or package.module:NAME. Default: esdnet, or "
        "the one in --init.",
    )
    model_config: tuple[str, ...] | Mapping[str, Any] = option(
        (), "KEY=VALUE: a config field of the network, or an argument of your class. Repeat it for several."
    )
    out: Path | None = option(
        None, "Run directory. An existing run in it is resumed, with its saved settings. Default: runs/MODEL."
    )
    init: Path | None = option(
        None, "Fine-tune from the weights of this `uhdm train` or official checkpoint; `default` is the bundled one."
    )

    loss: str | Callable[..., Any] | None = option(
        None,
        "l1; perceptual or sobel, which add a VGG16 or an advanced Sobel term to it; native, the network's own; or "
        "your own as FILE.py:NAME or package.module:NAME. Default: see `uhdm models`.",
    )
    loss_config: tuple[str, ...] | Mapping[str, Any] = option(
        (), "KEY=VALUE: an argument of your own loss. Repeat it for several."
    )
    loss_weight: float | None = option(
        None, "Weight of the perceptual or Sobel term. Default: 1 for perceptual, 0.25 for sobel.", minimum=0
    )
    vgg_block: int = option(3, "VGG16 block whose output the perceptual loss compares.", minimum=1, maximum=5)
    vgg_weights: Path | None = option(None, "VGG16 weights, as .safetensors or .pth. Default: download them once.")

    epochs: int | None = option(
        None,
        "Number of epochs, each of one crop per pair; for FHDe²Net, in each stage. Default: 150 (70 on TIP2018); no "
        "limit with --steps or the plateau schedule.",
        minimum=1,
    )
    steps: int | None = option(None, "Maximum total number of optimizer steps; for FHDe²Net, in each stage.", minimum=1)
    crop: int | None = option(
        None,
        "Crop size in pixels. Default: see `uhdm models`; at most 512 on FHDMi and LCDMoire, and 256 on TIP2018.",
        minimum=MIN_CROP_SIZE,
    )
    batch: int | None = option(
        None,
        "Batch size per process and accumulation step. Default: 2, or 16 for MBCNN (4 on TIP2018).",
        minimum=1,
    )
    accumulate: int = option(1, "Gradient accumulation: the number of batches per optimizer step.", minimum=1)
    learning_rate: float | None = option(
        None, "Peak learning rate of Adam. Default: 2e-4, or 1e-4 for MBCNN.", minimum=0
    )
    schedule: ScheduleName | None = option(
        None,
        "Learning rate schedule: cosine annealing with warm restarts (the default), halving on a validation "
        "plateau (default for MBCNN), or warmup and one cosine decay (for short runs).",
    )
    restart_epochs: int | None = option(None, "Epochs between warm restarts. Default: 50 (10 on TIP2018).", minimum=1)
    second_stage: bool | None = option(
        None,
        "Continue with larger crops after the plateau schedule converges. Default: on for MBCNN, except on TIP2018.",
    )
    second_crop: int = option(256, "Crop size of the second stage, in pixels.", minimum=MIN_CROP_SIZE)
    second_batch: int = option(4, "Batch size of the second stage.", minimum=1)
    second_learning_rate: float = option(1e-5, "Initial learning rate of the second stage.", minimum=0)
    seed: int = option(
        0, "Random seed for weight initialization, shuffling and crop positions.", minimum=0, maximum=2**32 - 1
    )

    validate_every: int | None = option(None, "Epochs between validations. Default: 5, or 1 for plateau.", minimum=1)
    validate_pairs: int | None = option(None, "Maximum number of pairs scored per split. Default: all.", minimum=1)
    keep_best: bool = option(False, "Without a val split, hold out a few training sources to select best.pt.")
    checkpoint_seconds: float = option(60, "Seconds between checkpoints. Each validation also saves one.", minimum=0)
    tensorboard: bool = option(False, "Also write TensorBoard logs.")

    device: DeviceName = option("auto", "Device to train on.")
    precision: Precision = option("auto", "auto is bf16 mixed precision if the hardware supports it, else fp32.")
    compile: bool | None = option(
        None, "Use torch.compile, which takes minutes. Default: on for long runs that use the CUDA fast paths."
    )
    crops_per_decode: int | None = option(
        None, "Crops extracted each time a large pair is decoded. The papers use 1. Default: up to 16.", minimum=1
    )
    workers: int | None = option(None, "Decoding threads per process. Default: one per core, up to 8.", minimum=1)

    def __new__(cls, **values: Any) -> Self:
        settings = super().__new__(cls)
        vars(settings)["_given_names"] = frozenset(values)
        return settings

    @property
    def given_names(self) -> frozenset[str]:
        """The fields that the constructor received. A resumed run takes the others from its saved settings."""
        return vars(self)["_given_names"]

    @property
    def model_overrides(self) -> dict[str, Any]:
        """`model_config`, parsed."""
        return parse_config_option(self.model_config, "--model-config")

    @property
    def loss_arguments(self) -> dict[str, Any]:
        """`loss_config`, parsed."""
        return parse_config_option(self.loss_config, "--loss-config")

    @property
    def has_user_loss(self) -> bool:
        return callable(self.loss) or is_import_reference(self.loss or "")

    @property
    def datasets(self) -> tuple[Path, ...]:
        """`dataset`, with its default applied."""
        return self.dataset if self.dataset or self.synthetic else (DatasetSettings().dataset,)

    @property
    def mix_weights(self) -> tuple[float, ...]:
        """`mix`, with its default applied."""
        return self.mix or (1.0,) * (len(self.datasets) + bool(self.synthetic))

    def check(self) -> None:
        if isinstance(self.loss, str) and not self.has_user_loss and self.loss.lower() not in get_args(LossName):
            raise UserError(
                f"--loss cannot be {self.loss!r}: choose from {', '.join(get_args(LossName))}, or name your own as "
                "FILE.py:NAME."
            )
        if self.loss_arguments and not self.has_user_loss:
            raise UserError(
                f"--loss-config {self.loss_arguments} applies only to your own --loss: add that, or omit it."
            )
        overrides = self.model_overrides
        if isinstance(self.model, str) and not is_import_reference(self.model):
            # A recipe must fail before its first stage. The import is here because it loads torch.
            from uhdm_tools.models.catalog import make_config

            make_config(self.model, overrides)
        source_count = len(self.datasets) + bool(self.synthetic)
        if len(self.mix_weights) != source_count or min(self.mix_weights) <= 0:
            raise UserError(
                f"--mix is {','.join(f'{weight:g}' for weight in self.mix)}: give one positive weight for each "
                f"--dataset and one for --synthetic, which is {source_count} in this run."
            )
