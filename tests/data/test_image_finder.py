import pytest

from swinkit.data.objects import image_finder
from swinkit.data.objects.image_finder import ImageFinder


@pytest.mark.parametrize(
    ("written", "near"),
    [
        ("case{}/rgb/0.png", ""),
        ("0", "images/case{}/labels"),
        ("0", "labels/case{}/rgb"),
        ("D:/x/0.png", "images/case{}"),
    ],
)
def test_a_look_up_among_many_namesakes_ranks_few(written, near, tmp_path, monkeypatch):
    finder, ranked = ImageFinder(tmp_path), []
    finder.images = [f"images/case{case}/rgb/0.png" for case in range(300)]
    monkeypatch.setattr(image_finder, "_split_of_folder", lambda folder: ranked.append(folder) or "all")
    assert [finder.find(written.format(case), near.format(case)) for case in range(300)] == finder.images
    assert len(ranked) == 300
    with pytest.raises(ValueError, match="could be"):
        finder.find("rgb/0.png", "")
