"""The engine that calls a network's own `forward` on the full image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uhdm_tools.models.engines.base import Engine, Postprocess
from uhdm_tools.models.network import Network
from uhdm_tools.models.padding import plan_padding

_MAX_CUDA_PIXELS = 17_000_000  # Above this, a feature map can overflow the 32-bit indices of CUDA kernels.
# On a CPU the tiled engine is faster once every thread has a tile. Its finest maps have half the image's resolution,
# so a 128 px tile covers 256 x 256 image pixels.
_MAX_PIXELS_PER_THREAD = 256**2
_MAX_COUNTED_THREADS = 16


def convert_input(model: Network, images: Tensor) -> Tensor:
    """Return `images` in the network's dtype and memory format."""
    if torch.onnx.is_in_onnx_export():  # ONNX has no memory formats.
        return images
    return images.to(model.get_dtype(), memory_format=model.get_memory_format(images.device))


def predict_untiled(model: Network, images: Tensor) -> Tensor:
    """Pad, run and crop: float32 (B, 3, H, W) in [0, 1], of any size -> the same shape, unclamped."""
    plan = plan_padding(model, images.shape[2], images.shape[3])
    return plan.crop(model.predict(convert_input(model, plan.pad(images)))).float()


@dataclass(frozen=True)
class EagerEngine(Engine):
    """Runs any network. Memory grows with the image area."""

    model: Network
    device: torch.device

    def is_suitable(self, height: int, width: int) -> bool:
        pixel_count = height * width
        if self.device.type != "cuda":
            return pixel_count <= min(torch.get_num_threads(), _MAX_COUNTED_THREADS) * _MAX_PIXELS_PER_THREAD
        required_bytes = pixel_count * self.model.activations_per_pixel * self.model.get_dtype().itemsize
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return pixel_count <= _MAX_CUDA_PIXELS and required_bytes < free_bytes + cached_bytes

    def run(self, images: Tensor, out: Tensor, postprocess: Postprocess) -> None:
        out.copy_(postprocess(predict_untiled(self.model, images / 255)))
