"""The scale at which a segmenter or a detector sees each image, and the tiles that it is cut into.

A large image is either a photo, which shows what the training images did in more pixels, or a scene, which shows more
ground at their resolution. A photo is shrunk, and a scene keeps the scale of training.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit.data.images import UnreadableImage
from swinkit.data.readers.base import MAX_PIXELS, Size
from swinkit.data.scenes import OpenImage
from swinkit.models import DenseConfig, Network, Preprocessing
from swinkit.models.preprocessing import MAX_SIDE
from swinkit.models.scale import TrainingScale

MIN_TILE, MAX_SCALE = 32, 4
OVERLAP = 0.25  # the least share of a tile that its neighbour covers too
WHOLE_CROPS = 4  # a Swin sees an image whole up to this many times the area of its training crop

_LARGER = 1.4  # an image with a side this many times the training images' longest is a photo or a scene
_SAME_RESOLUTION = 1.15  # ground resolutions that differ by less than this factor are not worth resampling for
_MAX_ENLARGEMENT = 8  # of a map that is coarser than the training images
_LARGEST_PHOTO = 210_000_000  # pixels
# For a model with no record of its training images:
_UNSHRUNK = 3  # times its input's side. Segmenter training shrinks any larger photo to half of this
_LARGEST_CHIP = 8  # times the side that it scales images to. A larger map is a scene
_CAMERA_SHAPES = (4 / 3, 3 / 2, 16 / 9)

_MAP = "has map coordinates"
_SCENE = "is taken for a scene, being larger than the training images"
_AERIAL = "is from a camera, but the model was trained on maps or aerial images"
_PHOTO = "is a photo from a camera, and larger than the training images"
_JPEG = "is a large JPEG, and is taken for a photo"
_UNTAGGED = "is larger than the training images, and has no tag that tells a scene from a photo"
_UNSURE = "may be a scene or a large photo"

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
        self.preprocessing, self.usual = preprocessing, usual
        config = cast(DenseConfig, model.config)
        needs_one_size = config.backbone.prefers_training_size or getattr(config, "scales_with_input", False)
        self._always_tiled = bool(self.fixed_size or needs_one_size)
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

    def choose_for_validation(self, name: str, image: OpenImage) -> ScaleChoice:
        """As `eval` would, unless the run began before models recorded their scale. Raises UnreadableImage."""
        try:
            return self.choose(image.size, image if self.preprocessing.scale else None)
        except InferenceError as error:
            raise UnreadableImage(name, error.reason) from None

    def tile_for(self, size: Size) -> Size | None:
        """The tiles for an image that has been scaled to this size, or None to run it in one piece."""
        tile = self.fixed_size or self.preprocessing.size
        if self.tile is not None:
            tile = self.tile, self.tile
        elif not self._always_tiled:
            tested = (self.preprocessing.resize or 0) * (self.preprocessing.max_side or 0)  # it is known to run whole
            return tile if math.prod(size) > max(WHOLE_CROPS * math.prod(tile), tested) else None
        return tile if tile[0] and (size[0] > tile[0] or size[1] > tile[1]) else None

    def tell(self, name: str, size: Size, scale: ScaleChoice, tile: Size | None) -> None:
        """Log a choice, once for each kind of reason. Reasons that differ only in their numbers are one kind."""
        is_tiled_unasked = tile and self.tile is None and self.resize is None
        reason = scale.reason or ("is larger than the model's input" if is_tiled_unasked else "")
        kind = "".join(filter(str.isalpha, reason))
        if not kind or kind in self._told:
            return
        self._told.add(kind)
        steps = ["kept at its resolution" if scale.factor == 1 else f"scaled by {scale.factor:.3g}"]
        steps += [f"cut into tiles of {tile[1]} x {tile[0]}"] if tile else []
        again = " It is also run shrunk whole, and the results are merged." * scale.is_unsure
        log.info(
            f"{name} ({size[1]:,} x {size[0]:,}) {reason}, so it is {' and '.join(steps)}.{again} "
            "Other such images are not named. To choose, give --resize or --tile."
        )

    def _from_evidence(self, image: OpenImage) -> ScaleChoice | None:
        """None if the image is to be scaled as training would."""
        size, trained = image.size, self.preprocessing.scale
        if trained is None:
            return self._without_record(image)
        if trained.ground_resolution and image.ground_resolution:
            return self._from_ground(size, image.ground_resolution, trained, *trained.ground_resolution)
        (short, long), (most_short, most_long) = sorted(size), trained.largest_size
        excess = max(short / most_short, long / most_long) / max(self._zoom(trained), 1)
        if image.is_block or (self.tile and excess > 1):  # whoever asks for tiles has a scene
            return None if math.isclose(self.usual(size), trained.factor, rel_tol=0.02) else ScaleChoice(trained.factor)
        if excess <= _LARGER:
            return None
        if image.georeferenced:
            return ScaleChoice(trained.factor, _MAP)
        if math.prod(size) > _LARGEST_PHOTO:
            return ScaleChoice(trained.factor, _SCENE)
        if image.from_camera and trained.kind in ("blocks", "maps"):
            return ScaleChoice(trained.factor, _AERIAL)
        if image.from_camera:
            return self._as_photo(size, trained.typical_size[0], _PHOTO)
        if self.can_try_both:
            return self._both(trained.factor)
        if trained.kind == "photos" and image.lossy:
            return self._as_photo(size, trained.typical_size[0], _JPEG)
        if trained.kind == "photos" or (trained.kind == "frames" and image.lossy):
            return ScaleChoice(self.usual(size), _UNTAGGED)
        return ScaleChoice(trained.factor, _SCENE)

    def _without_record(self, image: OpenImage) -> ScaleChoice | None:
        """For a model with no record of its training images: its input size stands in, and scenes are not scaled."""
        (short, long), (input_short, input_long) = sorted(image.size), sorted(self.preprocessing.size)
        is_huge = short * long > _LARGEST_PHOTO
        if self.can_try_both and self.tile:
            return ScaleChoice(1.0)
        if resize := self.preprocessing.resize:  # it scaled every image
            is_scene = is_huge or (image.georeferenced and short > _LARGEST_CHIP * resize)
            return ScaleChoice(1.0, _SCENE if is_huge else _MAP) if is_scene else None
        if not self.can_try_both:
            is_photo = image.from_camera and not (image.georeferenced or self.tile) and short > _UNSHRUNK * input_short
            return self._as_photo(image.size, _UNSHRUNK * input_short / 2, _PHOTO) if is_photo else None
        if max(short / input_short, long / input_long) <= _UNSHRUNK:
            return None
        if is_huge:
            return ScaleChoice(1.0, _SCENE)
        is_camera_frame = image.lossy and any(math.isclose(long / short, each, rel_tol=0.01) for each in _CAMERA_SHAPES)
        if (image.from_camera or is_camera_frame) and not image.georeferenced:
            return self._as_photo(image.size, input_short, _PHOTO if image.from_camera else _JPEG)
        return self._both(1.0)

    def _as_photo(self, size: Size, short_side: float, reason: str) -> ScaleChoice:
        """`short_side` is for a model whose training kept each image's resolution."""
        was_scaled = self.preprocessing.resize or self.can_try_both
        return ScaleChoice(self.usual(size) if was_scaled else short_side / min(size), reason)

    def _both(self, factor: float) -> ScaleChoice | None:
        return None if self.tile == 0 else ScaleChoice(factor, _UNSURE, is_unsure=True)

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

    def _zoom(self, trained: TrainingScale) -> float:
        """How much the user's `size` enlarges images, compared with training."""
        return self.usual(trained.typical_size) / trained.factor


def scores_whole_scenes(model: Network) -> bool:
    """False for a model that was trained on blocks, since it may have seen part of a scene and not the rest."""
    return model.preprocessing.scale is None or model.preprocessing.scale.kind != "blocks"


def scaled_size(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def tile_spans(length: int, tile: int) -> list[slice]:
    """The fewest evenly spread tiles that cover one axis with their overlap."""
    tile = min(tile, length)
    gaps = math.ceil((length - tile) / max(int(tile * (1 - OVERLAP)), 1))
    return [slice(start, start + tile) for start in ((length - tile) * i // max(gaps, 1) for i in range(gaps + 1))]
