"""Other libraries' Swins before and after `patch` and `optimize`: `python benchmarks/patch.py [SECTION...]`."""

import argparse
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from statistics import median

import peers
import torch
import transformers
from cpu import kept_bytes, machine, milliseconds, ratio, step
from timing import interleave
from torch import nn

import swinkit


def patched(model: nn.Module) -> nn.Module:
    model = deepcopy(model)
    report = swinkit.patch(model)
    assert not report.left, report
    return model


def variants(model: nn.Module) -> dict[str, nn.Module]:
    return {"plain": model, "patched": patched(model), "int8": swinkit.optimize(model, "int8")}


def libraries(size: int) -> dict[str, nn.Module]:
    return {name: model.eval() for name, model in peers.eager("swin_t", size).items() if "fused" not in name}


def leads(times: dict[str, list[float]]) -> list[str]:
    return [milliseconds(times["plain"]), *(ratio(times[name], times["plain"]) for name in ("patched", "int8"))]


@torch.no_grad()
def backbones(rounds: int) -> Iterator[list[str]]:
    yield ["Swin-T", "Size", "Unpatched", "Patched", "int8", "Patched, against swinkit's own model"]
    own = peers.ours("swin_t").eval()
    for size in 224, 800:
        x = torch.randn(1, 3, size, size)
        for library, model in libraries(size).items():
            runs = {name: partial(net, x) for name, net in (variants(model) | {"own": own}).items()}
            times = interleave(runs, rounds, calls=3 if size == 224 else 1, warmup=1)
            yield [library, str(size), *leads(times), ratio(times["patched"], times["own"])]


def training(rounds: int) -> Iterator[list[str]]:
    yield ["Swin-T, batch 4", "Unpatched", "Patched", "Memory kept for the backward pass"]
    x = torch.randn(4, 3, 224, 224)
    for library, model in libraries(224).items():
        pair = {"plain": model.train(), "patched": patched(model)}
        times = interleave({name: partial(step, net, x) for name, net in pair.items()}, rounds, warmup=1)
        kept = kept_bytes(pair["patched"], x) / kept_bytes(model, x)
        yield [library, milliseconds(times["plain"]), ratio(times["patched"], times["plain"]), f"{kept:.2f} of it"]


@torch.no_grad()
def whole_models(rounds: int) -> Iterator[list[str]]:
    yield ["Model on Swin-T", "Unpatched", "Patched", "int8", "The backbone's share, unpatched"]
    swin, text = transformers.SwinConfig, torch.tensor([[101, 1037, 4937, 1012, 1037, 3899, 1012, 102]])
    mask2former = transformers.Mask2FormerConfig(backbone_config=swin(out_indices=[1, 2, 3, 4]))
    dino = transformers.GroundingDinoConfig(backbone_config=swin(out_indices=[2, 3, 4]))
    for name, model, size, inputs in (
        ("Mask2Former", transformers.Mask2FormerForUniversalSegmentation(mask2former), 384, {}),
        ("Grounding DINO", transformers.GroundingDinoForObjectDetection(dino), 800, {"input_ids": text}),
    ):
        x, nets, marks = torch.randn(1, 3, size, size), variants(model.eval()), []
        backbone = next(module for module in model.modules() if isinstance(module, transformers.SwinBackbone))
        for register in backbone.register_forward_pre_hook, backbone.register_forward_hook:
            register(lambda *_, marks=marks: marks.append(time.perf_counter()))
        times = interleave({kind: partial(net, x, **inputs) for kind, net in nets.items()}, rounds, warmup=1)
        share = median(end - start for start, end in zip(marks[::2], marks[1::2], strict=True)) / median(times["plain"])
        yield [f"{name}, {size} px", *leads(times), f"{share:.0%}"]


SECTIONS: dict[str, Callable[[int], Iterator[list[str]]]] = {
    "backbones": backbones,
    "training": training,
    "models": whole_models,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(machine())
    for section in arguments.sections or SECTIONS:
        header = next(rows := SECTIONS[section](arguments.rounds))
        print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)
