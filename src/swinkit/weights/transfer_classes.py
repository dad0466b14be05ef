"""Carries what a model has learnt about its classes over to a model with another list of classes."""

from collections.abc import Sequence
from dataclasses import replace

from swinkit.data.samples import class_key
from swinkit.models import Config
from swinkit.models.network import meta_model
from swinkit.weights import imagenet
from swinkit.weights.checkpoint import Checkpoint, State

Matches = Sequence[int | None]  # for each new class, its index among the old ones, or None if it is new


def match_names(classes: Sequence[str], *old_names: Sequence[str] | None) -> list[int | None]:
    """Match classes by name. The old classes may have several lists of names, such as labels and label ids."""
    index_of = {class_key(name): index for names in old_names for index, name in enumerate(names or ())}
    return [index_of.get(class_key(name)) for name in classes]


def match_22k_to_1k(checkpoint: Checkpoint) -> Matches | None:
    """Match ImageNet-1K to a 22K head: by its synsets, or else by Google's order. None if the order is not known."""
    config = checkpoint.config.backbone
    if config.num_classes not in (21_841, 21_843):
        return None
    by_synset = match_names(imagenet.synsets(), checkpoint.label_ids or checkpoint.labels)
    if by_synset[0] is not None:
        return by_synset
    return imagenet.rows_in_22k() if config.num_classes in config.google_22k_sizes else None


def rows_per_class(config: Config) -> dict[str, int]:
    """The keys of the tensors that grow with the classes, and by how many rows for each: 1 for a score, 4 for a box."""
    one, two = (meta_model(replace(config, num_classes=count)).state_dict() for count in (1, 2))
    return {key: len(two[key]) - len(tensor) for key, tensor in one.items() if tensor.shape != two[key].shape}


def transfer_rows(old: State, fresh: State, config: Config, matches: Matches) -> State:
    """The class tensors of `fresh`, whose model has `config`, with the old rows of the classes that match.

    Rows that follow the classes', such as a detector's background, are kept too.
    """
    classes = [index for index, match in enumerate(matches) if match is not None]
    sources = [match for match in matches if match is not None]
    tensors = {}
    for key, rows in rows_per_class(config).items():
        if key in old:
            tensor = tensors[key] = fresh[key].clone()
            # Each class, and the background, is one entry of the first axis.
            new_rows, old_rows = (each.unflatten(0, (-1, rows)) for each in (tensor, old[key].to(tensor)))
            new_rows[classes] = old_rows[sources]
            if len(new_rows) > len(matches):
                new_rows[len(matches) :] = old_rows[len(matches) - len(new_rows) :]
    return tensors
