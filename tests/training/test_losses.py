import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.signal import correlate2d

from uhdm_tools.imaging.read import read_photo
from uhdm_tools.metrics import vgg
from uhdm_tools.training.losses import MultiScaleLoss, PerceptualLoss, SobelLoss, resize_images

REFERENCE_PATH = Path(__file__).parents[1] / "reference/metrics.csv"
REFERENCE_ROWS = list(csv.DictReader(REFERENCE_PATH.read_text("utf-8").splitlines()))


def build_pyramid(images):
    height, width = images.shape[2:]
    return [resize_images(images, (height // factor, width // factor)) for factor in (1, 2, 4)]


@pytest.mark.parametrize("row", REFERENCE_ROWS, ids=lambda row: row["pair"])
def test_esdnet_loss_matches_the_official_code(shared, row):
    if not (weights_path := vgg.find_cached_weights(3)):
        pytest.skip("The VGG16 weights are not in the Hugging Face cache")
    moire, gt = (
        torch.from_numpy(read_photo(shared / f"real/uhdm-700/{row['pair']}_{role}.jpg")).permute(2, 0, 1)[None] / 255
        for role in ("moire", "gt")
    )
    loss = MultiScaleLoss(PerceptualLoss(vgg.load_vgg16(weights_path, 3)))
    assert loss(build_pyramid(moire), gt).item() == pytest.approx(float(row["esdnet_loss"]), abs=2e-5)


def test_sobel_loss_averages_four_signed_responses():
    output, target = np.random.default_rng(0).random((2, 3, 9, 12), np.float32)
    horizontal = np.array([[1, 2, 1], [0, 0, 0], [-1, -2, -1]])
    diagonal = np.array([[2, 1, 0], [1, 0, -1], [0, -1, -2]])
    differences = [
        correlate2d(output_channel, kernel, "valid") - correlate2d(target_channel, kernel, "valid")
        for output_channel, target_channel in zip(output, target, strict=True)
        for kernel in (horizontal, horizontal.T, diagonal, diagonal[:, ::-1])
    ]
    loss = SobelLoss()(torch.from_numpy(output)[None], torch.from_numpy(target)[None])
    assert loss.item() == pytest.approx(np.abs(differences).mean(), rel=1e-5)


def test_each_scale_adds_l1_and_the_weighted_auxiliary_loss():
    ground_truth = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    outputs = [level + 0.1 for level in build_pyramid(ground_truth)]
    assert MultiScaleLoss()(outputs, ground_truth).item() == pytest.approx(0.3)
    assert MultiScaleLoss(torch.nn.MSELoss(), 5)(outputs, ground_truth).item() == pytest.approx(0.45)
