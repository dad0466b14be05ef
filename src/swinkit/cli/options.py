"""Flags that mean the same on every command."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from swinkit.data.options import DATA_OPTIONS

DEFAULT_MODEL = "swin_t"


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*(?:[xX\u00d7]\s*([1-9]\d*)\s*)?", text)
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size. Write one side, as 224, or height x width, as 480x640.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(kind: type, example: str) -> Callable[[str], Any]:
    """A parser of numbers between commas. It gives a tuple, or the number itself where there is one."""

    def parse(text: str) -> Any:
        try:
            values = tuple(kind(part) for part in text.split(","))
        except ValueError:
            raise typer.BadParameter(f"write one number, or several as in {example}, not {text!r}.") from None
        return values if len(values) > 1 else values[0]

    return parse


Paths = Annotated[list[str], typer.Argument(metavar="PATH...", help="Image files, or folders to search.")]
_DATA = typer.Argument(metavar="DATA", help="Class folders, a table, images with masks, or a labelling tool's files.")
Data = Annotated[str | None, _DATA]  # --images with --masks may stand in for it
# A flag with a parser is typed Any, since typer would read a tuple as several words.
Model = Annotated[
    str,
    typer.Option(
        "--model", metavar="M", help="A preset, a Hub id, a saved model, a run folder, a checkpoint or an .onnx."
    ),
]
Size = Annotated[
    Any, typer.Option("--size", parser=parse_size, metavar="N|HxW", help="The input size. Default: the model's own.")
]
BatchSize = Annotated[
    int | None, typer.Option("--batch-size", min=1, metavar="N", help="Images at a time. Default: suits the device.")
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="cpu, cuda, cuda:1, mps... Default: the best at hand.")
]
Precision = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="fp32|bf16|fp16|int8",
        help="The arithmetic. int8 is the fastest on a CPU. Default: fp32.",
    ),
]
Runtime = Annotated[
    str | None,
    typer.Option("--runtime", metavar="onnxruntime|openvino", help="What runs an .onnx model. Default: onnxruntime."),
]
Workers = Annotated[
    int | None, typer.Option("--workers", min=0, metavar="N", help="Images read in parallel. Default: suits the cores.")
]
Range = Annotated[
    tuple[float, float] | None,
    typer.Option("--range", metavar="LO HI", help="The stored values that become black and white."),
]
BANDS: dict[str, Any] = {"parser": _numbers(int, "4,3,2"), "metavar": "N[,N...]"}
Bands = Annotated[Any, typer.Option("--bands", help="The bands to use, counted from 1. Default: as trained.", **BANDS)]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results that exist.")]


def _override(help: str, metavar: str = "N", **settings: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Loading the model", **settings)


PER_STAGE: dict[str, Any] = {"parser": _numbers(int, "3,6,12,24"), "metavar": "N[,N...]"}
PER_CHANNEL: dict[str, Any] = {"parser": _numbers(float, "0.485,0.456,0.406"), "metavar": "X[,X...]"}


def _segmenting(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Segmenting and detecting", **settings)


SEGMENTING = {
    "resize": Annotated[
        int | None,
        _segmenting("Scale the short side to this; 0 keeps the resolution. Default: suits each image.", metavar="N"),
    ],
    "tile": Annotated[int | None, _segmenting("Cut larger images into tiles of this side; 0 never cuts.", metavar="N")],
    "scales": Annotated[
        Any,
        _segmenting(
            "Average a segmenter's scores at these scales.", parser=_numbers(float, "0.75,1,1.25"), metavar="X[,X...]"
        ),
    ],
    "flip": Annotated[bool, _segmenting("Average a segmenter's scores over the mirror image too.", "--flip")],
}

OVERRIDES = {  # of `swinkit.load`
    "num_classes": Annotated[int | None, _override("Classes in the head; 1000 cuts a 22K head to 1K.", min=0)],
    "in_channels": Annotated[int | None, _override("Adapt the first layer to this many channels.", min=1)],
    "window": Annotated[Any, _override("The window of every stage, or of each.", **PER_STAGE)],
    "pretrained_window": Annotated[Any, _override("The window that a V2 model was pretrained with.", **PER_STAGE)],
    "heads": Annotated[Any, _override("Attention heads, where the checkpoint does not say.", **PER_STAGE)],
    "keep_head": Annotated[
        bool | None,
        _override(
            "Open an OpenMMLab file whole despite settings that swinkit lacks, or only its backbone.", metavar=""
        ),
    ],
    "mean": Annotated[Any, _override("The normalising mean of every channel, or of each.", **PER_CHANNEL)],
    "std": Annotated[Any, _override("The normalising deviation of every channel, or of each.", **PER_CHANNEL)],
}


def _data_flag(name: str) -> Any:
    metavars = {"images": "DIR", "masks": "DIR", "rle_order": "columns|rows", "ignore_index": "N"}
    help = DATA_OPTIONS[name].__metadata__[-1]
    return Annotated[str | None, typer.Option(help=help, metavar=metavars.get(name, "NAME"), rich_help_panel="Data")]


DATA = {name: _data_flag(name) for name in DATA_OPTIONS}

RUNNING = {
    "size": Size,
    "range": Range,
    "bands": Bands,
    "batch_size": BatchSize,
    "device": Device,
    "precision": Precision,
    "workers": Workers,
}
RUNTIME = {"runtime": Runtime}


def _many_files(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Many files", **settings)


OptionalPaths = Annotated[
    list[str] | None, typer.Argument(metavar="PATH...", help="Image files, or folders to search.", show_default=False)
]
MANY_FILES = {
    "list": Annotated[str | None, _many_files("A file of paths, one a line; - is standard input.", metavar="FILE")],
    "resume": Annotated[bool, _many_files("Continue a run that was stopped, or else start one.", "--resume")],
}
Distributed = Annotated[bool, _many_files("Under torchrun, share the images among the processes.")]

Command = Callable[..., None]


def with_flags(*tables: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Give a command these flags too. Its `**` parameter receives those that were set."""

    def decorate(command: Command) -> Command:
        own = {name: p for name, p in inspect.signature(command).parameters.items() if p.kind is not p.VAR_KEYWORD}
        parameters = own | {
            name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for table in tables
            for name, flag in table.items()
        }

        @wraps(command)
        def run(**flags: Any) -> None:
            command(**{name: value for name, value in flags.items() if name in own or value is not None})

        run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return run

    return decorate
