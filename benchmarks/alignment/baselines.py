"""Standard registration methods. Each is given the source, and writes only a ground-truth PNG.

python -m benchmarks.alignment.baselines METHOD OUTPUT_DIRECTORY PHOTO SOURCE [PHOTO SOURCE ...]
"""

import sys
from pathlib import Path

import cv2
import numpy as np

METHODS = {
    "paper": "The paper's method: full-size SIFT, RANSAC, one homography",
    "reduced": "The same with features at 1600 px",
    "flow": "The same at 1600 px, plus DIS optical flow",
}
REDUCED_SIZE = 1600
LOWE_RATIO = 0.75
RANSAC_THRESHOLD_PX = 5.0


def _reduce_to_gray(image: np.ndarray, max_size: int | None) -> tuple[np.ndarray, float]:
    """Return the gray image with no edge longer than `max_size`, and the scale factor back to full size."""
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    scale = max(1, max(gray.shape) / max_size) if max_size else 1
    return cv2.resize(gray, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA), scale


def _detect_features(image: np.ndarray, max_size: int | None) -> tuple[np.ndarray, np.ndarray]:
    gray, scale = _reduce_to_gray(image, max_size)
    # Moiré can produce a million keypoints, which would take minutes to match.
    keypoints, descriptors = cv2.SIFT.create(nfeatures=20_000).detectAndCompute(gray, None)
    return (np.array([point.pt for point in keypoints]).reshape(-1, 2) + 0.5) * scale - 0.5, descriptors


def _estimate_homography(photo: np.ndarray, source: np.ndarray, max_size: int | None) -> np.ndarray | None:
    (source_points, source_descriptors), (photo_points, photo_descriptors) = (
        _detect_features(source, max_size),
        _detect_features(photo, max_size),
    )
    if min(len(source_points), len(photo_points)) < 4:
        return None
    nearest = cv2.FlannBasedMatcher().knnMatch(source_descriptors, photo_descriptors, k=2)
    matches = np.array(
        [(best.queryIdx, best.trainIdx) for best, second in nearest if best.distance < LOWE_RATIO * second.distance]
    )
    if len(matches) < 4:
        return None
    return cv2.findHomography(
        source_points[matches[:, 0]], photo_points[matches[:, 1]], cv2.RANSAC, RANSAC_THRESHOLD_PX
    )[0]


def _normalize_local_contrast(gray: np.ndarray) -> np.ndarray:
    """Optical flow assumes brightness constancy, and tracks moiré unless it is filtered out."""
    smoothed = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), 1.5)
    detail = smoothed - cv2.GaussianBlur(smoothed, (0, 0), 8)
    return np.clip(128 + 50 * detail / (np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 8)) + 8), 0, 255).astype(np.uint8)


def _apply_optical_flow(photo: np.ndarray, warped: np.ndarray) -> np.ndarray:
    (observed, scale), (reference, _) = _reduce_to_gray(photo, REDUCED_SIZE), _reduce_to_gray(warped, REDUCED_SIZE)
    observed, reference = _normalize_local_contrast(observed), _normalize_local_contrast(reference)
    height, width = photo.shape[:2]
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(
        observed, reference, np.zeros((*observed.shape, 2), np.float32)
    )
    x, y = cv2.split(cv2.resize(flow * scale, (width, height)))
    x += np.arange(width, dtype=np.float32)
    y += np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(warped, x, y, cv2.INTER_CUBIC)


def align_source(method: str, photo: np.ndarray, source: np.ndarray) -> np.ndarray | None:
    """Return `source` warped onto `photo` by a method of `METHODS`, or None if matching fails."""
    source_to_photo = _estimate_homography(photo, source, None if method == "paper" else REDUCED_SIZE)
    if source_to_photo is None:
        return None
    warped = cv2.warpPerspective(source, source_to_photo, photo.shape[1::-1], flags=cv2.INTER_CUBIC)
    return _apply_optical_flow(photo, warped) if method == "flow" else warped


def _read_image(path: str) -> np.ndarray:
    return np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR))


def main(method: str, output_directory: str, *files: str) -> None:
    Path(output_directory).mkdir(parents=True)
    for photo, source in zip(files[::2], files[1::2], strict=True):
        if (aligned := align_source(method, _read_image(photo), _read_image(source))) is not None:
            cv2.imencode(".png", aligned)[1].tofile(Path(output_directory, f"{Path(photo).stem}.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
