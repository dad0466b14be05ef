"""Which features of some GeoJSON files belong to which image."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import shapely

from swinkit.data.geo import Georeference, read_georeference
from swinkit.data.objects.features import Layer, polygons_in
from swinkit.data.readers.base import Size


class Feature(NamedTuple):
    name: Any  # of its class
    shape: Any
    where: str


class FeatureIndex:
    """A feature belongs to the image that it names, else to the one named like its file, else to all that it covers."""

    def __init__(self, layers: Sequence[Layer], names: Sequence[Sequence[Any]], paths: Sequence[str]) -> None:
        self._own: dict[str, dict[str | None, list[Feature]]] = {}  # by image, and then by coordinate system
        self._loose: dict[str | None, list[Feature]] = defaultdict(list)
        by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            by_stem[file_stem(path)].append(os.path.normpath(path))
        for layer, classes in zip(layers, names, strict=True):
            namesakes = _nearest(by_stem.get(file_stem(layer.file), []), layer.file)
            for path in namesakes:
                self._own.setdefault(path, {})
            for index, (shape, name) in enumerate(zip(layer.shapes, classes, strict=True)):
                found = Feature(name, shape, layer.where(index))
                named = os.path.normpath(layer.file.parent / str(layer.properties[index].get("image")))
                for path in (owners := [named] if named in self._own or os.path.isfile(named) else namesakes):  # noqa: PTH113
                    self._own.setdefault(path, {}).setdefault(layer.crs, []).append(found)
                if not owners:
                    self._loose[layer.crs].append(found)
        self.paths = sorted({*self._own, *(map(os.path.normpath, paths) if self._loose else ())})
        self._trees = {crs: shapely.STRtree([each.shape for each in found]) for crs, found in self._loose.items()}

    def on(self, path: str, size: Size) -> list[Feature] | None:
        """The image's features, in its pixels. None if nothing shows that it was labelled."""
        georeference, frame = read_georeference(path) or Georeference({}), shapely.box(0, 0, *size[::-1])
        by_crs = {crs: list(found) for crs, found in self._own.get(path, {}).items()}
        if georeference.is_located or len(self.paths) == 1:
            for crs, tree in self._trees.items():
                near = sorted(tree.query(georeference.to_map(frame.segmentize(max(size) / 16), crs)))
                by_crs.setdefault(crs, []).extend(self._loose[crs][index] for index in near)
        objects = []
        for crs, found in by_crs.items():
            shapes = map(polygons_in, georeference.to_pixels([each.shape for each in found], crs))
            objects += [each._replace(shape=shape) for each, shape in zip(found, shapes, strict=True)]
        objects = [each for each in objects if each.shape.intersects(frame)]
        is_known_empty = path in self._own and not any(self._own[path].values())
        return objects if objects or is_known_empty else None


def _nearest(paths: Sequence[str], file: Path) -> list[str]:
    """Of images of one name, those whose folders are named most like the file's, as val/images is for val/labels."""
    likeness = [len(set(Path(path).parts) & set(file.parts)) for path in paths]
    return [path for path, alike in zip(paths, likeness, strict=True) if alike == max(likeness)]


def file_stem(path: str | Path) -> str:
    return Path(path).name.rpartition(".")[0].casefold()
