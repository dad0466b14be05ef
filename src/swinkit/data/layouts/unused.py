"""Finds files that are named like label files but that no layout reads, so that the user can be warned."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from swinkit.data.files import Listing
from swinkit.data.survey import Survey

_TABLES = (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods", ".parquet")
_ANNOTATIONS = (".json", ".geojson", ".xml", ".txt", ".mat", ".npy")
_LABEL_WORD = re.compile(r"annot|label|truth|bbox|boxes|instances", re.I)
_DATA_WORD = re.compile("train|data|meta|class|target|clinical|patient|subject|case|diagnos|outcome", re.I)
# Lists of class names, which label no image.
_CLASS_LIST = re.compile(r"_?(class(es|_?names|_dict)|label(s\.txt|_?map|_?names|_colors)|darknet)", re.I)
_SHOWN = 5  # with more tables than this, only the first is named


def unused_files(survey: Survey, used: set[Path]) -> list[str]:
    """Text for a warning: one entry for each unread table, and one for each suffix of unread annotation files.

    `used` has the files and folders that are read. Inside such a folder, only tables are reported.
    """
    if not survey.is_folder:
        return []
    tables: list[Path] = []
    annotations: dict[str, list[Path]] = defaultdict(list)
    for folder, listing in survey.folders.items():
        is_in_used = not used.isdisjoint([Path(folder), *Path(folder).parents]) if listing.others else False
        for name in _label_files(listing, survey, tables_only=is_in_used):
            path = Path(folder, name)
            if path not in used:
                (tables if name.lower().endswith(_TABLES) else annotations[path.suffix.lower()]).append(path)
    kinds = [[table] for table in tables] if len(tables) <= _SHOWN else [tables]
    return [
        os.path.relpath(paths[0], survey.path) + f" and {len(paths) - 1:,} more such files" * (len(paths) > 1)
        for paths in (*kinds, *annotations.values())
    ]


def may_be_the_labels(phrase: str) -> bool:
    """Whether an entry of `unused_files` could hold the labels. False only for a single table such as notes.csv."""
    return not phrase.lower().endswith(_TABLES) or bool(_LABEL_WORD.search(phrase) or _DATA_WORD.search(phrase))


def _label_files(listing: Listing, survey: Survey, *, tables_only: bool) -> Iterator[str]:
    for name in listing.others:
        if name.lower().endswith(_TABLES):
            is_label_file = True
        elif name.lower().endswith(_ANNOTATIONS) and not tables_only:
            is_label_file = bool(_LABEL_WORD.search(name)) or name.partition(".")[0] in survey.once(_image_stems)
        else:
            continue
        if is_label_file and not _CLASS_LIST.match(name):
            yield name


def _image_stems(survey: Survey) -> set[str]:
    return {name.partition(".")[0] for listing in survey.folders.values() for name in listing.images}
