import json

import numpy as np
import pytest
import tifffile
from helpers import tiny_swin
from image_files import picture, touch, write_images
from mask_files import write_scenes
from PIL import Image
from typer.testing import CliRunner

import swinkit
from swinkit.cli import app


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


def crowds_only(root):
    write_images(root, [f"{index}.png" for index in range(5)])
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(5)]
    boxes = [{"image_id": index, "category_id": 1, "bbox": [1, 1, 5, 5], "iscrowd": 1} for index in range(5)]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cell"}]}
    (root / "annotations.json").write_text(json.dumps(document))


def one_number(root):
    write_images(root, [f"{index}.png" for index in range(5)])
    (root / "t.csv").write_text("path,weight\n" + "".join(f"{index}.png,1.5\n" for index in range(5)))


@pytest.mark.parametrize(
    ("write", "images"),
    [
        (lambda root: write_images(root, ["cat/a.png", "dog/a.png"]), 2),
        (lambda root: write_images(root, ["cat/a.png", "cat/b.png"]), 2),
        (lambda root: write_images(root, ["val/cat/a.png", "val/dog/a.png"]), 2),
        (lambda root: touch(root, ["cat/a.png", "cat/b.png", "dog/a.png", "dog/b.png"]), 0),
        (lambda root: touch(write_images(root, ["train/cat/a.png", "train/dog/a.png"]), ["val/cat/a.png"]), 2),
        (crowds_only, 5),
        (one_number, 5),
    ],
)
def test_what_train_refuses_is_a_problem_in_a_full_report(tmp_path, write, images):
    write(tmp_path / "data")
    report = swinkit.check(tmp_path / "data", out=tmp_path / "seen")
    assert sum(split["images"] for split in report["splits"].values()) == images == len(list(tmp_path.glob("seen/*/*")))
    with pytest.raises(swinkit.SwinkitError) as refusal:
        swinkit.train(tmp_path / "data", tmp_path / "run", model=tiny_swin(), epochs=1, workers=0)
    assert str(refusal.value).startswith(report["problems"][0])


def test_the_exit_status_is_train_s_and_long_lists_are_cut(tmp_path):
    def run(*flags):
        return CliRunner().invoke(app, ["check", str(tmp_path), *flags])

    write_images(tmp_path, ["cat/a.png", "dog/a.png"])
    assert "too few" in str(run().exception) and "(all images)" in run().stdout
    touch(write_images(tmp_path, ["cat/b.png", "dog/b.png"]), [f"x{index}/a.png" for index in range(300)])
    (tmp_path / "notes.csv").write_text("a,b")
    done = run()
    assert done.exit_code == 0 and "Not used: notes.csv" in done.stdout and "and 100 more" in done.stdout
    assert "300 inputs could not be used" in str(run("--strict").exception)


def test_true_labels_are_drawn_with_no_score(tmp_path):
    write_images(tmp_path / "data", ["cat/a.png", "cat/b.png", "dog/a.png", "dog/b.png"])
    swinkit.check(tmp_path / "data", out=tmp_path / "seen")
    caption = np.asarray(Image.open(next(tmp_path.glob("seen/val/*"))))[-30:]
    assert caption[:, :60].min() < 100 and caption[:, 60:].min() == 255


def test_two_folders_stand_in_for_the_data(tmp_path):
    write_scenes(tmp_path, (0, 1, 2), all=5)
    report = swinkit.check(images=tmp_path / "images", masks=tmp_path / "masks")
    assert (report["layout"], report["classes"], report["problems"]) == ("masks", ["ground", "green", "blue"], [])
    with pytest.raises(swinkit.SwinkitError, match="Did you mean 'masks'"):
        swinkit.check(tmp_path, mask="masks")


def test_a_run_resumes_and_is_scored_on_the_data_as_it_read_it(tmp_path):
    names = [f"{'ab'[index % 2]}/{index}.png" for index in range(12)]
    data, run = write_images(tmp_path / "data", names), tmp_path / "run"
    (data / "t.csv").write_text("path,coat\n" + "".join(f"{name},{'xy'[i // 6]}\n" for i, name in enumerate(names)))
    swinkit.train(data, run, model=tiny_swin(), epochs=1, workers=0, label_column="coat")
    (data / "a.csv").write_text("path,label\n" + "".join(f"{name},{'pq'[i // 6]}\n" for i, name in enumerate(names)))
    assert len(swinkit.train(data, run, resume=True, epochs=2).history) == 2
    assert list(swinkit.evaluate(run, data)["per_class"]) == ["x", "y"]
