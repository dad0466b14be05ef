from pathlib import Path

import matplotlib
import numpy as np
import pytest
from PIL import Image

from swinkit.tasks import drawing

STIX = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "STIXGeneral.ttf"))


@pytest.fixture
def one_installed_font(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [__file__, STIX])
    caches = (drawing._installed_fonts, drawing._font_file_for, drawing._warn_of_missing_font)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_an_installed_font_draws_what_ours_lacks_or_else_codes_are_shown(one_installed_font, caplog):
    assert drawing.font(15, "の").path == STIX and "DejaVu" in drawing.font(15, "кот").path
    assert drawing.truncate_text("の", drawing.font(15, "の"), 999) == "の" and not caplog.text
    texts = [drawing.truncate_text(text, drawing.font(15, text), 999) for text in ("é猫", "犬")]
    assert texts == ["é\\u732b", "\\u72ac"] and caplog.text.count("No installed font") == 1


def test_a_legends_figure_is_nearest_to_its_own_swatch():
    def legend(figure):
        entries = [("sky", (255, 0, 0), figure), ("road", (0, 0, 255), "40.0%")]
        return np.asarray(drawing.add_legend(Image.new("RGB", (480, 10)), entries))

    page = legend("11.1%")
    figure = (page != legend("60.0%")).any(2).nonzero()[1].mean()
    own, other = ((page == colour).all(2).nonzero()[1].mean() for colour in ((255, 0, 0), (0, 0, 255)))
    assert abs(figure - own) < abs(figure - other) / 3
