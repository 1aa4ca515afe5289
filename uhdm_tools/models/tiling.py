"""Lazy feature maps, computed in tiles with the same result as an untiled pass.

A `LazyFeatureMap` computes any rectangle of a feature map on request, by reading that rectangle and the halo that it
needs from its inputs. Nothing runs until a `Tiler` stores or averages a map. Only stored maps take image-sized memory;
all other tensors are tile-sized, so they stay in the cache and the allocator reuses them.
"""

import math
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.core.prefetch import prefetch
from uhdm_tools.models.blocks import DenseBlock, resize
from uhdm_tools.runtime.allocator import allocate_large_tensor

_PREFETCHED_TILES_PER_THREAD = 3


class TileBounds(NamedTuple):
    """A rectangle of a feature map, in that map's pixels. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    def expand(self, margin: int) -> "TileBounds":
        return TileBounds(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def translate(self, down: int, right: int) -> "TileBounds":
        return TileBounds(self.top + down, self.left + right, self.bottom + down, self.right + right)

    def scale(self, factor: float) -> "TileBounds":
        """Return the smallest bounds that cover this rectangle on a map of `factor` times the size."""
        top, left, bottom, right = (edge * factor for edge in self)
        return TileBounds(math.floor(top), math.floor(left), math.ceil(bottom), math.ceil(right))

    def intersect(self, other: "TileBounds") -> "TileBounds":
        return TileBounds(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def get_margins(self, outer: "TileBounds") -> tuple[int, int, int, int]:
        """Return the distances to the edges of `outer` in `F.pad`'s order: left, right, top, bottom."""
        return self.left - outer.left, outer.right - self.right, self.top - outer.top, outer.bottom - self.bottom

    def crop(self, x: Tensor, x_bounds: "TileBounds") -> Tensor:
        """Return a view of this rectangle in `x`, a (B, C, H, W) tensor that covers `x_bounds`."""
        top, left, bottom, right = self.translate(-x_bounds.top, -x_bounds.left)
        return x[:, :, top:bottom, left:right]


@dataclass(frozen=True)
class LazyFeatureMap:
    """A (1, C, H, W) feature map. Methods that return a map only compose functions and compute nothing.

    Attributes:
        bounds: (0, 0, H, W).
        read: Computes a rectangle inside `bounds` as (1, C, height, width). The result can be a view of stored values.
    """

    bounds: TileBounds
    read: Callable[[TileBounds], Tensor]

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        """Return a stored map, whose `read` gives views of `x`."""
        bounds = TileBounds(0, 0, x.shape[2], x.shape[3])
        return cls(bounds, lambda region: region.crop(x, bounds))

    def read_padded(self, region: TileBounds) -> Tensor:
        """Read `region`, with zeros where it extends beyond `bounds`."""
        inside = region.intersect(self.bounds)
        return self.read(region) if inside == region else F.pad(self.read(inside), inside.get_margins(region))

    def crop(self, bounds: TileBounds) -> "LazyFeatureMap":
        return LazyFeatureMap(
            TileBounds(0, 0, bounds.height, bounds.width),
            lambda region: self.read(region.translate(bounds.top, bounds.left)),
        )

    def apply_pointwise(self, function: Callable[..., Tensor], *others: "LazyFeatureMap") -> "LazyFeatureMap":
        """Apply `function`, whose receptive field is one pixel, to this map and `others` of the same bounds."""
        return LazyFeatureMap(self.bounds, lambda region: function(*(x.read(region) for x in (self, *others))))

    def concatenate(self, other: "LazyFeatureMap") -> "LazyFeatureMap":
        """Append the channels of `other`."""
        return self.apply_pointwise(lambda *tiles: torch.cat(tiles, dim=1), other)

    def convolve(self, layer: nn.Conv2d) -> "LazyFeatureMap":
        """Apply `layer`, an undilated convolution from `make_conv`."""
        stride, halo = layer.stride[0], layer.kernel_size[0] // 2
        convolve = prepare_convolution(layer)
        return LazyFeatureMap(
            self.bounds.scale(1 / stride),
            lambda region: convolve(self.read_padded(region.scale(stride).expand(halo))),
        )

    def downsample(self, factor: int) -> "LazyFeatureMap":
        """Apply `resize(x, 1 / factor)`."""
        return LazyFeatureMap(
            self.bounds.scale(1 / factor), lambda region: resize(self.read(region.scale(factor)), 1 / factor)
        )

    def upsample(self, factor: int) -> "LazyFeatureMap":
        """Apply `resize(x, factor)`."""

        def read(region: TileBounds) -> Tensor:
            source = region.scale(1 / factor).expand(1).intersect(self.bounds)
            return region.crop(resize(self.read(source), factor), source.scale(factor))

        return self if factor == 1 else LazyFeatureMap(self.bounds.scale(factor), read)

    def pixel_shuffle(self) -> "LazyFeatureMap":
        """Apply `F.pixel_shuffle(x, 2)`."""

        def read(region: TileBounds) -> Tensor:
            source = region.scale(1 / 2)
            return region.crop(F.pixel_shuffle(self.read(source), 2), source.scale(2))

        return LazyFeatureMap(self.bounds.scale(2), read)

    def pixel_unshuffle(self) -> "LazyFeatureMap":
        """Apply `F.pixel_unshuffle(x, 2)`."""
        return LazyFeatureMap(self.bounds.scale(1 / 2), lambda region: F.pixel_unshuffle(self.read(region.scale(2)), 2))

    def apply_dense_block(
        self, block: DenseBlock, residual: Callable[[Tensor], Tensor] | None = None
    ) -> "LazyFeatureMap":
        """Apply `block(x)`, or `x + residual(block(x))` with a pointwise `residual`."""
        halo = sum(layer.dilation[0] for layer in block.layers) + block.projection.kernel_size[0] // 2
        convolutions = [prepare_convolution(layer) for layer in block.layers]
        project = prepare_convolution(block.projection)

        def read(region: TileBounds) -> Tensor:
            feature_bounds = region.expand(halo)
            inside = feature_bounds.intersect(self.bounds)
            x = self.read(inside)
            # The layers fill one buffer from its last channel to its first, so nothing is concatenated.
            features = _allocate_tile(x, block.projection.in_channels, feature_bounds.height, feature_bounds.width)
            input_channels = features[:, -x.shape[1] :]
            inside.crop(input_channels, feature_bounds).copy_(x)
            self._zero_out_of_bounds(input_channels, feature_bounds)
            for layer, convolve in zip(block.layers, convolutions, strict=True):
                layer_input = features[:, -layer.in_channels :]
                # Each layer consumes its dilation from the halo.
                output_bounds = feature_bounds.expand(-layer.dilation[0])
                features, feature_bounds = output_bounds.crop(features, feature_bounds), output_bounds
                layer_output = features[:, -layer.in_channels - layer.out_channels : -layer.in_channels]
                convolve(layer_input, relu=True, out=layer_output)
                self._zero_out_of_bounds(layer_output, feature_bounds)
            output = project(features)
            return output if residual is None else residual(output).add_(region.crop(x, inside))

        return LazyFeatureMap(self.bounds, read)

    def _zero_out_of_bounds(self, x: Tensor, x_bounds: TileBounds) -> None:
        """Zero the part of `x` outside this map, where an untiled pass gives the next layer zero padding."""
        inside = x_bounds.intersect(self.bounds)
        if inside != x_bounds:
            top, left, bottom, right = inside.translate(-x_bounds.top, -x_bounds.left)
            x[:, :, :top] = x[:, :, bottom:] = 0
            x[..., :left] = x[..., right:] = 0


def _allocate_tile(like: Tensor, channel_count: int, height: int, width: int) -> Tensor:
    """Return an uninitialized channels-last (1, channel_count, height, width) with the dtype and device of `like`."""
    return like.new_empty(1, height, width, channel_count).permute(0, 3, 1, 2)


def prepare_convolution(layer: nn.Conv2d) -> Callable[..., Tensor]:
    """Return the fastest function `(x, *, relu=False, out=None)` that applies `layer` without its padding."""
    if layer.weight.is_cpu and layer.weight.dtype == torch.float32:
        from uhdm_tools.models.cpu_kernels.convolution import CompiledConvolution  # Loads LLVM.

        if CompiledConvolution.supports(layer):
            return CompiledConvolution(layer)

    def convolve(x: Tensor, *, relu: bool = False, out: Tensor | None = None) -> Tensor:
        result = convolve_unpadded(layer, x)
        result = result.relu_() if relu else result
        return result if out is None else out.copy_(result)

    return convolve


def convolve_unpadded(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """Apply `layer` without its padding to the tile `x`, which includes the halo. The result is channels-last."""
    # Dilation does not change a 1 x 1 convolution, but without it single-threaded torch selects a slower kernel than
    # oneDNN's.
    dilation = 2 if layer.kernel_size[0] == 1 and x.is_cpu else layer.dilation
    x = x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, 0, dilation)


@dataclass(frozen=True)
class Tiler:
    """Computes lazy feature maps.

    Attributes:
        tile_size: Maximum tile height and width, in each map's own pixels. It must exceed twice the halo of any map.
        thread_count: Number of tiles computed concurrently.
    """

    tile_size: int
    thread_count: int = 1

    def store(self, source: LazyFeatureMap, out: LazyFeatureMap | None = None) -> LazyFeatureMap:
        """Compute `source` once and return it as a stored map.

        Args:
            out: A stored map of the same shape to overwrite. `source` may read from it.
        """
        # A tile's old values are needed until its last neighbor, one row down and one column right, is computed.
        write_delay = 0 if out is None else math.ceil(source.bounds.width / self.tile_size) + 1
        pending: deque[tuple[TileBounds, Tensor]] = deque()
        with closing(self._iter_tiles(source, lambda tile: tile)) as tiles:
            for region, tile in tiles:
                out = out or _allocate_map(source.bounds, tile)
                pending.append((region, tile))
                if len(pending) > write_delay:
                    region, tile = pending.popleft()
                    out.read(region).copy_(tile)
        assert out is not None
        for region, tile in pending:
            out.read(region).copy_(tile)
        return out

    def compute_mean(self, source: LazyFeatureMap) -> Tensor:
        """Return the global average of `source` as float32 (1, C, 1, 1)."""
        tile_sums = self._iter_tiles(source, lambda tile: tile.float().sum((2, 3), keepdim=True))
        # Accumulate at once: small tensors kept alive between the tiles' large ones fragment the heap by gigabytes.
        total = reduce(torch.add, (tile_sum for _, tile_sum in tile_sums))
        return total / (source.bounds.height * source.bounds.width)

    def _iter_tiles(
        self, source: LazyFeatureMap, postprocess: Callable[[Tensor], Tensor]
    ) -> Generator[tuple[TileBounds, Tensor], None, None]:
        """Yield the bounds and `postprocess(tile)` of every tile, in row-major order."""
        regions = [
            TileBounds(top, left, bottom, right)
            for top, bottom in self._split_axis(source.bounds.height)
            for left, right in self._split_axis(source.bounds.width)
        ]

        @torch.inference_mode()  # The mode is thread-local, so the caller's does not apply.
        def compute_tile(region: TileBounds) -> Tensor:
            return postprocess(source.read(region))

        if self.thread_count == 1:
            yield from ((region, compute_tile(region)) for region in regions)
            return
        buffer_size = _PREFETCHED_TILES_PER_THREAD * self.thread_count
        with closing(prefetch(compute_tile, regions, self.thread_count, buffer_size)) as futures:
            yield from ((region, future.result()) for region, future in futures)

    def _split_axis(self, length: int) -> list[tuple[int, int]]:
        """Return the start and end of the fewest near-equal intervals of at most `tile_size` that cover `length`."""
        count = math.ceil(length / self.tile_size)
        return [(length * index // count, length * (index + 1) // count) for index in range(count)]


def _allocate_map(bounds: TileBounds, tile: Tensor) -> LazyFeatureMap:
    """Return an uninitialized channels-last map with the channel count, dtype and device of `tile`."""
    storage = allocate_large_tensor((1, bounds.height, bounds.width, tile.shape[1]), tile.dtype, tile.device)
    return LazyFeatureMap.from_tensor(storage.permute(0, 3, 1, 2))
