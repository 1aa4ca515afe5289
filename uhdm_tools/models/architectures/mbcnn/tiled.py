"""MBCNN's full-resolution prediction as a lazy feature map. Tests compare it with `MBCNN.forward`.

Each global tone mapping block pools over the full image, so independent tiles would get different gains. Here only the
local layers are tiled, and each pooling covers the full map.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional as F

from uhdm_tools.models.architectures.esdnet.tiled import apply_sam
from uhdm_tools.models.tiling import LazyFeatureMap, Tiler, convolve_unpadded

if TYPE_CHECKING:
    from uhdm_tools.models.architectures.mbcnn.network import MBCNN, Branch, GlobalToneBlock, TextureBlock


def predict_tiled(model: MBCNN, image: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    """Implement `Network.forward_tiled`."""
    dtype = model.get_dtype()
    x = image.pixel_unshuffle().apply_pointwise(lambda tile: tile.to(dtype))
    skips = []
    for branch in (model.fine, model.middle, model.coarse):
        x = x.convolve(branch.entry).apply_pointwise(Tensor.relu_)
        x = _apply_texture_block(branch.texture, x, tiler)
        skips.append(x)
    x = _predict_branch(model.coarse, skips.pop(), tiler)
    for branch in (model.middle, model.fine):
        skip = skips.pop()
        x = tiler.store(x).concatenate(skip)
        x = tiler.store(x.convolve(branch.merge).apply_pointwise(Tensor.relu_), out=skip)
        x = _apply_global_tone_block(branch.merged_tone, x, tiler)
        x = _apply_texture_block(branch.merged_texture, x, tiler, out=skip)
        x = _predict_branch(branch, x, tiler)
    return x.apply_pointwise(Tensor.float)


def estimate_stored_bytes(model: MBCNN, pixel_count: int) -> int:
    """Implement `Network.estimate_tiled_bytes`: maps at 1/2, 1/4 and 1/8 resolution are stored at once."""
    stored_pixel_count = pixel_count // 4 + pixel_count // 16 + pixel_count // 64
    return stored_pixel_count * model.config.width * model.get_dtype().itemsize


def _apply_texture_block(
    block: TextureBlock, x: LazyFeatureMap, tiler: Tiler, out: LazyFeatureMap | None = None
) -> LazyFeatureMap:
    """Apply `block`, and store the result as `Tiler.store` does."""
    weight, bias = block.fuse_linear_layers()
    x = tiler.store(
        x.apply_dense_block(block.spectrum, residual=lambda spectrum: F.conv2d(spectrum, weight, bias)), out
    )
    return x if block.sam is None else apply_sam(block.sam, x, tiler)


def _apply_global_tone_block(block: GlobalToneBlock, x: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    pooled = tiler.compute_mean(x.convolve(block.downsample).apply_pointwise(Tensor.relu_))
    gains = block.gains(pooled.flatten(1).to(block.expand.weight.dtype))[:, :, None, None]

    def apply_gains(tile: Tensor) -> Tensor:
        expanded = convolve_unpadded(block.expand, tile).relu_()
        return convolve_unpadded(block.reduce, expanded.mul_(gains)).relu_()

    return x.apply_pointwise(apply_gains)


def _predict_branch(branch: Branch, x: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    """Apply the branch's global and local tone mapping and its head."""
    x = _apply_global_tone_block(branch.global_tone, x, tiler)
    x = x.apply_dense_block(branch.local_tone).apply_pointwise(Tensor.relu_)
    return x.convolve(branch.head).pixel_shuffle()
