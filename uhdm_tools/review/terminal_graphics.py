"""Inline images in a terminal, by the kitty, iTerm2 and sixel protocols."""

import base64
import re
from collections.abc import Callable, Mapping

import numpy as np
from PIL import Image

from uhdm_tools.imaging.png import encode_png
from uhdm_tools.review.settings import GraphicsProtocol

_KITTY_CHUNK_BYTES = 4096
_SIXEL_BAND_HEIGHT = 6
_SIXEL_PALETTE_SIZE = 256


def detect_graphics_protocol(environment: Mapping[str, str]) -> GraphicsProtocol:
    """Return the protocol that the terminal's environment variables imply. tmux and screen forward no images."""
    term, program = environment.get("TERM", ""), environment.get("TERM_PROGRAM", "")
    if "TMUX" in environment or term.startswith(("screen", "tmux")):
        return "file"
    if term in ("xterm-kitty", "xterm-ghostty"):
        return "kitty"
    if program in ("iTerm.app", "WezTerm", "mintty") or environment.get("LC_TERMINAL") == "iTerm2":
        return "iterm"
    if term.startswith(("foot", "mlterm")) or "WT_SESSION" in environment or "KONSOLE_VERSION" in environment:
        return "sixel"
    return "file"


def _encode_kitty(image: np.ndarray) -> str:
    payload = base64.b64encode(encode_png(image)).decode()
    commands = []
    for start in range(0, len(payload), _KITTY_CHUNK_BYTES):
        end = start + _KITTY_CHUNK_BYTES
        header = "" if start else "a=T,f=100,q=2,"
        commands.append(f"\x1b_G{header}m={int(end < len(payload))};{payload[start:end]}\x1b\\")
    return "".join(commands)


def _encode_iterm(image: np.ndarray) -> str:
    png = encode_png(image)
    return f"\x1b]1337;File=inline=1;size={len(png)}:{base64.b64encode(png).decode()}\a"


def _encode_sixel(image: np.ndarray) -> str:
    quantized = Image.fromarray(image).quantize(_SIXEL_PALETTE_SIZE, Image.Quantize.FASTOCTREE)
    color_indices = np.asarray(quantized)
    palette_percent = np.rint(np.reshape(quantized.getpalette() or [], (-1, 3)) / 2.55).astype(int)
    parts = [f'\x1bPq"1;1;{quantized.width};{quantized.height}']
    parts += [f"#{index};2;{red};{green};{blue}" for index, (red, green, blue) in enumerate(palette_percent)]
    for top in range(0, quantized.height, _SIXEL_BAND_HEIGHT):
        # A character is a column of six pixels in one color; "$" returns to overprint the band in the next color.
        bit_masks = np.zeros((_SIXEL_PALETTE_SIZE, quantized.width), np.uint8)
        for bit, pixel_row in enumerate(color_indices[top : top + _SIXEL_BAND_HEIGHT]):
            bit_masks[pixel_row, np.arange(quantized.width)] |= 1 << bit
        for color_index in np.flatnonzero(bit_masks.any(axis=1)):
            characters = (bit_masks[color_index] + ord("?")).tobytes().decode().rstrip("?")
            run_length_encoded = re.sub(r"[?]{4,}", lambda run: f"!{len(run[0])}?", characters)
            parts.append(f"#{color_index}{run_length_encoded}$")
        parts.append("-")
    return "".join([*parts, "\x1b\\"])


ENCODERS: dict[str, Callable[[np.ndarray], str]] = {
    "kitty": _encode_kitty,
    "iterm": _encode_iterm,
    "sixel": _encode_sixel,
}
"""By protocol, a function from a uint8 (height, width, 3) image to the escape sequence that displays it."""
