"""Labels for images."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from swinkit._errors import UsageError
from swinkit._files import atomic_path
from swinkit.data.stream import Input
from swinkit.inference.runner import Output, Runner
from swinkit.tasks.classify.results import TOP_K, Classification, Label, draw, labels_to_show, scores_of
from swinkit.tasks.matching import class_names
from swinkit.tasks.predictor import Predictor

PICTURE_SIDE = 640


class Prediction(Predictor[Classification]):
    """A multi-label model's scores are independent, so by default it gives them all."""

    def __init__(self, runner: Runner, *, top_k: int | None = None) -> None:
        if top_k is not None and top_k < 1:
            raise UsageError(f"top_k must be 1 or more, not {top_k}.")
        self.runner, self.names, self.shows_all = runner, class_names(runner.model), top_k is not None
        self.top_k = min(top_k or (len(self.names) if runner.model.multi_label else TOP_K), len(self.names))

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Classification]:
        for output in self.runner.run(self.runner.model, inputs, PICTURE_SIDE if out else None):
            result = self._result(output)
            if out and output.thumbnail:
                with atomic_path(out / f"{output.input.name}.png", overwrite) as draft:
                    draw(result, output.thumbnail).save(draft, compress_level=1)
            yield result

    def _result(self, output: Output) -> Classification:
        if output.values is None:
            return Classification(output.input.path, error=output.error)
        best = output.values.topk(self.top_k).indices
        pairs = zip(best.tolist(), scores_of(self.runner.model, output.values)[best].tolist(), strict=True)
        return Classification(output.input.path, tuple(Label(self.names[index], index, x) for index, x in pairs))

    def header(self) -> list[str]:
        ranks = ["", *(f"_{rank}" for rank in range(2, self.top_k + 1))]
        return ["path", *(column + rank for rank in ranks for column in ("label", "score")), "error"]

    def rows(self, result: Classification) -> list[list[Any]]:
        cells = [cell for label in result.labels for cell in (label.label, round(label.score, 6))]
        return [[result.path, *(cells or [None] * 2 * self.top_k), result.error]]

    def lines(self, result: Classification) -> list[str]:
        labels = result.labels if self.shows_all else labels_to_show(result.labels)
        return [f"{label.score:6.1%}  {label.label}" for label in labels]
