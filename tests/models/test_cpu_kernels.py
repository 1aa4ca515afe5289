"""The compiled convolution kernels, against torch."""

import pytest
import torch
from torch import nn

from uhdm_tools.models.cpu_kernels.convolution import CompiledConvolution

SENTINEL = 7777.0


def make_buffer(channel_count, height, width, value):
    return torch.full((1, height, width, channel_count), value).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("kernel_size", "dilation"), [(1, 1), (3, 1), (3, 2), (3, 3), (3, 4)])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 7), (13, 5), (37, 50)])
@pytest.mark.parametrize(("out_channels", "relu"), [(12, False), (32, True)])
@torch.no_grad()
def test_result_matches_torch_and_stays_in_bounds(kernel_size, dilation, height, width, out_channels, relu):
    layer = nn.Conv2d(32, out_channels, kernel_size, dilation=dilation)
    halo = dilation * (kernel_size - 1)
    # A read outside `x` gives NaN, and a write outside `out` replaces a sentinel.
    x = make_buffer(48, height + halo + 2, width + halo + 2, torch.nan)[:, 16:, 1:-1, 1:-1].normal_()
    output_buffer = make_buffer(out_channels + 16, height + 2, width + 2, SENTINEL)
    out = output_buffer[:, :out_channels, 1:-1, 1:-1]
    CompiledConvolution(layer)(x, relu=relu, out=out)
    torch.testing.assert_close(out, layer(x).relu() if relu else layer(x), atol=2e-4, rtol=0)
    assert (output_buffer == SENTINEL).sum() == output_buffer.numel() - out.numel()


@torch.no_grad()
def test_nan_in_one_call_does_not_reach_the_next_through_the_workspace():
    layer = nn.Conv2d(16, 16, 3)
    convolve = CompiledConvolution(layer)
    assert convolve(torch.full((1, 16, 40, 40), torch.nan), relu=True).isnan().all()
    x = torch.randn(1, 16, 5, 9)
    torch.testing.assert_close(convolve(x), layer(x), atol=2e-4, rtol=0)


@pytest.mark.parametrize("x", [torch.zeros(1, 32, 8, 8), torch.zeros(2, 16, 8, 8), torch.zeros(1, 16, 2, 8)])
def test_input_of_the_wrong_shape_is_rejected(x):
    with pytest.raises(ValueError, match="channels-last float32"):
        CompiledConvolution(nn.Conv2d(16, 16, 3))(x)
