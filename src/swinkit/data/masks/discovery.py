"""Finding masks by content: pictures that pair with others by name, and hold only a few distinct values."""

import os
from typing import NamedTuple

from swinkit._numbers import evenly_spaced
from swinkit.data.images import UnreadableImage, read_size
from swinkit.data.masks.looks import NOT_FLAT, Look, look_at
from swinkit.data.masks.pairing import pair_up
from swinkit.data.masks.series import ANY, Kind, Series, find_series
from swinkit.data.names import words_of
from swinkit.data.objects.search import split_of
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.survey import Survey

MAX_SERIES = 48  # that are inspected, by opening one to eight files of each
_PREDICTIONS = ("pred", "preds", "predict", "predicted", "prediction", "predictions")
_LOSSY = ("jpg", "jpeg")


class Link(NamedTuple):
    """A series of masks with the series of images that it labels."""

    images: Series
    masks: Series
    pairs: dict[str, str]  # the mask of each image
    is_field_of_view: bool
    is_doubtful: bool  # other images fit these masks as well

    @property
    def name(self) -> str:
        """What tells these masks from others of the same images, in whichever split: their folder or their marker."""
        own = [part for part in self.masks.kind.place if part not in (ANY, *self.images.kind.place)]
        return "/".join(own) or self.masks.kind.marker or f".{self.masks.kind.suffix}"


class Discovery(NamedTuple):
    links: list[Link]
    series: list[Series]  # all of them, unless there is no link


def discover(survey: Survey) -> Discovery:
    return survey.once(_discover)


def _discover(survey: Survey) -> Discovery:
    sampled = find_series(survey, sampled=True)
    looks = _looks(sampled) if len(sampled) > 1 else {}
    if not any(look.is_flat and not look.is_blank for look in looks.values()):
        return Discovery([], [])
    series = find_series(survey, sampled=False)

    def has_shapes(each: Series) -> bool:
        return (look := looks.get(each.kind, NOT_FLAT)).is_flat and not look.is_blank

    links = []
    for masks in (each for each in series if each.words.isdisjoint(_PREDICTIONS)):
        if has_shapes(masks) or (looks.get(masks.kind, NOT_FLAT).is_flat and masks.is_named_as_masks):
            others = [
                each for each in series if not (each.is_named_as_masks and looks.get(each.kind, NOT_FLAT).is_flat)
            ]
            found = _links(masks, [each for each in others if not has_shapes(each)], looks[masks.kind])
            # The images may be flat too, as drawings are. Then only the names tell which series is the masks.
            if not found and masks.is_named_as_masks:
                found = _links(masks, list(filter(has_shapes, others)), looks[masks.kind])
            links += found
    return Discovery(links, series)


def _looks(series: list[Series]) -> dict[Kind, Look]:
    """Among many series, JPEG files are taken for photos unless their names say otherwise."""
    likely = [each for each in series if each.is_named_as_masks or each.kind.suffix not in _LOSSY or len(series) <= 6]
    likely.sort(key=lambda each: (not each.is_named_as_masks, -len(each.paths)))
    return {each.kind: look_at(each.paths, 8 if each.is_named_as_masks else 3) for each in likely[:MAX_SERIES]}


def _links(masks: Series, candidates: list[Series], look: Look) -> list[Link]:
    """Images in the nearest folders are paired first, since every split or case may reuse the same file names."""
    split = _split(masks)
    candidates = [each for each in candidates if "all" in (split, _split(each)) or split == _split(each)]
    candidates.sort(key=lambda each: _nearness(each, masks), reverse=True)
    links: list[Link] = []
    owners: dict[str, int] = {}  # the link that has each mask
    for images in candidates[:MAX_SERIES]:
        if len(owners) == len(masks.paths) and _nearness(images, masks) < _nearness(links[-1].images, masks):
            break
        is_beside = images.kind.place[:-1] == masks.kind.place[:-1] or images.kind.place == masks.kind.place[:-1]
        pairs = pair_up(images.names, masks.names, need_shared_name=not (masks.is_named_as_masks and is_beside))
        if 2 * len(pairs) < min(len(images.paths), len(masks.paths)):
            continue
        rival = next((owners[mask] for mask in pairs.values() if mask in owners), None)
        is_as_near = rival is None or _nearness(links[rival].images, masks) == _nearness(images, masks)
        if is_as_near and _have_one_size(pairs):
            if rival is not None:
                links[rival] = links[rival]._replace(is_doubtful=True)
            owners |= dict.fromkeys(pairs.values(), len(links))
            links.append(Link(images, masks, pairs, look.is_field_of_view, rival is not None))
    return links


def _split(series: Series) -> str:
    return split_of("/".join(series.kind.place))


def _nearness(images: Series, masks: Series) -> tuple[int, ...]:
    ours, theirs = images.kind.place, masks.kind.place
    words = [{SPLIT_NAMES.get(word, word) for part in place for word in words_of(part)} for place in (ours, theirs)]
    is_named_as_images = not {"image", "images", "img", "imgs"}.isdisjoint(images.words)
    has_same_marker = bool(masks.kind.marker) and images.kind.marker == masks.kind.marker
    shared_start = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071 (these are tuples of folders)
    return len(set(ours) & set(theirs)), shared_start, len(words[0] & words[1]), has_same_marker, is_named_as_images


def _have_one_size(pairs: dict[str, str]) -> bool:
    images = list(pairs)
    for index in evenly_spaced(len(images), 2):
        try:
            if sorted(read_size(images[index])) == sorted(read_size(pairs[images[index]])):
                return True
        except UnreadableImage:
            continue
    return False
