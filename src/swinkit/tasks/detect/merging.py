"""Joins the detections of overlapping tiles, so that each object comes out once and whole.

Two tiles can be compared only on the ground that both see. So two boxes are one object if they agree there, however
far either goes on outside it. Comparing whole boxes, as NMS does, would keep the parts of an object apart; and
comparing with the smaller box's area would merge neighbours that merely overlap.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import shapely

from swinkit.data.objects import rle
from swinkit.tasks.detect.inference import Detections

_EDGE_PIXELS, _EDGE_SHARE = (
    2,
    0.04,
)  # a box is cut if it ends this near its tile's edge: pixels plus a share of its side
_SAME_IOU = 0.5
_CONTINUED_IOU = 0.15  # for two boxes that are cut where they face each other. Those of a slanted object barely meet
_INSIDE = 0.7  # the share of a box that lies in another, for it to be a part of that
_OUTWARD = np.array([-1, -1, 1, 1])  # the direction in which each edge of a box grows


class Pieces(NamedTuple):
    """What tiles found, in the pixels of the image that they were cut from. Rectangles are xyxy, (N, 4)."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    views: np.ndarray  # each one's tile. An edge that is the image's own is infinitely far, since it cuts nothing
    masks: np.ndarray  # (N, M, M) probabilities over each box, where M is 0 if the model gives none

    def select(self, which: Any) -> "Pieces":
        return Pieces(*(column[which] for column in self))

    def joined(self, *others: "Pieces") -> "Pieces":
        return Pieces(*map(np.concatenate, zip(self, *others, strict=True)))

    def cut_edges(self) -> np.ndarray:
        """Booleans, (N, 4): the edges at which an object may go on beyond its tile."""
        return (self.views - self.boxes) * _OUTWARD < _margins(self.boxes)


class Merged(NamedTuple):
    """One object."""

    box: np.ndarray
    score: float
    label: int
    parts: Pieces  # whose masks make up its own
    is_cut: bool  # no tile saw all of it


def without_slivers(pieces: Pieces, own: np.ndarray) -> Pieces:
    """One tile's pieces, less those that it cuts and a neighbour sees more of. `own` is where no neighbour reaches."""
    far_edges = pieces.boxes[:, [2, 3, 0, 1]]
    seen_by_neighbour = (far_edges - own) * _OUTWARD > _margins(pieces.boxes)
    return pieces.select(~(pieces.cut_edges() & seen_by_neighbour).any(1))


def merge(pieces: Pieces, min_score: float, open_below: float = np.inf) -> tuple[list[Merged], Pieces]:
    """The objects that reach `min_score`, and the pieces that must wait for the tiles that start at `open_below`."""
    is_cut = np.asarray(pieces.cut_edges().any(1))
    objects, waiting = [], []
    for members in _groups(pieces):
        if pieces.boxes[members, 3].max() > open_below:
            waiting += members
        elif pieces.scores[members].max() >= min_score:
            objects.append(_as_one(pieces.select(members), is_cut[members]))
    return [each for each in objects if each.score >= min_score], pieces.select(sorted(waiting))


def reconcile(fine: list[Merged], coarse: list[Merged]) -> list[Merged]:
    """The objects of an image that was run both in tiles and shrunk whole, since its scale is not known.

    In a scene, the whole pass takes a crowd for one object. In a photo, tiles take an object's parts for objects. So a
    coarse box stands unless the tiles are as sure of an object inside it, and then it replaces what they saw there.
    """
    inside: list[list[int]] = [[] for _ in coarse]
    small, large = (np.reshape([each.box for each in objects], (-1, 4)) for objects in (fine, coarse))
    for inner, outer in overlapping_pairs(small, large).T.tolist():
        part, whole = small[inner], large[outer]
        is_inside = _area(_clip(part, whole)) > _INSIDE * _area(part) or _iou(part, whole) > _SAME_IOU
        if is_inside and fine[inner].label == coarse[outer].label:
            inside[outer].append(inner)
    replaced, added = set(), []
    for whole, indices in zip(coarse, inside, strict=True):
        if not any(_outweighs(fine[index], whole) for index in indices):
            replaced.update(indices)
            added.append(whole)
    return [each for index, each in enumerate(fine) if index not in replaced] + added


def _outweighs(part: Merged, whole: Merged) -> bool:
    """What was joined from several tiles may be only some of an object, so it counts for less."""
    if part.is_cut and _iou(part.box, whole.box) < _INSIDE:
        return part.score >= 2 * whole.score
    return part.score >= whole.score


def without_parts(found: Detections) -> Detections:
    """Without those that lie inside a surer one of their class. Tiles show parts of objects, which pass for objects.

    Where there are masks, they decide, so that a boat may lie in the box of a ship.
    """
    inner, outer = overlapping_pairs(found.boxes, found.boxes)
    least = _INSIDE if found.masks is None else 0
    is_inside = _area(_clip(found.boxes[inner], found.boxes[outer])) > least * _area(found.boxes[inner])
    pairs = np.c_[inner, outer][is_inside & (outer < inner) & (found.labels[inner] == found.labels[outer])]
    kept = np.ones(len(found), bool)
    for part, whole in sorted(pairs.tolist()):
        if kept[whole] and (not found.masks or rle.share_inside(found.masks[part], found.masks[whole]) > _INSIDE):
            kept[part] = False
    return found.select(kept)


def overlapping_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(2, pairs): the indices of each box of `first` and of `second` that touch."""
    return shapely.STRtree(shapely.box(*second.T)).query(shapely.box(*first.T))


def _groups(pieces: Pieces) -> Iterator[list[int]]:
    """The indices of each object's pieces. The likeliest pairs are joined first, and a tile sees an object once."""
    tiles = np.unique(pieces.views, axis=0, return_inverse=True)[1].ravel().tolist()
    groups = [{tile: index} for index, tile in enumerate(tiles)]  # each piece's group, as its pieces by their tiles
    for first, second in _matches(pieces):
        kept, added = sorted((groups[first], groups[second]), key=len, reverse=True)
        if kept.keys().isdisjoint(added):
            kept.update(added)
            for index in added.values():
                groups[index] = kept
    return (list(group.values()) for group in {id(group): group for group in groups}.values())


def _matches(pieces: Pieces) -> list[list[int]]:
    """The pairs of pieces that may be one object, the likeliest first."""
    boxes, scores, labels, views, _ = pieces
    pairs = overlapping_pairs(boxes, boxes)
    a, b = pairs[:, (pairs[0] < pairs[1]) & (labels[pairs[0]] == labels[pairs[1]])]
    agreement = _iou(_clip(boxes[a], views[b]), _clip(boxes[b], views[a]))
    cut = pieces.cut_edges()
    facing = (cut[a] & cut[b][:, [2, 3, 0, 1]]).any(1)
    matched = (agreement > np.where(facing, _CONTINUED_IOU, _SAME_IOU)) & (views[a] != views[b]).any(1)
    order = np.argsort(-(agreement * np.sqrt(scores[a] * scores[b]))[matched], kind="stable")
    return np.c_[a, b][matched][order].tolist()


def _as_one(pieces: Pieces, is_cut: np.ndarray) -> Merged:
    """The best piece that is whole, or else all of them together."""
    union = (pieces.boxes * _OUTWARD).max(0) * _OUTWARD
    # A box may stop short of its tile's edge though the object goes on, as another tile shows.
    is_cut = is_cut | ((union - pieces.views) * _OUTWARD > _margins(pieces.boxes)).any(1)
    if is_cut.all():
        return Merged(union, float(pieces.scores.max()), int(pieces.labels[0]), pieces, True)
    best = pieces.select([np.where(is_cut, -1, pieces.scores).argmax()])
    return Merged(best.boxes[0], float(best.scores[0]), int(best.labels[0]), best, False)


def _margins(boxes: np.ndarray) -> np.ndarray:
    return _EDGE_PIXELS + _EDGE_SHARE * np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def _clip(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.minimum(boxes * _OUTWARD, limits * _OUTWARD) * _OUTWARD


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = _area(_clip(a, b))
    return shared / np.maximum(_area(a) + _area(b) - shared, 1e-9)
