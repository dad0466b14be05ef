"""A detector's part of the training report."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL.Image import Image

from swinkit.data.images import UnreadableImage
from swinkit.data.objects.annotations import Objects
from swinkit.tasks.detect.drawing import draw_objects
from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.metrics import Scores, best_threshold
from swinkit.tasks.drawing import colour_of, font, truncate_text
from swinkit.tasks.trainable import Picture, Section

LookUp = Callable[[int, int], tuple[str, Image]]  # an image's name and picture, from its row and a longest side

_MAX_CURVES = 8
_WORST = 12
_PICTURE_SIDE = 500
_ORANGE, _GREEN, _RED = 1, 2, 3  # as colour_of numbers them
_COLUMNS = {
    "objects": "Objects",
    "box_ap": "Box AP",
    "box_ap50": "Box AP50",
    "box_recall": "Box recall",
    "mask_ap": "Mask AP",
    "mask_ap50": "Mask AP50",
}


def sections(scores: Scores, truth: Sequence[Objects], found: Sequence[Detections], look_up: LookUp) -> list[Section]:
    per_class = scores.figures["per_class"]
    columns = [key for key in _COLUMNS if "mask" in scores.curves or not key.startswith("mask")]
    rows = [[name, *(row[key] for key in columns)] for name, row in per_class.items()]
    rows.sort(key=lambda row: 2 if row[2] is None else row[2])
    return [
        _precision_and_recall(scores),
        Section(
            "Classes", "The lowest box AP first.", header=["Class", *map(_COLUMNS.__getitem__, columns)], rows=rows
        ),
        _worst_images(scores, truth, found, look_up),
    ]


def _precision_and_recall(scores: Scores) -> Section:
    names, rows = zip(*scores.figures["per_class"].items(), strict=True)
    present = [index for index, row in enumerate(rows) if row["objects"]]
    if not present:
        return Section("Precision and recall", "The validation split has no objects.")
    shown = sorted(present, key=lambda index: rows[index]["box_ap50"])[:_MAX_CURVES]
    figure = Figure(figsize=(10.5, 3.4), layout="constrained")
    *by_kind, by_class = figure.subplots(1, len(scores.curves) + 1, sharey=True)
    recalls = np.linspace(0, 1, 101)
    for axes, (kind, precision) in zip(by_kind, scores.curves.items(), strict=True):
        for step, shade in (0, "0"), (5, "0.45"), (8, "0.75"):
            curve = np.ma.masked_less(precision[step], 0).mean(1)
            axes.plot(recalls, curve, color=shade, label=f"IoU {0.5 + step / 20:g}")
        axes.set_title({"box": "Boxes", "mask": "Masks"}[kind] + ", mean of the classes")
        axes.legend(loc="lower left", edgecolor="none")
    lines = [
        by_class.plot(recalls, scores.curves["box"][0, :, index], color=np.array(colour_of(index)) / 255)[0]
        for index in shown
    ]
    labels = [truncate_text(names[index], font(), 180) for index in shown]
    for text in by_class.legend(lines, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
        text.set_parse_math(False)
    by_class.set_title("Boxes by class, at IoU 0.5")
    for axes in figure.axes:
        axes.set(xlabel="recall", xlim=(0, 1), ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    by_kind[0].set_ylabel("precision")
    note = "The area under a curve is its AP."
    if len(shown) < len(present):
        note += f" Of {len(present):,} classes, the {len(shown)} with the lowest AP50 are shown."
    return Section("Precision and recall", note, figure)


def _worst_images(scores: Scores, truth: Sequence[Objects], found: Sequence[Detections], look_up: LookUp) -> Section:
    classes, least = list(scores.figures["per_class"]), best_threshold(found, scores.matches)
    missed = [each.found_at < least for each in scores.matches]
    alarms = [each.wrong & (own.scores >= least) for each, own in zip(scores.matches, found, strict=True)]
    errors, pictures = np.array([a.sum() + b.sum() for a, b in zip(missed, alarms, strict=True)]), []
    for row in np.argsort(-errors, kind="stable")[: np.count_nonzero(errors)].tolist():
        try:
            name, picture = look_up(row, _PICTURE_SIDE)
        except UnreadableImage:  # it has changed since it was scored
            continue
        right = found[row].select(scores.matches[row].right & (found[row].scores >= least))
        picture = _draw_errors(picture, truth[row].select(missed[row]), found[row].select(alarms[row]), right, classes)
        pictures.append(Picture(picture, [f"missed: {missed[row].sum()}, false alarms: {alarms[row].sum()}", name]))
        if len(pictures) == _WORST:
            break
    note = f"At an IoU of 0.5 and a least score of {least:.2f}, where F1 is highest"
    if not pictures:
        return Section("Worst images", f"{note}, there are no errors.")
    key = "Missed objects are orange, false alarms red, and right detections pale green."
    return Section("Worst images", f"{note}. {key} Objects that nobody labelled show up as red.", pictures=pictures)


def _draw_errors(
    picture: Image, missed: Objects, alarms: Detections, right: Detections, classes: Sequence[str]
) -> Image:
    texts = [f"missed: {classes[label]}" for label in missed.labels]
    texts += [f"false: {classes[label]} {value:.0%}" for label, value in zip(alarms.labels, alarms.scores, strict=True)]
    colours = np.repeat([_ORANGE, _RED, _GREEN], [len(missed), len(alarms), len(right)])
    boxes, masks = np.r_[missed.boxes, alarms.boxes, right.boxes], [None] * len(missed) + (alarms.masks or [])
    texts += [""] * len(right)
    return draw_objects(picture, boxes, colours, texts, masks, faint=colours == _GREEN, size=missed.size)
