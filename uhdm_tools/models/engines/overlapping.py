"""The engine for large images and networks without a tiled form: `forward` on overlapping tiles, blended.

The result is approximate. A tile has less context than the full image, and any global pooling covers only the tile.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uhdm_tools.core.memory import get_available_memory
from uhdm_tools.models.engines.base import Engine, Postprocess
from uhdm_tools.models.engines.eager import EagerEngine, convert_input
from uhdm_tools.models.network import Network
from uhdm_tools.models.padding import plan_padding
from uhdm_tools.models.tiling import TileBounds

# With the weights, the images and the runtime, these keep a 4K image within 8 GB.
MAX_UNTILED_BYTES = 6 * 10**9
MAX_TILE_BYTES = 4 * 10**9
_MIN_BLEND_WEIGHT = 1e-6  # The image's border has only one tile, so no weight may be zero.


@dataclass(frozen=True)
class OverlappingEngine(Engine):
    """Runs any network, in memory that is bounded by the tile size.

    Attributes:
        tile_size: In image pixels. Default: the network's, or else the largest that needs `MAX_TILE_BYTES`.
    """

    model: Network
    device: torch.device
    tile_size: int | None = None
    is_exact = False

    def is_suitable(self, height: int, width: int) -> bool:
        if max(height, width) <= self._get_tile_size():
            return False
        if self.tile_size or self.model.tile_size:
            return True
        if self.device.type == "cuda":
            return not EagerEngine(self.model, self.device).is_suitable(height, width)
        return height * width * self._get_bytes_per_pixel() > min(MAX_UNTILED_BYTES, get_available_memory())

    def run(self, images: Tensor, out: Tensor, postprocess: Postprocess) -> None:
        plan = plan_padding(self.model, *images.shape[2:])
        padded = convert_input(self.model, plan.pad(images / 255))
        predict_tile = self.model.make_tile_predictor(padded)
        tile_size = self._get_tile_size()
        overlap = min(self.model.tile_overlap, tile_size // 2)
        rows, columns = (
            split_axis(length, tile_size, overlap, self.model.size_multiple) for length in padded.shape[2:]
        )
        weighted_sum = torch.zeros_like(padded, dtype=torch.float32)
        weight_sum = torch.zeros_like(weighted_sum[:1, :1])
        for (top, bottom), (left, right) in itertools.product(rows, columns):
            bounds = TileBounds(top, left, bottom, right)
            weights = torch.outer(*(_make_ramp(length, overlap) for length in (bounds.height, bounds.width)))
            weights = weights.to(self.device)
            bounds.crop(weighted_sum, plan.padded_bounds).addcmul_(predict_tile(bounds).float(), weights)
            bounds.crop(weight_sum, plan.padded_bounds).add_(weights)
        out.copy_(postprocess(plan.crop(weighted_sum.div_(weight_sum))))

    def _get_bytes_per_pixel(self) -> int:
        return self.model.activations_per_pixel * self.model.get_dtype().itemsize

    def _get_tile_size(self) -> int:
        size = self.tile_size or self.model.tile_size or math.isqrt(MAX_TILE_BYTES // self._get_bytes_per_pixel())
        return max(2, size // self.model.size_multiple) * self.model.size_multiple


def split_axis(length: int, tile_size: int, overlap: int, multiple: int) -> list[tuple[int, int]]:
    """Return the start and end of the fewest and shortest equal intervals that cover `length` with `overlap`.

    `length`, `tile_size` and all results are multiples of `multiple`, so that strided layers sample each tile on the
    same grid. `overlap` is at most half of `tile_size`.
    """
    if length <= tile_size:
        return [(0, length)]
    unit_count, overlap_units = length // multiple, math.ceil(overlap / multiple)
    count = math.ceil((unit_count - overlap_units) / (tile_size // multiple - overlap_units))
    tile_units = math.ceil((unit_count + (count - 1) * overlap_units) / count)
    starts = (index * (unit_count - tile_units) // (count - 1) for index in range(count))
    return [(start * multiple, (start + tile_units) * multiple) for start in starts]


def _make_ramp(length: int, overlap: int) -> Tensor:
    """Return blend weights that ignore a quarter of `overlap` at each end, then rise linearly over half of it."""
    centers = torch.arange(length) + 0.5
    border_distances = torch.minimum(centers, length - centers)
    return (2 * border_distances / overlap - 0.5).clamp(_MIN_BLEND_WEIGHT, 1)
