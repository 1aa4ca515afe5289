"""The residual U-Net."""

import numpy as np
import torch

from tests.support.models import make_test_image
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.restorer import Restorer


def test_untrained_network_is_the_identity():
    image = torch.rand(1, 3, 32, 64)
    assert torch.equal(build_model("unet", width=4).predict(image), image)


def test_tiled_form_equals_forward():
    model = build_model("unet", width=8).requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.6 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.05)
    image = make_test_image(150, 203)
    expected = Restorer(model).predict(image)
    assert np.abs(expected - image / 255).mean() > 0.02
    np.testing.assert_allclose(Restorer(model, tile=25).predict(image), expected, atol=1e-4)
