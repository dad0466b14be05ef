"""swinkit's ONNX files beside timm's export of Swin-T, in both runtimes: `python benchmarks/export.py`."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import peers
import torch
from cpu import Row, machine, print_rows, race

import swinkit
from swinkit.inference import runtimes


def speed(rounds: int) -> Iterator[Row]:
    x, model = torch.randn(1, 3, 224, 224), peers.ours("swin_t").eval()
    with tempfile.TemporaryDirectory() as folder:
        fixed, free, theirs = (Path(folder, f"{name}.onnx") for name in ("fixed", "free", "timm"))
        swinkit.export(model, fixed, size=224, batch_size=1)
        swinkit.export(model, free)
        torch.onnx.export(peers.timm_model("swin_t", 224).eval(), (x,), theirs, verbose=False)
        for runtime in ("onnxruntime", "openvino"):
            open_file = runtimes.session_factory(runtime, "cpu")  # the same settings for every file
            peer = partial(open_file(theirs), x.numpy())
            for case, path in (("fixed size", fixed), ("any size", free)):
                ours = {case: partial(open_file(path), x.numpy())}
                yield from race(runtime, ours, {"timm's export": peer}, rounds, calls=5, settle=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    print(machine() + "".join(f", {name} {version(name)}" for name in ("onnxruntime", "openvino")))
    print_rows(speed(rounds))


if __name__ == "__main__":
    main()
