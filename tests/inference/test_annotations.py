import json
from dataclasses import astuple, replace

import numpy as np
import pytest
from object_files import CLASSES, TRUTH, contents, read_objects, write, write_image
from pycocotools.coco import COCO
from tiny_detectors import SWIN, tiny_detector

import swinkit
from swinkit._errors import UsageError
from swinkit.data.objects import rle
from swinkit.inference.annotations import choose_writer, write_annotations
from swinkit.inference.annotations.base import AnnotatedImage, Shape
from swinkit.models.heads import dense_config

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

BOXES = TRUTH["train"] | TRUTH["val"]
PATHS = {"coco": "out/labels.json", "yolo": "out", "voc": "out", "labelstudio": "out/tasks.json"}


def save(root, format, images, classes=CLASSES, overwrite=False):
    path = root / PATHS[format]
    write_annotations(choose_writer(path, format, overwrite), iter(images), classes, path, overwrite)
    return path


@pytest.fixture
def boxes(tmp_path):
    images = []
    for name, (size, objects) in BOXES.items():
        write_image(tmp_path / "photos" / name, size)
        shapes = [Shape(CLASSES.index(label), 0.75, box) for label, *box in objects]
        images.append(AnnotatedImage.of(str(tmp_path / "photos" / name), shapes))
    return images


@pytest.fixture
def masks():
    """A square with a hole, and an object in two parts."""
    masks = np.zeros((2, 48, 64), bool)
    masks[0, 5:20, 5:25] = masks[1, 30:48, 0:9] = masks[1, 25:30, 50:64] = True
    masks[0, 10:14, 9:12] = False
    return masks


def with_masks(image, masks, score):
    return image._replace(
        shapes=[Shape(label, score, rle.box_of(mask), mask) for label, mask in enumerate(map(rle.encode, masks))]
    )


@pytest.mark.parametrize("format", PATHS)
def test_boxes_round_trip(format, boxes, tmp_path, caplog):
    dataset = read_objects(save(tmp_path, format, boxes))
    assert list(contents(dataset).values()) == [BOXES]
    assert dataset.classes == tuple(CLASSES)
    assert not caplog.text or format == "labelstudio"


@pytest.mark.parametrize("format", [format for format in PATHS if format != "voc"])
def test_masks_round_trip(format, boxes, masks, tmp_path):
    objects = read_objects(save(tmp_path, format, [with_masks(boxes[0], masks, 0.5)])).annotations.objects(0)
    assert np.array_equal(objects.masks(), masks)
    assert objects.boxes.round(3).tolist() == [[5, 5, 25, 20], [0, 25, 64, 48]]


@pytest.mark.parametrize("format", PATHS)
def test_a_segmenters_classes_round_trip(format, boxes, masks, tmp_path):
    objects = read_objects(save(tmp_path, format, [with_masks(boxes[0], masks, None)])).annotations.objects(0)
    if format == "voc":
        assert sorted(objects.boxes.tolist()) == [[0, 30, 9, 48], [5, 5, 25, 20], [50, 25, 64, 30]]
    else:
        assert np.array_equal([objects.masks()[objects.labels == label].any(0) for label in (0, 1)], masks)


def test_pycocotools_opens_the_coco_file(boxes, masks, tmp_path):
    path = save(tmp_path, "coco", [with_masks(boxes[0], masks, 0.5), *boxes[1:]])
    peer = COCO(path)
    assert np.array_equal([peer.annToMask(entry) for entry in peer.imgToAnns[1]], masks)
    assert [(peer.cats[entry["category_id"]]["name"], entry["bbox"]) for entry in peer.imgToAnns[2]] == [
        ("traffic light", [0, 0, 40, 80])
    ]
    assert all((path.parent / image["file_name"]).is_file() for image in peer.imgs.values())


@pytest.mark.parametrize("format", ["yolo", "voc"])
def test_labelformat_opens_the_folders(format, boxes, tmp_path):
    from labelformat.formats import PascalVOCObjectDetectionInput, YOLOv8ObjectDetectionInput

    path = save(tmp_path, format, boxes)
    if format == "yolo":
        peer = YOLOv8ObjectDetectionInput(path / "data.yaml", "train")
    else:
        peer = PascalVOCObjectDetectionInput(path / "Annotations", ",".join(CLASSES))
    found = {
        each.image.filename: [(one.category.name, *np.round(astuple(one.box), 3)) for one in each.objects]
        for each in peer.get_labels()
    }
    assert found == {name: objects for name, (_, objects) in BOXES.items()}


@pytest.mark.slow
def test_label_studios_sdk_opens_the_tasks(boxes, masks, tmp_path):
    from label_studio_sdk.converter import Converter, brush
    from label_studio_sdk.label_interface import LabelInterface

    images = [boxes[3], with_masks(boxes[0], masks, 0.5), with_masks(boxes[0], masks, None)]
    path = save(tmp_path, "labelstudio", images)
    tasks, config = json.loads(path.read_text()), path.with_suffix(".label_config.xml").read_text()
    interface = LabelInterface(config)
    interface.validate()
    assert all(interface.validate_prediction(task["predictions"][0]) for task in tasks)
    painted = [brush.decode_rle(result["value"]["rle"]) for result in tasks[2]["predictions"][0]["result"]]
    assert np.array_equal(np.reshape(painted, (2, 48, 64, 4))[..., 3] > 0, masks)

    accepted = [
        {"id": id, "data": task["data"], "annotations": task["predictions"]} for id, task in enumerate(tasks[:2])
    ]
    converter = Converter(config, project_dir=None, download_resources=False)
    converter.convert_to_coco(write(tmp_path / "accepted.json", accepted), tmp_path / "peer", is_dir=False)
    peer = COCO(tmp_path / "peer/result.json")
    assert np.allclose([entry["bbox"] for entry in peer.imgToAnns[0]], [[1, 2, 29, 13], [25, 5, 25, 15], [3, 3, 6, 6]])
    assert np.array_equal([peer.annToMask(entry) for entry in peer.imgToAnns[1]], masks)


@pytest.mark.parametrize("format", PATHS)
def test_overwriting_replaces_the_labels(format, boxes, tmp_path):
    save(tmp_path, format, [image._replace(shapes=[Shape(0, 0.5, (0, 0, 5, 5))]) for image in boxes])
    assert list(contents(read_objects(save(tmp_path, format, boxes, overwrite=True))).values()) == [BOXES]


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_predict_writes_what_it_returns(task, boxes, tmp_path):
    model = tiny_detector(masks=True) if task == "detect" else dense_config("upernet", SWIN, 2, width=8).build()
    model.labels, model.preprocessing = ("cat", "dog"), replace(model.preprocessing, size=(64, 64), resize=None)
    options = {"min_score": 0} if task == "detect" else {}
    inputs, path = [boxes[0].path, tmp_path / "gone.jpg"], tmp_path / "labels.json"
    result, failure = swinkit.predict(model.eval(), inputs, annotations=path, **options)
    dataset = read_objects(path, task)
    assert failure.error and list(dataset.splits["all"]) == [boxes[0].path]
    if task == "segment":
        assert np.array_equal(dataset.mask(0), result.array + 1)
    else:
        objects = dataset.annotations.objects(0)
        assert np.allclose(objects.boxes, [box.xyxy for box in result.boxes], atol=0.011)
        assert np.array_equal(objects.masks(), [box.mask_array() for box in result.boxes])


@pytest.mark.parametrize("format", PATHS)
def test_images_of_one_name_keep_their_own_objects(format, tmp_path):
    names, images = ["x/a.jpg", "y/a.jpg", "y/A.png", "y/a-2.jpg", "z/100% <a> & b#?.jpg"], []
    for width, name in enumerate(names, 10):
        write_image(tmp_path / name, (width, 8))
        images.append(AnnotatedImage.of(str(tmp_path / name), [Shape(0, 0.5, (0, 0, width, 4))]))
    dataset = read_objects(save(tmp_path, format, images, ["<no> & 'é'"]))
    annotations = dataset.annotations
    assert (dataset.classes, dataset.unusable) == (("<no> & 'é'",), {})
    assert sorted(annotations.sizes[:, 1].tolist()) == [10, 11, 12, 13, 14]
    assert annotations.boxes[:, 2].round().tolist() == annotations.sizes[:, 1].tolist()


@pytest.mark.parametrize("format", PATHS)
def test_a_failure_leaves_nothing(format, boxes, tmp_path):
    def failing():
        yield boxes[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, format, failing())
    assert not list((tmp_path / "out").rglob("*"))


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("new", None, "does not tell the format"),
        ("new", "yollo", "Did you mean 'yolo'"),
        ("a.jpg", "coco", "written as a file"),
        ("old.json", "voc", "written as a folder"),
        ("old.json", None, "already exists"),
        ("tasks.json", "LabelStudio", "tasks.label_config.xml already exists"),
    ],
)
def test_a_wrong_destination_is_refused_before_any_work(name, format, message, tmp_path):
    write(tmp_path / "old.json", "{}")
    write(tmp_path / "tasks.label_config.xml", "<View/>")
    with pytest.raises(UsageError, match=message):
        choose_writer(tmp_path / name, format, False)


def test_folders_outside_the_data_do_not_give_splits(tmp_path):
    write_image(image := tmp_path / "test/a.jpg", (10, 8))
    path = save(tmp_path, "labelstudio", [AnnotatedImage.of(str(image), [Shape(0, 0.5, (0, 0, 4, 4))])])
    assert list(read_objects(path.parent).splits) == ["all"]
