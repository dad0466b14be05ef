"""Tables that give each image classes or numbers: CSV, TSV or JSON Lines, given by path or found in the folder."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from swinkit._errors import SwinkitError, UsageError, quote_some
from swinkit._log import log
from swinkit.data.collector import Collector, NumberCollector
from swinkit.data.layouts.classes import read_classes, read_numbers
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.survey import Survey
from swinkit.data.tables.image_tables import TAKES, ImageTable, Row, image_tables, table_sets
from swinkit.data.tables.labels import LabelColumn, OneHotColumns, number_in
from swinkit.data.tables.runs import find_run_column
from swinkit.data.tables.targets import Targets, find_targets
from swinkit.data.text import header_key


def find(survey: Survey) -> Iterator[Evidence]:
    if survey.task not in (None, "classify", "regress"):
        return
    tables, errors = image_tables(survey)
    sets = table_sets([table for table in tables if not _withholds_labels(survey, table, tables)])
    found = [evidence for each in sets for evidence in _evidence(survey, each)]
    if errors and not found:
        raise errors[0]
    if tables and not found and not survey.is_folder:
        wanted = "numbers" if survey.task == "regress" else "labels"
        raise SwinkitError(
            f"{survey.path} has no column of {wanted} among {quote_some(tables[0].header)}. Give --label-column."
        )
    yield from found


def _withholds_labels(survey: Survey, table: ImageTable, tables: Sequence[ImageTable]) -> bool:
    """Whether this is a competition's test table, whose label column is missing, empty or a placeholder."""
    if table.splits != {"test"}:
        return False
    for other in (other for other in tables if "train" in other.splits):
        try:
            targets = find_targets(survey, [other])
        except UsageError:
            return True
        if targets and set(table.header) <= set(other.header):
            own = [table.column(header_key(other.header[index])) for index in targets.columns]
            labels = {tuple(cells[index] for index in own if index is not None) for cells in table.sample}
            return None in own or labels == {("",) * len(own)} or (len(labels) == 1 and len(table.sample) > 10)
    return False


def _evidence(survey: Survey, tables: Sequence[ImageTable]) -> Iterator[Evidence]:
    table = tables[0]
    described = partial(
        Evidence,
        root=Path(survey.path) if survey.is_folder else table.path.parent,
        files=[each.path for each in tables],
        takes=(*TAKES, "label_column"),
    )
    files = quote_some([each.name for each in tables]).replace("'", "")
    try:
        targets = find_targets(survey, tables)
    except UsageError as error:  # reported if nothing else fits better
        task, refuse = survey.task or "classify", partial(_raise, error)
        yield described(task=task, strength=Strength.FAIR, summary=f"the table {files}", add=refuse, read=read_classes)
        return
    if targets is None:
        return
    names = [table.header[index] for index in targets.columns]
    for task in targets.tasks:
        add, read = (_add_numbers, read_numbers) if task == "regress" else (_add_classes, read_classes)
        yield described(
            task=task,
            strength=Strength.GOOD if targets.is_named and not _is_a_side_file(survey, tables) else Strength.FAIR,
            summary=f"the column{'s' * (len(names) > 1)} {quote_some(names)} of {files}",
            splits={split for each in tables for split in each.splits},
            add=partial(add, survey, tables, targets),
            read=read,
            options={**table.options, "label_column": names},
        )


def _raise(error: Exception, _: object) -> NoReturn:
    raise error


def _is_a_side_file(survey: Survey, tables: Sequence[ImageTable]) -> bool:
    """A table of a model's predictions or of masks, or one that names few of the images."""
    images = sum(len(listing.images) for listing in survey.folders.values())
    has_scores = tables[0].column("score", "confidence", "probability") is not None
    has_masks = find_run_column(tables[0].header, tables[0].sample) is not None
    return has_scores or has_masks or 5 * sum(table.row_count for table in tables) < images


def _mention_other_columns(table: ImageTable, targets: Targets) -> None:
    used = (table.image_column, table.split_column, table.group_column, *targets.columns)
    if others := [name for index, name in enumerate(table.header) if name and index not in used]:
        log.info(f"{table.path}: these columns are not used: {quote_some(others)}.")


def _add_classes(survey: Survey, tables: Sequence[ImageTable], targets: Targets, collector: Collector) -> None:
    reader = LabelColumn if len(targets.columns) == 1 else OneHotColumns
    labels = reader(tables, targets.columns, survey.as_released)
    collector.several_are_meant |= labels.several_are_meant
    collector.multi_label |= labels.none_is_meant
    for table in tables:
        _mention_other_columns(table, targets)
        prefix = collector.prefix_for(table.root)

        def add(row: Row, prefix: str = prefix) -> None:
            collector.add(collector.name_from(prefix, row.image), labels(row.cells), row.split, row.group)

        table.read(add)


def _add_numbers(survey: Survey, tables: Sequence[ImageTable], targets: Targets, collector: NumberCollector) -> None:
    for table in tables:
        _mention_other_columns(table, targets)
        collector.expect([table.header[index] for index in targets.columns], table.path)
        prefix = collector.prefix_for(table.root)

        def add(row: Row, table: ImageTable = table, prefix: str = prefix) -> None:
            values = [number_in(table, row.cells, index) for index in targets.columns]
            collector.add(collector.name_from(prefix, row.image), values, row.split, row.group)

        table.read(add)
