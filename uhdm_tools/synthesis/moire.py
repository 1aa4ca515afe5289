"""The moiré pattern, computed in the frequency domain.

A Bayer mosaic is the scene multiplied by four carriers, and linear demosaicing demodulates them (Alleysson, Süsstrunk
and Hérault, "Linear demosaicing inspired by the human visual system", 2005). Each harmonic of the panel therefore
reaches the photo as a luma wave and a chroma wave at each carrier offset. Lens blur, demosaicing, denoising,
sharpening and the resize prefilter scale a wave by their transfer function at its local frequency. The strongest waves
are evaluated at the output pixels only, so the cost is independent of the sensor's resolution.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uhdm_tools.synthesis.panel import HARMONICS
from uhdm_tools.synthesis.parameters import MoireParameters

# Carrier i is at (i % 2, i // 2) / 2 cycles per sensor pixel, so the product of carriers i and j is carrier i ^ j.
CARRIERS = np.array([(0, 0), (0.5, 0), (0, 0.5), (0.5, 0.5)])
# (carrier, RGB): the Fourier coefficients of the RGGB color filter array.
MOSAIC_MATRIX = np.array([(1, 2, 1), (1, 0, -1), (1, 0, -1), (1, -2, 1)]) / 4
WAVE_COUNT = 10
ENVELOPE_GRID_SIZE = 9  # nodes per axis at which transfer functions are evaluated
JITTER_SPACING = 6  # output pixels between independent values
SHARPENING_SIGMA = 1.2  # sensor pixels
CONTRAST_CUTOFF = 0.2  # cycles per sensor pixel; in real photos, finer waves reach a higher contrast than broad bands
MAX_AMPLIFICATION = 10.0  # bounds the gain that brings a weak pattern to the requested contrast
SATURATED_COLOR_WEIGHT = 0.15  # of the primaries' responses beside the response to white, when waves are ranked


class MoireRenderer(nn.Module):
    """Renders the zero-mean pattern that a capture adds to an image. It has no parameters to train."""

    harmonics: Tensor
    carriers: Tensor
    demosaic_matrix: Tensor
    modulation: Tensor

    def __init__(self) -> None:
        super().__init__()
        indices = np.arange(4)
        # (luma or chroma, offset, demodulated carrier, RGB): luma is read from carrier 0, and chroma from the others.
        is_demodulated = np.array([indices == 0, indices > 0])[:, None, :, None]
        modulation = is_demodulated * MOSAIC_MATRIX[indices[:, None] ^ indices]
        constants = {"harmonics": HARMONICS, "carriers": CARRIERS, "modulation": modulation}
        for name, array in (constants | {"demosaic_matrix": np.linalg.pinv(MOSAIC_MATRIX)}).items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))

    def forward(self, image: Tensor, noise: Tensor, parameters: MoireParameters) -> Tensor:
        """Return the additive pattern of `image`, given white `noise` of unit variance. All are (N, 3, S, S)."""
        count, _, size, _ = image.shape
        frequencies, envelopes = self._compute_envelopes(parameters, size)
        mixing = self._compute_mixing(parameters)

        white_power = mixing.sum(3).square().sum((2, 3))
        power = white_power + SATURATED_COLOR_WEIGHT * mixing.square().sum((2, 3, 4))
        power, waves = (power * envelopes.square().mean((2, 3))).topk(WAVE_COUNT)
        samples = torch.arange(count, device=image.device)[:, None]
        harmonic, carrier = waves % len(HARMONICS), waves // len(HARMONICS) % len(CARRIERS)
        frequencies = frequencies[samples, carrier, harmonic]
        weight = 1 / (1 + frequencies.square().sum(2) / CONTRAST_CUTOFF**2)
        rms = ((power * weight).sum(1) / 6).sqrt()  # three channels, and a sinusoid's mean square is 1 / 2
        gain = (parameters.contrast / rms).clamp(max=MAX_AMPLIFICATION)

        # Adaptive denoising and multi-frame fusion make real patterns less regular than sinusoids.
        node_count = size // JITTER_SPACING + 2
        jitter = noise[..., :node_count, :node_count] * parameters.jitter[..., None, None]
        jitter = F.interpolate(jitter, (size, size), mode="bilinear")
        phase, resize_gain = self._compute_phases(
            parameters, jitter[:, :2], self.harmonics[harmonic], self.carriers[carrier], frequencies
        )
        envelope = envelopes[samples, waves] * gain[:, None, None, None]
        # Bilinear upsampling is separable, so its matrices absorb the resize's gain per row and per column.
        nodes = torch.arange(ENVELOPE_GRID_SIZE, device=image.device)
        positions = torch.linspace(0, ENVELOPE_GRID_SIZE - 1, size, device=image.device)
        upsampling = (1 - (positions[:, None] - nodes).abs()).relu() * resize_gain[..., None]
        envelope = upsampling[:, :, 1] @ envelope @ upsampling[:, :, 0].mT

        real, imaginary = mixing[samples, waves].flatten(2, 3).mT.unbind(2)
        response = real.mT @ phase.cos().mul_(envelope).flatten(2)
        response.baddbmm_(imaginary.mT, phase.sin_().mul_(envelope).flatten(2), alpha=-1)
        return (response.view(count, 3, 3, size, size) * torch.addcmul(image, image, jitter[:, 2:])[:, None]).sum(2)

    def _compute_mixing(self, parameters: MoireParameters) -> Tensor:
        """Return each wave's complex color matrix, (N, wave, output RGB, input RGB, real or imaginary)."""
        matrices = (self.demosaic_matrix + parameters.carrier_colors)[:, None, None] @ self.modulation
        matrices = matrices[:, :, :, None] * parameters.wave_gains[..., None, None]
        # The factor 2 accounts for the conjugate harmonic.
        return (2 * matrices[..., None] * parameters.coefficients[:, None, None, :, None]).flatten(1, 3)

    def _compute_envelopes(self, parameters: MoireParameters, size: int) -> tuple[Tensor, Tensor]:
        """Return the waves' frequencies at the center, (N, carrier, harmonic, 2), and gains, (N, wave, grid, grid)."""
        nodes = torch.linspace(-0.5, 0.5, ENVELOPE_GRID_SIZE, device=self.harmonics.device)
        x, y = (parameters.downscale[..., None] * size * nodes).unbind(1)
        origin = map_sensor_to_panel(parameters, x, y)
        steps = torch.stack([map_sensor_to_panel(parameters, x + 1, y), map_sensor_to_panel(parameters, x, y + 1)], 1)
        # From here on, tensors are (N, carrier, harmonic, axis, node).
        optical = torch.einsum("hp,napg->nhag", self.harmonics, (steps - origin[:, None]).flatten(3))[:, None]
        sampled = optical + self.carriers[:, None, :, None]
        sampled = sampled - sampled.round()

        diagonal = ((nodes + nodes[:, None]).flatten() + 1) / 2
        lens_sigma = torch.lerp(parameters.lens_sigma[:, 0, :, None], parameters.lens_sigma[:, 1, :, None], diagonal)
        blur = _compute_gaussian_gain((optical * lens_sigma[:, None, None]).square().sum(3))
        blur = blur * _compute_gaussian_gain(
            (sampled * parameters.antialias_sigma[:, None, None, :, None]).square().sum(3)
        )

        squared_frequency = sampled.square().sum(3)
        demosaic_sigma, chroma_sigma, sharpening = (
            value[:, None, None, None]
            for value in (parameters.demosaic_sigma, parameters.chroma_sigma, parameters.luma_sharpening)
        )
        demodulated = _compute_gaussian_gain(squared_frequency * demosaic_sigma.square())
        # Luma is what the three chroma filters leave. Those see this wave at the three other carrier offsets.
        luma = 1 - (demodulated.sum(1, keepdim=True) - demodulated)
        luma = luma * (1 + sharpening * (1 - _compute_gaussian_gain(squared_frequency * SHARPENING_SIGMA**2)))
        # Edge-preserving denoisers have heavier tails than a Gaussian.
        chroma = demodulated / (
            1 + 2 * math.pi**2 * squared_frequency * (chroma_sigma.square() - demosaic_sigma.square())
        )
        envelopes = (torch.stack([luma, chroma], 1) * blur[:, None]).flatten(1, 3)
        return sampled[..., ENVELOPE_GRID_SIZE**2 // 2], envelopes.unflatten(2, (ENVELOPE_GRID_SIZE, -1))

    def _compute_phases(
        self, parameters: MoireParameters, jitter: Tensor, harmonics: Tensor, carriers: Tensor, frequencies: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return phases in radians, (N, wave, S, S), and the resize's gain along x and y, (N, wave, 2, S).

        `harmonics`, `carriers` and `frequencies` are (N, wave, 2). An output pixel interpolates between two photosites
        on each axis, which multiplies the wave at the first one by `1 - t + t * exp(2 pi i f)`.
        """
        size = jitter.shape[-1]
        positions = parameters.downscale[..., None] * (torch.arange(size, device=harmonics.device) - size // 2)
        photosites = positions.floor()
        fraction = ((positions - photosites) * parameters.bilinear[:, None, None])[:, None]
        step = math.tau * frequencies[..., None]
        real, imaginary = 1 + fraction * (step.cos() - 1), fraction * step.sin()
        axis_phase = imaginary.atan2(real) + math.tau * (carriers[..., None] * photosites[:, None] % 1)

        # Every harmonic has a period of 2 panel pixels. Small arguments keep sin and cos fast and accurate.
        panel = map_sensor_to_panel(parameters, *photosites.unbind(1)).add_(jitter)
        panel.sub_((panel / 2).floor_(), alpha=2)
        phase = axis_phase[:, :, 0, None, :] + axis_phase[:, :, 1, :, None]
        phase.flatten(2).baddbmm_(harmonics, panel.flatten(2), alpha=math.tau)
        return phase, real.hypot(imaginary)


def map_sensor_to_panel(parameters: MoireParameters, x: Tensor, y: Tensor) -> Tensor:
    """Return the (N, 2, H, W) panel coordinates of the grid with columns `x`, (N, W), and rows `y`, (N, H)."""
    x, y = x[:, None, None, :], y[:, None, :, None]
    xx, xy, yy, xxx, xxy, xyy, yyy = parameters.distortion[..., None, None].unbind(2)
    # Horner's scheme in y, with coefficients that depend on the column only.
    displacement = torch.addcmul(x * (xy + x * xxy), y, yy + x * xyy + y * yyy)
    displacement = torch.addcmul(x * x * (xx + x * xxx), y, displacement)
    points = displacement + torch.cat(torch.broadcast_tensors(x, y), 1)
    perspective_x, perspective_y = parameters.perspective[:, None, :, None, None].unbind(2)
    jacobian_x, jacobian_y = parameters.jacobian[..., None, None].unbind(2)
    projected = torch.addcmul(jacobian_x * points[:, :1], jacobian_y, points[:, 1:])
    return torch.addcdiv(parameters.offset[..., None, None], projected, 1 + perspective_x * x + perspective_y * y)


def _compute_gaussian_gain(squared_cycles: Tensor) -> Tensor:
    """The transfer function of a Gaussian blur, given the square of frequency times sigma."""
    # The bound avoids denormal results, which are slow on CPUs.
    return (-2 * math.pi**2 * squared_cycles).clamp(min=-10).exp()
