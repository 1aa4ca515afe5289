"""Weights, checkpoints and images for tests that run a network."""

from pathlib import Path

import numpy as np
import torch

from uhdm_tools.metrics.lpips import build_alexnet_features
from uhdm_tools.models.blocks import UNSHUFFLED_CHANNELS
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import save_checkpoint

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
COMPARISON_CONFIGS = {
    "dmcnn": {"width": 8, "depth": 2},
    "dmcnn-sam": {"width": 4, "depth": 1},
    "mddm": {"width": 4},
    "mddm-sam": {"width": 4},
    "wdnet": {"width": 48, "growth": 4, "dilations": (2,)},
    "mopnet": {"width": 8, "classifier_size": 14},
    "fhde2net": {"width": 8, "global_size": 16},
}


def make_reference_weights(name):
    """Return the seeded official state dict of "esdnet" or "esdnet-l" that produced the reference outputs."""
    weights = {}
    lines = (REFERENCE_DIRECTORY / f"{name}-keys.txt").read_text(encoding="utf-8").splitlines()
    for seed, line in enumerate(lines):
        key, shape = line.split()
        weights[key] = _make_seeded_tensor(seed, tuple(map(int, shape.split("x"))))
    return weights


def assert_reference_outputs(model, name):
    """Assert that `model`, with `make_reference_weights(name)`, gives the official code's three outputs."""
    expected = np.load(REFERENCE_DIRECTORY / "esdnet-outputs.npz")
    with torch.no_grad():
        outputs = model(torch.tensor(np.random.RandomState(0).rand(1, 3, 64, 96), dtype=torch.float32))
    for output, scale in zip(outputs, ("full", "half", "quarter"), strict=True):
        np.testing.assert_allclose(output, expected[f"{name}-{scale}"], atol=1e-4, rtol=0)


def randomize_weights(model):
    """Freeze and return `model` with weights under which every layer affects the output, and it is rarely clamped."""
    for key, parameter in model.requires_grad_(False).named_parameters():
        is_head = parameter.shape[:1] == (UNSHUFFLED_CHANNELS,)
        if parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5 * (0.2 if is_head else 1))
        else:
            parameter.normal_(0.5 if is_head or "bias" not in key else 0.05, 0.05)
    return model


def build_narrow_model(name):
    """Return the named variant with a few channels per layer."""
    if name in COMPARISON_CONFIGS:
        return build_model(name, **COMPARISON_CONFIGS[name])
    if name.startswith("esdnet"):
        return build_model(name, encoder_width=4, decoder_width=8, encoder_growth=4, decoder_growth=4)
    return build_model(name, width=8, growth=4)


def make_test_image(height, width):
    """Return uint8 RGB noise that is darker on the left, so that a tile's mean differs from the image's."""
    noise = np.random.default_rng(0).random((height, width, 3))
    return (255 * noise * np.linspace(0.2, 1, width)[:, None]).astype(np.uint8)


def write_offset_checkpoint(path, offset):
    """Write a network that adds `offset` to its input, on the [0, 1] scale, and return `path`."""
    model = build_model("esdnet-tiny", global_residual=True)
    model.heads[0].bias.data.fill_(offset)
    save_checkpoint(path, model)
    return path


def write_seeded_alexnet(path):
    """Write seeded weights in the format of torchvision's AlexNet, and return `path`."""
    shapes = {f"features.{key}": value.shape for key, value in build_alexnet_features().state_dict().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: _make_seeded_tensor(seed, shape) for seed, (key, shape) in enumerate(shapes.items())}, path)
    return path


def _make_seeded_tensor(seed, shape):
    standard_deviation = 0.02 if len(shape) == 1 else np.prod(shape[1:]) ** -0.5
    return torch.tensor(np.random.RandomState(seed).normal(0, standard_deviation, shape), dtype=torch.float32)
