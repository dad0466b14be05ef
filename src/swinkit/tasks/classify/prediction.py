"""`predict` for a classifier."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from swinkit._errors import UsageError
from swinkit._files import NotWritten
from swinkit._log import log
from swinkit.data.objects.image_finder import stem_of
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.tasks.classify.drawing import PICTURE_SIDE, draw_labels
from swinkit.tasks.classify.results import TOP_K, Classification, Label, labels_to_show, scores_of
from swinkit.tasks.drawing import save_picture
from swinkit.tasks.matching import class_names, unique_names
from swinkit.tasks.predictor import Predictor


class Prediction(Predictor[Classification]):
    """A multi-label model's scores are independent, so by default it gives them all."""

    def __init__(self, runner: Runner, *, top_k: int | None = None, scores: bool = False) -> None:
        if top_k is not None and top_k < 1:
            raise UsageError(f"top_k must be 1 or more, not {top_k}.")
        self.runner, self.names, self.shows_all = runner, class_names(runner.model), top_k is not None
        self.top_k = min(top_k or (len(self.names) if runner.model.multi_label else TOP_K), len(self.names))
        self.score_columns = unique_names(self.names) if scores else None

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Classification]:
        for item in self.runner.run(self.runner.model, inputs, PICTURE_SIDE if out else None):
            if item.value is None:
                yield Classification(item.input.path, error=item.reason)
                continue
            labels = self._best_labels(item.value.values)
            try:
                if out and item.value.thumbnail:
                    save_picture(draw_labels(labels, item.value.thumbnail), out / f"{item.input.name}.png", overwrite)
            except NotWritten as error:
                log.error(str(error))
                yield Classification(item.input.path, error=error.reason)
            else:
                yield Classification(item.input.path, labels, scores=self._all_scores(item.value.values))

    def _all_scores(self, logits: Tensor) -> dict[str, float] | None:
        if self.score_columns is None:
            return None
        return dict(zip(self.score_columns, scores_of(logits, self.runner.model.multi_label).tolist(), strict=True))

    def _best_labels(self, logits: Tensor) -> tuple[Label, ...]:
        best = logits.topk(self.top_k).indices
        pairs = zip(best.tolist(), scores_of(logits, self.runner.model.multi_label)[best].tolist(), strict=True)
        return tuple(Label(self.names[index], index, score) for index, score in pairs)

    def header(self) -> list[str]:
        if self.score_columns:
            own = ("id", "path", "error")
            classes = (f"{name} ({index})" if name in own else name for index, name in enumerate(self.score_columns))
            return ["id", *classes, "path", "error"]
        ranks = ["", *(f"_{rank}" for rank in range(2, self.top_k + 1))]
        return ["path", *(column + rank for rank in ranks for column in ("label", "score")), "error"]

    def rows(self, result: Classification) -> list[list[Any]]:
        if self.score_columns:
            # Significant digits, since a score rounded to 0 would make a log loss infinite.
            scores: list[Any] = [float(f"{score:.6g}") for score in (result.scores or {}).values()]
            stem = result.path and stem_of(Path(result.path).name)
            return [[stem, *(scores or [None] * len(self.names)), result.path, result.error]]
        cells = [cell for label in result.labels for cell in (label.label, round(label.score, 6))]
        return [[result.path, *(cells or [None] * 2 * self.top_k), result.error]]

    def lines(self, result: Classification) -> list[str]:
        labels = result.labels if self.shows_all else labels_to_show(result.labels)
        return [f"{label.score:6.1%}  {label.label}" for label in labels]
