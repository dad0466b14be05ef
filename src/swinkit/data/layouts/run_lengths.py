"""Masks as run lengths in a table, with a row for each image, class or object."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from swinkit._errors import UsageError, quote_some
from swinkit._log import log
from swinkit.data.decoding import decode as decode_image
from swinkit.data.images import UnreadableImage
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.layouts.objects import gather_objects
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.masks.painted import paint_masks
from swinkit.data.objects import rle
from swinkit.data.objects.builder import Builder
from swinkit.data.survey import Survey
from swinkit.data.tables import columns
from swinkit.data.tables.cells import is_missing
from swinkit.data.tables.image_tables import TAKES, ImageTable, Row, image_tables, table_sets
from swinkit.data.tables.locating import IMAGE_AND_CLASS, strip_decimal_zero
from swinkit.data.tables.run_order import ORDERS, likelier_order
from swinkit.data.tables.runs import RunColumn, decode, find_run_column, is_empty

NAME = "run-length table"

_CLASS_HEADERS = (*columns.LABELS, *columns.OTHER_LABELS, "celltype", "organ")
_MASKS_TRIED = 30  # to tell which way the runs go
_read_objects = partial(gather_objects, NAME)


def find(survey: Survey) -> Iterator[Evidence]:
    for tables in table_sets(image_tables(survey).found):
        if column := find_run_column(tables[0].header, [cells for table in tables for cells in table.sample]):
            files = quote_some([table.name for table in tables]).replace("'", "")
            task = "detect" if survey.task == "detect" else "segment"
            yield Evidence(
                task=task,
                strength=Strength.GOOD,  # mask files, which some downloads have too, come first
                summary=f"the run-length masks in {files}",
                root=Path(survey.path) if survey.is_folder else tables[0].root,
                files=[table.path for table in tables],
                splits={split for table in tables for split in table.splits},
                add=partial(_add, survey, tables, column),
                read=_read_objects if task == "detect" else _read_masks,
                takes=(*TAKES, "label_column", "rle_order"),
                options=tables[0].options,
            )


def _read_masks(survey: Survey, parts: Sequence[Evidence]) -> MaskDataset:
    return paint_masks(_read_objects(survey, parts))


def _add(survey: Survey, tables: Sequence[ImageTable], column: RunColumn, builder: Builder) -> None:
    order, label = (
        survey.options.rle_order or _choose_order(tables[0], column),
        _label_column(survey, tables[0], column),
    )
    rows: dict[tuple[str, str], int] = {}  # by image and split

    def add(table: ImageTable, folder: str, row: Row) -> None:
        key, where = (
            (posixpath.normpath(posixpath.join(folder, row.image)), row.split),
            f"{table.path}, line {row.line}",
        )
        if key not in rows:
            rows[key] = builder.add_image(*key, where, group=row.group)
        size = builder.size(rows[key])
        if all(size) and len(runs := column.runs(row.cells[column.index], size)):
            mask = rle.encode(decode(runs.tolist(), size, order))
            name = builder.label(_class_of(row.cells, label, table.image_column))
            builder.add_object(rows[key], name, rle.box_of(mask), where, mask=rle.pack_runs(mask["counts"], size))

    for table in tables:
        table.read(partial(add, table, builder.finder.name_of(table.root)))
    builder.warn_of_other_images({name for name, _ in rows}, "that the table does not list")


def _label_column(survey: Survey, table: ImageTable, runs: RunColumn) -> int | None:
    if asked := survey.options.label_column:
        is_off = asked[0].lower() == "none"
        return None if is_off else columns.named_column(table.header, asked[0], "--label-column", table.path)
    found = map(table.column, _CLASS_HEADERS)
    return next((index for index in found if index not in (None, runs.index, table.image_column)), None)


def _class_of(cells: list[str], label: int | None, image: int) -> str:
    if label is None:
        return joined[2] if (joined := IMAGE_AND_CLASS.fullmatch(cells[image])) else "foreground"
    if not cells[label] or is_missing(cells[label]):
        raise ValueError("its mask has no class.")
    return strip_decimal_zero(cells[label])


def _choose_order(table: ImageTable, column: RunColumn) -> str:
    if not (found := likelier_order(islice(_examples(table, column), _MASKS_TRIED))):
        flags = " or ".join(f"--rle-order {order}" for order in ORDERS)
        raise UsageError(
            f"The run lengths in {table.path} fit their images both down the columns and along the rows. "
            f"Choose with {flags}, and look at what `swinkit check --out` draws."
        )
    log.info(f"{table.path}: the run lengths are read by {found[0]}, since {found[1]}. --rle-order overrules that.")
    return found[0]


def _examples(table: ImageTable, column: RunColumn) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Images scaled to a standard deviation of 1, each with its mask's runs."""
    masked = [cells for cells in table.sample if not is_empty(cells[column.index])]
    for cells in masked[:: len(masked) // (2 * _MASKS_TRIED) + 1]:
        with suppress(ValueError, UnreadableImage):
            if name := table.image_or_none(cells[table.image_column]):
                bands = np.atleast_3d(np.asarray(decode_image(str(table.root / name)).pixels))
                image = np.nan_to_num(bands.astype(np.float32))
                yield image / (image.std() or 1), column.runs(cells[column.index], image.shape[:2])
