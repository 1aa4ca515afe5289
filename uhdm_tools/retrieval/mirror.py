"""Recognize a mirrored photo, as a phone's front camera saves it. No camera pose maps such a photo to its source."""

import cv2

from uhdm_tools.registration.coarse_to_fine import GOOD_CORRELATION
from uhdm_tools.registration.multiscale_image import MultiscaleImage
from uhdm_tools.retrieval.cascade import RetrievalCascade
from uhdm_tools.retrieval.index import SourceIndex


def find_mirrored_source(photo: MultiscaleImage, index: SourceIndex) -> int | None:
    """Return the index of the source that matches `photo` flipped horizontally, or None if none does."""
    flipped = MultiscaleImage(cv2.flip(photo.rgb, 1))
    match = RetrievalCascade(flipped, index).search_first_stages()
    return match.source if match and match.match_score >= GOOD_CORRELATION else None
