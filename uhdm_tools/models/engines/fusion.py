"""Operator fusion by deferred evaluation.

Under `FusionMode` a network's own `forward` runs unchanged, but convolutions, concatenations, bilinear resizing, sums
and per-channel gains return a `DeferredTensor`, which is computed when another operator needs its values. Evaluation is
in destination-passing style (Shaikhha et al., 2017), so that:

- the layers of a dense block write into slices of one buffer, and no concatenation copies anything;
- bias, ReLU and a residual connection are the epilogue of their convolution;
- a weighted sum of resized feature maps is one kernel;
- outputs that nothing reads are never computed.

The network may modify a tensor in place only before any other operator has received it.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from uhdm_tools.models.engines import triton_kernels

CHANNEL_ALIGNMENT = 16
"""Channel slices and pixel strides are multiples of this, which keeps the kernels' accesses vectorized."""
_EXACT_SCALE_FACTORS = (0.25, 0.5, 2, 4)
_METADATA_GETTERS = {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.device.__get__, Tensor.size, Tensor.dim}  # type: ignore[attr-defined]
_creation_counter = itertools.count()


@dataclass(frozen=True)
class _Convolution:
    source: Tensor
    weight: Tensor
    bias: Tensor
    stride: int
    dilation: int
    relu: bool = False
    residual: Tensor | None = None

    def write(self, output: Tensor) -> None:
        # The source comes first: in a dense block it evaluates the residual into the block's buffer.
        source = _to_pixels(self.source)
        residual = None if self.residual is None else _to_pixels(self.residual)
        weight = _align_channels(self.weight)
        triton_kernels.conv2d(
            source, weight, self.bias, _to_pixels(output), self.stride, self.dilation, self.relu, residual
        )


@dataclass(frozen=True)
class _Concatenation:
    parts: Sequence[Tensor]

    def write(self, output: Tensor) -> None:
        slices = output.split([part.shape[1] for part in self.parts], dim=1)
        # Oldest first, so that a part is in its slice before a later part reads it.
        pairs = zip(self.parts, slices, strict=True)
        for part, destination in sorted(pairs, key=lambda pair: getattr(pair[0], "creation_index", -1)):
            if isinstance(part, DeferredTensor) and part.operation is not None:
                part.evaluate_into(destination)
            else:
                _Sum([_Term(part)]).write(destination)


class _Term(NamedTuple):
    source: Tensor
    gain: Tensor | None = None


@dataclass(frozen=True)
class _Sum:
    """Each term is resized to the output's size, and multiplied by its per-channel gain."""

    terms: Sequence[_Term]

    def write(self, output: Tensor) -> None:
        sources = [_to_pixels(term.source) for term in self.terms]
        triton_kernels.sum_resized(sources, [term.gain for term in self.terms], _to_pixels(output))


@dataclass(frozen=True)
class _PixelShuffle:
    """Deferred so that an unread prediction does not evaluate its convolution."""

    source: Tensor
    factor: int

    def write(self, output: Tensor) -> None:
        blocks = evaluate_tensor(self.source).unflatten(1, (-1, self.factor, self.factor)).permute(0, 1, 4, 2, 5, 3)
        output.view(blocks.shape).copy_(blocks)


_Operation = _Convolution | _Concatenation | _Sum | _PixelShuffle


class DeferredTensor(Tensor):
    """A (1, C, H, W) tensor that holds either its pending `operation` or its `value`."""

    operation: _Operation | None
    value: Tensor
    creation_index: int

    def __new__(cls, operation: _Operation, shape: Sequence[int], like: Tensor) -> "DeferredTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        tensor.operation = operation
        tensor.creation_index = next(_creation_counter)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{function} received a DeferredTensor outside FusionMode: call evaluate_tensor first.")

    def evaluate_into(self, destination: Tensor) -> None:
        assert self.operation is not None
        self.operation.write(destination)
        self.operation, self.value = None, destination  # Releases the operands' memory.


def evaluate_tensor(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the values of `tensor`."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    if isinstance(tensor.operation, _PixelShuffle):  # Alignment would pad an RGB image to 16 channels.
        layout = torch.channels_last
        tensor.evaluate_into(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device, memory_format=layout))
    elif tensor.operation is not None:
        tensor.evaluate_into(_allocate_aligned(tensor))
    return tensor.value


def _allocate_aligned(like: Tensor) -> Tensor:
    batch_size, channels, height, width = like.shape
    pixel_stride = channels + -channels % (CHANNEL_ALIGNMENT if channels < 64 else 2 * CHANNEL_ALIGNMENT)
    buffer = torch.empty((batch_size, height, width, pixel_stride), dtype=like.dtype, device=like.device)
    return buffer.permute(0, 3, 1, 2)[:, :channels]


def _align_channels(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy, as a channel slice of a channels-last buffer with an aligned pixel stride."""
    _, _, height, width = tensor.shape
    pixel_stride = tensor.stride(3)
    strides = (height * width * pixel_stride, 1, width * pixel_stride, pixel_stride)
    if (
        tensor.stride() == strides
        and pixel_stride % CHANNEL_ALIGNMENT == tensor.storage_offset() % CHANNEL_ALIGNMENT == 0
    ):
        return tensor
    return _allocate_aligned(tensor).copy_(tensor)


def _to_pixels(tensor: Tensor) -> Tensor:
    """(1, C, H, W) -> (H, W, C), evaluated and aligned."""
    return _align_channels(evaluate_tensor(tensor))[0].permute(1, 2, 0)


def _get_operation(tensor: object) -> _Operation | None:
    return tensor.operation if isinstance(tensor, DeferredTensor) else None


def _is_feature_map(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == 4 and tensor.shape[0] == 1


def _has_aligned_channels(tensor: Any) -> bool:
    return _is_feature_map(tensor) and tensor.shape[1] % CHANNEL_ALIGNMENT == 0


def _get_terms(tensor: Tensor) -> Sequence[_Term]:
    operation = _get_operation(tensor)
    return operation.terms if isinstance(operation, _Sum) else [_Term(tensor)]


# Each handler has its operator's signature, and returns None for arguments that the kernels do not support.


def _defer_conv2d(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    stride, padding, dilation = (
        (value, value) if isinstance(value, int) else tuple(value) for value in (stride, padding, dilation)
    )
    if bias is None or not _is_feature_map(source):
        return None
    output_channels, input_channels, kernel_size, kernel_width = weight.shape
    _, channels, height, width = source.shape
    is_supported = (
        groups == 1
        and channels == input_channels
        and kernel_size == kernel_width
        and kernel_size % 2 == 1
        and dilation[0] == dilation[1]
        and padding == (kernel_size // 2 * dilation[0],) * 2
        and stride in ((1, 1), (2, 2))
        and height % stride[0] == width % stride[0] == 0
    )
    if not is_supported:
        return None
    shape = (1, output_channels, height // stride[0], width // stride[0])
    return DeferredTensor(_Convolution(source, weight, bias, stride[0], dilation[0]), shape, source)


def _defer_relu(tensor: Tensor) -> DeferredTensor | None:
    operation = _get_operation(tensor)
    if not isinstance(operation, _Convolution) or operation.residual is not None:
        return None
    return DeferredTensor(replace(operation, relu=True), tensor.shape, tensor)


def _defer_relu_in_place(tensor: DeferredTensor) -> Tensor | None:
    if (activated := _defer_relu(tensor)) is None:
        return None
    tensor.operation = activated.operation
    return tensor


def _defer_cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if dim != 1 or not all(map(_has_aligned_channels, tensors)) or not any(map(_get_operation, tensors)):
        return None
    if any(tensor.shape[2:] != tensors[0].shape[2:] for tensor in tensors):
        return None
    shape = (1, sum(tensor.shape[1] for tensor in tensors), *tensors[0].shape[2:])
    return DeferredTensor(_Concatenation(list(tensors)), shape, tensors[0])


def _defer_interpolate(source: Tensor, *, scale_factor: Any, mode: str, **options: Any) -> Tensor | None:
    if mode != "bilinear" or any(options.values()) or scale_factor not in _EXACT_SCALE_FACTORS:
        return None
    if not _has_aligned_channels(source) or any(length * scale_factor % 1 for length in source.shape[2:]):
        return None
    terms = _get_terms(source)
    if len(terms) > 1 or terms[0].source.shape != source.shape:
        terms = [_Term(source)]
    shape = (*source.shape[:2], *(int(length * scale_factor) for length in source.shape[2:]))
    return DeferredTensor(_Sum(terms), shape, source)


def _defer_mul(tensor: Tensor, gain: Any) -> Tensor | None:
    if not (_has_aligned_channels(tensor) and _is_feature_map(gain) and gain.shape[1:] == (tensor.shape[1], 1, 1)):
        return None
    return DeferredTensor(_Sum([_Term(tensor, evaluate_tensor(gain).contiguous())]), tensor.shape, tensor)


def _defer_add(first: Tensor, second: Any, alpha: float = 1) -> Tensor | None:
    if alpha != 1 or not (_has_aligned_channels(first) and _is_feature_map(second) and first.shape == second.shape):
        return None
    operation = _get_operation(second)
    if isinstance(operation, _Convolution) and operation.residual is None:
        return DeferredTensor(replace(operation, residual=first), first.shape, first)
    return DeferredTensor(_Sum([*_get_terms(first), *_get_terms(second)]), first.shape, first)


def _defer_pixel_shuffle(source: Tensor, upscale_factor: int) -> Tensor | None:
    if not _is_feature_map(source):
        return None
    _, channels, height, width = source.shape
    shape = (1, channels // upscale_factor**2, height * upscale_factor, width * upscale_factor)
    return DeferredTensor(_PixelShuffle(source, upscale_factor), shape, source)


def _skip_identity_cast(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    return tensor if len(args) == 1 and args[0] is tensor.dtype and not kwargs else None


_HANDLERS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.conv2d: _defer_conv2d,
    F.interpolate: _defer_interpolate,
    F.pixel_shuffle: _defer_pixel_shuffle,
    torch.cat: _defer_cat,
    Tensor.relu: _defer_relu,
    Tensor.relu_: _defer_relu_in_place,
    Tensor.mul: _defer_mul,
    Tensor.add: _defer_add,
    Tensor.to: _skip_identity_cast,
}


class FusionMode(TorchFunctionMode):
    """Defers the operators that the Triton kernels fuse, and evaluates the operands of all others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA_GETTERS:
            return func(*args, **kwargs)
        if func in _HANDLERS and (result := _HANDLERS[func](*args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(DeferredTensor, evaluate_tensor, (args, kwargs))
        return func(*args, **kwargs)
