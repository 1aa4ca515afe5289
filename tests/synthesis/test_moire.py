"""The frequency-domain pattern against the simulator, which samples and demosaics explicitly."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from uhdm_tools.capture.simulate.optics import BAYER_SITES, STRIPE_HEIGHT, STRIPE_WIDTH, NodeGrid, sample_panel
from uhdm_tools.capture.simulate.presets import SCREENS
from uhdm_tools.capture.simulate.projection import Lens, RollingShutter, View
from uhdm_tools.synthesis.moire import MoireRenderer
from uhdm_tools.synthesis.panel import HARMONICS, compute_fourier_coefficients
from uhdm_tools.synthesis.parameters import MoireParameters

SIZE = 128
LENS_SIGMA = 0.45
FOCAL_LENGTH = 3000


def make_parameters(magnification, roll, *, is_pentile=False, downscale=1.0):
    aperture = np.array([(0.45, 0.45) if is_pentile else (STRIPE_WIDTH, STRIPE_HEIGHT)])
    coefficients = compute_fourier_coefficients(aperture, np.array([is_pentile]), np.array([False]))
    rotation = np.array([[np.cos(roll), -np.sin(roll)], [np.sin(roll), np.cos(roll)]])
    return MoireParameters.from_arrays(
        coefficients=np.stack([coefficients.real, coefficients.imag], -1),
        offset=np.zeros((1, 2)),
        jacobian=rotation[None] / magnification,
        perspective=np.zeros((1, 2)),
        distortion=np.zeros((1, 2, 7)),
        lens_sigma=np.full((1, 2, 2), LENS_SIGMA),
        demosaic_sigma=np.array([0.8]),
        chroma_sigma=np.array([0.8]),
        luma_sharpening=np.zeros(1),
        carrier_colors=np.zeros((1, 3, 4)),
        wave_gains=np.ones((1, 2, 4, len(HARMONICS))),
        downscale=np.full((1, 2), downscale),
        antialias_sigma=np.zeros((1, 2)),
        bilinear=np.ones(1),
        contrast=np.array([0.05]),
        jitter=np.zeros((1, 3)),
    )


def synthesize_white_panel(parameters, size=SIZE):
    white = torch.ones(1, 3, size, size)
    return MoireRenderer()(white, torch.zeros_like(white), parameters)[0].permute(1, 2, 0).numpy()


def simulate_white_panel(magnification, roll):
    screen = replace(SCREENS["lg-27ul650"], width=256, height=256)
    distance = FOCAL_LENGTH * screen.pitch_mm / magnification
    view = View((SIZE, SIZE), 1, Lens(FOCAL_LENGTH), RollingShutter(), (0, 0, -distance), (0, 0, roll), screen)
    blur = np.full(NodeGrid(view.sensor_size).get_points().shape[:2], LENS_SIGMA)
    planes = sample_panel(np.full((256, 256, 3), 255, np.uint8), view, blur, (1, 1))
    mosaic = np.empty((SIZE, SIZE), np.uint16)
    for plane, (x, y, _) in zip(planes, BAYER_SITES, strict=True):
        mosaic[y::2, x::2] = plane * 10_000
    return cv2.demosaicing(mosaic, cv2.COLOR_BayerRGGB2RGB) / 10_000


def compute_power_spectrum(image):
    window = np.outer(np.hanning(len(image)), np.hanning(len(image)))[..., None]
    spectrum = np.fft.fft2((image - image.mean((0, 1))) * window, axes=(0, 1))
    power = np.square(np.abs(spectrum)).sum(2)
    return power / power.sum()


def compute_spectral_overlap(first, second):
    """The Bhattacharyya coefficient of two power spectra: 1 if they are equal, 0 if they share no frequency."""
    return np.sqrt(compute_power_spectrum(first) * compute_power_spectrum(second)).sum()


@pytest.mark.parametrize(("magnification", "roll"), [(1.1, 0.05), (1.85, 0.04), (2.2, -0.1), (3.3, 0.3), (4.4, 1.5)])
def test_frequencies_match_the_simulator(magnification, roll):
    simulated = simulate_white_panel(magnification, roll)
    assert compute_spectral_overlap(synthesize_white_panel(make_parameters(magnification, roll)), simulated) > 0.9
    other_pose = make_parameters(magnification * 1.12, roll)
    assert compute_spectral_overlap(synthesize_white_panel(other_pose), simulated) < 0.3


@pytest.mark.parametrize("downscale", [1.5, 2.75, 5.25])
def test_downscale_equals_bilinear_resampling_of_the_native_pattern(downscale):
    size, native_size = 32, 192
    native = synthesize_white_panel(make_parameters(2.2, 0.1), native_size)
    positions = (np.arange(size, dtype=np.float32) - size // 2) * downscale + native_size // 2
    expected = cv2.remap(native, *np.meshgrid(positions, positions), cv2.INTER_LINEAR)
    resized = synthesize_white_panel(make_parameters(2.2, 0.1, downscale=downscale), size)
    np.testing.assert_allclose(resized, expected, atol=1e-3)


def test_pentile_coefficients_match_a_rasterized_panel():
    y, x = np.mgrid[:200, :200] / 100 + 0.005  # two panel pixels on each axis
    lattices = [[(0.5, 0.5), (1.5, 1.5)], [(0, 0), (0, 1), (1, 0), (1, 1)], [(1.5, 0.5), (0.5, 1.5)]]
    coefficients = compute_fourier_coefficients(np.array([(0.4, 0.4)]), np.array([True]), np.array([False]))[0]
    for channel, centers in enumerate(lattices):
        mask = sum((abs((x - cx + 1) % 2 - 1) < 0.2) & (abs((y - cy + 1) % 2 - 1) < 0.2) for cx, cy in centers)
        expected = [np.average(np.exp(-2j * np.pi * (h * x + v * y)), weights=mask) for h, v in HARMONICS]
        np.testing.assert_allclose(coefficients[:, channel], expected, atol=1e-3)
