import shutil

import numpy as np
import pytest
from helpers import tiny_swin
from image_files import write_images
from sklearn.metrics import average_precision_score, roc_auc_score
from training_helpers import training_splits

import swinkit
from swinkit._errors import SwinkitError, UsageError
from swinkit.data.layouts.choosing import read_data
from swinkit.data.splits.seen import save_held_out


@pytest.fixture
def model():
    model = tiny_swin()
    model.labels = ("fox", "dog", "eel", "cat", "ant")
    return model


def images(prefix, count):
    return [f"{prefix}{label}/{index}.png" for label in ("cat", "dog") for index in range(count)]


def score_of(label, results):
    return [next(entry.score for entry in result.labels if entry.label == label) for result in results]


def test_agrees_with_predict_and_skips_unreadable_files(model, tmp_path):
    results = list(swinkit.predict(model, write_images(tmp_path, images("", 8))))
    truth = np.array(["cat"] * 8 + ["dog"] * 8)
    (tmp_path / "cat" / "3b.png").touch()
    report = swinkit.evaluate(model, tmp_path, batch_size=5)
    assert (report["split"], report["images"], len(report["unreadable"])) == ("all", 16, 1)
    assert report["top1"] == np.mean(truth == [result.labels[0].label for result in results])
    assert report["per_class"]["dog"]["auroc"] == pytest.approx(roc_auc_score(truth == "dog", score_of("dog", results)))


def test_the_default_split_is_val_then_test_then_train(model, tmp_path):
    write_images(tmp_path, images("train/", 3) + images("valid/", 2) + images("test/", 1))
    assert [swinkit.evaluate(model, tmp_path, split=split)["images"] for split in ("Train", "test", "all")] == [
        6,
        2,
        12,
    ]
    for folder, count in ("valid", 4), ("test", 2), ("train", 6):
        assert swinkit.evaluate(model, tmp_path)["images"] == count
        if folder == "train":
            with pytest.raises(UsageError, match="no val split"):
                swinkit.evaluate(model, tmp_path, split="val")
        shutil.rmtree(tmp_path / folder)


def test_unsplit_data_is_scored_on_what_the_run_held_out(model, tmp_path):
    data, run = write_images(tmp_path / "data", images("", 10)), tmp_path / "run"
    held = training_splits(read_data(data), seed=3).splits["val"]
    swinkit.save(model, run / "best")
    save_held_out(held, run)
    for index, path in enumerate(held):
        (tmp_path / "alone" / held.name(index)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "alone" / held.name(index))
    expected = {**swinkit.evaluate(model, tmp_path / "alone"), "split": "val"}

    data = write_images(data.rename(tmp_path / "moved"), ["cat/new.png"])
    for source in run, run / "best", swinkit.load(run):
        assert swinkit.evaluate(source, data) == expected
    assert [swinkit.evaluate(run, data, split=split)["images"] for split in ("train", "all")] == [17, 21]
    # Another data set whose files have the same names.
    assert swinkit.evaluate(run, write_images(tmp_path, images("other/", 10)) / "other")["images"] == 20


def test_multi_label_data_needs_a_multi_label_model_and_gets_average_precision(model, tmp_path):
    labels = ["cat;dog", "dog", "", "cat", "ant;cat", "dog"]
    write_images(tmp_path, [f"{index}.png" for index in range(6)])
    table = tmp_path / "data.csv"
    table.write_text("path,labels\n" + "".join(f"{index}.png,{text}\n" for index, text in enumerate(labels)))
    with pytest.raises(SwinkitError, match="several labels"):
        swinkit.evaluate(model, table)
    model.multi_label = True
    expected = average_precision_score(["cat" in t for t in labels], score_of("cat", swinkit.predict(model, tmp_path)))
    assert swinkit.evaluate(model, table)["per_class"]["cat"]["ap"] == pytest.approx(expected)


def test_the_model_must_know_only_the_classes_of_the_chosen_split(model, tmp_path):
    write_images(tmp_path, ["train/cats/a.png", "val/cat/a.png"])
    assert swinkit.evaluate(model, tmp_path)["images"] == 1
    with pytest.raises(SwinkitError, match="Did you mean 'cat'"):
        swinkit.evaluate(model, tmp_path, split="train")


@pytest.mark.slow
def test_swin_t_keeps_its_accuracy_on_500_imagenet_images(real_data, require_hub_model):
    data = real_data("imagenet-500")
    require_hub_model("microsoft/swin-tiny-patch4-window7-224")
    report = swinkit.evaluate(swinkit.load("swin_t"), data)
    assert report["images"] == 500 and report["top1"] == pytest.approx(0.896, abs=0.0041)
