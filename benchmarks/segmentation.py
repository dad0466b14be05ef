"""UperNet beside transformers: `python benchmarks/segmentation.py`."""

import argparse
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch

import swinkit

CLASSES = 150


@torch.inference_mode()
def speed(rounds: int) -> None:
    """The paper's size on the same weights. transformers would run an auxiliary head, so neither model has one."""
    import transformers
    from cpu import machine, print_rows, race

    ours, x = swinkit.create("upernet_swin_t", num_classes=CLASSES, auxiliary_width=0), torch.randn(1, 3, 512, 512)
    with tempfile.TemporaryDirectory() as folder:
        swinkit.convert(ours.eval(), Path(folder, "model"), to="transformers")
        theirs = transformers.UperNetForSemanticSegmentation.from_pretrained(Path(folder, "model")).eval()
        relaid = deepcopy(theirs).to(memory_format=torch.channels_last)
        expected = theirs(x).logits
        assert (ours(x) - expected).abs().max() < 1e-3 * expected.abs().max()
        peers = {
            "transformers": partial(theirs, x),
            "transformers, channels last": partial(relaid, x.contiguous(memory_format=torch.channels_last)),
        }
        print(machine())
        print_rows(race("UperNet, Swin-T, 512", {"fp32": partial(ours, x)}, peers, rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    torch.manual_seed(0)
    speed(parser.parse_args().rounds)
