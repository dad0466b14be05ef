"""Pairing images with annotation files, for the formats that have one file for each image."""

import posixpath
from pathlib import Path

from swinkit.data.objects.builder import Builder
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.search import split_of


class Sidecars:
    def __init__(self, files: list[Path], builder: Builder) -> None:
        self.files = {builder.finder.name_of(file): file for file in files}
        self.described: dict[str, Path] = {}  # by image
        self._stems = {path_key(name.rpartition(".")[0]) for name in self.files}
        self._builder = builder

    def claim_image(self, name: str, written: str, stem: str = "") -> str | None:
        """The image that the annotation file `name` describes. None, with a notice, if the file is to be left out.

        The file's own name is tried before `written`, the image name inside it, which renaming leaves out of date.
        `stem` replaces the file's own name where that includes folders.
        """
        file, find = self.files[name], self._builder.finder.find
        near, stem = posixpath.dirname(name), stem or stem_of(file.stem)
        split, written = split_of(near), written.replace("\\", "/")
        image = find(stem + written[len(stem_of(written)) :], near, split)
        is_copy = False
        if image is None and written and (image := find(written, near, split)):
            is_copy = path_key(posixpath.join(near, stem_of(posixpath.basename(image)))) in self._stems
        if image is None:
            self._builder.warn("Annotations whose image is not there are left out", file)
        elif is_copy or self.described.setdefault(image, file) != file:
            with self._builder.faults.skipping("annotation files", file, split):
                raise ValueError(f"{self.described.get(image, 'another file')} describes {image} too")
            return None
        return image
