"""`predict` for a regressor."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from swinkit._files import NotWritten
from swinkit._log import log
from swinkit.data.objects.image_finder import stem_of
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.tasks.drawing import save_picture
from swinkit.tasks.predictor import Predictor
from swinkit.tasks.regress.drawing import PICTURE_SIDE, draw_values
from swinkit.tasks.regress.results import Regression, columns_of, format_value


class Prediction(Predictor[Regression]):
    """With `scores`, the table starts with each file's stem, as a classifier's does for a submission."""

    def __init__(self, runner: Runner, *, scores: bool = False) -> None:
        self.runner, self.columns, self.has_ids = runner, columns_of(runner.model), scores

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Regression]:
        for item in self.runner.run(self.runner.model, inputs, PICTURE_SIDE if out else None):
            if item.value is None:
                yield Regression(item.input.path, error=item.reason)
                continue
            values = dict(zip(self.columns, item.value.values.tolist(), strict=True))
            try:
                if out and item.value.thumbnail:
                    save_picture(draw_values(values, item.value.thumbnail), out / f"{item.input.name}.png", overwrite)
            except NotWritten as error:
                log.error(str(error))
                yield Regression(item.input.path, error=error.reason)
            else:
                yield Regression(item.input.path, values)

    def header(self) -> list[str]:
        own = ("id", "path", "error")
        columns = [f"{name} ({index})" if name in own else name for index, name in enumerate(self.columns)]
        return ["id", *columns, "path", "error"] if self.has_ids else ["path", *columns, "error"]

    def rows(self, result: Regression) -> list[list[Any]]:
        values: list[Any] = [float(f"{value:.7g}") for value in result.values.values()] or [None] * len(self.columns)
        if self.has_ids:
            return [[result.path and stem_of(Path(result.path).name), *values, result.path, result.error]]
        return [[result.path, *values, result.error]]

    def lines(self, result: Regression) -> list[str]:
        return [f"{name}: {format_value(value)}" for name, value in result.values.items()]
