from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.synthetic_datasets import add_moire, make_scene
from tests.support.training import build_small_esdnet
from uhdm_tools.runtime.distributed import DistributedContext
from uhdm_tools.training.losses import MultiScaleLoss, UserLoss
from uhdm_tools.training.step import TrainStep, select_compile_mode


def compute_conv_gradients(dtype, growth):
    """Return the weight gradient of each convolution of a seeded network, after one step on the CPU."""
    torch.manual_seed(0)
    model = build_small_esdnet(encoder_growth=growth, global_residual=False)
    scenes = [make_scene(seed, 64, 64) for seed in range(2)]
    crops = torch.from_numpy(np.array([(add_moire(scene), scene) for scene in scenes]))
    TrainStep(model, MultiScaleLoss(), DistributedContext(torch.device("cpu")), dtype).train_batch(crops, 0.0)
    return [module.weight.grad for module in model.modules() if isinstance(module, torch.nn.Conv2d)]


def measure_bf16_gradient_errors(growth):
    """Return the relative error of each layer's gradient when bf16 is requested, against fp32."""
    expected = compute_conv_gradients(torch.float32, growth)
    actual = compute_conv_gradients(torch.bfloat16, growth)
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(gradient - reference).norm() / reference.norm() for gradient, reference in pairs])


def test_bf16_gradients_approximate_fp32_in_every_layer():
    errors = measure_bf16_gradient_errors(growth=16)
    assert errors.min() > 1e-4  # Otherwise autocast was not enabled.
    assert errors.max() < 0.25


def test_unaligned_dilated_convolutions_fall_back_to_fp32():
    assert measure_bf16_gradient_errors(growth=8).max() == pytest.approx(0, abs=1e-6)


def test_optional_compilation_falls_back_to_eager_execution(monkeypatch, caplog):
    def fail_compilation(*arguments):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_compilation))
    crops = torch.randint(256, (2, 2, 8, 8, 3), dtype=torch.uint8)
    losses = {}
    for mode in ("off", "optional"):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 3, 1)
        distributed = DistributedContext(torch.device("cpu"))
        train_step = TrainStep(model, MultiScaleLoss(), distributed, torch.float32, compile_mode=mode)
        losses[mode] = [float(train_step.train_batch(crops, 0.01)) for _ in range(2)]
    assert losses["optional"] == losses["off"]
    assert caplog.text.count("continues without torch.compile") == 1


@pytest.mark.parametrize(
    ("requested", "device_type", "world_size", "remaining_steps", "expected"),
    [
        (None, "cuda", 1, 300_000, "optional"),
        (None, "cuda", 1, None, "optional"),
        (None, "cuda", 1, 500, "off"),
        (None, "cuda", 2, 300_000, "off"),
        (None, "cpu", 1, 300_000, "off"),
        (False, "cuda", 1, 300_000, "off"),
        (True, "cpu", 1, 1, "required"),
    ],
)
def test_compile_mode_depends_on_the_run(monkeypatch, requested, device_type, world_size, remaining_steps, expected):
    monkeypatch.setenv("UHDM_CUDA_FAST_PATHS", "1")
    distributed = DistributedContext(torch.device(device_type), world_size=world_size)
    assert select_compile_mode(requested, build_small_esdnet(), distributed, remaining_steps) == expected


def test_users_loss_is_never_captured_in_a_cuda_graph(monkeypatch):
    graph_type = Mock()
    monkeypatch.setattr("uhdm_tools.training.step.uses_cuda_fast_paths", lambda device: True)
    monkeypatch.setattr("uhdm_tools.training.step.GraphedFunction", graph_type)
    distributed = DistributedContext(torch.device("cpu"))
    TrainStep(build_small_esdnet(), UserLoss(torch.nn.L1Loss, {}), distributed, torch.float32)
    graph_type.assert_not_called()
    TrainStep(build_small_esdnet(), MultiScaleLoss(), distributed, torch.float32)
    graph_type.assert_called_once()
