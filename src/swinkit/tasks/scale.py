"""The scale at which a segmenter or a detector sees each image, and the tiles that it is cut into.

A large image is either a photo, which shows what the training images did in more pixels, or a scene, which shows more
ground at their resolution. A photo is shrunk, and a scene keeps the scale of training.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit.data.readers.base import MAX_PIXELS, Size
from swinkit.data.scenes import OpenImage
from swinkit.models import Network, Preprocessing
from swinkit.models.preprocessing import MAX_SIDE
from swinkit.models.scale import TrainingScale

MIN_TILE, MAX_SCALE = 32, 4
OVERLAP = 0.25  # the least share of a tile that its neighbour covers too
WHOLE_CROPS = 4  # a Swin sees an image whole up to this many times the area of its training crop

_LARGER = 1.4  # an image with a side this many times the training images' longest is a photo or a scene
_SAME_RESOLUTION = 1.15  # ground resolutions that differ by less than this factor are not worth resampling for
_MAX_ENLARGEMENT = 8  # of a map that is coarser than the training images
_LARGEST_PHOTO = 210_000_000  # pixels

UsualFactor = Callable[[Size], float]  # by which training would scale an image of this size


class InferenceError(SwinkitError):
    """Why one image gets no result. The message does not name the image."""

    @property
    def reason(self) -> str:
        return str(self)


class ScaleChoice(NamedTuple):
    factor: float
    reason: str = ""  # for the user; empty if the image is treated as the training images were, or as an option says
    is_unsure: bool = False  # it may be a photo after all


class ScaleChooser:
    """`resize` is the short side that every image gets, and 0 keeps the resolution. `tile` is the side of the tiles
    that every larger image is cut into, and 0 never cuts. With `can_try_both`, an image that may be a photo or a scene
    is marked as unsure; otherwise the likelier is chosen.
    """

    def __init__(
        self,
        model: Network,
        preprocessing: Preprocessing,
        usual: UsualFactor,
        *,
        resize: int | None = None,
        tile: int | None = None,
        can_try_both: bool = False,
    ) -> None:
        for name, side in (("resize", resize), ("tile", tile)):
            if side is not None and not (type(side) is int and (side == 0 or MIN_TILE <= side <= MAX_SIDE)):
                raise UsageError(f"{name} takes 0, or a side from {MIN_TILE} to {MAX_SIDE:,} pixels, not {side!r}.")
        self.fixed_size: Size | None = getattr(model, "fixed_size", None)
        if self.fixed_size and tile is not None and not 0 < tile <= min(self.fixed_size):
            raise UsageError(f"This file was exported for tiles of at most {min(self.fixed_size)} pixels, not {tile}.")
        self.model, self.preprocessing, self.usual = model, preprocessing, usual
        self.resize, self.tile, self.can_try_both = resize, tile, can_try_both
        self._told: set[str] = set()

    def choose(self, size: Size, image: OpenImage | None = None) -> ScaleChoice:
        """Without the `image` and its tags, the scale is that of training or of `resize`. Raises InferenceError."""
        if self.resize is not None:
            scale = ScaleChoice(self.resize / min(size) if self.resize else 1.0)
        else:
            scale = (image and self._from_evidence(image)) or ScaleChoice(self.usual(size))
        if scale.factor > MAX_SCALE and math.prod(size) * scale.factor**2 > MAX_PIXELS:
            raise InferenceError(f"once resized it would have over {MAX_PIXELS:,} pixels; try --resize 0")
        return scale

    def tile_for(self, size: Size) -> Size | None:
        """The tiles for an image that has been scaled to this size, or None to run it in one piece."""
        tile = self.fixed_size or self.preprocessing.size
        if self.tile is not None:
            tile = self.tile, self.tile
        elif not (self.fixed_size or self.model.config.backbone.prefers_training_size):
            return tile if math.prod(size) > WHOLE_CROPS * math.prod(tile) else None
        return tile if tile[0] and (size[0] > tile[0] or size[1] > tile[1]) else None

    def tell(self, name: str, size: Size, scale: ScaleChoice, tile: Size | None) -> None:
        """Log a choice, once for each kind of reason. Reasons that differ only in their numbers are one kind."""
        kind = "".join(filter(str.isalpha, scale.reason))
        if not kind or kind in self._told:
            return
        self._told.add(kind)
        steps = ["kept at its resolution" if scale.factor == 1 else f"scaled by {scale.factor:.3g}"]
        steps += [f"cut into tiles of {tile[1]} x {tile[0]}"] if tile else []
        again = " It is also run shrunk whole, and the results are merged." * scale.is_unsure
        log.info(
            f"{name} ({size[1]:,} x {size[0]:,}) {scale.reason}, so it is {' and '.join(steps)}.{again} "
            "Other such images are not named. To choose, give --resize or --tile."
        )

    def _from_evidence(self, image: OpenImage) -> ScaleChoice | None:
        size, trained = image.size, self.preprocessing.scale
        if trained and trained.ground_resolution and image.ground_resolution:
            return self._from_ground(size, image.ground_resolution, trained, *trained.ground_resolution)
        record = trained or self._assumed()
        if image.is_block:
            return None if math.isclose(self.usual(size), record.factor, rel_tol=0.02) else ScaleChoice(record.factor)
        if self.tile and (trained or not self.preprocessing.resize):  # whoever asks for tiles has a scene
            is_larger = self._excess(size, record) > 1 or (trained is None and self.can_try_both)
            return ScaleChoice(record.factor) if is_larger else None
        if self._excess(size, record) <= _LARGER:
            return None
        scene = ScaleChoice(record.factor, "is taken for a scene, being larger than the training images")
        photo = ScaleChoice(
            self.usual(size) if self.preprocessing.resize or self.can_try_both else record.typical_size[0] / min(size),
            "is taken for a photo, being a JPEG that is larger than the photos of training",
        )
        if image.georeferenced:
            return scene._replace(reason="has map coordinates")
        if math.prod(size) > _LARGEST_PHOTO:
            return scene
        if image.from_camera and record.kind in ("blocks", "maps"):
            return scene._replace(reason="is from a camera, but the model was trained on maps or aerial images")
        if image.from_camera and not (record.kind == "chips" and self.can_try_both):
            return photo._replace(reason="is a photo from a camera, and larger than the training images")
        if self.can_try_both:
            return None if self.tile == 0 else ScaleChoice(record.factor, "may be a scene or a large photo", True)
        if trained is None:
            return None
        if record.kind == "photos":
            return photo if image.lossy else None
        return None if record.kind == "frames" and image.lossy else scene

    def _from_ground(
        self, size: Size, metres: float, trained: TrainingScale, least: float, most: float
    ) -> ScaleChoice | None:
        seen = metres / self.usual(size) * self._zoom(trained)
        if least / _SAME_RESOLUTION <= seen <= most * _SAME_RESOLUTION:
            return None
        goal = min(max(metres / trained.factor, least), most)
        ratio, stored = metres / goal / trained.factor, goal * trained.factor
        resolutions = f"pixels of {metres:.3g} m, and the model was trained on {stored:.3g} m"
        if ratio > _MAX_ENLARGEMENT:
            raise InferenceError(f"it has {resolutions}; to run it all the same, give --resize 0")
        is_same = 1 / _SAME_RESOLUTION <= ratio <= _SAME_RESOLUTION
        return ScaleChoice(trained.factor * (1 if is_same else ratio), f"has {resolutions}")

    def _excess(self, size: Size, record: TrainingScale) -> float:
        """How many times larger an image is than the largest in training, or than what a larger `size` asks for."""
        (short, long), (most_short, most_long) = sorted(size), record.largest_size
        return max(short / most_short, long / most_long) / max(self._zoom(record), 1)

    def _zoom(self, record: TrainingScale) -> float:
        """How much the user's `size` enlarges images, compared with training."""
        return self.usual(record.typical_size) / record.factor if self.preprocessing.scale else 1.0

    def _assumed(self) -> TrainingScale:
        """For a model with no record: training shrinks only images that are over about three times its input."""
        short, long = sorted(self.preprocessing.size)
        short, long = (max(side, self.preprocessing.resize or 0) for side in (short, long))
        largest = round(3 / _LARGER * short), round(3 / _LARGER * long * (1 if self.can_try_both else 2))
        return TrainingScale(
            kind="photos", typical_size=(short * 3 // 2, long * 3 // 2), largest_size=largest, factor=1
        )


def scores_whole_scenes(model: Network) -> bool:
    """One that was trained on blocks is scored on blocks, since it may have seen some of a scene and not the rest."""
    return model.preprocessing.scale is None or model.preprocessing.scale.kind != "blocks"


def scaled_size(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def tile_spans(length: int, tile: int) -> list[slice]:
    """The fewest evenly spread tiles that cover one axis with their overlap."""
    tile = min(tile, length)
    gaps = math.ceil((length - tile) / max(int(tile * (1 - OVERLAP)), 1))
    return [slice(start, start + tile) for start in ((length - tile) * i // max(gaps, 1) for i in range(gaps + 1))]
