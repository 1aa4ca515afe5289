"""PSNR and SSIM against the official code's values, scikit-image and SciPy."""

import csv
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from uhdm_tools.core.errors import UserError
from uhdm_tools.metrics.psnr_ssim import PSNR_CEILING, compute_psnr, compute_ssim, compute_tone_fitted_psnr


@pytest.fixture(scope="module")
def image_pair():
    """Spans several tiles, and has a constant white region, where float32 variances are least accurate."""
    generator = np.random.default_rng(0)
    ground_truth = gaussian_filter(generator.normal(0.5, 2, (150, 301, 3)), (2, 2, 0)).clip(0, 1)
    output = (ground_truth * 1.1 + generator.normal(-0.05, 0.05, ground_truth.shape)).astype(np.float32)
    ground_truth[40:90, 30:], output[40:90, 30:] = 1, 0.98
    return output, np.rint(ground_truth * 255).astype(np.uint8)


@pytest.fixture
def skimage_metrics():
    return pytest.importorskip("skimage.metrics")


def test_scores_match_official_code(shared):
    with (Path(__file__).parents[1] / "reference/metrics.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 4
    for row in rows:
        moire, ground_truth = (
            np.asarray(Image.open(shared / f"real/uhdm-700/{row['pair']}_{role}.jpg")) for role in ("moire", "gt")
        )
        assert compute_psnr(moire, ground_truth) == pytest.approx(float(row["psnr"]), abs=2e-5)
        for protocol in ("uhdm", "fhdmi", "tip2018"):
            assert compute_ssim(moire, ground_truth, protocol) == pytest.approx(
                float(row[f"ssim_{protocol}"]), abs=2e-5
            )


def test_uhdm_protocol_clamps_without_rounding(skimage_metrics, image_pair):
    output, ground_truth = image_pair[0].clip(0, 1).astype(float), image_pair[1] / 255
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 2}
    assert compute_ssim(*image_pair) == pytest.approx(
        skimage_metrics.structural_similarity(output, ground_truth, **options), abs=1e-5
    )
    assert compute_psnr(*image_pair) == pytest.approx(
        skimage_metrics.peak_signal_noise_ratio(ground_truth, output, data_range=1), abs=1e-5
    )


@pytest.mark.parametrize(("protocol", "data_range"), [("fhdmi", 255), ("lcdmoire", 510)])
def test_uniform_window_protocols_match_scikit_image_on_8_bits(skimage_metrics, image_pair, protocol, data_range):
    output, ground_truth = np.rint(image_pair[0].clip(0, 1) * 255).astype(np.uint8), image_pair[1]
    expected = skimage_metrics.structural_similarity(output, ground_truth, data_range=data_range, channel_axis=2)
    assert compute_ssim(*image_pair, protocol) == pytest.approx(expected, abs=1e-5)
    assert compute_psnr(*image_pair, protocol) == pytest.approx(
        skimage_metrics.peak_signal_noise_ratio(ground_truth, output), abs=1e-5
    )


def test_tip2018_window_spans_color_channels(image_pair):
    x, y = np.rint(image_pair[0].clip(0, 1) * 255).astype(float), image_pair[1].astype(float)
    blur = partial(gaussian_filter, sigma=1.5, mode="nearest", radius=5)
    mean_x, mean_y = blur(x), blur(y)
    covariance = blur(x * y) - mean_x * mean_y
    variance_sum = blur(x * x) - mean_x**2 + blur(y * y) - mean_y**2
    c1, c2 = 2.55**2, 7.65**2
    luminance = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    expected = luminance * (2 * covariance + c2) / (variance_sum + c2)
    assert compute_ssim(*image_pair, "tip2018") == pytest.approx(expected.mean(), abs=1e-5)


def test_identical_images_get_maximum_scores(image_pair):
    _, ground_truth = image_pair
    assert compute_psnr(ground_truth, ground_truth) == PSNR_CEILING
    assert compute_ssim(ground_truth, ground_truth) == pytest.approx(1)


def test_too_small_or_mismatched_images_are_rejected(image_pair):
    _, ground_truth = image_pair
    with pytest.raises(UserError, match="too small"):
        compute_ssim(ground_truth[:10], ground_truth[:10])
    with pytest.raises(ValueError, match=r"\(149, 301, 3\)"):
        compute_psnr(ground_truth, ground_truth[1:])


@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 1, 1]], ids=["color", "gray"])
def test_tone_fitted_psnr_matches_direct_least_squares(image_pair, channels):
    output, ground_truth = image_pair
    output = output[..., channels]
    colors = (output / 255 if output.dtype == np.uint8 else output.clip(0, 1)).reshape(-1, 3)
    y, x = np.indices(output.shape[:2]).reshape(2, -1) / 100
    terms = np.column_stack([colors, colors**2, np.ones_like(x), x, y, x**2, y**2])
    targets = ground_truth.reshape(-1, 3) / 255
    residuals = terms @ np.linalg.lstsq(terms, targets)[0] - targets
    expected = -10 * np.log10(np.mean(residuals**2))
    assert compute_tone_fitted_psnr(output, ground_truth) == pytest.approx(expected, abs=1e-4)


def test_tone_fitted_psnr_ignores_color_cast_and_vignetting(image_pair):
    _, ground_truth = image_pair
    vignetting = 0.1 * np.linspace(-1, 1, ground_truth.shape[1])[:, None] ** 2
    output = ground_truth / 255 * (0.8, 0.6, 0.5) + 0.15 - vignetting
    assert compute_psnr(output, ground_truth) < 20
    assert compute_tone_fitted_psnr(output, ground_truth) == PSNR_CEILING


@pytest.mark.parametrize("protocol", ["uhdm", "fhdmi", "tip2018", "lcdmoire"])
def test_torch_path_matches_opencv(protocol, monkeypatch):
    """The CUDA path's arithmetic, on a CPU. The image is taller than one of its tiles."""
    rng = np.random.default_rng(0)
    ground_truth = rng.integers(256, size=(540, 24, 3), dtype=np.uint8)
    output = (ground_truth / 255 + rng.normal(0, 0.1, ground_truth.shape)).astype(np.float32)
    monkeypatch.setattr("uhdm_tools.metrics.psnr_ssim._is_cuda", lambda device: device is not None)
    for metric in (compute_psnr, compute_ssim):
        expected = metric(output, ground_truth, protocol)
        assert metric(output, ground_truth, protocol, torch.device("cpu")) == pytest.approx(expected, abs=1e-5)
