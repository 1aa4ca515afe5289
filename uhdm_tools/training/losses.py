"""The multi-scale losses of ESDNet (Yu et al., ECCV 2022) and MBCNN (Zheng et al., CVPR 2020), and users' losses.

All images are (N, 3, H, W) RGB in [0, 1].
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from uhdm_tools.core.errors import UserError
from uhdm_tools.metrics.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uhdm_tools.metrics.vgg import Vgg16
from uhdm_tools.models.network import list_scales
from uhdm_tools.runtime.out_of_memory import is_allocation_failure
from uhdm_tools.runtime.user_code import describe_error, get_callable_name, import_callable

VGG_INPUT_SIZE = (224, 224)
SOBEL_KERNELS = (
    ((1, 2, 1), (0, 0, 0), (-1, -2, -1)),
    ((1, 0, -1), (2, 0, -2), (1, 0, -1)),
    ((2, 1, 0), (1, 0, -1), (0, -1, -2)),
    ((0, 1, 2), (-1, 0, 1), (-2, -1, 0)),
)


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize to `size` (height, width) bilinearly and without antialiasing, as ESDNet's released code does."""
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    return functional.interpolate(images, size=tuple(size), mode="bilinear", align_corners=False)


class PerceptualLoss(nn.Module):
    """L1 distance between the features of `vgg`'s last block, with both images resized to `VGG_INPUT_SIZE`."""

    mean: Tensor
    std: Tensor

    def __init__(self, vgg: Vgg16) -> None:
        super().__init__()
        self.vgg = vgg
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return (self._extract_features(output) - self._extract_features(target)).abs().mean(dtype=torch.float32)

    def _extract_features(self, images: Tensor) -> Tensor:
        return self.vgg((resize_images(images, VGG_INPUT_SIZE) - self.mean) / self.std)[-1]


class SobelLoss(nn.Module):
    """MBCNN's advanced Sobel loss: L1 distance between four signed directional responses per channel, unpadded."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kernels", torch.tensor(SOBEL_KERNELS * 3, dtype=torch.float32).unsqueeze(1))

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        # The filters are linear, so the difference is filtered once. This also preserves precision under autocast.
        return functional.conv2d(output - target, self.kernels, groups=3).abs().mean(dtype=torch.float32)


class MultiScaleLoss(nn.Module):
    """Deep supervision: the sum over output scales of L1 plus `auxiliary_weight` times `auxiliary_loss`."""

    def __init__(self, auxiliary_loss: nn.Module | None = None, auxiliary_weight: float = 1.0) -> None:
        super().__init__()
        self.auxiliary_loss = auxiliary_loss
        self.auxiliary_weight = auxiliary_weight

    def forward(self, outputs: Any, ground_truth: Tensor) -> Tensor:
        """Compare each scale of a network's `outputs` with `ground_truth`, (N, 3, H, W), resized to match."""
        terms = []
        for output in list_scales(outputs):
            output = output.float()
            target = resize_images(ground_truth, output.shape[-2:])
            terms.append(functional.l1_loss(output, target))
            if self.auxiliary_loss is not None:
                terms.append(self.auxiliary_weight * self.auxiliary_loss(output, target))
        return torch.stack(terms).sum()


class UserLoss(nn.Module):
    """The sum over output scales of the user's `loss(prediction, target)`, which must return a scalar.

    A loss whose attribute `takes_raw_output` is true is called once instead, with the network's output unchanged.

    Args:
        source: A reference, or a class, a function or an instance.
        arguments: Keyword arguments of the class or function.
    """

    def __init__(self, source: str | Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.name = get_callable_name(source)
        loss = import_callable(source, "--loss") if isinstance(source, str) else source
        if isinstance(loss, type):
            loss, arguments = self._call(partial(loss, **arguments)), {}
        self.loss, self.arguments = loss, arguments
        self.requires_grad_(False)  # The optimizer and the checkpoints hold only the network.

    def forward(self, outputs: Any, ground_truth: Tensor) -> Tensor:
        if getattr(self.loss, "takes_raw_output", False):
            return self._compute_term(outputs, ground_truth)
        scales = [scale.float() for scale in list_scales(outputs)]
        terms = [self._compute_term(scale, resize_images(ground_truth, scale.shape[-2:])) for scale in scales]
        return torch.stack(terms).sum()

    def _compute_term(self, output: Any, target: Tensor) -> Tensor:
        term = self._call(partial(self.loss, output, target, **self.arguments))
        if not isinstance(term, Tensor) or term.numel() != 1:
            result = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
            raise UserError(f"The loss {self.name} returned {result}: return a scalar tensor.")
        if torch.is_grad_enabled() and not term.requires_grad:
            raise UserError(
                f"The loss {self.name} returned a value without a gradient: compute it from the prediction."
            )
        return term.reshape(())

    def _call(self, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except Exception as error:  # The user's code can raise anything.
            if is_allocation_failure(error):
                raise
            raise UserError(f"The loss {self.name} failed: {describe_error(error)}") from error
