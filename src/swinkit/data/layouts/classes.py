"""What the layouts that give each image a class share."""

from collections.abc import Sequence

from swinkit._errors import SwinkitError
from swinkit.data.collector import Collector
from swinkit.data.layouts.evidence import Evidence
from swinkit.data.samples import LabelledData
from swinkit.data.survey import Survey


def read_classes(survey: Survey, parts: Sequence[Evidence]) -> LabelledData:
    collector = Collector(str(parts[0].root))
    for part in parts:
        collector.other_splits = {split for other in parts if other is not part for split in other.splits}
        part.add(collector)
    if not collector.has_labels:
        raise SwinkitError(f"{survey.path} has no labelled images.")
    return collector.finish(survey.path)
