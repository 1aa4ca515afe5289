"""The demo's result image: photo, ground truth and restored output, in full and magnified."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from uhdm_tools.imaging.detail import find_detailed_region
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.imaging.write import write_image

_COLUMN_WIDTH = 480
_GAP = 10
_TITLE_HEIGHT = 36
_TITLE_FONT_SIZE = 18
_DETAIL_WIDTH = 160
_DETAIL_HEIGHT = 80
_BACKGROUND_COLOR = (24, 26, 30)


def write_comparison_image(output_path: Path, moire_path: Path, gt_path: Path, restored_path: Path) -> None:
    """Write the three images side by side, each above the same magnified detail."""
    paths_by_title = {"Simulated photo": moire_path, "Aligned ground truth": gt_path, "Restored": restored_path}
    left, top = find_detailed_region(read_photo(gt_path), _DETAIL_WIDTH, _DETAIL_HEIGHT)
    columns = [_render_column(read_photo(path), title, left, top) for title, path in paths_by_title.items()]
    write_image(output_path, np.hstack(columns)[:, :-_GAP])


def _render_column(rgb: np.ndarray, title: str, detail_left: int, detail_top: int) -> np.ndarray:
    image = Image.fromarray(rgb)
    overview = image.resize((_COLUMN_WIDTH, _COLUMN_WIDTH * image.height // image.width), Image.Resampling.LANCZOS)
    detail = image.crop((detail_left, detail_top, detail_left + _DETAIL_WIDTH, detail_top + _DETAIL_HEIGHT))
    detail = detail.resize((_COLUMN_WIDTH, _COLUMN_WIDTH * _DETAIL_HEIGHT // _DETAIL_WIDTH), Image.Resampling.NEAREST)
    detail_y = _TITLE_HEIGHT + overview.height + _GAP
    column = Image.new("RGB", (_COLUMN_WIDTH + _GAP, detail_y + detail.height), _BACKGROUND_COLOR)
    column.paste(overview, (0, _TITLE_HEIGHT))
    column.paste(detail, (0, detail_y))
    font = ImageFont.load_default(_TITLE_FONT_SIZE)
    ImageDraw.Draw(column).text((_COLUMN_WIDTH / 2, _TITLE_HEIGHT / 2), title, "white", font, anchor="mm")
    return np.asarray(column)
