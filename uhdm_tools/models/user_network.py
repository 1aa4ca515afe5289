"""The adapter that makes a plain `nn.Module` a `Network`, and validates what it returns."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.models.network import Network, list_scales
from uhdm_tools.models.training_defaults import TrainingDefaults
from uhdm_tools.runtime.out_of_memory import is_allocation_failure
from uhdm_tools.runtime.user_code import describe_error

_POSITIVE_INTEGER_ATTRIBUTES = ("size_multiple", "activations_per_pixel", "tile_size", "tile_overlap")


class UserNetwork(Network):
    """Runs `module`, which may declare the attributes of `Network` that describe its input, tiles and training.

    Args:
        name: What messages and checkpoints call it. Default: the name of its class.
        config: The keyword arguments that built it.
    """

    family = "user"

    def __init__(self, module: nn.Module, name: str | None = None, config: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.module = module
        self.name = name or type(module).__name__
        self.config = dict(config or {})
        self.pad_color = getattr(module, "pad_color", None)
        self.channels_last = getattr(module, "channels_last", False)  # `Tensor.view` can fail on that format.
        self._autocast_dtype: torch.dtype | None = None
        for attribute in _POSITIVE_INTEGER_ATTRIBUTES:
            if (value := getattr(module, attribute, None)) is not None:
                if not isinstance(value, int) or value < 1:
                    raise UserError(f"{self.name}.{attribute} is {value!r}, but must be a positive integer.")
                setattr(self, attribute, value)
        defaults = getattr(module, "training_defaults", {})
        try:
            self.training_defaults = (
                defaults if isinstance(defaults, TrainingDefaults) else TrainingDefaults(**defaults)
            )
        except ValueError as error:
            raise UserError(f"In {self.name}.training_defaults, {error}") from None
        except TypeError:
            field_names = ", ".join(vars(TrainingDefaults()))
            raise UserError(f"{self.name}.training_defaults is {defaults!r}: use a dict of {field_names}.") from None

    def get_dtype(self) -> torch.dtype:
        return torch.float32

    def prepare_inference(self, device: torch.device, dtype: torch.dtype) -> None:
        """Use autocast, as training does: 16-bit weights would fail in a `forward` that creates float32 tensors."""
        self.requires_grad_(False).eval().float().to(device)
        self._autocast_dtype = None if dtype == torch.float32 else dtype

    def predict(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None):
            return super().predict(images)

    def forward(self, images: Tensor) -> Any:
        """Return the module's output unchanged."""
        try:
            # The copy protects the caller's tensor from in-place operators.
            output = self.module(images.clone(memory_format=self.get_memory_format(images.device)))
        except Exception as error:  # The module's own code can raise anything.
            if is_allocation_failure(error):
                raise
            raise UserError(
                f"{self.name} failed on an input of shape {_get_shape(images)}: {describe_error(error)} If it needs "
                f"sizes that are multiples of more than {self.size_multiple}, set its attribute size_multiple."
            ) from error
        if not _is_valid_output(output, images):
            raise UserError(
                f"{self.name} returned {_describe_output(output)} for an input of shape {_get_shape(images)}: return "
                "a floating-point tensor of the input's shape, or a list of it and smaller scales."
            )
        return output


def as_network(module: nn.Module, name: str | None = None, config: Mapping[str, Any] | None = None) -> Network:
    """Return `module` if its own class is registered or it is already adapted, or else a `UserNetwork` around it."""
    if isinstance(module, Network) and "family" in vars(type(module)):
        return module
    return UserNetwork(module, name, config)


def hash_user_code(model: Network) -> str:
    """Return a short digest of a user's network's name, layers and source files, or "" for a registered network.

    A cache of outputs needs it besides the weights, because editing `forward` does not change a checkpoint.
    """
    if not isinstance(model, UserNetwork):
        return ""
    digest = hashlib.sha256(f"{model.name}{model.module}".encode())
    for module_class in dict.fromkeys(map(type, model.module.modules())):
        with suppress(TypeError, OSError):  # A class from a notebook has no file.
            digest.update(Path(inspect.getfile(module_class)).read_bytes())
    return digest.hexdigest()[:12]


def copy_module[M: nn.Module](module: M) -> M:
    """Return a deep copy. Tensor attributes with a gradient history, as `weight_norm` leaves, are detached."""
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    memo = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(module, memo)


def _is_valid_output(output: Any, images: Tensor) -> bool:
    prediction = getattr(output, "prediction", output)
    scales = prediction if isinstance(prediction, (list, tuple)) else [prediction]
    are_images = all(
        isinstance(scale, Tensor)
        and scale.is_floating_point()
        and scale.ndim == 4
        and scale.shape[:2] == images.shape[:2]
        for scale in scales
    )
    return bool(scales) and are_images and list_scales(scales)[0].shape == images.shape


def _get_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape))


def _describe_output(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"shape {_get_shape(output)}" + ("" if output.is_floating_point() else f" of {output.dtype}")
    if isinstance(output, (list, tuple)):
        return f"[{', '.join(map(_describe_output, output))}]"
    return "None" if output is None else f"a {type(output).__name__}"
