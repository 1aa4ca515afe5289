"""Image read errors and the size limits."""

from pathlib import Path

from uhdm_tools.core.errors import UserError

MAX_PIXELS = 260_000_000
MAX_SIDE = 32_000  # cv2.remap rejects widths and heights from 32,767.


class ImageReadError(UserError):
    """`path` cannot be decoded. `cause` gives the reason and, after a semicolon, the fix."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.cause}."


def check_image_size(path: Path, width: int, height: int) -> None:
    """Raise `ImageReadError` if the size in the header of `path` exceeds the limits."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        limits = f"{MAX_PIXELS // 10**6} MP and {MAX_SIDE} px in width or height"
        raise ImageReadError(path, f"at {width} x {height} it is over the limit of {limits}; downscale it")
