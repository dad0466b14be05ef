import numpy as np
import pytest
import tifffile
from image_files import picture, write_images
from PIL import Image

import swinkit


def test_counts_unreadable_files_and_copies_across_splits(tmp_path):
    write_images(tmp_path, ["train/cat/a.png", "train/cat/b.png", "train/dog/a.png", "val/dog/a.png"])
    Image.open(tmp_path / "train/cat/a.png").save(tmp_path / "val/dog/copy.bmp")
    Image.open(tmp_path / "train/cat/b.png").save(tmp_path / "train/cat/same-split.png")
    (tmp_path / "train/dog/empty.png").touch()
    (tmp_path / "val/dog/empty.png").touch()
    report = swinkit.check(tmp_path)
    assert report["splits"] == {
        "train": {"images": 4, "per_class": {"cat": 3, "dog": 1}},
        "val": {"images": 2, "per_class": {"cat": 0, "dog": 2}},
    }
    assert [item["error"] for item in report["unreadable"]] == ["the file is empty"] * 2
    assert report["duplicates"] == [
        [
            {"path": str(tmp_path / "train/cat/a.png"), "split": "train"},
            {"path": str(tmp_path / "val/dog/copy.bmp"), "split": "val"},
        ]
    ]
    assert (report["channels"], report["ranges"], report["val_held_out"]) == (3, None, False)


def test_many_bands_in_a_table(tmp_path):
    rng, rows = np.random.default_rng(0), ["path,label", "photo.png,a", "gone.tif,b"]
    Image.fromarray(picture()).save(tmp_path / "photo.png")
    for index in range(10):
        tifffile.imwrite(tmp_path / f"{index}.tif", rng.integers(100, 3000, (32, 32, 6), np.uint16))
        rows.append(f"{index}.tif,{'ab'[index % 2]}")
    (tmp_path / "data.csv").write_text("\n".join(rows))
    report = swinkit.check(tmp_path / "data.csv", val_fraction=0.3)
    assert (report["channels"], report["val_held_out"]) == (6, True)
    assert report["ranges"] == [pytest.approx([100, 3000], abs=15)] * 6
    errors = {item["error"] for item in report["unreadable"]}
    assert errors == {"it has 3 bands, and the model takes 6", "No such file or directory"}
    assert swinkit.check(tmp_path / "data.csv", range=(0, 9000))["ranges"] == [[0, 9000]] * 6
