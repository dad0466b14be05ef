from typing import Any

import swinkit
from swinkit.cli import options, output


@options.with_load_overrides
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
    preprocessing = report["preprocessing"]
    framing = f"short side to {preprocessing['resize']}, centre crop" if preprocessing["resize"] else "squashed"
    facts = {
        "model": report["model"] + (f" ({report['source']}, {report['licence']})" if report["source"] else ""),
        "input": f"{_shape((report['architecture']['in_channels'], *report['size']))} "
        f"({framing}, {preprocessing['interpolation']})",
        "mean, std": "; ".join(", ".join(f"{x:.4g}" for x in preprocessing[name]) for name in ("mean", "std")),
        "classes": report["architecture"]["num_classes"],
        "parameters": f"{report['parameters']:,}",
        "multiply-adds": _count(report["multiply_adds"]),
        "kernel": f"{report['kernel']} on {report['device']}",
    }
    for name, value in facts.items():
        print(f"{name:<15}{output.printable(value)}")
    print()
    output.print_table(
        ["stage", "output", "stride", "blocks", "heads", "window", "multiply-adds"],
        [
            [
                i,
                _shape(s["shape"]),
                s["stride"],
                s["blocks"],
                s["heads"],
                s["window"] or "all",
                _count(s["multiply_adds"]),
            ]
            for i, s in enumerate(report["stages"], 1)
        ],
    )
    row = "{:<18}{:>5}{:>12}{:>15}  {:<12}{}".format  # a source stays on one line, to be copied
    print("\n" + row("preset", "size", "parameters", "multiply-adds", "licence", "source"))
    for preset in report["presets"]:
        counts = _count(preset["parameters"]), _count(preset["multiply_adds"])
        print(row(preset["name"], preset["size"][0], *counts, preset["licence"], preset["source"]))


def _shape(sides: tuple[int, ...]) -> str:
    return " x ".join(map(str, sides))


def _count(number: int) -> str:
    return f"{number / 1e9:.1f} G" if number >= 1e9 else f"{number / 1e6:.1f} M"
