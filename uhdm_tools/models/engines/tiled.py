"""The engine that runs a network's tiled form, which gives the untiled result in a fraction of the memory."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from uhdm_tools.core.memory import get_available_memory
from uhdm_tools.models.engines.base import Engine, Postprocess
from uhdm_tools.models.network import Network
from uhdm_tools.models.padding import PaddingPlan, pad_image, plan_padding
from uhdm_tools.models.tiling import LazyFeatureMap, TileBounds, Tiler
from uhdm_tools.runtime.allocator import raise_mmap_threshold

CPU_TILE_SIZE = 128
GPU_TILE_SIZE = 768


@dataclass(frozen=True)
class TiledEngine(Engine):
    """Runs `Network.forward_tiled` on one image at a time.

    Attributes:
        tile_size: In feature map pixels, at least 24. Default: `CPU_TILE_SIZE` or `GPU_TILE_SIZE`.
    """

    model: Network
    device: torch.device
    tile_size: int | None = None

    def is_suitable(self, height: int, width: int) -> bool:
        return type(self.model).forward_tiled is not Network.forward_tiled

    def run(self, images: Tensor, out: Tensor, postprocess: Postprocess) -> None:
        height, width = images.shape[2:]
        plan = plan_padding(self.model, height, width)
        self._check_free_memory(height * width)
        with self._open_tiler() as tiler:
            for image, image_out in zip(images.split(1), out.split(1), strict=True):
                prediction = self.model.forward_tiled(_make_padded_map(image, plan), tiler).crop(plan.image_bounds)
                tiler.store(prediction.apply_pointwise(postprocess), out=LazyFeatureMap.from_tensor(image_out))

    def _check_free_memory(self, pixel_count: int) -> None:
        """Raise `MemoryError` now if the operating system would otherwise kill the process minutes later."""
        if self.device.type != "cpu":
            return
        required_bytes = self.model.estimate_tiled_bytes(pixel_count)
        free_bytes = get_available_memory() + psutil.swap_memory().free
        if required_bytes > free_bytes:
            raise MemoryError(f"required_bytes={required_bytes} exceeds free_bytes={free_bytes}.")

    @contextmanager
    def _open_tiler(self) -> Generator[Tiler]:
        """On a CPU, parallelize over tiles instead of within operators.

        A tile then stays in one core's cache, and no operator waits for another core.
        """
        if self.device.type != "cpu":
            yield Tiler(self.tile_size or GPU_TILE_SIZE)
            return
        raise_mmap_threshold()
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield Tiler(self.tile_size or CPU_TILE_SIZE, thread_count)
        finally:
            torch.set_num_threads(thread_count)


def _make_padded_map(image: Tensor, plan: PaddingPlan) -> LazyFeatureMap:
    """Return the network's float32 input for a uint8 (1, 3, H, W) `image`, converted and padded per tile."""

    def read(region: TileBounds) -> Tensor:
        inside = region.intersect(plan.image_bounds)
        tile = inside.crop(image, plan.image_bounds) / 255
        return tile if inside == region else pad_image(tile, inside.get_margins(region), plan.color)

    return LazyFeatureMap(plan.padded_bounds, read)
