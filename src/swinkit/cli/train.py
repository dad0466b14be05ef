"""`swinkit train`. Its flags are made from the fields of TrainOptions."""

import inspect
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from swinkit.cli import options as shared
from swinkit.tasks.options import TrainOptions, value_type

# The flags whose values are not one plain number or word: a type, and how typer reads it.
_SPECIAL: dict[str, tuple[Any, dict[str, Any]]] = {
    "model": (str, {"metavar": "M"}),
    "teacher": (str, {"metavar": "M"}),
    "size": (Any, {"parser": shared.parse_size, "metavar": "N|HxW"}),
    "window": (Any, shared.PER_STAGE),
    "range": (tuple[float, float], {"metavar": "LO HI"}),
    "scales": (tuple[float, float], {"metavar": "LO HI"}),
    "step_epochs": (Any, shared.PER_STAGE),
    "ignore_index": (str, {"metavar": "N"}),
    "class_weights": (str, {"metavar": "WEIGHTS"}),
}


def train(
    data: shared.Data,
    out: Annotated[Path, typer.Option("--out", metavar="RUN", help="The folder that keeps the run.")],
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="Options in TOML. Flags take precedence.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run, or start it if there is none.")] = False,
    overwrite: shared.Overwrite = False,
    **options: Any,
) -> None:
    """Train a model on your images. Defaults follow from the model, the data and the device, and are printed."""
    from swinkit.verbs.train import train

    train(data, out, config=config, resume=resume, overwrite=overwrite, **options)


def _flag(option: Field[Any]) -> inspect.Parameter:
    name, help = option.name.replace("_", "-"), option.metadata["help"]
    kind, settings = _SPECIAL.get(option.name, (value_type(option), {}))
    if get_origin(kind) is Literal:
        kind, help = str, f"{', '.join(get_args(kind))}. {help}"
    if tasks := option.metadata["only"]:
        help += f" To {' or '.join(tasks)} only."
    settings = {"metavar": {int: "N", float: "X", str: "NAME"}.get(kind), **settings}
    spelling = f"--{name}/--no-{name}" if kind is bool else f"--{name}"
    flag = typer.Option(spelling, help=help, rich_help_panel=option.metadata["panel"], show_default=False, **settings)
    annotation: Any = Annotated[kind if kind is Any else kind | None, flag]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_parameters = [*list(inspect.signature(train).parameters.values())[:-1], *map(_flag, fields(TrainOptions))]
train.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
train.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
