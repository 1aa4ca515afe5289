"""The L1 terms that the comparison networks' losses share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Maps (B, 3, H, W), without normalizing it, to the activations at the architecture's `VGG_LAYERS`, in that order.
FeatureExtractor = Callable[[Tensor], Sequence[Tensor]]


def compute_l1(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error, accumulated in float32."""
    return (prediction - target).abs().mean(dtype=torch.float32)


def compute_feature_l1(vgg: FeatureExtractor, prediction: Tensor, target: Tensor, weights: Sequence[float]) -> Tensor:
    """The weighted sum of L1 errors over the first `len(weights)` layers that `vgg` returns."""
    predicted, expected = vgg(prediction), vgg(target)
    terms = [weight * compute_l1(predicted[index], expected[index]) for index, weight in enumerate(weights)]
    return torch.stack(terms).sum()
