"""One linear probe: the backbone is frozen, and only a linear layer is trained, on its embeddings."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from plan import EXPERIMENTS, Run

import swinkit

HELD_OUT_PER_CLASS = 24
STEPS = 300


def probe(run: Run, weights: str, data: Path, cache: Path, device: str) -> dict[str, Any]:
    """The seed draws the held-out and the training images, which are then the same for every backbone."""
    file = cache / f"{data.name}_{run.model}.npz"
    if not file.exists():  # with no augmentation, all of a backbone's runs share one pass over the images
        swinkit.embed(weights, data, out=file, overwrite=True, device=device)
    with np.load(file) as archive:
        order = archive["paths"].argsort()
        paths, vectors = [Path(path) for path in archive["paths"][order]], torch.from_numpy(archive["vectors"][order])
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    is_test = np.array([path.parent.parent.name == "test" for path in paths])
    random, per_class = np.random.default_rng(run.seed), EXPERIMENTS[run.experiment].per_class
    shuffled = [random.permutation(np.flatnonzero(~is_test & (labels == label))) for label in range(len(classes))]
    held_out = np.concatenate([rows[:HELD_OUT_PER_CLASS] for rows in shuffled])
    train = np.concatenate([rows[HELD_OUT_PER_CLASS:][:per_class] for rows in shuffled])

    # Backbones' embeddings differ in scale, which would otherwise decide what a learning rate means.
    vectors = vectors - vectors[train].mean(0)
    vectors, targets = vectors / vectors[train].std(), torch.from_numpy(labels)
    head = torch.nn.Linear(vectors.shape[1], len(classes))
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.AdamW(head.parameters(), run.rate, weight_decay=0.05)
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(head(vectors[train]), targets[train]).backward()
        optimizer.step()
    is_right = (head(vectors).argmax(1) == targets).numpy()
    return {"held_out": is_right[held_out].mean(), "score": is_right[is_test].mean(), "steps": STEPS}
