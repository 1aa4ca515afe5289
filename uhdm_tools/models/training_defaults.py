"""The hyperparameters that a network trains with unless an option overrides them. This module must not import torch."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from uhdm_tools.core.protocols import BenchmarkProtocol

LossName = Literal["l1", "perceptual", "sobel", "native"]
"""`native` is the result of `Network.build_loss`."""
ScheduleName = Literal["restarts", "plateau", "one-cycle"]


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """The default values are those of the UHDM paper. Each field has the meaning of the `uhdm train` option."""

    loss: LossName = "perceptual"
    schedule: ScheduleName = "restarts"
    crop_size: int = 768
    batch_size: int = 2
    learning_rate: float = 2e-4
    second_stage: bool = False
    epochs: int = 150
    restart_epochs: int = 50

    def __post_init__(self) -> None:
        for name, choices in (("loss", get_args(LossName)), ("schedule", get_args(ScheduleName))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} cannot be {getattr(self, name)!r}: choose from {', '.join(choices)}.")


def adapt_to_protocol(defaults: TrainingDefaults, protocol: BenchmarkProtocol) -> TrainingDefaults:
    """Apply the UHDM paper's changes for the benchmarks with smaller images."""
    if protocol == "tip2018":
        return replace(defaults, crop_size=min(defaults.crop_size, 256), epochs=70, restart_epochs=10)
    if protocol in ("fhdmi", "lcdmoire"):
        return replace(defaults, crop_size=min(defaults.crop_size, 512))
    return defaults
