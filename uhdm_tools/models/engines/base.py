"""The interface of an inference engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

Postprocess = Callable[[Tensor], Tensor]
"""A pointwise function from part of an unclamped float32 (B, 3, h, w) prediction to the output's values."""


class Engine(ABC):
    """One way to pad a batch (see `plan_padding`), run a network on it, and crop the prediction."""

    is_exact = True
    """Whether the result equals that of `forward` on the full image, up to rounding."""

    @abstractmethod
    def is_suitable(self, height: int, width: int) -> bool:
        """Return whether this engine should run one image of this size, given the memory that is free now."""

    @abstractmethod
    def run(self, images: Tensor, out: Tensor, postprocess: Postprocess) -> None:
        """Write `postprocess` of the full-resolution prediction into `out`. Call it in inference mode.

        The input is 8-bit and the output preallocated so that an engine need not hold an image-sized float tensor.

        Args:
            images: RGB uint8 (B, 3, H, W) of any size, on the network's device.
            out: (B, 3, H, W), of any dtype and on any device.
            postprocess: Called once or per tile, possibly from several threads.
        """
