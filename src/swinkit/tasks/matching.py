"""A model's classes, and matching a data set's to them by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from swinkit._errors import SwinkitError, UsageError, quote_some, suggest
from swinkit._log import log
from swinkit.data.samples import class_key
from swinkit.models import Backbone
from swinkit.weights.checkpoint import names_of_head


def class_names(model: Any) -> tuple[str, ...]:
    """The model's labels, or its class indices as text if it has none."""
    if not isinstance(model, Backbone):
        return model.labels or tuple(map(str, range(model.config.num_classes)))
    widths = [layer.out_features for layer in model.head.modules() if hasattr(layer, "out_features")]
    count = cast(int, widths[-1]) if widths else 0  # not the config's, since the head may have been replaced
    if not count:
        raise UsageError("This model has no head, so it cannot classify. Use it with embed, or train it.")
    if count == 1 and not model.multi_label:
        raise UsageError("A softmax of one output is always 100%. For a sigmoid, set model.multi_label = True.")
    return names_of_head(model.labels, model.config.num_classes, count) or tuple(map(str, range(count)))


def unique_names(labels: Sequence[str]) -> tuple[str, ...]:
    """A label that comes twice, as ImageNet's "crane" does, gets its index."""
    uses = Counter(labels)
    return tuple(label if uses[label] == 1 else f"{label} ({index})" for index, label in enumerate(labels))


def match_classes(classes: Sequence[str], model: Any) -> np.ndarray:
    """The model's index for each class.

    A class matches a label or a label id (an ImageNet synset). Failing that, it matches a label with underscores for
    spaces, or one of the synonyms in a label such as "tench, Tinca tinca".
    """
    labels = class_names(model)
    unnamed = len(model.labels or ()) != len(labels)
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    for index, label in enumerate(labels):
        exact.setdefault(class_key(label), set()).add(index)
        for synonym in {label, *label.split(",")}:
            loose.setdefault(_loose_key(synonym), set()).add(index)
    for index, label_id in enumerate(() if unnamed else model.label_ids or ()):
        exact.setdefault(class_key(label_id), set()).add(index)

    found = [sorted(exact.get(class_key(name)) or loose.get(_loose_key(name), set())) for name in classes]
    numbered = all(name.isdecimal() and int(name) < len(labels) for name in classes)
    if numbered and (unnamed or not (all(found) or any(label.isdecimal() for label in labels))):
        log.warning("The classes are numbers, so they are taken for the model's class indices, counted from 0.")
        return np.array([int(name) for name in classes])
    if unnamed:
        raise SwinkitError(
            f"The model has no names for its {len(labels):,} classes, so {quote_some(classes)} cannot be matched. "
            "Set model.labels in the order that it was trained with, and keep that with swinkit.save."
        )
    if unknown := [name for name, indices in zip(classes, found, strict=True) if not indices]:
        raise SwinkitError(
            f"The model has no class called {quote_some(unknown)}.{suggest(unknown[0], labels)} "
            f"Its classes are {quote_some(labels)}."
        )
    for name, indices in zip(classes, found, strict=True):
        if len(indices) > 1:
            options = [model.label_ids[index] if model.label_ids else labels[index] for index in indices]
            raise SwinkitError(
                f"{name!r} names {len(indices)} of the model's classes. Use one of {quote_some(options)}."
            )
    return np.array([indices[0] for indices in found])


def named_weights(choice: Mapping[str, float], classes: Sequence[str]) -> np.ndarray:
    """Each class's weight, where `choice` names some. The others have 1."""
    weights, index_of = np.ones(len(classes)), {class_key(name): index for index, name in enumerate(classes)}
    for name, weight in choice.items():
        if class_key(name) not in index_of:
            raise UsageError(f"class_weights names {name!r}, which is not a class.{suggest(name, classes)}")
        weights[index_of[class_key(name)]] = weight
    return weights


def _loose_key(name: str) -> str:
    return class_key(name.replace("_", " "))
