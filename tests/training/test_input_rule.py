"""What a run learns about its images' bands and values is saved, used by the other verbs, and kept by later runs."""

import numpy as np
import tifffile
import torch

import swinkit

TINY = {"width": 8, "depths": (1,) * 4, "heads": (1,) * 4, "size": 32}
NODATA = [(42113, "s", 0, "65535")]


def write(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path, values, photometric="minisblack", planarconfig="contig" if values.ndim == 3 else None, **options
    )


def write_classes(root, high):
    for index, scene in enumerate(np.random.default_rng(high).integers(500, high, (6, 32, 32, 6), np.uint16)):
        write(root / "ab"[index % 2] / f"{index}.tif", scene)
    return root


def test_bands_and_ranges_survive_saving_and_fine_tuning(tmp_path):
    start = swinkit.create("swin_t", **TINY, mean=0.3)
    swinkit.train(write_classes(tmp_path / "one", 4000), tmp_path / "first", model=start, bands=(4, 3, 2), epochs=1)
    swinkit.train(write_classes(tmp_path / "two", 2000), tmp_path / "second", model=tmp_path / "first", epochs=1)
    first, second = (swinkit.load(tmp_path / run) for run in ("first", "second"))
    assert second.preprocessing == first.preprocessing
    assert (first.preprocessing.bands, first.preprocessing.mean) == ((4, 3, 2), (0.3,) * 3)
    np.testing.assert_allclose(first.preprocessing.ranges, [(500, 4000)] * 3, atol=20)

    scene = tifffile.imread(tmp_path / "two/a/0.tif")
    (saved,), (given,) = swinkit.embed(second, scene), swinkit.embed(second, scene[..., [3, 2, 1]], bands=(1, 2, 3))
    assert np.array_equal(saved.vector, given.vector)


def test_labels_under_no_data_change_neither_weights_nor_scores(tmp_path):
    start, results = swinkit.create("upernet_swin_t", **TINY, head_width=8, num_classes=2), []
    for hidden in 0, 1:
        rng, root = np.random.default_rng(0), tmp_path / f"data{hidden}"
        for index, split in enumerate(["train", "train", "val"]):
            scene, mask = rng.integers(500, 4000, (32, 32, 3), np.uint16), rng.integers(0, 2, (32, 32), np.uint8)
            scene[:, :12], mask[:, :6], mask[:, 6:12] = 65535, hidden, 1 - hidden  # the classes' areas stay the same
            write(root / f"images/{split}/{index}.tif", scene, extratags=NODATA)
            write(root / f"masks/{split}/{index}.tif", mask)
        run = swinkit.train(root, tmp_path / f"run{hidden}", model=start, epochs=1, size=32, workers=0)
        results.append(
            (swinkit.load(run.out).state_dict(), run.metrics["miou"], swinkit.evaluate(run.out, root)["miou"])
        )
    torch.testing.assert_close(*results, atol=0, rtol=0)
