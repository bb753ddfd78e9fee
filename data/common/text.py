"""Measures and draws one line of text, in the installed fonts that have its characters."""

import functools
import importlib.resources
import itertools
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from PIL import ImageDraw, ImageFont, features

from data.errors import format_truncated_list

_FONT_SIZE = 14
# Combining marks, and the bidirectional classes of right-to-left letters.
_SHAPED_CATEGORIES = {"Mn", "Mc", "R", "AL"}


@functools.cache
def _get_default_font_path() -> str:
    # Pillow's built-in font has no accented letters.
    return str(importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@functools.cache
def _list_system_fonts() -> list[str]:
    """Returns the paths of the installed fonts, with regular sans-serif faces first."""
    from matplotlib import font_manager  # Slow to import, and most text does not need it.

    def get_priority(path: str) -> tuple[bool, bool, str]:
        name = Path(path).name.lower()
        is_variant = any(style in name for style in ("bold", "italic", "oblique", "light", "thin"))
        return is_variant, "sans" not in name, path

    # LastResort has a placeholder glyph for every character.
    paths = (path for path in font_manager.findSystemFonts() if "LastResort" not in path)
    return sorted(paths, key=get_priority)


@functools.cache
def _read_characters(font_path: str) -> frozenset[str]:
    from matplotlib import ft2font

    try:
        font = ft2font.FT2Font(font_path)
    except OSError, RuntimeError:
        return frozenset()
    return frozenset(map(chr, font.get_charmap()) if font.scalable else ())


@functools.lru_cache(maxsize=4096)
def _find_font(text: str) -> str | None:
    """Returns the path of the first font that has all visible characters of `text`."""
    characters = {character for character in text if character.isprintable()}
    if text.isascii() or characters <= _read_characters(_get_default_font_path()):
        return _get_default_font_path()
    return next(
        (path for path in _list_system_fonts() if characters <= _read_characters(path)), None
    )


def _requires_shaping(text: str) -> bool:
    return not text.isascii() and any(
        _SHAPED_CATEGORIES & {unicodedata.category(character), unicodedata.bidirectional(character)}
        for character in text
    )


@functools.cache
def _load_font(path: str, size: int, is_shaped: bool) -> ImageFont.FreeTypeFont:
    # The default layout engine is Raqm if it is available. It is slower than the basic one.
    layout_engine = None if is_shaped else ImageFont.Layout.BASIC
    return ImageFont.truetype(path, size, layout_engine=layout_engine)


def _split_by_font(text: str, size: int) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """Returns consecutive parts of `text` with their fonts: one part, if one font suffices."""
    if path := _find_font(text):
        return [(text, _load_font(path, size, _requires_shaping(text)))]
    groups = itertools.groupby(text, lambda part: _find_font(part) or _get_default_font_path())
    parts = [("".join(characters), path) for path, characters in groups]
    return [(part, _load_font(path, size, _requires_shaping(part))) for part, path in parts]


def measure_text(text: str, size: int = _FONT_SIZE) -> float:
    """Returns the width of `text` in pixels."""
    return sum(font.getlength(part) for part, font in _split_by_font(text, size))


def truncate_text(text: str, width: float, size: int = _FONT_SIZE) -> str:
    """Truncates `text` with an ellipsis to fit in `width` pixels."""
    text = " ".join(text.split())[:200]
    while len(text) > 1 and measure_text(text, size) > width:
        text = text[:-2] + "…"
    return text


def draw_text(
    draw: ImageDraw.ImageDraw,
    position: tuple[float, float],
    text: str,
    color: tuple[int, int, int],
    anchor: str = "la",
    size: int = _FONT_SIZE,
) -> None:
    """`anchor` is as in Pillow: left or middle, followed by ascender or middle."""
    x, y = position
    if anchor[0] == "m":
        x -= measure_text(text, size) / 2
    # Every font is drawn on the baseline of the default one.
    ascent, descent = _load_font(_get_default_font_path(), size, False).getmetrics()
    y += ascent if anchor[1] == "a" else (ascent - descent) / 2
    for part, font in _split_by_font(text, size):
        draw.text((x, y), part, color, font, "ls")
        x += font.getlength(part)


def report_missing_fonts(texts: Iterable[str]) -> None:
    """Prints one line to standard error if this system cannot draw all of `texts` legibly."""
    characters = sorted({character for text in texts for character in text})
    # A Unicode name starts with its script, as in HANGUL SYLLABLE GA.
    scripts = dict.fromkeys(
        unicodedata.name(character, "?").split()[0] if character.isalpha() else "symbols or emoji"
        for character in characters
        if not _find_font(character) and not unicodedata.category(character).startswith("M")
    )
    requirements = [f"a font for {format_truncated_list(list(scripts), 8)}"] if scripts else []
    if _requires_shaping("".join(characters)) and not features.check("raqm"):
        requirements.append("the FriBiDi library, for right-to-left and joined scripts")
    if requirements:
        print(
            f"Some drawn names are illegible. Install {' and '.join(requirements)}.",
            file=sys.stderr,
        )
