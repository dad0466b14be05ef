from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


@options.with_flags(options.OVERRIDES)
def export(
    out: Annotated[Path, typer.Option("--out", metavar="FILE.onnx", help="The file to write.")],
    model: options.Model = options.DEFAULT_MODEL,
    size: Annotated[
        Any,
        typer.Option("--size", parser=options.parse_size, metavar="N|HxW", help="Fix the input's size. Default: any."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option("--batch-size", min=1, metavar="N", help="Fix the batch. Default: any.")
    ] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Half-precision weights and products, for GPUs.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="8-bit weights and products. Needs --calibrate.")] = False,
    calibrate: Annotated[
        Path | None,
        typer.Option("--calibrate", metavar="DIR", help="Typical images, from which INT8 takes its ranges."),
    ] = None,
    range: options.Range = None,
    bands: options.Bands = None,
    json: options.Json = False,
    overwrite: options.Overwrite = False,
    **overrides: Any,
) -> None:
    """Write a model as an ONNX file, and check that against PyTorch."""
    shape = {"size": size, "batch_size": batch_size, "range": range, "bands": bands}
    report = swinkit.export(
        model, out, fp16=fp16, int8=int8, calibrate=calibrate, overwrite=overwrite, **shape, **overrides
    )
    if json:
        output.print_json(report)
    else:
        _show(report)
    output.exit_if_failed(len(report["int8"]["unreadable"]) if int8 else 0)


def _show(report: dict[str, Any]) -> None:
    if int8 := report["int8"]:
        sizes = [_megabytes(int8["float_bytes"]), _megabytes(report["bytes"])]
        times = [f"{int8[key] * 1e3:,.1f} ms" for key in ("float_seconds", "seconds")]
        output.print_table(["", "float", "INT8"], [["size", *sizes], ["time for one image, on this CPU", *times]])
        agreement = "unknown, since nothing was found" if int8["agreement"] is None else f"{int8['agreement']:.1%}"
        output.print_lines(
            f"Calibrated on {output.count(int8['calibration_images'], 'image')}. "
            f"On {int8['compared_images']} more, agreement with the float model is {agreement}."
        )
    else:
        rows = [["{}x{}".format(*row["size"]), row["batch"], f"{row['error']:.1e}"] for row in report["checks"]]
        output.print_table(["size", "batch", "error against PyTorch"], rows)
    output.print_lines(f"Wrote {report['path']} ({_megabytes(report['bytes'])}).")


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"
