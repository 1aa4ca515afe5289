"""The tensor interface of the compiled kernels, which checks what they assume."""

import math
import threading
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.models.cpu_kernels.jit import LANE_COUNT, compile_kernel
from uhdm_tools.models.cpu_kernels.kernels import convolve_1x1, convolve_3x3, get_workspace_size, pack_weight

_compile_once = cache(compile_kernel)
_thread_state = threading.local()


class CompiledConvolution:
    """A convolution layer without its padding. Thread-safe. The packed 3 x 3 weights are 7 times the original size."""

    @staticmethod
    def supports(layer: nn.Conv2d) -> bool:
        """Return whether the kernels cover `layer`, which must be in float32 on the CPU."""
        return (
            layer.kernel_size in ((1, 1), (3, 3))
            and (layer.stride, layer.groups) == ((1, 1), 1)
            and layer.dilation[0] == layer.dilation[1]
            and layer.in_channels % LANE_COUNT == 0
            and layer.bias is not None
        )

    def __init__(self, layer: nn.Conv2d) -> None:
        assert layer.bias is not None
        self._layer = layer
        self._kernel = _compile_once(convolve_1x1 if layer.kernel_size == (1, 1) else convolve_3x3)
        channel_padding = -layer.out_channels % LANE_COUNT
        self._weight = pack_weight(F.pad(layer.weight.detach(), (0, 0, 0, 0, 0, 0, 0, channel_padding)))
        self._bias = F.pad(layer.bias.detach(), (0, channel_padding))

    def __call__(self, x: Tensor, *, relu: bool = False, out: Tensor | None = None) -> Tensor:
        """(1, in_channels, H, W) -> (1, out_channels, H', W'). `out` may be other channels of `x`'s buffer."""
        layer = self._layer
        if x.stride(1) != 1:
            x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        padded_channel_count, dilation = len(self._bias), layer.dilation[0]
        height, width = (length - dilation * (layer.kernel_size[0] - 1) for length in x.shape[2:])
        if out is not None and padded_channel_count == layer.out_channels:
            target = out
        else:
            target = x.new_empty(1, height, width, padded_channel_count).permute(0, 3, 1, 2)
        _check_layout(x, (1, layer.in_channels, *x.shape[2:]))
        _check_layout(target, (1, padded_channel_count, height, width))
        arguments: list[Tensor | int] = [
            *(x, x.stride(2), x.stride(3), layer.in_channels),
            *(target, target.stride(2), target.stride(3), padded_channel_count),
            *(height, width, self._weight, self._bias, x.new_tensor(0.0 if relu else -math.inf)),
        ]
        if layer.kernel_size == (3, 3):
            arguments += [dilation, _get_workspace(get_workspace_size(layer.in_channels, padded_channel_count))]
        self._kernel(*(value.data_ptr() if isinstance(value, Tensor) else value for value in arguments))
        result = target[:, : layer.out_channels]
        return result if out is None or out is target else out.copy_(result)


def _get_workspace(size: int) -> Tensor:
    """Return this thread's scratch memory. It is zeroed because the GEMM also reads, and discards, unwritten rows."""
    workspace = getattr(_thread_state, "workspace", None)
    if workspace is None or len(workspace) < size:
        workspace = _thread_state.workspace = torch.zeros(size, dtype=torch.float32, device="cpu")
    return workspace


def _check_layout(x: Tensor, shape: tuple[int, ...]) -> None:
    """The kernels have no bounds checks."""
    if x.shape != shape or x.numel() == 0 or x.stride(1) != 1 or x.dtype != torch.float32 or not x.is_cpu:
        raise ValueError(
            f"Expected a nonempty channels-last float32 CPU tensor of shape {shape}, "
            f"got {x.dtype} {tuple(x.shape)} with strides {x.stride()} on {x.device}."
        )
