"""`swinkit train`. Its flags are made from the table of training options."""

from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

import swinkit
from swinkit.cli import options as shared
from swinkit.tasks import TASKS, tasks_that_take
from swinkit.tasks.options import OPTIONS, Option

# The flags whose values are not one plain number or word: a type, and how typer reads it.
_SPECIAL: dict[str, tuple[Any, dict[str, Any]]] = {
    "model": (str, {"metavar": "M"}),
    "teacher": (str, {"metavar": "M"}),
    "size": (Any, {"parser": shared.parse_size, "metavar": "N|HxW"}),
    "window": (Any, shared.PER_STAGE),
    "bands": (Any, shared.BANDS),
    "range": (tuple[float, float], {"metavar": "LO HI"}),
    "scales": (tuple[float, float], {"metavar": "LO HI"}),
    "step_epochs": (Any, shared.PER_STAGE),
    "class_weights": (str, {"metavar": "WEIGHTS"}),
}


def _flag(name: str, option: Option) -> Any:
    kind, settings = _SPECIAL.get(name, (_plain_type(option.hint), {}))
    help = option.help
    if choices := TASKS if name == "task" else get_origin(kind) is Literal and get_args(kind):
        kind, help = str, f"{', '.join(choices)}. {help}"
    if tasks := tasks_that_take(name):
        help += f" To {' or '.join(tasks)} only."
    settings = {"metavar": {int: "N", float: "X", str: "NAME"}.get(kind), **settings}
    name = name.replace("_", "-")
    spelling = f"--{name}/--no-{name}" if kind is bool else f"--{name}"
    flag = typer.Option(spelling, help=help, rich_help_panel=option.title, show_default=False, **settings)
    return Annotated[kind if kind is Any else kind | None, flag]


def _plain_type(hint: Any) -> Any:
    """A type hint without its annotations and its `| None`."""
    return _plain_type(get_args(hint)[0]) if get_origin(hint) in (Annotated, Union) else hint


@shared.with_flags({name: shared.DATA.get(name) or _flag(name, option) for name, option in OPTIONS.items()})
def train(
    data: shared.Data = None,
    *,
    out: Annotated[Path, typer.Option("--out", metavar="RUN", help="The folder that keeps the run.")],
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="Options in TOML. Flags take precedence.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run, or start it if there is none.")] = False,
    overwrite: shared.Overwrite = False,
    **options: Any,
) -> None:
    """Train a model on your images. Defaults follow from the model, the data and the device, and are printed."""
    swinkit.train(data, out, config=config, resume=resume, overwrite=overwrite, **options)
