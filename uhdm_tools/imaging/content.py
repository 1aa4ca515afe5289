"""Classification of a source as a document or a photo."""

import numpy as np

_SAMPLES_ALONG_SHORT_EDGE = 150
_DOMINANT_COLOR_COUNT = 3
_MIN_DOMINANT_FRACTION = 0.5


def classify_content(rgb: np.ndarray, text: dict[str, str]) -> str:
    """Return "document" if the file's `text` metadata says so or a few exact colors dominate; otherwise "photo"."""
    stride = max(1, min(rgb.shape[:2]) // _SAMPLES_ALONG_SHORT_EDGE)
    colors = rgb[::stride, ::stride].reshape(-1, 3).astype(np.int32) @ (1 << 16, 1 << 8, 1)
    counts = np.sort(np.unique(colors, return_counts=True)[1])
    is_flat = counts[-_DOMINANT_COLOR_COUNT:].sum() > _MIN_DOMINANT_FRACTION * len(colors)
    return "document" if text.get("Content") == "document" or is_flat else "photo"
