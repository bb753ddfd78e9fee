import numpy as np
import pytest
from PIL import features

from data.common import text
from data.common.visualization import draw_text_cell


@pytest.fixture
def system_fonts(monkeypatch):
    """The list of installed fonts, which is initially empty."""
    paths = []
    monkeypatch.setattr(text, "_list_system_fonts", lambda: paths)
    text._find_font.cache_clear()
    yield paths
    text._find_font.cache_clear()


def test_system_font_draws_the_characters_that_the_default_font_lacks(system_fonts, capsys):
    # STIX, which Matplotlib ships, has mathematical script letters.
    names = "é \N{MATHEMATICAL BOLD SCRIPT CAPITAL A}", "é \N{MATHEMATICAL BOLD SCRIPT CAPITAL B}"
    assert np.array_equal(*(draw_text_cell(name, 60, 20) for name in names))
    system_fonts.append(text._get_default_font_path().replace("DejaVuSans", "STIXGeneralBolIta"))
    text._find_font.cache_clear()
    assert not np.array_equal(*(draw_text_cell(name, 60, 20) for name in names))
    text.report_missing_fonts(names)
    assert not capsys.readouterr().err


def test_missing_fonts_are_reported_in_one_line(system_fonts, capsys):
    text.report_missing_fonts(["馬", "café", "말", "two\nlines"])
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("Install a font for CJK, HANGUL.")


@pytest.mark.skipif(not features.check("raqm"), reason="needs the FriBiDi library")
def test_right_to_left_text_starts_on_the_right():
    first, second = "\N{HEBREW LETTER SHIN}", "\N{HEBREW LETTER MEM}"
    word, last_letter = (draw_text_cell(name, 60, 20) for name in (first + second, second))
    width = 3 + int(text.measure_text(second))
    np.testing.assert_array_equal(np.asarray(word)[:, :width], np.asarray(last_letter)[:, :width])
