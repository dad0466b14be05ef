import copy
import csv
import io
import itertools
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from image_files import picture, write_images
from PIL import Image
from torchvision import transforms

import swinkit
from swinkit._errors import UsageError


@pytest.fixture
def model():
    model = tiny_swin()
    model.labels = ("ant", "bee", "cat", "=1+1", "$猫$")
    return model


def scores(results):
    return np.array([[label.score for label in sorted(r.labels, key=lambda label: label.index)] for r in results])


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (2, 3), (None, None)])
def test_scores_match_the_model_with_torchvision_preprocessing(tmp_path, make, batch_size, workers):
    model, names = make(), ["a.png", "b.jpg", "c.PNG", "sub/a.png", "sub/deep/e.png"]
    write_images(tmp_path, [*names, ".hidden/a.png"])
    steps = model.preprocessing
    prepare = transforms.Compose(
        [
            transforms.Resize(steps.resize, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(steps.size),
            transforms.ToTensor(),
            transforms.Normalize(steps.mean, steps.std),
        ]
    )
    expected = model(torch.stack([prepare(Image.open(tmp_path / name)) for name in names])).softmax(1).detach()
    results = list(swinkit.predict(model, tmp_path, batch_size=batch_size, workers=workers))
    assert [result.path for result in results] == [str(tmp_path / name) for name in names]
    assert [[label.index for label in r.labels] for r in results] == expected.argsort(descending=True).tolist()
    np.testing.assert_allclose(scores(results), expected, atol=1e-3)


def test_every_kind_of_input_alone_or_in_a_list(model, tmp_path):
    array, path = picture(), tmp_path / "a.png"
    Image.fromarray(array).save(path)
    kinds = [path, str(path), tmp_path, Image.open(path), array, torch.from_numpy(array).permute(2, 0, 1)]
    together = scores(swinkit.predict(model, kinds))
    for source, row in zip([*kinds, array[None], np.array([str(path)])], itertools.cycle(together)):
        np.testing.assert_allclose(scores(swinkit.predict(model, source)), [row], atol=1e-5)
    assert np.ptp(together, axis=0).max() < 1e-5


def test_a_stream_that_cannot_seek_is_predicted_and_drawn(model, tmp_path):
    path = write_images(tmp_path, ["a.png"]) / "a.png"
    upload = SimpleNamespace(read=io.BytesIO(path.read_bytes()).read)
    (closed := io.BytesIO()).close()
    results = list(swinkit.predict(model, [path, upload, path.read_bytes(), b"text", closed], out=tmp_path / "out"))
    assert "closed file" in results[4].error
    assert np.ptp(scores(results[:3]), axis=0).max() < 1e-5 and "it is not a" in results[3].error
    assert (tmp_path / "out/image-2.png").read_bytes() == (tmp_path / "out/a.png.png").read_bytes()


def test_it_streams_and_copes_with_a_reused_buffer(model):
    buffer, made = picture(), []

    def frames():
        for seed in itertools.count():
            buffer[:] = picture(seed=seed)
            made.append(seed)
            yield buffer

    first = list(itertools.islice(swinkit.predict(model, frames(), batch_size=4, device="cpu"), 3))
    assert len(made) == 4 and torch.is_grad_enabled()
    expected = scores(swinkit.predict(model, [picture(seed=seed) for seed in range(3)]))
    np.testing.assert_allclose(scores(first), expected, atol=1e-5)


def test_bad_inputs_are_reported_and_the_rest_are_predicted(model, tmp_path, caplog):
    write_images(tmp_path, ["a.png", "c.png"])
    (tmp_path / "b.png").touch()
    (tmp_path / "void").mkdir()
    results = list(swinkit.predict(model, [tmp_path, tmp_path / "gone", tmp_path / "void"], batch_size=3))
    errors = [None, "the file is empty", None, "No such file or directory", "the folder holds no images"]
    assert [result.error for result in results] == errors and "b.png" in caplog.text
    np.testing.assert_allclose(scores(results[2:3]), scores(swinkit.predict(model, tmp_path / "c.png")), atol=1e-5)


def test_the_callers_model_is_not_modified():
    model = tiny_swin(drop_path=0.5, dropout=0.5)
    expected = scores(swinkit.predict(model, picture()))
    model.double().train().head.eval()
    modes = [module.training for module in model.modules()]
    for precision in None, "fp32":
        np.testing.assert_allclose(scores(swinkit.predict(model, picture(), precision=precision)), expected, atol=1e-5)
    assert [module.training for module in model.modules()] == modes
    assert model.head.weight.dtype == torch.float64


def test_size_precision_and_batch_size_reach_the_model(model):
    seen = []
    model.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].shape, output.dtype)))
    list(swinkit.predict(model, [picture()] * 3, size=(24, 40), precision="fp16", batch_size=2))
    assert seen == [((2, 3, 24, 40), torch.float16), ((1, 3, 24, 40), torch.float16)]
    assert model.preprocessing.size == (32, 32)


def test_top_k_and_multi_label():
    model = tiny_swin(num_classes=8)
    assert [len(next(swinkit.predict(model, picture(), top_k=k)).labels) for k in (None, 2, 99)] == [5, 2, 8]
    logits = []
    model.multi_label = True
    model.register_forward_hook(lambda _, inputs, output: logits.append(output.cpu()))
    np.testing.assert_allclose(scores(swinkit.predict(model, picture())), logits[0].sigmoid(), atol=1e-6)


def test_a_non_finite_output_is_an_error(model):
    with torch.no_grad():
        model.head.bias[0] = torch.nan
    assert "not finite" in next(swinkit.predict(model, picture())).error


def test_running_out_of_memory_while_reading_names_the_options_that_help(model, tmp_path, monkeypatch):
    monkeypatch.setattr("swinkit.data.preprocess.resize_and_crop", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(swinkit.SwinkitError, match=r"Out of memory.*--size"):
        list(swinkit.predict(model, write_images(tmp_path, ["a.png"])))


def test_the_csv_is_written_without_iterating_and_escapes_spreadsheet_formulas(model, tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, ["@a,.png", os.fsdecode(b"\xff.png")]))
    results = swinkit.predict(model, ["@a,.png", "gone.png", os.fsdecode(b"\xff.png")], csv="t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["path"] for row in rows] == ["'@a,.png", "gone.png", "\\udcff.png"]
    assert {"'=1+1", "$猫$"} < set(rows[0].values()) and rows[1]["error"] and not rows[1]["label"]
    assert float(rows[0]["score_2"]) == pytest.approx(next(results).labels[1].score, abs=1e-6)
    with pytest.raises(UsageError, match="already exists"):
        swinkit.predict(model, "gone.png", csv="t.csv")


def test_scores_give_an_id_and_a_column_for_each_class(model, tmp_path):
    model.labels = ("ant", "error", "ant", "=1+1", "bee")
    with torch.no_grad():
        model.head.bias[4] = -30
    paths = [write_images(tmp_path, ["a.b.png"]) / "a.b.png", tmp_path / "1.2.840"]
    swinkit.predict(model, paths, scores=True, top_k=1, csv=tmp_path / "t.csv")
    header, found, failed = csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    assert header == ["id", "ant (0)", "error (1)", "ant (2)", "'=1+1", "bee", "path", "error"]
    assert (found[0], *found[6:]) == ("a.b", str(paths[0]), "")
    np.testing.assert_allclose(np.array(found[1:6], float), scores(swinkit.predict(model, paths[0]))[0], rtol=1e-5)
    assert failed == ["1.2.840", *[""] * 5, str(paths[1]), "No such file or directory"]


def test_a_picture_that_cannot_be_written_fails_alone_and_a_long_name_is_cut(model, tmp_path):
    names = ["a.png", "b.png", f"{'猫' * 83}1.png", f"{'猫' * 83}2.png"]
    (tmp_path / "out/in/a.png.png/taken").mkdir(parents=True)
    results = swinkit.predict(model, write_images(tmp_path / "in", names), out=tmp_path / "out", overwrite=True)
    errors = [result.error for result in results]
    assert errors == [f"could not write {tmp_path}/out/in/a.png.png: Is a directory", None, None, None]
    assert sum(path.is_file() for path in (tmp_path / "out").rglob("*")) == 3


def test_pictures_of_the_same_name_are_all_kept(model, tmp_path):
    write_images(tmp_path, ["x/a.png", "y/A.png", "x/pets/a.png", "x/pets/a.jpg", "y/pets/a.png"])
    inputs = [*(tmp_path / name for name in ("x/a.png", "y/A.png", "x/pets", "y/pets")), picture()]
    out = tmp_path / "x" / "pets" / "out"  # inside an input, and not to be read back
    for overwrite in False, True:
        assert len(list(swinkit.predict(model, inputs, out=out, overwrite=overwrite, batch_size=1))) == 6
    written = {str(path.relative_to(out)) for path in out.rglob("*.png")}
    assert written == {f"{n}.png" for n in ("a.png", "A.png-2", "pets/a.png", "pets/a.jpg", "pets-2/a.png", "image-5")}
    assert np.array_equal(np.asarray(Image.open(out / "image-5.png"))[:40, 152:208], picture())
    with pytest.raises(UsageError, match="already exists"):
        swinkit.predict(model, inputs, out=out)


@pytest.mark.parametrize(
    "options",
    [{"top_k": 0}, {"batch_size": 0}, {"workers": -1}, {"device": "gpu9"}, {"precision": "int3"}, {"window": 5}],
)
def test_wrong_options_fail_at_the_call(model, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        swinkit.predict(model, picture(), **options)


def test_a_headless_model_swapped_arguments_and_a_non_image_are_refused(model):
    with pytest.raises(UsageError, match="no head"):
        swinkit.predict(tiny_swin(num_classes=0), picture())
    with pytest.raises(UsageError, match="first argument"):
        swinkit.predict(picture(), model)
    with pytest.raises(UsageError, match="An image is"):
        list(swinkit.predict(model, [None]))


def with_adapters(model):
    config = peft.LoraConfig(r=2, target_modules=["qkv", "fc1"], modules_to_save=["head"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("wrap", [with_adapters, torch.nn.DataParallel, partial(torch.compile, backend="eager")])
def test_a_wrapped_model_in_training_mode(wrap):
    model = tiny_swin(dropout=0.5, depths=(1,), heads=(2,), window=(4,))
    model.labels = tuple("abcde")
    wrapped = wrap(model).train()
    plain = copy.deepcopy(wrapped).merge_and_unload() if wrap is with_adapters else model
    result = next(swinkit.predict(wrapped, picture()))
    np.testing.assert_allclose(scores([result]), scores(swinkit.predict(plain, picture())), atol=1e-5)
    assert {label.label for label in result.labels} == set("abcde") and model.training
    vectors = [next(swinkit.embed(each, picture())).vector for each in (wrapped, plain)]
    np.testing.assert_allclose(*vectors, atol=1e-4)


@pytest.mark.parametrize("count", [2, 9])
def test_a_replaced_head_sets_the_number_of_classes(model, count):
    model.head = torch.nn.Sequential(torch.nn.Linear(32, 7), torch.nn.ReLU(), torch.nn.Linear(7, count))
    result = next(swinkit.predict(model, picture(), top_k=9))
    assert sorted(label.label for label in result.labels) == [str(index) for index in range(count)]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("head", torch.nn.Identity(), "no head"),
        ("head", torch.nn.Linear(32, 1), "always 100%"),
        ("labels", ["a", "b"], "2 labels for a head of 5"),
        ("labels", dict(enumerate("abcde")), "not a dict"),
    ],
)
def test_an_unusable_head_or_mismatched_labels_are_refused(model, name, value, message):
    setattr(model, name, value)
    with pytest.raises(UsageError, match=message):
        swinkit.predict(model, picture())


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_images(tmp_path / "home", ["pets/ant/a.png", "pets/bee/a.png"])))
    monkeypatch.chdir(tmp_path)
    swinkit.save(model, "~/m")
    assert [r.error for r in swinkit.predict("~/m", "~/pets", csv="~/t.csv", out="~/out")] == [None, None]
    swinkit.embed(model, "~/pets", out="~/v.npz")
    assert swinkit.evaluate(model, "~/pets")["images"] == 2
    assert {path.name for path in (tmp_path / "home").iterdir()} == {"pets", "m", "t.csv", "out", "v.npz"}
    assert not (tmp_path / "~").exists()


def test_outputs_may_not_overwrite_the_inputs_or_their_folder(model, tmp_path):
    pets = write_images(tmp_path / "pets", ["a.png"])
    with pytest.raises(UsageError, match="an image"):  # before the model is looked for
        swinkit.predict("no-such-model", pets, csv=pets / "a.png", overwrite=True)
    for out in pets, tmp_path:
        with pytest.raises(UsageError, match="is an input"):
            swinkit.predict(model, pets, out=out, overwrite=True)
    assert list(pets.iterdir()) == [pets / "a.png"]


def test_a_mistyped_option_gets_a_suggestion(model):
    for given in model, "swin_t":
        with pytest.raises(UsageError, match="Did you mean 'batch_size'"):
            swinkit.predict(given, picture(), batchsize=2)
