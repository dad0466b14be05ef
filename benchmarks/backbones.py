"""DINOv2-S and ResNet-50 beside transformers and timm, on their real weights: `python benchmarks/backbones.py`."""

import argparse
import copy
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from cpu import machine, own_precisions, print_rows, race

import swinkit

CASES = {  # the preset, the image's side and the batch
    "dinov2-224": ("dinov2_s", 224, 1),
    "dinov2-224-batch": ("dinov2_s", 224, 8),
    "dinov2-518": ("dinov2_s", 518, 1),
    "resnet": ("resnet50", 224, 1),
}


def peer_of(preset: str) -> dict[str, torch.nn.Module]:
    if preset == "resnet50":
        peer = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        return {"timm": peer, "timm, channels last": copy.deepcopy(peer).to(memory_format=torch.channels_last)}
    return {"transformers": transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()}


@torch.no_grad()
def compare_speed(preset: str, size: int, batch: int, rounds: int) -> None:
    model, x = swinkit.load(preset), torch.randn(batch, 3, size, size)
    ours = {"fp32": model} | {f"optimized {name}": swinkit.optimize(model, name) for name in own_precisions()}
    contenders = ({name: partial(each, x) for name, each in side.items()} for side in (ours, peer_of(preset)))
    print_rows(race(f"{preset}, {size}, batch {batch}", *contenders, rounds))


def compare_embeddings(preset: str, size: int, photos: list[Path]) -> None:
    exact, rounded = (
        torch.from_numpy(np.stack([each.vector for each in swinkit.embed(model, photos, size=size)]))
        for model in (swinkit.optimize(preset, "fp32"), swinkit.optimize(preset, "int8"))
    )
    cosines = torch.cosine_similarity(exact, rounded)
    print(
        f"{preset}, {size}, {len(photos)} photos: int8's cosine is {cosines.mean():.4f}, at least {cosines.min():.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--photos", nargs="+", type=Path, help="compare int8's embeddings of these, and take no timing")
    arguments = parser.parse_args()
    print(machine())
    for preset, size, batch in map(CASES.__getitem__, arguments.cases):
        if not arguments.photos:
            compare_speed(preset, size, batch, arguments.rounds)
        elif batch == 1:
            compare_embeddings(preset, size, arguments.photos)


if __name__ == "__main__":
    main()
