"""Joins the detections of overlapping tiles, so that each object comes out once and whole.

Two tiles can be compared only on the ground that both see. So two boxes are one object if they agree there, however
far either goes on outside it. Comparing whole boxes, as NMS does, would keep the parts of an object apart; and
comparing with the smaller box's area would merge neighbours that merely overlap.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from swinkit.data.objects import rle
from swinkit.tasks.detect.inference import Detections

# A box counts as cut off if it ends this near its tile's edge: pixels, plus a share of its side.
_EDGE_PIXELS, _EDGE_SHARE = 2, 0.04
_SAME_IOU = 0.5
_CONTINUED_IOU = 0.15  # for boxes cut off at facing edges: the two halves of a slanted object barely overlap
_INSIDE = 0.7  # the share of a box that lies in another, for it to be a part of that
_MANY_PARTS = 1 / 3  # if this share of the tiles' detections are parts of whole-image ones, all are dropped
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
    """Drop the pieces that this tile cuts off and a neighbour sees more of. `own` is the area only this tile sees."""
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

    In a scene, the shrunk pass (`coarse`) mistakes a crowd for one object. In a photo, the tiles (`fine`) mistake
    parts for objects. The pass with the higher scores where both found something is trusted.
    """
    inner, outer = _pairs_inside(_boxes_of(fine), _boxes_of(coarse))
    fine_scores, coarse_scores = (np.array([each.score for each in objects]) for objects in (fine, coarse))
    is_twin = _iou(_boxes_of(fine)[inner], _boxes_of(coarse)[outer]) > _INSIDE
    is_uncut = np.array([not each.is_cut for each in fine], bool)[inner]  # the part of an object is no rival to it
    rivals = np.zeros(len(coarse))  # for each coarse box, the best score that the tiles gave inside it
    np.maximum.at(rivals, outer, fine_scores[inner] * (is_uncut | is_twin))
    if rivals.any() and np.average(coarse_scores - rivals, weights=coarse_scores**2 * (rivals > 0)) <= 0:
        return fine + [each for each, rival in zip(coarse, rivals, strict=True) if rival < each.score / 2]
    is_covered = coarse_scores[outer] > fine_scores[inner] / 2
    if (fine_scores[np.unique(inner[is_covered & ~is_twin])] ** 2).sum() > _MANY_PARTS * (fine_scores**2).sum():
        return coarse
    covered = set(inner[is_covered].tolist())
    return coarse + [each for index, each in enumerate(fine) if index not in covered]


def demote_parts(found: Detections) -> Detections:
    """Halve the score of each detection that lies inside, or duplicates, a higher-scoring one of its class.

    Where there are masks, they decide, so that a boat may lie in the box of a ship.
    """
    inner, outer = overlapping_pairs(found.boxes, found.boxes)
    weaker, surer = found.boxes[inner], found.boxes[outer]
    in_box = (_area(_clip(weaker, surer)) > _INSIDE * _area(weaker)) | (_iou(weaker, surer) > _SAME_IOU)
    may_be_part = (outer < inner) & (found.labels[inner] == found.labels[outer]) & (in_box | bool(found.masks))
    is_part = np.zeros(len(found), bool)
    for part, whole in sorted(np.c_[inner, outer][may_be_part].tolist()):
        if not is_part[whole]:
            is_part[part] |= not found.masks or rle.share_inside(found.masks[part], found.masks[whole]) > _INSIDE
    scores = np.where(is_part, found.scores / 2, found.scores)
    return replace(found, scores=scores).select(np.argsort(-scores, kind="stable"))


def _pairs_inside(small: np.ndarray, large: np.ndarray) -> np.ndarray:
    """(2, pairs): the indices of each box of `small` that lies mostly in one of `large`, and of that one."""
    inner, outer = pairs = overlapping_pairs(small, large)
    return pairs[:, _area(_clip(small[inner], large[outer])) > _area(small[inner]) / 2]


def _boxes_of(objects: list[Merged]) -> np.ndarray:
    return np.reshape([each.box for each in objects], (-1, 4))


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
    """The best piece that is not cut off, or else the union of them all."""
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
