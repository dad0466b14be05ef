"""The `read` functions that the classification and regression layouts share."""

from collections.abc import Sequence

import numpy as np

from swinkit._errors import SwinkitError, quote_some
from swinkit.data.collector import Collector, NumberCollector
from swinkit.data.layouts.evidence import Evidence
from swinkit.data.samples import LabelledData
from swinkit.data.survey import Survey


def read_classes(survey: Survey, parts: Sequence[Evidence]) -> LabelledData:
    data = _gather(Collector(str(parts[0].root)), parts).finish(survey.path)
    first, *others = (_classes_in(data, part) for part in parts)
    for part, classes in zip(parts[1:], others, strict=True):
        if classes and set(classes).isdisjoint(first):
            raise SwinkitError(
                f"{survey.path}: {parts[0].summary} and {part.summary} have no class in common, but "
                f"{quote_some(first)} and {quote_some(classes)}. Name the classes alike in both."
            )
    return data


def _classes_in(data: LabelledData, part: Evidence) -> list[str]:
    counts = (data.splits[split].counts(len(data.classes)) for split in part.splits if split in data.splits)
    return [data.classes[index] for index in np.flatnonzero(sum(counts))]


def read_numbers(survey: Survey, parts: Sequence[Evidence]) -> LabelledData:
    return _gather(NumberCollector(str(parts[0].root)), parts).finish(survey.path)


def _gather(collector: Collector | NumberCollector, parts: Sequence[Evidence]) -> Collector | NumberCollector:
    for part in parts:
        collector.other_splits = {split for other in parts if other is not part for split in other.splits}
        part.add(collector)
    return collector
