"""LVIS: COCO's JSON, with images named by their URLs, and each image annotated for only some of the classes."""

import re
from pathlib import Path
from typing import Any

from swinkit.data.layouts.coco import CocoFile, has_coco_keys, is_lvis, json_files
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.coco_entries import Entry

NAME, SUFFIX, PER_IMAGE = "LVIS", ".json", False
ENTRY_SUFFIXES: tuple[str, ...] = (".json",)

_FILE_NAME = re.compile(r"lvis_v[\d.]+_(train|val)", re.I)


def recognises(file: Path) -> bool:
    return has_coco_keys(file) and is_lvis(file)


def read(path: Path, builder: Builder) -> None:
    _LvisFile.read_all(path, builder)


class _LvisFile(CocoFile):
    @staticmethod
    def files_in(root: Path) -> list[Path]:
        """A file that is cut off before its images is known by its name."""
        return [file for file in json_files(root) if _FILE_NAME.fullmatch(file.stem) or recognises(file)]

    def file_name(self, image: dict[str, Any]) -> Any:
        """The URL's folder matters, since LVIS validates on images from both of COCO's splits."""
        url = image.get("coco_url")
        return "/".join(url.split("/")[-2:]) if isinstance(url, str) and url else image.get("file_name")

    def add(self, listed_in: dict[tuple[str, str], Path]) -> None:
        present: dict[str, set[str]] = {}
        for entry in self.entries:
            if isinstance(entry, Entry):
                present.setdefault(str(entry.image), set()).add(str(entry.category))
        super().add(listed_in)
        for image in self.images:
            if isinstance(image, dict) and (row := self.rows.get(id := str(image.get("id")))) is not None:
                checked = present.get(id, set()) | _ids(image.get("neg_category_ids"))
                complete = (checked - _ids(image.get("not_exhaustive_category_ids"))) & self.labels.keys()
                self.builder.complete[row] = tuple(sorted(self.labels[category] for category in complete))


def _ids(listed: Any) -> set[str]:
    return set(map(str, listed)) if isinstance(listed, list) else set()
