"""Device and precision names that options accept, and shared help text. This module must not import torch."""

from typing import Literal

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

DEVICE_HELP = "Compute device. auto selects CUDA, then MPS, then the CPU."
CHECKPOINT_HELP = "A checkpoint from `uhdm train`, or an official ESDNet .pth or .tar file."
