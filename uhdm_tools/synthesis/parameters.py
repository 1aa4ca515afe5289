"""The random parameters of synthetic captures. Ranges extend well beyond the simulator's presets."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from uhdm_tools.capture.simulate.optics import STRIPE_HEIGHT, STRIPE_WIDTH
from uhdm_tools.capture.simulate.presets import CAMERAS, SCREENS
from uhdm_tools.synthesis.panel import HARMONICS, compute_fourier_coefficients

Array = NDArray[np.floating]

CLEAN_FRACTION = 0.2  # of pairs whose input is their target, which teach the network to preserve such images
NATIVE_FRACTION = 0.3  # of photos that are not resized
ANTIALIASED_FRACTION = 0.4  # of resized photos
PENTILE_FRACTION = 0.15
RESONANT_FRACTION = 0.65  # of poses where a panel harmonic is close to a Bayer carrier, which gives broad bands
RESONANT_MAGNIFICATIONS = (1.0, 2.0, 2.0, 2.0, 3.0, 4.0)  # sensor pixels per panel pixel
MAX_DOWNSCALE = 6.5
CONTRAST_RANGE = (0.018, 0.2)


@dataclass(frozen=True, kw_only=True)
class TensorBatch:
    """A dataclass of float32 tensors whose first dimension is the sample."""

    @classmethod
    def from_arrays(cls, **arrays: NDArray[np.generic]) -> Self:
        return cls(**{name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()})

    def select(self, shard: slice, device: torch.device) -> Self:
        """Return the samples in `shard` on `device`, copied in one asynchronous transfer."""
        tensors = {name: tensor[shard] for name, tensor in vars(self).items()}
        packed = copy_to_device(torch.cat([tensor.flatten() for tensor in tensors.values()]), device)
        parts = packed.split([tensor.numel() for tensor in tensors.values()])
        return replace(
            self, **{name: part.view(tensors[name].shape) for name, part in zip(tensors, parts, strict=True)}
        )


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all queued CUDA kernels."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True, kw_only=True)
class MoireParameters(TensorBatch):
    """Panel, pose, lens and linear filters of N captures. Lengths are in sensor pixels, and vectors are (x, y)."""

    coefficients: Tensor  # (N, harmonic, RGB, 2): real and imaginary parts of the panel's Fourier coefficients
    offset: Tensor  # (N, 2): panel coordinates of the crop's center
    jacobian: Tensor  # (N, 2, 2): panel pixels per sensor pixel at the crop's center
    perspective: Tensor  # (N, 2): the homography's last row
    distortion: Tensor  # (N, 2, 7): displacement coefficients of x², xy, y², x³, x²y, xy² and y³
    lens_sigma: Tensor  # (N, 2, 2): Gaussian blur along x and y at two opposite corners of the crop
    demosaic_sigma: Tensor  # (N,): low-pass filter that separates the chroma carriers from luma
    chroma_sigma: Tensor  # (N,): chroma denoising
    luma_sharpening: Tensor  # (N,): unsharp mask amount; negative values denoise
    carrier_colors: Tensor  # (N, RGB, carrier): deviation from the ideal demosaicing matrix
    wave_gains: Tensor  # (N, 2, carrier, harmonic): luma and chroma deviations of adaptive demosaicing
    downscale: Tensor  # (N, 2): sensor pixels per output pixel
    antialias_sigma: Tensor  # (N, 2): prefilter of the resize
    bilinear: Tensor  # (N,): 1 for bilinear resampling, 0 for nearest neighbor
    contrast: Tensor  # (N,): requested RMS of the pattern, relative to the pixel value
    jitter: Tensor  # (N, 3): random local deviation of the panel's x and y, in panel pixels, and of the amplitude


@dataclass(frozen=True, kw_only=True)
class IspParameters(TensorBatch):
    """Tones and degradations of N captures, in encoded values from 0 to 1 and output pixels."""

    is_clean: Tensor  # (N,): 1 where input and target are identical
    color_matrix: Tensor  # (N, 3, 3): white balance, exposure and saturation
    black_level: Tensor  # (N, 3): reflections lift it, and the tone curve lowers it
    gamma: Tensor  # (N,): panel gamma over encoding gamma
    shading: Tensor  # (N, 2): relative change of brightness from the center to the right and bottom edges
    s_curve: Tensor  # (N,): weight of a smoothstep in the tone curve
    curvature: Tensor  # (N,): second-order response of the tone curve to the pattern
    sharpening: Tensor  # (N,): unsharp mask amount on image content; negative values blur
    false_color: Tensor  # (N, 3, 3): RGB response to image detail at each of the three chroma carriers
    luma_noise: Tensor  # (N,): standard deviation at white
    detail_noise: Tensor  # (N,): aliasing of fine content in a resize, relative to the high-pass filtered image
    chroma_noise: Tensor  # (N,): the same, before spatial smoothing
    jpeg_quality: Tensor  # (N,): 1 to 100, or 0 for no compression


def sample_parameters(rng: Generator, count: int) -> tuple[MoireParameters, IspParameters]:
    """Sample `count` independent captures on the CPU, so that a seed gives the same ones on every device."""
    is_resized = rng.random(count) >= NATIVE_FRACTION
    aspect = np.where(rng.random((count, 1)) < 0.5, rng.uniform(0.7, 1, (count, 2)), 1)
    downscale = np.where(is_resized[:, None], rng.uniform(1.5, MAX_DOWNSCALE, (count, 1)) * aspect, 1)
    is_antialiased = is_resized & (rng.random(count) < ANTIALIASED_FRACTION)
    return _sample_moire(rng, downscale, is_antialiased), _sample_isp(rng, is_resized, is_antialiased)


def _sample_log_uniform(rng: Generator, low: float, high: float, shape: int | tuple[int, ...]) -> Array:
    return np.exp(rng.uniform(math.log(low), math.log(high), shape))


def _make_rotations(angles: Array) -> Array:
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], -1).reshape(-1, 2, 2)


def _sample_pose(rng: Generator, count: int) -> dict[str, Array]:
    is_resonant = rng.random(count) < RESONANT_FRACTION
    detuning, roll = rng.normal(size=(2, count)) * _sample_log_uniform(rng, 0.005, 0.1, count)
    magnification = np.where(
        is_resonant,
        rng.choice(RESONANT_MAGNIFICATIONS, count) * np.exp(detuning),
        _sample_log_uniform(rng, 0.9, 7, count),
    )
    roll = np.where(rng.random(count) < 0.08, rng.uniform(0, np.pi, count), roll)
    roll += rng.choice([0, 0, 1, 2, 2, 3], count) * np.pi / 2
    tilt = rng.normal(size=(count, 2)) * rng.uniform(0.02, 0.3, (count, 1))  # tangents of yaw and pitch
    foreshortening = np.eye(2) + tilt[:, :, None] * tilt[:, None] / 2
    focal_length = rng.uniform(1200, 4000, (count, 1))
    # Lens distortion and rolling shutter displace the frame's edge, about focal_length / 2 away, by a few pixels.
    degrees = np.array([2, 2, 2, 3, 3, 3, 3])
    displacement = rng.normal(size=(count, 2, 7)) * _sample_log_uniform(rng, 1, 15, (count, 1, 1))
    return {
        "offset": rng.uniform(0, 2, (count, 2)),
        "jacobian": _make_rotations(roll) @ foreshortening / magnification[:, None, None],
        "perspective": tilt / focal_length,
        "distortion": displacement / (focal_length[:, None] / 2) ** degrees,
    }


def _sample_moire(rng: Generator, downscale: Array, is_antialiased: NDArray[np.bool_]) -> MoireParameters:
    count = len(downscale)
    is_pentile = rng.random(count) < PENTILE_FRACTION
    stripe_aperture = rng.uniform(0.65, 1.15, (count, 2)) * (STRIPE_WIDTH, STRIPE_HEIGHT)
    aperture = np.where(is_pentile[:, None], rng.uniform(0.3, 0.6, (count, 1)), stripe_aperture)
    coefficients = compute_fourier_coefficients(aperture, is_pentile, rng.random(count) < 0.1)
    # Unequal primaries and gaps: without them, white stripes would have no luma at the pixel frequency.
    coefficients = coefficients * np.exp(rng.normal(0, 0.2, (count, 1, 3)))
    demosaic_sigma = rng.uniform(0.8, 2.5, count)
    return MoireParameters.from_arrays(
        coefficients=np.stack([coefficients.real, coefficients.imag], -1),
        **_sample_pose(rng, count),
        lens_sigma=rng.uniform(0.25, 0.6, (count, 1, 1)) * np.exp(rng.normal(0, 0.18, (count, 2, 2))),
        demosaic_sigma=demosaic_sigma,
        chroma_sigma=demosaic_sigma * _sample_log_uniform(rng, 1, 5, count),
        luma_sharpening=rng.uniform(-0.6, 1.5, count),
        carrier_colors=rng.normal(size=(count, 3, 4)) * (0.08, 0.4, 0.4, 0.4),
        wave_gains=np.exp(rng.normal(0, 0.5, (count, 2, 4, len(HARMONICS))) + rng.normal(0, 0.4, (count, 2, 1, 1))),
        downscale=downscale,
        antialias_sigma=downscale * (is_antialiased * rng.uniform(0.2, 0.45, count))[:, None],
        bilinear=is_antialiased | (rng.random(count) < 0.85),
        contrast=_sample_log_uniform(rng, *CONTRAST_RANGE, count),
        jitter=rng.random((count, 1)) ** 2 * (0.06, 0.06, 0.4),
    )


def _sample_isp(rng: Generator, is_resized: NDArray[np.bool_], is_antialiased: NDArray[np.bool_]) -> IspParameters:
    count = len(is_resized)
    cameras = np.array([(c.noise, c.contrast, c.saturation, c.sharpening, c.jpeg_quality) for c in CAMERAS.values()])
    noise, s_curve, saturation, sharpening, jpeg_quality = rng.choice(cameras, count).T
    screens = np.array([(screen.gamma, *screen.white) for screen in SCREENS.values()])
    panel_gamma, white = np.split(rng.choice(screens, count), [1], axis=1)

    is_clean = rng.random(count) < CLEAN_FRACTION
    saturation = (saturation * rng.uniform(0.6, 1.4, count))[:, None, None]
    gains = white ** (1 / panel_gamma) * np.exp(rng.normal(0, 0.04, (count, 3))) * rng.uniform(0.7, 1.12, (count, 1))
    noise = noise * _sample_log_uniform(rng, 0.2, 2.5, count) * np.where(is_antialiased | is_clean, 0.4, 1)
    jpeg_quality = np.where(rng.random(count) < 0.35, rng.uniform(60, 95, count), jpeg_quality)
    return IspParameters.from_arrays(
        is_clean=is_clean,
        color_matrix=gains[:, :, None] * (saturation * np.eye(3) + (1 - saturation) / 3),
        black_level=rng.normal(0, 0.04, (count, 1)) + rng.normal(0, 0.01, (count, 3)),
        gamma=panel_gamma[:, 0] / 2.2 * np.exp(rng.normal(-0.15, 0.25, count)),
        shading=rng.normal(0, 0.04, (count, 2)),
        s_curve=s_curve * rng.uniform(0, 1.5, count),
        curvature=rng.uniform(0, 0.6, count),
        sharpening=sharpening * rng.uniform(-0.6, 0.9, count) * ~is_clean,
        false_color=rng.normal(0, 0.6, (count, 3, 3)) * (~is_resized & ~is_clean)[:, None, None],
        luma_noise=noise,
        detail_noise=rng.uniform(0, 0.8, count) * (is_resized & ~is_antialiased & ~is_clean),
        chroma_noise=noise * rng.uniform(0, 2, count),
        jpeg_quality=jpeg_quality * (rng.random(count) < np.where(is_clean, 0.5, 0.75)),
    )
