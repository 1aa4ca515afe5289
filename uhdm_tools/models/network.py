"""The base class of demoiréing networks: everything that training and the engines need to know about one."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.models.tiling import LazyFeatureMap, TileBounds, Tiler
from uhdm_tools.models.training_defaults import TrainingDefaults, adapt_to_protocol

Predictions = tuple[Tensor, Tensor, Tensor]
"""Unclamped RGB at full, half and quarter resolution."""

PadColor = tuple[float, float, float] | None
"""RGB in [0, 1] for constant padding, or None to replicate the edge pixels."""

VggLoader = Callable[[Sequence[str]], nn.Module]
"""Takes VGG layer names such as "relu1_2". Returns a frozen module that maps (B, 3, H, W), without normalizing it, to
the list of those activations."""


class FrameContext(NamedTuple):
    """The full frames that a batch of training crops comes from."""

    moire: Tensor
    """RGB in [0, 1], reduced to (B, 3, context_size, context_size)."""
    target: Tensor
    box: Tensor
    """float32 (B, 4): each crop's left, top, right and bottom, as fractions of its frame's size."""


def list_scales(output: Any) -> list[Tensor]:
    """Return the RGB predictions in the result of a network's `forward`, largest first."""
    output = getattr(output, "prediction", output)
    return [output] if isinstance(output, Tensor) else sorted(output, key=lambda scale: -scale.shape[-1])


class Network(nn.Module):
    """A demoiréing network. Subclasses override the attributes that differ, in the class or in `__init__`.

    `forward` maps (B, 3, H, W) RGB in [0, 1] to an unclamped tensor of that shape, to a sequence of it and smaller
    scales, or to an object that has either as its attribute `prediction`.

    Attributes:
        family: The name under which checkpoints store the architecture. `register_network` sets it.
        config: The frozen dataclass that the constructor took.
        size_multiple: H and W must be multiples of this.
        pad_color: How an image is padded to `size_multiple`.
        activations_per_pixel: Upper bound on the tensor elements that `forward` holds at once without gradients,
            per input pixel.
        tile_size: Without a tiled form, larger images are always restored in overlapping tiles of at most this many
            pixels square. By default, only images that need too much memory are.
        tile_overlap: Minimum overlap of those tiles, in pixels.
        channels_last: Whether to use that memory format on devices where it is faster.
        is_static: `forward` applies the same operators to every input of one shape, never reads a tensor's values in
            Python, and modifies a tensor in place only before another operator has received it. This enables CUDA
            graphs, kernel fusion and automatic compilation. Subclasses do not inherit it.
        stages: The names of the parts of training, in order, if there are several. `stage` is the current one.
        context_size: If set, `forward_training` receives a `FrameContext` of this many pixels square.
    """

    family: ClassVar[str]
    config: Any
    size_multiple: int = 32
    pad_color: PadColor = None
    activations_per_pixel: int = 1500
    tile_size: int | None = None
    tile_overlap: int = 128
    channels_last: bool = True
    is_static: ClassVar[bool] = False
    training_defaults = TrainingDefaults()
    stages: tuple[str, ...] = ()
    stage: str | None = None
    context_size: int | None = None

    def get_training_defaults(self, protocol: BenchmarkProtocol) -> TrainingDefaults:
        """Return the hyperparameters for a dataset that is scored under `protocol`."""
        return adapt_to_protocol(self.training_defaults, protocol)

    def build_loss(self, load_vgg: VggLoader) -> nn.Module:
        """Return the `native` loss, which maps the result of `forward` and the ground truth to a scalar."""
        raise UserError("--loss is native, but this network defines no loss of its own: choose another.")

    def forward_training(self, moire: Tensor, target: Tensor, context: FrameContext | None) -> tuple[Any, Tensor]:
        """Return the two arguments of the loss for a batch of crops. `context` is None if they have no frames."""
        return self(moire), target

    def get_dtype(self) -> torch.dtype:
        """Return the dtype of the weights."""
        return next(self.parameters()).dtype

    def get_memory_format(self, device: torch.device) -> torch.memory_format:
        """Return the format of the weights and inputs. On MPS, channels-last is slow (PyTorch issue 193349)."""
        return torch.channels_last if self.channels_last and device.type != "mps" else torch.contiguous_format

    def prepare_inference(self, device: torch.device, dtype: torch.dtype) -> None:
        """Freeze the network and convert it, in place, to run on `device` in the precision `dtype`."""
        self.requires_grad_(False).eval()
        self.to(device, dtype, memory_format=self.get_memory_format(device))  # type: ignore[call-overload]

    def predict(self, images: Tensor) -> Tensor:
        """Return the full-resolution prediction of `forward`."""
        return list_scales(self(images))[0]

    def make_tile_predictor(self, images: Tensor) -> Callable[[TileBounds], Tensor]:
        """Return a function that predicts one overlapping tile of the padded `images`. Override it to share work."""
        image_bounds = TileBounds(0, 0, *images.shape[2:])
        return lambda tile_bounds: self.predict(tile_bounds.crop(images, image_bounds))

    @property
    def has_tiled_form(self) -> bool:
        return type(self).forward_tiled is not Network.forward_tiled

    def forward_tiled(self, image: LazyFeatureMap, tiler: Tiler) -> LazyFeatureMap:
        """Return `forward`'s full-resolution prediction, equal up to rounding, computed in tiles. Optional.

        `image` and the result are float32 (1, 3, H, W); the feature maps have the dtype of the weights. Only the
        tiled engine calls this.
        """
        raise NotImplementedError(f"{type(self).__name__} has no tiled form.")

    def estimate_tiled_bytes(self, pixel_count: int) -> int:
        """Return a lower bound on the memory that `forward_tiled` needs for an image of `pixel_count` pixels."""
        return 0


def has_static_graph(model: nn.Module) -> bool:
    """Return whether the class of `model` itself sets `Network.is_static`. A subclass may have changed `forward`."""
    return bool(vars(type(model)).get("is_static"))
