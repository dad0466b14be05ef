"""Pairing masks with images by their names, whatever a tool has put before or after the part that they share."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TypeAlias

from swinkit.data.names import IMAGE_WORDS, MASK_WORDS
from swinkit.data.objects.image_finder import stem_of

Key: TypeAlias = tuple[str, ...]

_TOKEN = re.compile(r"[^\W\d_]+|\d+")
# The levels of `Names.keys` to try, in order: (for the images, for the masks).
_ATTEMPTS = ((0, 0), (0, 1), (1, 1), (0, 2), (1, 2), (2, 2), (0, 3), (3, 0), (3, 3))


def tokens_of(path: str) -> Key:
    """The words and numbers of a file's name, in lower case and without its extension."""
    name = path.rpartition(os.sep)[2]
    return tuple(_TOKEN.findall(unicodedata.normalize("NFC", stem_of(name)).casefold()))


class Names:
    """Files that are named alike. `places` tell apart those of one name, such as the folder of each case."""

    def __init__(self, paths: Sequence[str], places: Sequence[Hashable] | None = None) -> None:
        self.paths, self.places = paths, places or [None] * len(paths)
        self.keys: Callable[[int], list[Key]] = cache(self._keys)
        self.index: Callable[[int], dict[Hashable, int]] = cache(self._index)

    def _keys(self, level: int) -> list[Key]:
        """Level 0 is the whole name. 1 drops words such as "mask", 2 also the common suffix, 3 the common prefix."""
        if level == 0:
            return list(map(tokens_of, self.paths))
        keys = self.keys(level - 1)
        if level == 1:
            return [tuple(token for token in key if token not in _ROLE_WORDS) for key in keys]
        if level == 2:
            ending = _shared_start([key[::-1] for key in keys])
            return [key[: len(key) - ending] for key in keys]
        start = _shared_start(keys)
        return [tuple(token.lstrip("0") or "0" for token in key[start:]) for key in keys]

    def _index(self, level: int) -> dict[Hashable, int]:
        """Each file's position, by (place, key) and by (key,). An entry that two files share is left out."""
        keys = self.keys(level)
        entries = [*zip(self.places, keys, strict=True), *((key,) for key in keys)]
        counts = Counter(entries)
        return {entry: at % len(keys) for at, entry in enumerate(entries) if counts[entry] == 1}


_ROLE_WORDS = IMAGE_WORDS | MASK_WORDS


def _shared_start(keys: Sequence[Key]) -> int:
    """The length of the keys' common prefix. For a single key, that is everything before its first number."""
    first, last = min(keys), max(keys)
    shared = next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    if first == last and len(keys) == 1:
        return next((at for at, token in enumerate(first) if token.isdecimal()), shared)
    return shared


def pair_up(images: Names, masks: Names, *, need_shared_name: bool = True) -> dict[str, str]:
    """The mask of each image that has one. With `need_shared_name` off, "image.png" may pair with "mask.png"."""
    best: dict[str, str] = {}
    for image_level, mask_level in _ATTEMPTS if images.paths and masks.paths else ():
        index, found = images.index(image_level), Counter[int]()
        pairs = {}
        for mask, place, key in zip(masks.paths, masks.places, masks.keys(mask_level), strict=True):
            if (key or not need_shared_name) and (at := index.get((place, key), index.get((key,)))) is not None:
                found[at] += 1
                pairs[at] = mask
        if len(single := {images.paths[at]: mask for at, mask in pairs.items() if found[at] == 1}) > len(best):
            best = single
        if len(best) == min(len(images.paths), len(masks.paths)):
            break
    return best
