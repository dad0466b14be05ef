"""Pascal VOC XML: one file an image, with the splits listed in ImageSets/Main or given by folders."""

import posixpath
import re
from pathlib import Path

from swinkit._progress import with_progress
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.documents import Element, parse_xml, text_of
from swinkit.data.objects.figures import enclosing_box
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.search import files_below, read_head, split_lists, split_of
from swinkit.data.objects.sidecars import Sidecars
from swinkit.data.objects.values import parse_flag, parse_number, stated_size
from swinkit.data.text import read_lines

NAME, SUFFIX, PER_IMAGE = "Pascal VOC", ".xml", True
ENTRY_SUFFIXES: tuple[str, ...] = ()


def recognises(file: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>]", read_head(file), re.I))


def read(path: Path, builder: Builder) -> None:
    sidecars = Sidecars(list(files_below(builder.root, SUFFIX)), builder)
    bases = {_base_and_stem(name)[0] for name in sidecars.files}
    listings = {base: _read_image_sets(builder.root / base) for base in sorted(bases)}
    without_xml = {base: dict(listing) for base, listing in listings.items()}
    for name, file in with_progress(sidecars.files.items(), len(sidecars.files), "Reading"):
        base, stem = _base_and_stem(name)
        without_xml[base].pop(path_key(stem), None)  # even if it is damaged, since its image may well have objects
        listed = listings[base].get(path_key(stem), (stem, ["all"]))[1]
        splits = listed if listings[base] else [split_of(posixpath.dirname(name))]
        with builder.faults.skipping("annotation files", file, splits[0]):
            annotation = parse_xml(file)
            if annotation.tag != "annotation":
                builder.warn("XML files that are not Pascal VOC annotations are left out", file)
            elif image := sidecars.claim_image(name, text_of(annotation, "filename") or "", stem):
                size = stated_size(text_of(annotation, "size/height"), text_of(annotation, "size/width"))
                for split in splits:
                    _add_objects(annotation, file, builder.add_image(image, split, file, size), builder)
    for base, listing in without_xml.items():
        _add_images_without_xml(base, listing, sidecars.described, builder)
    builder.warn_of_other_images(sidecars.described, "with no usable XML file")


def _base_and_stem(name: str) -> tuple[str, str]:
    """The folder that holds Annotations, and the name by which ImageSets lists this file."""
    *folders, file = name.split("/")
    depth = next((i for i, folder in enumerate(folders) if folder.lower() == "annotations"), len(folders))
    return "/".join(folders[:depth]), "/".join([*folders[depth + 1 :], stem_of(file[: -len(".xml")])])


def _read_image_sets(base: Path) -> dict[str, tuple[str, list[str]]]:
    """Each name that ImageSets lists, with its splits, keyed by `path_key`."""
    listing: dict[str, tuple[str, list[str]]] = {}
    folders = [*base.glob("[Ii]mage[Ss]ets/[Mm]ain"), *base.glob("[Ii]mage[Ss]ets")]
    for split, file in next(filter(None, map(split_lists, folders)), {}).items():
        for line in filter(None, read_lines(file)):
            stem = stem_of(line.strip('"').removesuffix(".xml"))
            splits = listing.setdefault(path_key(stem), (stem, []))[1]
            if split not in splits:
                splits.append(split)
    return listing


def _add_images_without_xml(
    base: str, listing: dict[str, tuple[str, list[str]]], annotated: dict[str, Path], builder: Builder
) -> None:
    for stem, splits in listing.values():
        lists, image = builder.root / base / "ImageSets", None
        with builder.faults.skipping("listed names", lists, splits[0]):
            image = builder.finder.find(stem, base)
        if image is None or image in annotated:
            builder.warn("Names that are listed, but are no annotation's, are left out", f"{stem!r} in {lists}")
            continue
        annotated[image] = lists
        builder.warn("Listed images with no XML file are read as having no objects", builder.root / image)
        for split in splits:
            builder.add_image(image, split, lists)


def _add_objects(annotation: Element, file: Path, row: int, builder: Builder) -> None:
    for index, entry in enumerate(annotation.findall("object"), 1):
        with builder.skipping_object(row, where := f"{file}, object {index}"):
            edges = {edge.tag: edge.text for edge in entry.iterfind("bndbox[1]/*")}
            left, top, right, bottom = (parse_number(edges.get(tag), tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
            degrees = parse_number(text_of(entry, "attributes/attribute[name='rotation']/value") or 0, "rotation")
            box = enclosing_box(left, top, right - left, bottom - top, degrees)
            difficult = parse_flag(text_of(entry, "difficult"), "difficult")
            builder.add_object(row, builder.label(text_of(entry, "name")), box, where, difficult=difficult)
