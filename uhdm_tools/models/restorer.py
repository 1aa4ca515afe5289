"""Running a network on NumPy images of any size."""

import threading
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.models.engines.base import Engine
from uhdm_tools.models.engines.cuda import CudaEngine, supports_fusion
from uhdm_tools.models.engines.eager import EagerEngine
from uhdm_tools.models.engines.overlapping import OverlappingEngine
from uhdm_tools.models.engines.tiled import TiledEngine
from uhdm_tools.models.user_network import as_network, copy_module
from uhdm_tools.runtime.device import disable_tf32, get_precision_name, uses_cuda_fast_paths
from uhdm_tools.runtime.out_of_memory import translate_memory_errors
from uhdm_tools.runtime.transfer import copy_to_device, copy_to_host

APPROXIMATE_NOTE = "The result is approximate: the network has no tiled form, so large images ran in overlapping tiles."


class Restorer:
    """Converts images to tensors and back, and selects an engine for each.

    Threads may share one instance. It runs one image at a time, while on CUDA the other threads' transfers overlap.

    Args:
        model: A `Network` or a plain module. It is copied, so later changes to its weights have no effect.
        dtype: Precision of the weights and feature maps.
        tile: Force tiling with this tile size, at least 24. It changes the result only if the network has no
            tiled form.

    Attributes:
        engines: In order of preference. An image goes to the first suitable one, or else to the last.
        approximate_count: The number of images so far whose engine was not exact.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        tile: int | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.model = as_network(copy_module(model))
        self.model.prepare_inference(self.device, dtype)
        self.approximate_count = 0
        self._engine_lock = threading.Lock()
        untiled_engine_type = CudaEngine if supports_fusion(self.model, self.device) else EagerEngine
        untiled_engine = untiled_engine_type(self.model, self.device)
        self.engines: list[Engine]
        if self.model.has_tiled_form:
            tiled_engine = TiledEngine(self.model, self.device, tile)
            self.engines = [tiled_engine] if tile else [untiled_engine, tiled_engine]
        else:
            self.engines = [OverlappingEngine(self.model, self.device, tile), untiled_engine]

    def predict(self, image: NDArray[np.uint8]) -> NDArray[np.float32]:
        """RGB uint8 (H, W, 3) -> float32 (H, W, 3), clamped to [0, 1] and not rounded, as the metrics require."""
        output = np.empty(image.shape, np.float32)
        self._run_engine(image, output, lambda x: x)
        return output

    def restore(self, image: NDArray[np.uint8], bits: Literal[8, 16] = 8) -> NDArray[np.unsignedinteger]:
        """RGB uint8 (H, W, 3) -> uint8 (H, W, 3), or uint16 with `bits=16`.

        Raises:
            InsufficientMemoryError: The device has too little memory for this image.
            UserError: The network's output is not finite.
        """
        output = np.empty(image.shape, f"uint{bits}")
        integer_dtype = torch.uint8 if bits == 8 else torch.int32  # GPUs support few operators on uint16.
        self._run_engine(image, output, lambda x: x.mul_(2**bits - 1).round_().to(integer_dtype))
        return output

    def select_engine(self, height: int, width: int) -> Engine:
        """Return the engine that would run an image of this size now."""
        return next((engine for engine in self.engines if engine.is_suitable(height, width)), self.engines[-1])

    @torch.inference_mode()
    def _run_engine(self, image: NDArray[np.uint8], output: np.ndarray, quantize: Callable[[Tensor], Tensor]) -> None:
        def postprocess(prediction: Tensor) -> Tensor:
            if not prediction.sum().isfinite():
                raise UserError(
                    f"The network's output overflowed in {get_precision_name(self.dtype)}: "
                    "use --precision fp32, or another checkpoint."
                )
            return quantize(prediction.clamp(0, 1)).contiguous(memory_format=torch.channels_last).to(result.device)

        height, width, _ = image.shape
        hint = "use --precision bf16, which needs half as much" if self.dtype.itemsize == 4 else "free some, or crop it"
        memory_message = f"There is not enough {self.device.type} memory for {width} x {height} px: {hint}."
        with translate_memory_errors(memory_message):
            images = copy_to_device(_view_as_batch(np.require(image, requirements=["C", "W"])), self.device)
            out = _view_as_batch(output)
            result = torch.empty_like(out, device=self.device) if uses_cuda_fast_paths(self.device) else out
            with self._engine_lock, disable_tf32():
                engine = self.select_engine(height, width)
                engine.run(images, result, postprocess)
                self.approximate_count += not engine.is_exact
                if result.is_cuda:
                    torch.cuda.current_stream(self.device).synchronize()
            if result.is_cuda:
                copy_to_host(result, out)


def _view_as_batch(image: np.ndarray) -> Tensor:
    """Return a channels-last (1, 3, H, W) view of an (H, W, 3) array."""
    return torch.from_numpy(image)[None].permute(0, 3, 1, 2)
