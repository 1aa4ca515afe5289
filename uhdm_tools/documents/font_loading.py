"""Font registration: the bundled fonts, matplotlib's, and the user's."""

import io
import string
import unicodedata
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
from fontTools import ttLib
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.cu2quPen import Cu2QuPen
from fontTools.pens.recordingPen import DecomposingRecordingPen
from fontTools.pens.transformPen import TransformPen
from fontTools.pens.ttGlyphPen import TTGlyphPen
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.files import hash_file
from uhdm_tools.documents.text_generator import SCRIPTS

FONT_DIRECTORIES = Path(__file__).with_name("fonts"), Path(matplotlib.get_data_path(), "fonts", "ttf")
SERIF = (
    ("STIXGeneral", "STIXGeneralBol"),
    ("cmr10", "cmb10"),
    ("Caladea-Regular", "Caladea-Bold"),
    ("DejaVuSerif", "DejaVuSerif-Bold"),
)
SANS = (("OpenSans-Regular", "OpenSans-Bold"), ("Roboto-Regular", "Roboto-Bold"), ("DejaVuSans", "DejaVuSans-Bold"))
MONO = (("JetBrainsMono-Regular",) * 2, ("DejaVuSansMono", "DejaVuSansMono-Bold"))
UNITS_PER_EM = 2048


@dataclass(frozen=True)
class Typeface:
    """Names registered with reportlab."""

    regular: str
    bold: str
    letters: str = ""  # the alphabet of generated words; empty for English


@cache
def load_bundled_typeface(names: tuple[str, str]) -> Typeface:
    """Register the (regular, bold) bundled fonts with reportlab."""
    for name in names:
        pdfmetrics.registerFont(TTFont(name, _find_bundled_font(name)))
    return Typeface(*names)


@cache
def load_user_typeface(path: Path) -> Typeface:
    """Register a TrueType subset of `path`, since reportlab cannot embed the CFF outlines of most CJK fonts."""
    try:
        with ttLib.TTFont(path, fontNumber=0, lazy=True) as font:
            name, letters = f"User-{hash_file(path)[:12]}", _select_letters(font)
            subset_file = _build_truetype_subset(font, name, letters + "。" + string.printable[:95])
    except FileNotFoundError as error:
        raise UserError(f"--font {path} does not exist: check the path.") from error
    except Exception as error:  # fontTools raises many exception types for damaged tables.
        raise UserError(f"--font {path} is not a readable outline font: use a TTF, OTF or TTC file.") from error
    pdfmetrics.registerFont(TTFont(name, subset_file))
    return Typeface(name, name, letters)


def _find_bundled_font(name: str) -> Path:
    return next(path for directory in FONT_DIRECTORIES if (path := directory / f"{name}.ttf").exists())


def _select_letters(font: ttLib.TTFont) -> str:
    covered = set(map(chr, font.getBestCmap()))
    # One CJK font often covers all three scripts; its family name then identifies the intended one.
    words = set((font["name"].getBestFamilyName() or "").split())
    preferred = ["ja"] * ("JP" in words) + ["ko"] * ("KR" in words)
    for script in (*preferred, *SCRIPTS):
        if covered.issuperset(SCRIPTS[script]):
            return SCRIPTS[script]
    if covered.issuperset(string.ascii_letters):
        return ""
    letters = [letter for letter in sorted(covered) if unicodedata.category(letter).startswith("L")]
    if not letters:
        raise ValueError("no letters")
    return "".join(letters[:: len(letters) // 200 + 1])


def _build_truetype_subset(font: ttLib.TTFont, name: str, characters: str) -> io.BytesIO:
    """Return a TrueType file with `characters`. Those that `font` lacks come from DejaVu Sans."""
    glyphs, metrics = {".notdef": TTGlyphPen(None).glyph()}, {".notdef": (0, 0)}
    names: dict[int, str] = {}
    with ttLib.TTFont(_find_bundled_font("DejaVuSans"), lazy=True) as fallback:
        for source_font in (font, fallback):
            outlines, glyph_names = source_font.getGlyphSet(), source_font.getBestCmap()
            scale = UNITS_PER_EM / source_font["head"].unitsPerEm
            for code in sorted(set(map(ord, characters)) & glyph_names.keys() - names.keys()):
                outline, decomposed, pen = (
                    outlines[glyph_names[code]],
                    DecomposingRecordingPen(outlines),
                    TTGlyphPen(None),
                )
                outline.draw(decomposed)
                decomposed.replay(TransformPen(Cu2QuPen(pen, max_err=0.5), (scale, 0, 0, scale, 0, 0)))
                names[code] = f"u{code:04X}"
                glyph = glyphs[names[code]] = pen.glyph()
                glyph.recalcBounds(None)
                metrics[names[code]] = round(outline.width * scale), glyph.xMin
    builder = FontBuilder(UNITS_PER_EM)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(names)
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(metrics)
    builder.setupHorizontalHeader(ascent=1800, descent=-450)
    builder.setupNameTable({"familyName": name, "styleName": "Regular", "psName": name})
    builder.setupOS2(fsType=0)
    builder.setupPost()
    subset_file = io.BytesIO()
    builder.save(subset_file)
    subset_file.seek(0)
    return subset_file
