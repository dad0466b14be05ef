"""Masks that no usual name gives away, Cityscapes' masks, and masks in a table."""

import numpy as np
import pytest
from mask_files import blocks, photo_of, save

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.layouts.choosing import choose_layout, read_data
from swinkit.data.options import DataOptions


def write(root, image, *masks, count=4, **fields):
    """The truth of each image. Only the first pattern of masks holds that."""
    truth = {}
    for index in range(count):
        names = [
            each.format(i=index + 8, w=["ant", "bee", "cow", "doe"][index % 4], **fields) for each in (image, *masks)
        ]
        seed = sum(map(ord, names[0])) + 99 * index
        truth[names[0]] = blocks([0, 1], seed)
        save(root / names[0], photo_of(truth[names[0]]))
        for other, name in enumerate(names[1:]):
            save(root / name, 255 * blocks([0, 1], seed + other))
    return truth


def assert_read(data, **truth):
    assert {split: len(samples) for split, samples in data.splits.items()} == {k: len(v) for k, v in truth.items()}
    for split, samples in data.splits.items():
        for index, row in enumerate(samples.rows):
            assert np.array_equal(data.mask(row), truth[split][samples.name(index)])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("image/{i}.png", "label/{i}.png"),
        ("PNGImages/Ped{i}.png", "PedMasks/Ped{i}_mask.png"),
        ("x/{w}.jpg", "y/{w}.png"),
        ("raw/2024/day/scan_{i}.tif", "experts/v2/final/roi_00{i}.gif"),
        ("images/{i}_left.jpg", "masks/{i}_drawn.png"),
        ("{w}.jpg", "{w}.png"),
        ("{w}{i}.png", "{w}{i}_outline.png"),
        ("im{i}.png", "an{i}.png"),
        ("scans/{i}.png", "scans/drawn/{i}.png"),
        ("case{i}/image.png", "case{i}/mask.png"),
        ("case{i}/ct/1.png", "case{i}/lesion/1.png"),
        ("TCGA_{i}/TCGA_{i}_1.tif", "TCGA_{i}/TCGA_{i}_1_mask.tif"),
        ("Input/ISIC_{i}.jpg", "GroundTruth/ISIC_{i}_segmentation.jpg"),
    ],
)
def test_masks_are_found_by_pairing_and_flat_values(tmp_path, image, mask):
    truth = write(tmp_path, image, mask)
    assert_read(read_data(tmp_path), all=truth)


@pytest.mark.parametrize(("image", "mask"), [("{s}/a/{i}.png", "{s}/b/{i}.png"), ("{s}_x/{i}.png", "{s}_y/{i}.png")])
def test_splits_that_number_their_files_alike(tmp_path, image, mask, caplog):
    truth = {split: write(tmp_path, image, mask, s=split) for split in ("train", "val")}
    write(tmp_path, image, s="test")
    assert_read(read_data(tmp_path), **truth)
    assert "left out 4 other pictures" in caplog.text


def test_one_scene_and_its_mask(tmp_path):
    truth = write(tmp_path, "scene.tif", "labels.tif", count=1)
    assert_read(read_data(tmp_path), all=truth)


def test_pictures_that_pair_but_are_not_masks_stay_classes(tmp_path):
    for index in range(4):
        for folder in "photos/day", "photos/night", "mixed/noise", "mixed/static":
            save(tmp_path / f"{folder}/{index}.png", photo_of(blocks([0, 1], index)))
        for folder in "drawings/o", "drawings/x", "mixed/checks":
            save(tmp_path / f"{folder}/{index}.png", 255 * blocks([0, 1], index))
        save(tmp_path / f"sizes/photo/{index}.png", photo_of(blocks([0, 1], index)))
        save(tmp_path / f"sizes/icon/{index}.png", 255 * blocks([0, 1], index, (8, 8)))
    assert [len(read_data(folder).classes) for folder in sorted(tmp_path.iterdir())] == [2, 3, 2, 2]
    assert {choose_layout(folder).task for folder in tmp_path.iterdir()} == {"classify"}


def test_an_explicit_task_decides(tmp_path):
    write(tmp_path, "photo/{i}.png", "sketch/{i}.png")
    assert choose_layout(tmp_path).task == "segment"
    assert len(read_data(tmp_path, "classify").splits["all"]) == 8


def test_a_field_of_view_and_a_second_opinion_give_way(tmp_path):
    truth = {
        "train": write(tmp_path, "training/images/{i}_training.tif", "training/1st_manual/{i}_manual1.gif"),
        "test": write(
            tmp_path, "test/images/{i}_test.tif", "test/1st_manual/{i}_manual1.gif", "test/2nd_manual/{i}_manual2.gif"
        ),
    }
    for name in (*truth["train"], *truth["test"]):
        save(tmp_path / name.replace("images", "mask").replace(".tif", "_mask.gif"), np.pad(np.full((20, 28), 255), 2))
    reading = choose_layout(tmp_path)
    assert_read(reading.read(), **truth)
    assert [each.rpartition("give ")[2] for each in reading.unused] == ["--masks mask)", "--masks 2nd_manual)"]
    assert_read(choose_layout(tmp_path, "segment", record=reading.record()).read(), **truth)
    assert read_data(tmp_path, options=DataOptions(masks="mask")).mask(0).sum() == 20 * 28


def test_two_sets_of_masks_or_of_images_need_an_option(tmp_path):
    truth = write(tmp_path / "a", "scans/{i}.png", "bob/{i}.png", "ann/{i}.png")
    with pytest.raises(UsageError, match=r"(?s)--masks ann: .*--masks bob: "):
        read_data(tmp_path / "a")
    assert_read(read_data(tmp_path / "a", options=DataOptions(masks="bob")), all=truth)
    write(tmp_path / "b", "depth/{i}.png")
    truth = write(tmp_path / "b", "rgb/{i}.png", "gt/{i}.png")
    with pytest.raises(UsageError, match=r"(?s)--images depth: .*--images rgb: "):
        read_data(tmp_path / "b")
    assert_read(read_data(tmp_path / "b", options=DataOptions(images="rgb")), all=truth)


def test_any_pair_of_folders(tmp_path):
    truth = {
        split: write(tmp_path / "here", "p/{s}/{i}.png", "../far/q/{s}/{i}_x.png", s=split)
        for split in ("train", "val")
    }
    assert_read(read_data(tmp_path / "here", options=DataOptions(images="p", masks=str(tmp_path / "far/q"))), **truth)


@pytest.mark.parametrize(
    ("ending", "values"), [("labelIds", [7, 26, 33, 1, 9]), ("labelTrainIds", [0, 13, 18, 255, 255])]
)
def test_cityscapes(tmp_path, ending, values, caplog):
    for split, city in ("train", "aachen"), ("val", "lindau"), ("test", "berlin"):
        name = f"{split}/{city}/{city}_000000_000019"
        save(tmp_path / f"photos/leftImg8bit/{name}_leftImg8bit.png", photo_of(blocks([0, 1])))
        for kind, mask in (ending, values), ("color", [[128, 64, 128], [0, 0, 142]]), ("instanceIds", [7, 8]):
            save(tmp_path / f"labels/gtFine/{name}_gtFine_{kind}.png", blocks(mask))
    data = read_data(tmp_path)
    assert (list(data.splits), len(data.classes), data.classes[13]) == (["train", "val"], 19, "car")
    assert np.array_equal(data.mask(1), blocks([0, 13, 18, -1, -1])) and not caplog.text


def runs_of(mask, order, form="starts"):
    """Pixel by pixel, as competitions describe it."""
    runs, end = [], 0
    for at, inside in enumerate(mask.T.ravel() if order == "columns" else mask.ravel()):
        if inside and runs and at == end:
            runs[-1] += 1
        elif inside:
            runs += [at + 1 if form == "starts" else at - end, 1]
        end = at + 1 if inside else end
    return " ".join(map(str, runs))


def write_discs(root, shape, order, row, header, form="starts", visible=True):
    rng, truth, lines = np.random.default_rng(0), {}, [header]
    down, across = np.indices(shape)
    for index in range(6):
        classes = np.zeros(shape, int)
        for label in (1, 2) if index else ():
            classes[np.hypot(down - rng.integers(8, 16), across - (20 * label - rng.integers(4, 12))) < 7] = label
        truth[f"train/a{index}.png"] = classes
        save(root / f"train/a{index}.png", photo_of(classes * visible, index))
        lines += [row.format(id=f"a{index}", c=label, runs=runs_of(classes == label, order, form)) for label in (1, 2)]
    (root / "train.csv").write_text("\n".join(lines))
    return truth


@pytest.mark.parametrize("shape", [(32, 48), (48, 48)])
@pytest.mark.parametrize("order", ["columns", "rows"])
def test_the_order_of_run_lengths_is_worked_out(tmp_path, shape, order, caplog):
    caplog.set_level("INFO", "swinkit")
    truth = write_discs(tmp_path, shape, order, "{id}.png,{c},{runs}", "ImageId,ClassId,EncodedPixels")
    assert_read(read_data(tmp_path), train=truth)
    assert f"read by {order}" in caplog.text


@pytest.mark.parametrize(
    ("header", "row", "form"),
    [("Image_Label,EncodedPixels", "{id}.png_{c},{runs}", "starts"), ("id,class,rle", "{id},{c},{runs}", "gaps")],
)
def test_other_forms_of_run_lengths(tmp_path, header, row, form):
    truth = write_discs(tmp_path, (32, 48), "columns", row, header, form)
    assert_read(read_data(tmp_path), train=truth)
    assert len(read_data(tmp_path, "detect").annotations.labels) == 10


def test_run_lengths_that_could_go_either_way_or_do_not_fit(tmp_path):
    truth = write_discs(tmp_path, (48, 48), "rows", "{id},{c},{runs}", "id,label,shape", visible=False)
    with pytest.raises(UsageError, match="--rle-order columns or --rle-order rows"):
        read_data(tmp_path)
    assert_read(read_data(tmp_path, options=DataOptions(rle_order="rows")), train=truth)
    for name in truth:
        save(tmp_path / name, photo_of(blocks([0, 1], shape=(8, 8))))
    with pytest.raises(SwinkitError, match="line 4: its mask's runs do not fit"):
        read_data(tmp_path)


def test_predictions_and_a_second_set_in_one_folder_are_not_taken_for_the_masks(tmp_path):
    truth = write(tmp_path / "a", "train/image/{i}.png", "train/label/{i}.png")
    write(tmp_path / "a", "test/{i}.png", "test/{i}_predict.png")
    assert_read(read_data(tmp_path / "a"), train=truth)
    truth = write(tmp_path / "b", "scans/{i}.png", "drawn/{i}_cup.png", "drawn/{i}_disc.png")
    with pytest.raises(UsageError, match=r"--masks 'drawn/\*cup\*.png'"):
        read_data(tmp_path / "b")
    assert_read(read_data(tmp_path / "b", options=DataOptions(masks="drawn/*cup*.png")), all=truth)


def test_splits_whose_masks_are_named_differently(tmp_path, caplog):
    train = write(tmp_path, "train/images/{i}.png", "train/masks/{i}.png")
    val = write(tmp_path, "val/images/{i}.png", "val/expert/{i}.png")
    assert_read(read_data(tmp_path), train=train, val=val)
    assert not caplog.text


@pytest.mark.parametrize("folders", [("ct", "liver"), ("images", "masks")])
def test_dicom_files_named_by_their_uids_keep_the_last_number(tmp_path, folders):
    pydicom = pytest.importorskip("pydicom")
    truth = write(tmp_path, folders[0] + "/1.2.{i}.png", folders[1] + "/1.2.{i}.png")
    for name in truth:
        (tmp_path / name).unlink()
        scan = pydicom.Dataset()
        scan.set_pixel_data(photo_of(truth[name])[..., 0].astype(np.uint8), "MONOCHROME2", 8)
        scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        scan.save_as(tmp_path / name.removesuffix(".png"), enforce_file_format=True)
    assert_read(read_data(tmp_path), all={name.removesuffix(".png"): mask for name, mask in truth.items()})


def test_splits_in_folders_that_are_numbered_like_cases(tmp_path):
    names = "ISIC2018_{s}_Input/{s}{i}.jpg", "ISIC2018_{s}_GroundTruth/{s}{i}_segmentation.png"
    train, val = (write(tmp_path, *names, s=split) for split in ("Training", "Validation"))
    assert_read(read_data(tmp_path), train=train, val=val)
