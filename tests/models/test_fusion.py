"""Operator fusion on a CPU. tests/runtime/test_cuda.py runs it on a GPU."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from tests.support.models import make_test_image, randomize_weights
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.engines.cuda import predict_fused
from uhdm_tools.models.engines.eager import predict_untiled
from uhdm_tools.models.network import has_static_graph

triton_kernels = pytest.importorskip("uhdm_tools.models.engines.triton_kernels", exc_type=ModuleNotFoundError)


def view_as_batch(pixels):
    return pixels.permute(2, 0, 1)[None]


def conv2d_reference(source, weight, bias, output, stride, dilation, relu, residual):
    result = F.conv2d(view_as_batch(source), weight, bias, stride, weight.shape[2] // 2 * dilation, dilation)
    view_as_batch(output).copy_(result.relu() if relu else result)
    if residual is not None:
        output += residual


def sum_resized_reference(sources, gains, output):
    resized = [F.interpolate(view_as_batch(source), output.shape[:2], mode="bilinear") for source in sources]
    terms = [term if gain is None else term * gain for term, gain in zip(resized, gains, strict=True)]
    view_as_batch(output).copy_(sum(terms))


@pytest.fixture
def kernel_calls(monkeypatch):
    """Replace the kernels with their references, and count the calls."""
    calls = Counter()

    def conv2d(*arguments):
        calls["conv2d"] += 1
        conv2d_reference(*arguments)

    def sum_resized(sources, gains, output):
        is_copy = len(sources) == 1 and sources[0].shape == output.shape and gains[0] is None
        calls["copy" if is_copy else "sum_resized"] += 1
        sum_resized_reference(sources, gains, output)

    monkeypatch.setattr(triton_kernels, "conv2d", conv2d)
    monkeypatch.setattr(triton_kernels, "sum_resized", sum_resized)
    return calls


@torch.inference_mode()
def assert_fused_matches_eager(model_name):
    model = randomize_weights(build_model(model_name)).to(memory_format=torch.channels_last)
    assert has_static_graph(model)
    image = view_as_batch(torch.from_numpy(make_test_image(27, 45)))
    expected = predict_untiled(model, image / 255)
    assert expected.std() > 0.01
    torch.testing.assert_close(predict_fused(model, image), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "model_name", ["esdnet-l", "esdnet-ws", "esdnet-a", "esdnet-b", "esdnet-tiny", "mbcnn-light", "mbcnn-sam"]
)
def test_fusion_preserves_the_prediction(model_name, kernel_calls):
    assert_fused_matches_eager(model_name)
    assert kernel_calls["conv2d"] > 20


def test_esdnet_copies_only_its_skip_connections(kernel_calls):
    assert_fused_matches_eager("esdnet")
    # Each of 6 levels has 26 convolutions, 2 reductions and 1 weighted sum. There is 1 used head, and 2 enlargements.
    assert kernel_calls == {"conv2d": 6 * 26 + 1, "sum_resized": 6 * 3 + 2, "copy": 2}


def test_subclass_does_not_inherit_is_static():
    model = build_model("esdnet-tiny")
    assert not has_static_graph(type("Variant", (type(model),), {})(model.config))


def make_channel_slice(height, width, channel_count):
    """Return random values inside a wider buffer, whose other channels are NaN."""
    pixels = torch.full((height, width, 208), torch.nan)[..., 16 : 16 + channel_count]
    return pixels.copy_(torch.randn(pixels.shape))


def assert_kernel_matches(kernel, reference, inputs, output, options=()):
    expected = torch.empty_like(output)
    reference(*inputs, expected, *options)
    kernel(*inputs, output, *options)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)
    assert output._base.isfinite().sum() == output.numel()


def assert_kernels_match_references():
    torch.manual_seed(0)
    for in_channels, out_channels, kernel_size, stride, dilation, has_residual in [
        (12, 48, 5, 1, 1, False),
        (48, 32, 3, 1, 3, False),
        (48, 144, 3, 2, 1, False),
        (80, 12, 1, 1, 1, True),
    ]:
        source = make_channel_slice(4, 132, in_channels)
        weight = torch.randn(out_channels, kernel_size, kernel_size, 80)[..., :in_channels].permute(0, 3, 1, 2)
        output = make_channel_slice(4 // stride, 132 // stride, out_channels)
        residual = make_channel_slice(*output.shape) if has_residual else None
        inputs = source, weight.mul_(0.1), torch.randn(out_channels)
        options = stride, dilation, not has_residual, residual
        assert_kernel_matches(triton_kernels.conv2d, conv2d_reference, inputs, output, options)

    sources = [make_channel_slice(height, 11 * height, 48) for height in (4, 1, 2, 8, 16)]
    gains = [None, *torch.randn(4, 1, 48, 1, 1)]
    output = make_channel_slice(4, 44, 48)
    assert_kernel_matches(triton_kernels.sum_resized, sum_resized_reference, (sources, gains), output)


def test_kernels_match_their_references_in_the_triton_interpreter():
    """Triton reads TRITON_INTERPRET when it is imported, hence the subprocess."""
    code = "from tests.models.test_fusion import assert_kernels_match_references as check; check()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
