"""Pascal VOC XML: one file an image, with the splits listed in ImageSets/Main or given by folders."""

import posixpath
import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from swinkit._progress import with_progress
from swinkit.data.objects.builder import Builder, enclosing_box, locate_errors, parse_flag, parse_number, stated_size
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.search import files_below, read_head, split_lists, split_of
from swinkit.data.text import read_bytes, read_lines

NAME, SUFFIX = "Pascal VOC", ".xml"
ENTRY_SUFFIXES: tuple[str, ...] = ()


def recognises(file: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>]", read_head(file), re.I))


def read(path: Path, builder: Builder) -> None:
    files = {builder.finder.name_of(file): file for file in files_below(builder.root, SUFFIX)}
    listings = {base: _read_image_sets(builder.root / base) for base in {_base_and_stem(name)[0] for name in files}}
    without_xml = {base: dict(listing) for base, listing in listings.items()}
    annotated: dict[str, Path] = {}
    for name, file in with_progress(files.items(), len(files), "Reading"):
        with locate_errors(file):
            annotation = _parse(file)
            if annotation.tag != "annotation":
                builder.warn("XML files that are not Pascal VOC annotations are left out", file)
                continue
            base, stem = _base_and_stem(name)
            without_xml[base].pop(path_key(stem), None)
            split = split_of(posixpath.dirname(name))
            image = _image_of(annotation, stem, posixpath.dirname(name), builder)
            if image is None:
                builder.warn("Annotations whose image is not there are left out", file)
                continue
            if (other := annotated.setdefault(image, file)) != file:
                raise ValueError(f"{other} describes {image} too")
            size = stated_size(_text(annotation, "size/height"), _text(annotation, "size/width"))
        listed = listings[base].get(path_key(stem), (stem, ["all"]))[1]
        for image_split in listed if listings[base] else [split]:
            _add_objects(annotation, file, builder.add_image(image, image_split, file, size), builder)
    for base, listing in without_xml.items():
        _add_images_without_xml(base, listing, annotated, builder)
    folders = set(map(posixpath.dirname, annotated))
    for image in builder.finder.images:
        if image not in annotated and posixpath.dirname(image) in folders:
            builder.warn("Images with no XML file are left out", builder.root / image)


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
        with locate_errors(lists := builder.root / base / "ImageSets"):
            image = builder.finder.find(stem, base)
        if image is None or image in annotated:
            builder.warn("Names that are listed, but are no annotation's, are left out", f"{stem!r} in {lists}")
            continue
        annotated[image] = lists
        builder.warn("Listed images with no XML file are read as having no objects", builder.root / image)
        for split in splits:
            builder.add_image(image, split, lists)


def _parse(file: Path) -> Element:
    """The XML tree, with tags in lower case. Entities are refused: they can name other files, or expand without end."""

    def refuse(*_: object) -> None:
        raise ValueError("it declares an XML entity, which is not allowed in an annotation")

    tree, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: tree.start(tag.lower(), attributes)
    parser.EndElementHandler = lambda tag: tree.end(tag.lower())
    parser.CharacterDataHandler = tree.data
    parser.EntityDeclHandler = refuse
    try:
        parser.Parse(read_bytes(file).lstrip(), True)  # as bytes, since XML declares its own encoding
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"it is not valid XML ({error})") from None
    return tree.close()


def _text(element: Element, path: str) -> str | None:
    return element.findtext(path, "").strip() or None


def _image_of(annotation: Element, stem: str, near: str, builder: Builder) -> str | None:
    """The XML file's own name comes first, since renaming a pair of files leaves <filename> as it was."""
    written = _text(annotation, "filename") or ""
    suffix = written[len(stem_of(written)) :]
    find, split = builder.finder.find, split_of(near)
    return find(stem + suffix, near, split) or (find(written, near, split) if written else None)


def _add_objects(annotation: Element, file: Path, row: int, builder: Builder) -> None:
    for index, entry in enumerate(annotation.findall("object"), 1):
        with locate_errors(file, where := f"object {index}"):
            label = builder.label(_text(entry, "name"))
            edges = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = (parse_number(_text(entry, f"bndbox/{edge}"), edge) for edge in edges)
            degrees = parse_number(_text(entry, "attributes/attribute[name='rotation']/value") or 0, "rotation")
            box = enclosing_box(left, top, right - left, bottom - top, degrees)
            difficult = parse_flag(_text(entry, "difficult"), "difficult")
            builder.add_object(row, label, box, f"{file}, {where}", difficult=difficult)
