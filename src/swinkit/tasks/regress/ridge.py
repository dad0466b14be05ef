"""A new head's first weights: a ridge regression on the pretrained features.

A head that starts at zero spends most of a short run finding this solution, and gives the backbone little signal until
it has.
"""

from contextlib import suppress

import numpy as np
import torch

from swinkit._numbers import evenly_spaced
from swinkit._progress import with_progress
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.models import Backbone

_MAX_IMAGES = 2_000
_PENALTIES = np.logspace(-4, 2, 25)  # over the largest eigenvalue of the features' scatter


def fit_head(model: Backbone, samples: Samples, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """The weights, (columns, width), and the biases. The model is left as it was."""
    loader, features, targets = ImageLoader(model.preprocessing), [], []
    indices, was_training = evenly_spaced(len(samples), _MAX_IMAGES), model.training
    model.to(device).eval()
    for index in with_progress(indices, len(indices), "Fitting the head"):
        with suppress(UnreadableImage), torch.no_grad():  # the loop reports the file when it reaches it
            vector = model.embed(loader.prepare(samples[index])[None].to(device))[0].cpu()
            if vector.isfinite().all():
                features.append(vector.double().numpy())
                targets.append(samples.numbers[index])
    model.cpu().train(was_training)
    if len(features) < 2:
        return np.zeros((samples.numbers.shape[1], model.config.embedding_width)), samples.numbers.mean(0)
    return ridge(np.array(features), np.array(targets))


def ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column gets the penalty with the least leave-one-out error, which one decomposition gives for all."""
    left, singular, right = np.linalg.svd(features - features.mean(0), full_matrices=False)
    centred = targets - targets.mean(0)
    projected, penalties = left.T @ centred, _PENALTIES * (singular[0] ** 2 or 1)

    def errors(penalty: float) -> np.ndarray:
        shrinkage = singular**2 / (singular**2 + penalty)
        leverage = left**2 @ shrinkage + 1 / len(features)
        return (((centred - left * shrinkage @ projected) / (1 - leverage)[:, None]) ** 2).mean(0)

    best = penalties[np.argmin(list(map(errors, penalties)), 0)]
    weights = (projected.T * singular / (singular**2 + best[:, None])) @ right
    return weights, targets.mean(0) - weights @ features.mean(0)
