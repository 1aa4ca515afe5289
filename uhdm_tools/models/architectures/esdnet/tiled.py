"""ESDNet's full-resolution prediction as a lazy feature map. Tests compare it with `ESDNet.forward`.

Each SAM pools over the full image, so independent tiles would get different fusion weights. Here only the local layers
are tiled, and each pooling covers the full map.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from uhdm_tools.models.tiling import LazyFeatureMap, Tiler

if TYPE_CHECKING:
    from uhdm_tools.models.architectures.esdnet.network import ESDNet, Level, ScaleAwareModule

# A larger full-resolution SAM branch is computed twice, for the pooling and for the sum, instead of being stored.
MAX_STORED_BRANCH_BYTES = 2 * 10**9


def predict_tiled(model: ESDNet, image: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    """Implement `Network.forward_tiled`."""
    dtype = model.get_dtype()
    x = image.pixel_unshuffle().apply_pointwise(lambda tile: tile.to(dtype))
    skips = []
    for level in model.encoder:
        x = _apply_sams(level, _apply_entry(level, x, tiler), tiler)
        skips.append(x)
    x = skips.pop()
    for level in reversed(model.decoder):
        # Rebinding `x` frees the skip connection before the SAMs allocate their maps.
        x = _apply_entry(level, x, tiler)
        x = _apply_sams(level, x, tiler)
        if skips:
            x = skips.pop().concatenate(x.upsample(2))
    output = x.convolve(model.heads[0]).pixel_shuffle().apply_pointwise(Tensor.float)
    return output.apply_pointwise(torch.add, image) if model.config.global_residual else output


def estimate_stored_bytes(model: ESDNet, pixel_count: int) -> int:
    """Implement `Network.estimate_tiled_bytes`: two decoder maps at half resolution are stored at once."""
    return pixel_count // 4 * 2 * model.config.decoder_width * model.get_dtype().itemsize


def _apply_entry(level: Level, x: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    """Apply the level's entry convolution and residual dense block, and store the result."""
    x = x.convolve(level.entry).apply_pointwise(Tensor.relu_)
    return tiler.store(x.apply_dense_block(level.refine, residual=lambda output: output))


def _apply_sams(level: Level, x: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    for sam in level.sams:
        x = apply_sam(sam, x, tiler)
    return x


def apply_sam(sam: ScaleAwareModule, x: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
    """Overwrite the stored map `x` with the SAM's output."""
    weight = sam.get_branch(0).projection.weight
    branch_bytes = x.bounds.height * x.bounds.width * len(weight) * weight.itemsize
    branches = []
    for index, factor in enumerate(sam.scale_factors):
        branch = x.downsample(factor).apply_dense_block(sam.get_branch(index))
        branches.append(branch if factor == 1 and branch_bytes > MAX_STORED_BRANCH_BYTES else tiler.store(branch))
    if sam.fusion is not None:
        gains = sam.fusion([tiler.compute_mean(branch).to(weight.dtype) for branch in branches])
        branches = [branch.apply_pointwise(gain.mul) for branch, gain in zip(branches, gains, strict=True)]
    upsampled = [branch.upsample(factor) for branch, factor in zip(branches, sam.scale_factors, strict=True)]
    return tiler.store(x.apply_pointwise(_add_branches, *upsampled), out=x)


def _add_branches(x: Tensor, first_branch: Tensor, *other_branches: Tensor) -> Tensor:
    return sum(other_branches, first_branch) + x
