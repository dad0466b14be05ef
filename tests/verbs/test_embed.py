import numpy as np
import pytest
from helpers import tiny_swin, tiny_vit
from image_files import picture, write_images

import swinkit
from swinkit._errors import SwinkitError, UsageError


def test_the_vector_is_the_input_of_the_head():
    model, seen = tiny_swin(), []
    model.head.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].cpu()))
    list(swinkit.predict(model, picture()))
    np.testing.assert_allclose(next(swinkit.embed(model, picture())).vector, seen[0][0], atol=1e-6)


def test_the_archive_pairs_each_path_with_its_vector(tmp_path):
    model, names = tiny_vit(num_classes=0), ["a.png", "line\nbreak.png", "猫.png"]
    folder = write_images(tmp_path / "in", names)
    (folder / "bad.png").touch()
    results = swinkit.embed(model, folder, out=tmp_path / "e.npz", batch_size=2)
    with np.load(tmp_path / "e.npz") as archive:
        assert archive["paths"].tolist() == [str(folder / name) for name in names]
        for path, vector in zip(archive["paths"], archive["vectors"], strict=True):
            np.testing.assert_allclose(vector, next(swinkit.embed(model, path)).vector, atol=1e-5)
    assert [result.error for result in results] == [None, "the file is empty", None, None]


def test_a_failed_run_leaves_the_old_file(tmp_path):
    out = tmp_path / "e.npz"
    out.write_text("old")
    with pytest.raises(UsageError, match="already exists"):
        swinkit.embed(tiny_swin(), picture(), out=out)
    with pytest.raises(UsageError, match=r"ending in \.npz"):
        swinkit.embed(tiny_swin(), picture(), out=tmp_path / "e.txt")
    with pytest.raises(SwinkitError, match="No image"):
        swinkit.embed(tiny_swin(), tmp_path / "gone.png", out=out, overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("e.npz", "old")]
