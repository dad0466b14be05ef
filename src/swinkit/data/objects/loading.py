"""Loading an image in the orientation in which its objects were annotated."""

from torch import Tensor

from swinkit.data.images import UnreadableImage, read_orientation
from swinkit.data.objects.annotations import Annotations, Objects
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Size
from swinkit.data.readers.orientation import steps_for
from swinkit.data.samples import Samples


def load_example(annotations: Annotations, samples: Samples, index: int, loader: ImageLoader) -> tuple[Tensor, Objects]:
    """An image as `loader.load` gives it, and the objects that lie on it. Raises UnreadableImage.

    The image is upright, unless its annotated size shows that the annotator's tool ignored its EXIF rotation.
    """
    path, objects = samples[index], annotations.objects(samples.rows[index])
    image = loader.load(path)
    if (upright := (image.shape[1], image.shape[2])) != objects.size:
        steps = steps_for(ignored_rotation(path, upright, objects.size))  # undone in reverse order
        image = image.flip([1] * steps.flip_vertical + [2] * steps.flip_horizontal).transpose(1, 2)
    return image, objects


def ignored_rotation(path: str, upright: Size, annotated: Size) -> int:
    """The EXIF orientation that explains why two sizes differ. Raises UnreadableImage if none does."""
    if upright != annotated[::-1] or not steps_for(orientation := read_orientation(path)).transpose:
        reason = f"it is {upright[1]} x {upright[0]} pixels, but was annotated at {annotated[1]} x {annotated[0]}"
        raise UnreadableImage(path, reason)
    return orientation
