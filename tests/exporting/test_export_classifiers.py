"""Classifiers as ONNX files, run through the runtimes' own APIs at shapes that export neither traces nor checks."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from exported_files import RUNTIMES, element_types, run_file
from helpers import tiny_dinov2, tiny_resnet, tiny_swin, tiny_vit
from image_files import picture, write_images
from training_helpers import CLASSES, write_folders

import swinkit
from swinkit.exporting import graph

MODELS = {
    "v1": lambda: tiny_swin(),
    "v1, absolute positions, always shifted": lambda: tiny_swin(position="both", keep_shift=True, in_channels=4),
    "v2, pooled patches": lambda: tiny_swin(version=2, window=(4, 3), patch_pool=True),
    "distilled vit": lambda: tiny_vit(distilled=True),
    "dinov2": lambda: tiny_dinov2(depth=1, pooling="token_and_mean"),
    "resnet": lambda: tiny_resnet(depths=(1, 1)),
}
# One patch; one window; one window along only one axis; padding at every level; several windows each way.
SHAPES = [(1, 1, 1), (2, 16, 16), (1, 13, 90), (4, 45, 23), (1, 64, 96)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_one_file_takes_any_batch_and_size(name, tmp_path):
    model, path = MODELS[name](), tmp_path / "model.onnx"
    report = swinkit.export(model, path)

    file = onnx.load(path)
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in file.graph.node} == {""} and not file.functions
    axes = [axis.dim_param or axis.dim_value for axis in file.graph.input[0].type.tensor_type.shape.dim]
    assert axes == ["batch", model.config.in_channels, "height", "width"]
    assert b".py" not in path.read_bytes()  # torch notes source paths on each node
    assert [entry.name for entry in tmp_path.iterdir()] == ["model.onnx"]
    assert report["bytes"] == path.stat().st_size and len({row["batch"] for row in report["checks"]}) == 3
    if version := getattr(model.config, "version", None):  # V1's mask must give weights of 0, not slow subnormals
        lowest = min(onnx.numpy_helper.to_array(tensor).min() for tensor in file.graph.initializer if not tensor.dims)
        assert lowest == {1: -1e4, 2: -100}[version]
    for runtime in RUNTIMES:
        run = run_file(path, runtime)
        for batch, *size in SHAPES:
            x = torch.randn(batch, model.config.in_channels, *size)
            torch.testing.assert_close(run(x)[0], model(x), atol=1e-4, rtol=0, msg=f"{runtime} at {size}")


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A folder with a model, its two exports and data that it can be scored on."""
    root = tmp_path_factory.mktemp("labelled")
    torch.manual_seed(0)
    model = tiny_swin(num_classes=3)
    model.labels = CLASSES
    swinkit.save(model, root / "model")
    swinkit.export(root / "model", root / "free.onnx")
    swinkit.export(root / "model", root / "fixed.onnx", size=(40, 36), batch_size=2)
    write_folders(root / "data", val=(3, 2, 2))
    return root


def test_a_fixed_shape_export_declares_its_shape_and_has_fewer_nodes(labelled):
    free, fixed = (onnx.load(labelled / name) for name in ("free.onnx", "fixed.onnx"))
    assert [axis.dim_value for axis in fixed.graph.input[0].type.tensor_type.shape.dim] == [2, 3, 40, 36]
    assert len(fixed.graph.node) < len(free.graph.node) * 0.7
    assert "Shape" not in {node.op_type for node in fixed.graph.node}
    x = torch.randn(2, 3, 40, 36)
    for runtime in RUNTIMES:
        actual = run_file(labelled / "fixed.onnx", runtime)(x)[0]
        torch.testing.assert_close(actual, swinkit.load(labelled / "model")(x), atol=1e-4, rtol=0)


def test_the_metadata_is_the_saved_models_config(labelled):
    entries = {entry.key: json.loads(entry.value) for entry in onnx.load(labelled / "free.onnx").metadata_props}
    assert entries == json.loads((labelled / "model" / "config.json").read_text())
    assert entries["labels"] == list(CLASSES)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("file", "size"), [("free.onnx", None), ("fixed.onnx", (40, 36))])
def test_predict_and_evaluate_match_the_source_model(labelled, runtime, file, size):
    data = labelled / "data"  # seven images, so the fixed batch of two has a remainder
    expected = list(swinkit.predict(labelled / "model", data, size=size))
    actual = list(swinkit.predict(labelled / file, data, runtime=runtime))
    assert len(actual) == 7
    for ours, theirs in zip(expected, actual, strict=True):
        assert [each.label for each in theirs.labels] == [each.label for each in ours.labels]
        assert [each.score for each in theirs.labels] == pytest.approx([each.score for each in ours.labels], abs=1e-4)
    source = swinkit.evaluate(labelled / "model", data, size=size)
    assert swinkit.evaluate(labelled / file, data, runtime=runtime)["per_class"] == source["per_class"]


@pytest.mark.parametrize(
    "options", [{"top_k": 2}, {"scores": True}, {"size": (24, 40)}, {"range": (9, 99)}, {"batch_size": 3, "workers": 0}]
)
def test_each_option_of_predict_acts_as_on_the_source_model(labelled, tmp_path, options):
    for name in "model", "free.onnx":
        swinkit.predict(swinkit.load(labelled / name), labelled / "data", csv=tmp_path / f"{name}.csv", **options)
    ours, theirs = (re.split("[,\n]", (tmp_path / f"{name}.csv").read_text()) for name in ("model", "free.onnx"))
    for expected, cell in zip(ours, theirs, strict=True):
        assert cell == expected or float(cell) == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.parametrize("kind", ["torch", "int8", *RUNTIMES])
def test_a_loaded_model_serves_several_threads_at_once(labelled, kind):
    model = swinkit.load(labelled / "free.onnx", runtime=kind) if kind in RUNTIMES else swinkit.load(labelled / "model")
    model = swinkit.optimize(model, "int8") if kind == "int8" else model

    def answer(seed):
        images = [picture(seed=seed)] * (1 + seed % 3)
        return [label.score for result in swinkit.predict(model, images, size=24 + seed % 4) for label in result.labels]

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, range(24)))
    for seed, scores in enumerate(together):
        assert scores == pytest.approx(answer(seed), abs=1e-5)


def test_a_loaded_file_is_refused_where_weights_are_needed(labelled, tmp_path):
    loaded, data = swinkit.load(labelled / "free.onnx"), labelled / "data"
    assert swinkit.evaluate(loaded, data, device="cpu", runtime="onnxruntime")["images"] == 7
    for message, call in [
        ("exported", lambda: swinkit.save(loaded, tmp_path / "a")),
        ("exported", lambda: swinkit.convert(loaded, tmp_path / "a", to="timm")),
        ("exported", lambda: swinkit.export(loaded, tmp_path / "a.onnx")),
        ("exported", lambda: swinkit.train(data, tmp_path / "a", model=loaded)),
        ("exported", lambda: swinkit.optimize(loaded)),
        ("exported", lambda: swinkit.info(loaded)),
        ("no gradients", lambda: swinkit.explain(loaded, data)),
        ("loaded already", lambda: swinkit.predict(loaded, data, runtime="openvino")),
        ("are for an .onnx", lambda: swinkit.load(labelled / "model", runtime="openvino")),
    ]:
        with pytest.raises(swinkit.SwinkitError, match=message):
            call()


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("fixed.onnx", {"size": 64}, "takes only 40x36"),
        ("free.onnx", {"window": 8}, "cannot be changed"),
        ("free.onnx", {"precision": "bf16"}, "precision that it was written in"),
        ("free.onnx", {"device": "quantum"}, "has no provider 'quantum'.*cpu"),
        ("free.onnx", {"device": "quantum", "runtime": "openvino"}, "OpenVINO has no device"),
        ("free.onnx", {"runtime": "openvine"}, "Did you mean 'openvino'"),
        ("model", {"runtime": "openvino"}, "runtime is for an .onnx file"),
        ("absent.onnx", {}, "absent.onnx: there is no such file"),
    ],
)
def test_an_option_that_an_onnx_file_cannot_support_is_refused(labelled, file, options, message):
    with pytest.raises(swinkit.SwinkitError, match=message):
        list(swinkit.predict(labelled / file, labelled / "data", **options))


def test_a_damaged_file_or_one_without_our_metadata_is_refused(labelled, tmp_path):
    whole, bare = (labelled / "free.onnx").read_bytes(), onnx.load(labelled / "free.onnx")
    del bare.metadata_props[:]
    contents = {"it is empty": b"", "damaged": whole[: len(whole) // 2], "lacks the labels": bare.SerializeToString()}
    for message, content in contents.items():
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(swinkit.SwinkitError, match=f"bad.onnx.*{message}"):
            list(swinkit.predict(tmp_path / "bad.onnx", labelled / "data"))


@pytest.mark.parametrize(
    ("model", "out", "options", "message"),
    [
        ("free.onnx", "new.onnx", {}, "is exported already"),
        ("model", "new.pt", {}, "ends in .onnx"),
        ("model", "free.onnx", {}, "already exists"),
        ("model", "new.onnx", {"batch_size": 0}, "batch_size must be from 1"),
        ("model", "new.onnx", {"fp16": True, "int8": True, "calibrate": "."}, "not both"),
        ("model", "new.onnx", {"int8": True}, "go together"),
        ("model", "new.onnx", {"int8": True, "calibrate": "no such folder"}, "is not a folder"),
    ],
)
def test_a_refused_export_changes_no_file(labelled, model, out, options, message):
    before = {path: path.stat().st_mtime_ns for path in labelled.iterdir()}
    with pytest.raises(swinkit.SwinkitError, match=message):
        swinkit.export(labelled / model, labelled / out, **options)
    assert {path: path.stat().st_mtime_ns for path in labelled.iterdir()} == before


@pytest.mark.slow
def test_a_graph_that_is_wrong_only_at_other_sizes_is_caught_and_the_old_file_kept(tmp_path, monkeypatch):
    """A graph that also shifts maps no larger than a window is right at the model's own size, and wrong below it."""
    trace = graph.trace

    def always_shifted(model, *args, **options):
        wrong = tiny_swin(keep_shift=True, image_size=(64, 64))
        wrong.load_state_dict(model.state_dict())
        return trace(wrong, *args, **options)

    monkeypatch.setattr(graph, "trace", always_shifted)
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(swinkit.SwinkitError, match="failed its check, so nothing was written: at 19x150, batch 3"):
        swinkit.export(tiny_swin(image_size=(64, 64)), tmp_path / "model.onnx", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_fp16_halves_the_weights_and_keeps_norms_and_softmax_in_fp32(tmp_path):
    model, path = tiny_swin(width=32), tmp_path / "half.onnx"
    swinkit.export(model, path, fp16=True)
    file = onnx.load(path)
    assert element_types(file, "Softmax") == element_types(file, "LayerNormalization") == {onnx.TensorProto.FLOAT}
    halves = sum(np.prod(t.dims) for t in file.graph.initializer if t.data_type == onnx.TensorProto.FLOAT16)
    assert halves > 0.95 * sum(parameter.numel() for parameter in model.parameters())
    x = torch.randn(2, 3, 37, 50)
    torch.testing.assert_close(run_file(path, "onnxruntime")(x)[0], model(x), atol=0.03, rtol=0)


@pytest.mark.slow
def test_int8_is_symmetric_per_channel_in_seven_bits_and_skips_attention(tmp_path):
    model, path = tiny_swin(width=48), tmp_path / "int8.onnx"
    images = write_images(tmp_path / "images", [f"{index}.png" for index in range(8)])
    (images / "broken.png").touch()
    report = swinkit.export(model, path, size=32, int8=True, calibrate=images)["int8"]
    assert (report["calibration_images"], report["compared_images"]) == (6, 2)
    assert [entry["path"] for entry in report["unreadable"]] == [str(images / "broken.png")]
    assert path.stat().st_size < 0.4 * report["float_bytes"]

    file = onnx.load(path)
    assert {node.domain for node in file.graph.node} == {""}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in file.graph.initializer}
    steps = [node for node in file.graph.node if node.op_type == "DequantizeLinear"]
    for node in steps:  # TensorRT takes only signed values about zero
        assert constants[node.input[2]].dtype == np.int8 and not constants[node.input[2]].any()
    weights = [(constants[node.input[0]], constants[node.input[1]]) for node in steps if node.input[0] in constants]
    assert len(weights) == 4 * 6 + 2  # q, k, v, proj and the MLP of four blocks; the merging; the head
    assert all(np.abs(weight).max() <= 64 and scale.shape == weight.shape[1:] for weight, scale in weights)
    assert len(steps) == 2 * len(weights)  # one input for each weight, so none for attention's own products

    def scores(source, **options):
        (result,) = swinkit.predict(source, images / "1.png", top_k=5, **options)
        return {label.index: label.score for label in result.labels}

    for runtime in RUNTIMES:
        assert scores(path, runtime=runtime) == pytest.approx(scores(model), abs=0.05)


@pytest.mark.slow
def test_a_model_without_a_head_embeds(tmp_path):
    model, images = tiny_vit(), write_images(tmp_path / "images", ["a.png", "b.png"])
    swinkit.save(model, tmp_path / "model")
    swinkit.export(tmp_path / "model", tmp_path / "vectors.onnx", size=32, num_classes=0)
    assert [output.name for output in onnx.load(tmp_path / "vectors.onnx").graph.output] == ["embedding"]
    ours, theirs = ([each.vector for each in swinkit.embed(m, images)] for m in (model, tmp_path / "vectors.onnx"))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
