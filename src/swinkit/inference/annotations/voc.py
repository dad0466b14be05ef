"""A Pascal VOC data set: copies of the images, and an XML file of boxes for each."""

import re
from collections.abc import Iterable, Sequence

from lxml import etree
from lxml.builder import E

from swinkit.data.objects.outlines import outline_of
from swinkit.inference.annotations.base import AnnotatedImage, Destination, Shape, copy_images

_NOT_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write(images: Iterable[AnnotatedImage], classes: Sequence[str], destination: Destination) -> None:
    annotations, sets = destination.draft / "Annotations", destination.draft / "ImageSets/Main"
    annotations.mkdir(parents=True)
    sets.mkdir(parents=True)
    # CVAT imports only what ImageSets lists, and "default" is its name for data with no split.
    with (sets / "default.txt").open("w", encoding="utf-8") as listing:
        for image, copy in copy_images(images, destination.draft / "JPEGImages"):
            height, width = image.size
            document = E.annotation(
                E.folder("JPEGImages"),
                E.filename(xml_text(copy.name)),
                E.size(E.width(str(width)), E.height(str(height)), E.depth("3")),
                *(_object(classes[shape.label], box) for shape in image.shapes for box in _boxes(shape)),
            )
            text = etree.tostring(document, encoding="utf-8", pretty_print=True)
            (annotations / f"{copy.stem}.xml").write_bytes(text)
            listing.write(xml_text(copy.stem) + "\n")


def xml_text(text: str) -> str:
    """With a question mark for each character that XML cannot hold."""
    return _NOT_XML.sub("?", text)


def _boxes(shape: Shape) -> list[Sequence[float]]:
    """A segmenter's class gives a box for each of its regions."""
    if shape.score is None and shape.mask:
        return [region.bounds for region in outline_of(shape.mask).geoms]
    return [shape.xyxy]


def _object(name: str, box: Sequence[float]) -> etree._Element:
    edges = (E(tag, f"{value:.10g}") for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return E.object(E.name(xml_text(name)), E.pose("Unspecified"), E.truncated("0"), E.difficult("0"), E.bndbox(*edges))
