"""Loading an image in the orientation in which its objects were annotated."""

from collections.abc import Iterable

from torch import Tensor

from swinkit.data.images import UnreadableImage, read_orientation
from swinkit.data.objects.annotations import Annotations, Objects
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Size
from swinkit.data.readers.orientation import Steps, steps_for
from swinkit.data.samples import Samples


def load_example(annotations: Annotations, samples: Samples, index: int, loader: ImageLoader) -> tuple[Tensor, Objects]:
    """An image as `loader.load` gives it, and the objects that lie on it. Raises UnreadableImage.

    The image is upright, unless the annotated sizes show that the annotator's tool ignored its EXIF rotation.
    """
    path, objects = samples[index], annotations.objects(samples.rows[index])
    image = loader.load(path)
    orientation = annotations.ignored_rotations.get(samples.rows[index], 1)
    if (upright := (image.shape[1], image.shape[2])) != objects.size:
        orientation = ignored_rotation(path, upright, objects.size)
    if orientation != 1:
        steps = steps_for(orientation)  # undone in reverse order
        image = image.flip([1] * steps.flip_vertical + [2] * steps.flip_horizontal)
        image = image.transpose(1, 2) if steps.transpose else image
    return image, objects


def ignored_rotation(path: str, upright: Size, annotated: Size) -> int:
    """The EXIF orientation that explains why two sizes differ. Raises UnreadableImage if none does."""
    if upright != annotated[::-1] or not steps_for(orientation := read_orientation(path)).transpose:
        reason = f"it is {upright[1]} x {upright[0]} pixels, but was annotated at {annotated[1]} x {annotated[0]}"
        raise UnreadableImage(path, reason)
    return orientation


def also_ignored(others: Iterable[tuple[int, str, Size]]) -> dict[int, int]:
    """For a tool that ignored EXIF rotation: the orientation, by row, of each photo whose size cannot reveal that.

    Those are square, upside down or mirrored. Each of `others` is a row, a path and the annotated size.
    """
    found = {}
    for row, path, (height, width) in others:
        steps = steps_for(orientation := read_orientation(path))
        if steps.transpose and height != width:
            return {}  # this one was annotated upright, so the tool's habit is unknown
        if steps != Steps():
            found[row] = orientation
    return found
