"""A model of how one real photo renders its screen, so that injected content gets the photo's tone, blur and moiré.

Images are float32 BGR arrays of shape (height, width, 3) in [0, 1], gamma-encoded unless named `linear`.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

type Image = NDArray[np.floating]

GAMMA = 2.2
LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299], np.float32)
GRID_STEP_PX = 8
BLUR_SIGMAS_PX = (0.4, 0.8, 1.3, 2.0)
BLACK_LEVEL = 0.08  # keeps ratios finite in dark regions
MAX_EXPOSURE = 0.95  # keeps white overlays unclipped, so that they show moiré
JPEG_QUALITY = 95


def read_image(path: Path) -> Image:
    image = cv2.imread(str(path))
    if image is None:
        raise OSError(f"cannot decode the image {path}")
    return image.astype(np.float32) / 255


def write_image(path: Path, image: Image) -> None:
    pixels = np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
    path.write_bytes(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes())


def decode_gamma(image: Image) -> Image:
    return np.maximum(image, 0) ** GAMMA


def encode_gamma(linear: Image) -> Image:
    return np.clip(linear, 0, 1) ** (1 / GAMMA)


def compute_luma(image: Image) -> Image:
    """Return Rec. 601 luma with shape (height, width, 1)."""
    return np.expand_dims(image @ LUMA_WEIGHTS, -1)


def blur_image(image: Image, sigma: float) -> Image:
    """Apply a Gaussian blur of `sigma` px, approximated by two box filters where the kernel is large."""
    if sigma <= 4:
        return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.float32).reshape(image.shape)
    box_size = (round(sigma * 6**0.5) | 1,) * 2
    return np.asarray(cv2.blur(cv2.blur(image, box_size), box_size), np.float32).reshape(image.shape)


class Scene:
    """A fault-free photo, its source, and the map between them. `crop` is the pair's (x, y, width, height)."""

    def __init__(
        self, photo: Image, source: Image, photo_to_source: Callable[[Image], Image], crop: tuple[int, int, int, int]
    ) -> None:
        self.photo, self.source, self.crop = photo, source, crop
        self._photo_to_source = photo_to_source
        x, y, width, height = crop
        self.crop_slices = (slice(y, y + height), slice(x, x + width))
        self.size_px = min(width, height)

    @cached_property
    def source_coordinates(self) -> Image:
        """The source (x, y) of each photo pixel, with shape (height, width, 2)."""
        height, width = self.photo.shape[:2]
        step = GRID_STEP_PX
        # One extra cell on each side keeps the border out of the region where cv2.resize clamps.
        xs, ys = ((np.arange(-1, size // step + 2) + 0.5) * step - 0.5 for size in (width, height))
        grid = np.stack(np.meshgrid(xs, ys), axis=-1)
        mapped = self._photo_to_source(grid.reshape(-1, 2)).reshape(grid.shape).astype(np.float32)
        enlarged = cv2.resize(mapped, None, fx=step, fy=step)
        return np.ascontiguousarray(enlarged[step : step + height, step : step + width], np.float32)

    def warp_to_photo(self, image: Image) -> Image:
        """Warp `image`, which has the source's shape, into the photo's frame, with antialiasing."""
        corners = self.source_coordinates[self.crop_slices][[0, -1], [0, -1]]
        scale = float(np.linalg.norm(corners[1] - corners[0]) / np.hypot(*self.crop[2:]))
        if scale > 1.2:
            image = blur_image(image, 0.4 * scale)
        x, y = cv2.split(self.source_coordinates)
        return np.asarray(cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.float32)

    @cached_property
    def screen_mask(self) -> Image:
        """1 where the photo shows the source and 0 elsewhere, with shape (height, width, 1)."""
        upper = np.array(self.source.shape[1::-1])
        is_inside = (self.source_coordinates >= -1) & (self.source_coordinates <= upper)
        return blur_image(is_inside.all(axis=-1, keepdims=True).astype(np.float32), 0.7)

    @cached_property
    def _warped_source(self) -> Image:
        return self.warp_to_photo(self.source)

    @cached_property
    def blur_sigma(self) -> float:
        """The Gaussian sigma in px at which the warped source's fine detail best correlates with the photo's."""

        def extract_detail(image: Image) -> Image:
            return (image - blur_image(image, 3)).ravel()

        observed = extract_detail(compute_luma(self.photo[self.crop_slices]))
        reference = compute_luma(self._warped_source[self.crop_slices])

        def compute_correlation(sigma: float) -> float:
            detail = extract_detail(blur_image(reference, sigma))
            return float(detail @ observed / (np.linalg.norm(detail) + 1e-6))

        return max(BLUR_SIGMAS_PX, key=compute_correlation)

    @cached_property
    def reference(self) -> Image:
        """The warped source with the photo's blur."""
        return blur_image(self._warped_source, self.blur_sigma)

    def _average_on_screen(self, image: Image, sigma: float) -> Image:
        return blur_image(image * self.screen_mask, sigma) / (blur_image(self.screen_mask, sigma) + 1e-4)

    @cached_property
    def content(self) -> Image:
        """The photo without moiré and noise: a guided filter (He et al., ECCV 2010) with `reference` as the guide."""
        sigma = self.size_px / 50
        guide_mean, photo_mean, guide_power, cross_power = (
            self._average_on_screen(image, sigma)
            for image in (self.reference, self.photo, self.reference**2, self.reference * self.photo)
        )
        gain = (cross_power - guide_mean * photo_mean) / (np.maximum(guide_power - guide_mean**2, 0) + 1e-4)
        return np.clip(photo_mean + gain * (self.reference - guide_mean), 0, 1)

    @cached_property
    def white_balance(self) -> Image:
        """BGR gains of unit luma, estimated mostly from pixels that are neutral in the source."""
        reference, photo = (image[self.crop_slices][::4, ::4] for image in (self.reference, self.photo))
        weights = np.exp(-np.ptp(reference, axis=-1, keepdims=True) / 0.1)
        observed, expected = (((image + BLACK_LEVEL) * weights).sum(axis=(0, 1)) for image in (photo, reference))
        gains: Image = observed / expected
        return np.clip(gains / float(gains @ LUMA_WEIGHTS), 0.75, 1.3)

    @cached_property
    def _shading(self) -> Image:
        """The smooth luma gain from the source to the photo."""
        observed, expected = (
            self._average_on_screen(compute_luma(image) + BLACK_LEVEL, self.size_px / 8) + 1e-4
            for image in (self.photo, self.reference)
        )
        return np.clip(observed / expected, 0.4, 1.6)

    @cached_property
    def _modulation(self) -> Image:
        """The gain that moiré and noise apply to each pixel."""
        # At the source's edges the residual is sharpening and misregistration, which new content must not inherit.
        edge_strength = blur_image(np.abs(compute_luma(self.reference - blur_image(self.reference, 2))), 2)
        modulation = (self.photo - self.content) / (self.content + 2 * BLACK_LEVEL) / (1 + (edge_strength / 0.015) ** 2)
        return 1 + np.clip(modulation, -0.5, 0.5)

    def render_content(self, image: Image) -> Image:
        """Return how the camera would record `image`, given in the photo's frame, if the screen displayed it."""
        exposed = np.minimum((blur_image(image, self.blur_sigma) + BLACK_LEVEL) * self._shading, MAX_EXPOSURE)
        return np.clip(exposed * self.white_balance * self._modulation - BLACK_LEVEL / 2, 0, 1)
