from typing import Any

import swinkit
from swinkit.cli import options, output
from swinkit.tasks import TASKS

_SCORE_NAMES = {"box_ap": "box AP", "mask_ap": "mask AP", "miou": "mIoU"}


@options.with_flags(options.OVERRIDES)
def info(
    model: options.Model = options.DEFAULT_MODEL,
    size: options.Size = None,
    device: options.Device = None,
    json: options.Json = False,
    **overrides: Any,
) -> None:
    """Show a model's stages, parameters and multiply-adds, the kernel in use, and the presets."""
    report = swinkit.info(model, size=size, device=device, **overrides)
    if json:
        output.print_json(report)
        return
    _print_presets(report["presets"])  # first, since they fill a screen
    preprocessing, architecture, head = report["preprocessing"], report["architecture"], report["head"]
    task, resize = TASKS[report["task"]], preprocessing["resize"]
    framing = task.sizing_with_resize.format(resize) if resize else task.sizing
    facts = {
        "model": report["model"] + (f" ({report['source']}, {report['licence']})" if report["source"] else ""),
        **({"published": _scores(report["scores"])} if report["scores"] else {}),
        "task": report["task"],
        "input": f"{_shape((len(preprocessing['mean']), *report['size']))} "
        f"({framing}, {preprocessing['interpolation']})",
        "mean, std": "; ".join(", ".join(f"{x:.4g}" for x in preprocessing[name]) for name in ("mean", "std")),
        "classes": architecture["num_classes"],
        "head": f"{_head(architecture)}: {head['parameters']:,} parameters, "
        f"{output.large(head['multiply_adds'])} multiply-adds",
        "parameters": f"{report['parameters']:,}",
        "multiply-adds": output.large(report["multiply_adds"]),
        "kernel": f"{report['kernel']} on {report['device']}",
        **{name: _precision(name, how) for name, how in report["precisions"].items()},
    }
    for name, value in facts.items():
        print(f"{name:<15}{output.printable(value)}")
    print()
    header = ["stage", "output", "stride", "blocks", "heads", "window", "multiply-adds"]
    output.print_table(header, [[number, *_stage_cells(stage)] for number, stage in enumerate(report["stages"], 1)])


def _print_presets(presets: list[dict[str, Any]]) -> None:
    row = "{:<33}{:>8}{:>12}{:>15}  {:<27}{:<14}{}".format  # unlike a table, it never wraps a source, which is copied
    print(row("preset", "size", "parameters", "multiply-adds", "published score", "licence", "source"))
    for preset in presets:
        counts = output.large(preset["parameters"]), output.large(preset["multiply_adds"])
        size = "x".join(map(str, dict.fromkeys(preset["size"])))
        origin = preset["licence"] or "", preset["source"] or "no published weights"
        print(row(preset["name"], size, *counts, _scores(preset["scores"] or {}), *origin))
    print()


def _scores(scores: dict[str, float]) -> str:
    """Out of 100, as papers give them."""
    return ", ".join(f"{_SCORE_NAMES[name]} {round(100 * value, 2)}" for name, value in scores.items())


def _stage_cells(stage: dict[str, Any]) -> list[Any]:
    counts = [stage[name] for name in ("stride", "blocks", "heads")]
    return [_shape(stage["shape"]), *counts, stage["window"] or "all", output.large(stage["multiply_adds"])]


def _precision(name: str, how: dict[str, str] | None) -> str:
    """What asking for this precision gives on this machine: the CPU instructions used, or a fallback."""
    if how is None:
        return "not available: it needs the CPU kernel"
    return how["instructions"] if how["runs"] == name else f"no faster here, so {how['runs']} runs"


def _head(architecture: dict[str, Any]) -> str:
    if "backbone" not in architecture:
        return "linear" if architecture["num_classes"] else "none"
    masks = " with masks" if architecture.get("masks") else ""
    return f"{architecture.get('head', architecture['type'])}{masks}, {architecture['width']} wide"


def _shape(sides: tuple[int, ...]) -> str:
    return " x ".join(map(str, sides))
