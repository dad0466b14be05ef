"""The command line: arguments in, text out. A command imports its verb when it runs, so `--help` needs no torch."""

import io
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version as installed_version
from typing import Annotated

import typer

from swinkit._errors import SwinkitError, UsageError
from swinkit.cli import check, compare, convert, embed, evaluate, explain, export, info, output, predict, train

app = typer.Typer(
    help="Swin Transformer and ViT: any checkpoint, any image size.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "predict": predict.predict,
    "embed": embed.embed,
    "train": train.train,
    "eval": evaluate.evaluate,
    "compare": compare.compare,
    "check": check.check,
    "explain": explain.explain,
    "export": export.export,
    "convert": convert.convert,
    "info": info.info,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"swinkit {installed_version('swinkit')}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Typer takes the program's own flags from this signature."""


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit: 0 all done, 1 some input failed, 2 wrong usage, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be in a script that the terminal lacks
    try:
        with output.show_notices():
            app(args, prog_name="swinkit")
    except (SwinkitError, OSError) as error:
        output.notify(error, logging.ERROR)
        sys.exit(2 if isinstance(error, UsageError) else 1)
