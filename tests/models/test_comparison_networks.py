"""The UHDM paper's comparison networks: parameter counts, the input contract, and overfitting."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.models import COMPARISON_CONFIGS, build_narrow_model, make_test_image
from uhdm_tools.models.architectures import fhde2net
from uhdm_tools.models.architectures.attention import GridAttention
from uhdm_tools.models.architectures.fhde2net import resize_box, resize_image
from uhdm_tools.models.architectures.wdnet import HaarTransform
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_model, save_checkpoint
from uhdm_tools.models.network import FrameContext, list_scales
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.models.tiling import TileBounds

SAM_PARAMETERS = {32: 439_056, 64: 617_664, 128: 1_024_416}
ESDNET_WIDTHS = {"encoder_width": 8, "decoder_width": 16, "encoder_growth": 4, "decoder_growth": 4, "sam_growth": 8}


class RandomFeatures(nn.Module):
    """A small frozen replacement for VGG."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 32, 3).requires_grad_(False)

    def forward(self, x):
        return [x, x, self.layer(x).relu()]


def build_loss(model):
    if model.training_defaults.loss == "native":
        return model.build_loss(lambda layers: RandomFeatures())
    return lambda output, target: F.l1_loss(list_scales(output)[0], target)


def make_pairs(size):
    """Two gradients between different colors, and copies with a color cast and stripes."""
    colors = torch.tensor([[[0.9, 0.6], [0.2, 0.4], [0.7, 0.8]], [[0.1, 0.3], [0.8, 0.6], [0.2, 0.4]]])
    target = F.interpolate(colors[..., None], size=(size, size), mode="bilinear")
    return 0.6 * target + 0.1 + 0.1 * torch.sin(2.0 * torch.arange(size)), target


def train_model(model, moire, target, step_count, learning_rate):
    criterion = build_loss(model)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    losses = []
    for _ in range(step_count):
        optimizer.zero_grad()
        loss = criterion(model(moire), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("dmcnn", 1_425_839),
        ("mddm", 7_633_952),
        ("wdnet", 3_917_488),
        ("mopnet", 58_573_523),
        ("fhde2net", 13_582_128),
        ("dmcnn-sam", 1_425_839 + SAM_PARAMETERS[32] + 4 * SAM_PARAMETERS[64]),
        ("mddm-sam", 7_633_952 + 5 * SAM_PARAMETERS[64]),
        ("mbcnn-sam", 14_192_041 + 5 * SAM_PARAMETERS[128]),
        ("esdnet-a-plus", 6_008_388),
    ],
)
def test_parameter_count(name, expected_count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build_model(name).parameters()) == expected_count


@pytest.mark.parametrize("name", COMPARISON_CONFIGS)
def test_every_parameter_gets_a_finite_gradient_in_channels_last_under_autocast(name):
    model = build_narrow_model(name).to(memory_format=torch.channels_last)
    shape = (1, 3, model.size_multiple, 2 * model.size_multiple)
    moire, target = (torch.rand(shape).contiguous(memory_format=torch.channels_last) for _ in range(2))
    for stage in model.stages or [None]:
        model.stage = stage
        with torch.autocast("cpu", torch.bfloat16):
            output = model(moire)
            build_loss(model)(output, target).backward()
        assert [(scale.shape, scale.dtype) for scale in list_scales(output)] == [(shape, torch.float32)]
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize("name", COMPARISON_CONFIGS)
def test_checkpoint_restores_an_image_of_any_size(name, tmp_path):
    model, image = build_narrow_model(name), make_test_image(21, 35)
    save_checkpoint(tmp_path / "model.pt", model)
    restored = Restorer(load_model(tmp_path / "model.pt")).predict(image)
    np.testing.assert_array_equal(restored, Restorer(model).predict(image))


@pytest.mark.parametrize(
    ("name", "overrides", "step_count", "learning_rate"),
    [
        ("dmcnn", {}, 45, 1e-2),
        ("dmcnn-sam", {}, 25, 1e-2),
        ("mddm", {}, 20, 1e-2),
        ("mddm-sam", {}, 20, 1e-2),
        ("wdnet", {}, 20, 1e-2),
        ("mopnet", {}, 20, 1e-2),
        ("mbcnn-sam", {"width": 16, "growth": 4, "dct_size": 2}, 100, 3e-3),
        ("esdnet-a-plus", ESDNET_WIDTHS, 45, 5e-3),
    ],
)
def test_network_overfits_two_pairs(name, overrides, step_count, learning_rate):
    model = build_model(name, **overrides or COMPARISON_CONFIGS[name])
    moire, target = make_pairs(max(16, model.size_multiple))
    train_model(model, moire, target, step_count, learning_rate)
    assert F.l1_loss(model.predict(moire), target) < 0.9 * F.l1_loss(moire, target)


def test_fhde2net_overfits_two_pairs_and_each_stage_changes_only_its_modules():
    # The contextual loss matches features between positions, so it needs texture.
    target = F.interpolate(torch.rand(2, 3, 6, 6), size=(16, 16), mode="bilinear")
    moire = 0.6 * target + 0.1 + 0.2 * torch.sin(2.0 * torch.arange(16))
    model = build_narrow_model("fhde2net")
    for stage, expected in zip(model.stages, [{"gdn"}, {"lrn"}, {"fdn", "frn"}], strict=True):
        model.stage = stage
        initial = {key: value.clone() for key, value in model.state_dict().items()}
        losses = train_model(model, moire, target, 100 if stage == "detail" else 40, 3e-3)
        changed = {key.split(".")[0] for key, value in model.state_dict().items() if not value.equal(initial[key])}
        assert changed == expected
        assert losses[-1] < 0.9 * losses[0]
    assert F.l1_loss(model.predict(moire), target) < 0.9 * F.l1_loss(moire, target)


def test_fhde2net_gives_a_training_crop_the_same_global_estimate_as_an_inference_tile():
    model, frame = build_narrow_model("fhde2net"), torch.rand(1, 3, 32, 64)
    model.lrn = nn.Identity()  # The default weights would hide GDN's output.
    thumbnail, crop = resize_image(frame, 16, 16), frame[:, :, :16, 32:56]
    context = FrameContext(thumbnail, thumbnail, torch.tensor([[0.5, 0.0, 0.875, 0.5]]))
    output, _ = model.forward_training(crop, crop, context)
    expected = model.make_tile_predictor(frame)(TileBounds(0, 32, 16, 56))
    torch.testing.assert_close(output.prediction, expected, atol=1e-6, rtol=0)
    assert not torch.allclose(model.predict(crop), expected, atol=1e-5, rtol=0)


def test_chunked_cobi_loss_and_its_gradient_match_the_definition(monkeypatch):
    monkeypatch.setattr(fhde2net, "COBI_CHUNK_ROWS", 5)
    predicted, expected = torch.rand(1, 8, 3, 4, requires_grad=True), torch.rand(1, 8, 3, 4)
    first, second = ((x - expected.mean((2, 3), keepdim=True)).flatten(2)[0].T for x in (predicted, expected))
    positions = torch.tensor([[row / 4, column / 5] for row in range(3) for column in range(4)])
    distances = [(1 - F.cosine_similarity(first[:, None], second, dim=2)) / 2, torch.cdist(positions, positions) ** 2]
    affinity = sum(((1 - d / (d.amin(1, keepdim=True) + 1e-5)) / 0.5).softmax(1) for d in distances) / 2
    losses = [fhde2net.compute_cobi_loss(predicted, expected), -affinity.amax(0).mean().log()]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, predicted)[0] for loss in losses))


def test_resized_box_stays_inside_the_frame():
    boxes = torch.tensor([[0.0, 0.8, 0.1, 1.0], [0.45, 0.0, 0.55, 1.0]])
    torch.testing.assert_close(resize_box(boxes, 0.5), torch.tensor([[0, 0.5, 0.5, 1], [0.25, 0, 0.75, 0.5]]))


def test_haar_transform_is_invertible_and_starts_with_the_block_means():
    transform, image = HaarTransform(), torch.rand(1, 3, 8, 12)
    torch.testing.assert_close(transform.reconstruct_image(transform(image)), image)
    torch.testing.assert_close(transform(image)[:, :3], 4 * F.avg_pool2d(image, 4))


def test_grid_attention_processes_each_cell_separately():
    attention, x = GridAttention(4, 2, grid_size=2), torch.rand(2, 4, 8, 12)
    nn.init.normal_(attention.block.projection.weight)
    torch.testing.assert_close(attention(x)[:, :, :4, 6:], attention.block(x[:, :, :4, 6:]))
