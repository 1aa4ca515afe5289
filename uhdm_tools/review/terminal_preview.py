"""The terminal's preview of a pair: the full frame, the fault, and the largest error at pixel-level magnification."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from uhdm_tools.geometry.box import Box
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.review.pair_view import Layer, PairView, parse_fault_box

PREVIEW_WIDTH = 1200

_MAGNIFICATION = 5
_GAP = 10
_CAPTION_HEIGHT = 26
_FONT_SIZE = 16
_OVERVIEW_HEIGHT = 300
_FAULT_HEIGHT = 200
_HALF_WIDTH = (PREVIEW_WIDTH - 3 * _GAP) // 2
_THIRD_WIDTH = (PREVIEW_WIDTH - 4 * _GAP) // 3
_MAX_FAULT_FRACTION = 0.8  # Of its panel's width and height.
_MIN_DETAIL_CONTRAST = 24  # In 8-bit levels.
_RED_DOMINANCE = 20  # The mean of red minus green, in 8-bit levels, above which a red contour would be invisible.

_BACKGROUND_COLOR = (20, 22, 26)
_TEXT_COLOR = (225, 228, 234)
_FAULT_BOX_COLOR = (255, 70, 90)
_DETAIL_BOX_COLOR = (255, 210, 60)
_RED_CONTOUR_COLOR = (255, 0, 40)
_GREEN_CONTOUR_COLOR = (0, 255, 90)
_LAYER_NAMES: dict[Layer, str] = {"photo": "Photo", "gt": "Ground truth"}


class _Panel(NamedTuple):
    caption: str
    image: np.ndarray


def render_preview(pair: PairView) -> np.ndarray:
    """Return the preview as uint8 (height, `PREVIEW_WIDTH`, 3)."""
    detail_box = _select_detail_box(pair)
    panel_rows = [[_Panel(name, _render_overview(pair, layer, detail_box)) for layer, name in _LAYER_NAMES.items()]]
    if fault_box := pair.local_fault_box:
        panel_rows.append(
            [
                _Panel(f"{name}: the fault (red box)", _render_fault(pair, layer, fault_box))
                for layer, name in _LAYER_NAMES.items()
            ]
        )
    panel_rows.append(_render_detail_panels(pair, detail_box))
    bottom_margin = np.full((_GAP, PREVIEW_WIDTH, 3), _BACKGROUND_COLOR, np.uint8)
    return np.vstack([*map(_compose_row, panel_rows), bottom_margin])


def _select_detail_box(pair: PairView) -> Box:
    """Return the textured region nearest to the largest error. In a textureless one the contour would trace noise."""
    width = _THIRD_WIDTH // _MAGNIFICATION
    for radius in (width, 4 * width, max(pair.width, pair.height)):
        box = pair.make_centered_box(pair.find_detailed_point(pair.max_error_point, radius), width, width * 3 // 4)
        if np.ptp(cv2.cvtColor(pair.render_region("gt", box), cv2.COLOR_RGB2GRAY)) >= _MIN_DETAIL_CONTRAST:
            break
    return box


def _render_overview(pair: PairView, layer: Layer, detail_box: Box) -> np.ndarray:
    full_frame = pair.render_layer(layer, pair.select_level(2 * _HALF_WIDTH))
    image = shrink_to_fit(full_frame, _HALF_WIDTH, _OVERVIEW_HEIGHT).copy()
    scale = image.shape[1] / pair.width
    for box, color in ((parse_fault_box(pair.row), _FAULT_BOX_COLOR), (detail_box, _DETAIL_BOX_COLOR)):
        if box:
            x, y, width, height = (round(number * scale) for number in box)
            cv2.rectangle(image, (x - 2, y - 2), (x + width + 1, y + height + 1), color, 2)
    return image


def _render_fault(pair: PairView, layer: Layer, fault_box: Box) -> np.ndarray:
    fitting_scale = min(_HALF_WIDTH / max(fault_box.width, 1), _FAULT_HEIGHT / max(fault_box.height, 1))
    scale = min(1, _MAX_FAULT_FRACTION * fitting_scale)
    box = pair.make_centered_box(pair.initial_center, round(_HALF_WIDTH / scale), round(_FAULT_HEIGHT / scale))
    return shrink_to_fit(pair.render_region(layer, box), _HALF_WIDTH, _FAULT_HEIGHT)


def _render_detail_panels(pair: PairView, box: Box) -> list[_Panel]:
    """Draw the ground truth's contour on both images: if they are aligned, it fits both equally."""
    photo, ground_truth, difference = (
        cv2.resize(pair.render_region(layer, box), None, fx=_MAGNIFICATION, fy=_MAGNIFICATION)
        for layer in ("photo", "gt", "difference")
    )
    _, bright_mask = cv2.threshold(cv2.cvtColor(ground_truth, cv2.COLOR_RGB2GRAY), 0, 1, cv2.THRESH_OTSU)
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    contour = cv2.morphologyEx(bright_mask, cv2.MORPH_GRADIENT, kernel) > 0
    mean_red, mean_green, _, _ = cv2.mean(ground_truth)
    contour_color = _GREEN_CONTOUR_COLOR if mean_red > mean_green + _RED_DOMINANCE else _RED_CONTOUR_COLOR
    photo[contour] = ground_truth[contour] = contour_color
    return [
        _Panel(f"Photo at {_MAGNIFICATION}x (yellow box), with ground-truth contour", photo),
        _Panel("Ground truth, with the same contour", ground_truth),
        _Panel("Difference: orange opposite blue is a shift", difference),
    ]


def _compose_row(panels: list[_Panel]) -> np.ndarray:
    height = _GAP + _CAPTION_HEIGHT + max(len(panel.image) for panel in panels)
    canvas = Image.new("RGB", (PREVIEW_WIDTH, height), _BACKGROUND_COLOR)
    for index, panel in enumerate(panels):
        left = _GAP + index * (PREVIEW_WIDTH - _GAP) // len(panels)
        ImageDraw.Draw(canvas).text((left, _GAP + 2), panel.caption, _TEXT_COLOR, ImageFont.load_default(_FONT_SIZE))
        canvas.paste(Image.fromarray(panel.image), (left, _GAP + _CAPTION_HEIGHT))
    return np.asarray(canvas)
