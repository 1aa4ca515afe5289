"""The networks, compared with their papers and the official code's values."""

import numpy as np
import pytest
import scipy.fft
import torch
from torch.nn import functional as F

from tests.support.models import assert_reference_outputs, build_narrow_model, make_reference_weights
from tests.support.official_esdnet import OfficialESDNet
from uhdm_tools.core.errors import UserError
from uhdm_tools.models.architectures.mbcnn.network import make_inverse_dct_matrix
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.registry import VARIANTS


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("esdnet", 5_934_156),
        ("esdnet-l", 10_623_444),
        ("esdnet-ws", 3_014_316),
        ("esdnet-a", 2_704_788),
        ("esdnet-b", 2_704_788),
        ("esdnet-c", 3_014_316),
        ("esdnet-d", 5_624_628),
        ("esdnet-e", 5_934_156),
        ("mbcnn", 14_192_041),
        ("mbcnn-light", 3_899_433),
        ("mbcnn-nlp", 14_192_041 - 5 * 64),
    ],
)
def test_parameter_count_matches_paper(name, expected_count):
    with torch.device("meta"):
        model = build_model(name)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected_count


def test_unknown_model_name_error_lists_the_catalog():
    with pytest.raises(UserError, match="esdnet-l"):
        build_model("resnet")


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith(("esdnet", "mbcnn"))])
def test_variant_predicts_three_scales_and_has_gradients_for_all_parameters(name):
    model = build_narrow_model(name)
    height, width = model.size_multiple, 2 * model.size_multiple
    outputs = model(torch.rand(2, 3, height, width))
    assert [output.shape for output in outputs] == [(2, 3, height // factor, width // factor) for factor in (1, 2, 4)]
    sum(output.sum() for output in outputs).backward()
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []


def test_benchmark_baseline_reproduces_official_outputs():
    model = OfficialESDNet()
    model.load_state_dict(make_reference_weights("esdnet"))
    assert_reference_outputs(model, "esdnet")


def test_features_stay_bf16_when_interpolate_returns_fp32_as_under_cuda_autocast(monkeypatch):
    interpolate = F.interpolate
    monkeypatch.setattr(F, "interpolate", lambda x, **options: interpolate(x.float(), **options))
    model = build_model("esdnet-tiny", sams=1).to("meta", torch.bfloat16)
    observed_dtypes = set()
    for level in (*model.encoder, *model.decoder):
        level.register_forward_hook(lambda _, inputs, output: observed_dtypes.update([inputs[0].dtype, output.dtype]))
    model(torch.empty(1, 3, 32, 32, dtype=torch.bfloat16, device="meta"))
    assert observed_dtypes == {torch.bfloat16}


def test_inverse_dct_matches_scipy():
    spectrum = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
    pixels = make_inverse_dct_matrix(6).numpy() @ spectrum.ravel()
    np.testing.assert_allclose(pixels.reshape(6, 6), scipy.fft.idctn(spectrum, norm="ortho"), atol=1e-5)


@pytest.mark.parametrize("name", ["mbcnn", "mbcnn-nlp", "mbcnn-nddt"])
def test_fused_texture_block_matches_separate_layers(name):
    block = build_narrow_model(name).fine.texture.requires_grad_(False)
    for parameter in block.parameters():
        parameter.uniform_(-0.3, 0.3)
    x = torch.rand(1, 8, 8, 8)
    spectrum = block.spectrum(x)
    if name == "mbcnn":
        spectrum = spectrum * block.passband.abs()[:, None, None]
    if name == "mbcnn-nddt":
        texture = block.learned_transform(spectrum)
    else:
        texture = F.conv2d(spectrum, make_inverse_dct_matrix(8)[:, :, None, None])
    torch.testing.assert_close(block(x), x + block.scale * block.project(texture))
