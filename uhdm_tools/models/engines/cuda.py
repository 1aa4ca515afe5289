"""The engine that runs a network's own `forward` in fused Triton kernels, and replays it as a CUDA graph."""

import logging
from functools import cache, partial

import torch
from torch import Tensor

from uhdm_tools.models.engines.base import Engine, Postprocess
from uhdm_tools.models.engines.eager import EagerEngine, convert_input
from uhdm_tools.models.network import Network, has_static_graph
from uhdm_tools.models.padding import plan_padding
from uhdm_tools.runtime.cuda_graph import GraphedFunction
from uhdm_tools.runtime.device import uses_cuda_fast_paths

log = logging.getLogger(__name__)

_HOPPER_MAJOR_CAPABILITY = 9  # The kernels are written for its tensor memory accelerator (TMA).
_WARMUP_IMAGE_COUNT = 3  # A capture takes as long as several images, so it waits for a run of one size.


def supports_fusion(model: Network, device: torch.device) -> bool:
    """Return whether `CudaEngine` can run `model`, with its current dtype, on `device`."""
    return (
        uses_cuda_fast_paths(device)
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(device)[0] == _HOPPER_MAJOR_CAPABILITY
        and model.get_dtype().itemsize == 2
        and has_static_graph(model)
        and _can_launch_triton()
    )


@cache
def _can_launch_triton() -> bool:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Builds Triton's launcher, which needs a C compiler and Python's headers.
    except Exception as error:  # A failed build has no exception class of its own.
        log.warning("Inference uses PyTorch's slower kernels, because Triton is unavailable: %s", error)
        return False
    return True


def predict_fused(model: Network, images: Tensor) -> Tensor:
    """Pad, run and crop: uint8 (1, 3, H, W) -> float32 of the same shape, unclamped."""
    from uhdm_tools.models.engines.fusion import FusionMode, evaluate_tensor  # imports Triton

    plan = plan_padding(model, images.shape[2], images.shape[3])
    padded = convert_input(model, plan.pad(images / 255))
    with FusionMode():
        prediction = model.predict(padded)
    return plan.crop(evaluate_tensor(prediction)).float()


class CudaEngine(Engine):
    """Runs a model for which `supports_fusion` is true, on images that fit in memory untiled."""

    def __init__(self, model: Network, device: torch.device) -> None:
        self._device = device
        self._eager_engine = EagerEngine(model, device)
        self._predict = GraphedFunction(partial(predict_fused, model), device, _WARMUP_IMAGE_COUNT)

    def is_suitable(self, height: int, width: int) -> bool:
        if self._predict.is_captured((1, 3, height, width)):
            return True
        if self._eager_engine.is_suitable(height, width):  # Fusion only lowers the memory use.
            return True
        self._predict.release()  # The next engine needs the graph's memory.
        return False

    def run(self, images: Tensor, out: Tensor, postprocess: Postprocess) -> None:
        with torch.cuda.device(self._device):
            for image, image_out in zip(images.split(1), out.split(1), strict=True):
                image_out.copy_(postprocess(self._predict(image)))
