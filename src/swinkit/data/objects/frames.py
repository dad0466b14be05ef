"""Loading an image the way up in which its objects were annotated."""

import warnings
from contextlib import suppress

import numpy as np
import tifffile
from PIL import ExifTags, Image
from torch import Tensor

from swinkit.data.images import Pixels, UnreadableImage, Warn, read_image
from swinkit.data.objects.annotations import Annotations, Objects
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples

# What undoes each EXIF orientation that exchanges height and width: transposing, then flipping these axes.
_FLIPS_BACK = {5: (), 6: (1,), 7: (1, 2), 8: (2,)}
_TIFF = (".tif", ".tiff")

Size = tuple[int, int]  # height, width


def load_example(annotations: Annotations, samples: Samples, index: int, loader: ImageLoader) -> tuple[Tensor, Objects]:
    """An image as `loader.load` gives it, and the objects that lie on it. Raises UnreadableImage.

    The image is upright, unless its annotated size shows that the annotator's tool ignored its EXIF rotation.
    """
    path, objects = samples[index], annotations.objects(samples.rows[index])
    image = loader.load(path)
    if (upright := (image.shape[1], image.shape[2])) != objects.size:
        image = image.transpose(1, 2).flip(_FLIPS_BACK[ignored_rotation(path, upright, objects.size)])
    return image, objects


def ignored_rotation(path: str, upright: Size, annotated: Size) -> int:
    """The EXIF orientation that explains why two sizes differ. Raises UnreadableImage if none does."""
    if upright != annotated[::-1] or (orientation := orientation_of(path)) not in _FLIPS_BACK:
        reason = f"it is {upright[1]} x {upright[0]} pixels, but was annotated at {annotated[1]} x {annotated[0]}"
        raise UnreadableImage(path, reason)
    return orientation


def upright_size(path: str) -> Size:
    """From the header where Pillow reads it. Raises UnreadableImage."""
    if not path.lower().endswith(_TIFF):
        with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            # A PNG's own getexif would decode all of it.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _FLIPS_BACK
            return image.size if turned else (image.height, image.width)
    pixels = read_image(path)
    return (pixels.height, pixels.width) if isinstance(pixels, Image.Image) else (pixels.shape[0], pixels.shape[1])


def orientation_of(path: str) -> int:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if path.lower().endswith(_TIFF):
            with tifffile.TiffFile(path) as tiff:
                return tiff.pages.first.tags.valueof("Orientation", 1)
        with Image.open(path) as image:
            return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


# OLD
_orientation = orientation_of
_STEPS_BACK = {5: (1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}


def _size_of(pixels: Pixels) -> tuple[int, int]:
    return (pixels.height, pixels.width) if isinstance(pixels, Image.Image) else (pixels.shape[0], pixels.shape[1])


def load_image(path: str, size: tuple[int, int], *, channels: int | None = None, warn: Warn = lambda _: None) -> Pixels:
    """An image of this height and width: upright, or as it is stored if that is the way in which it has them."""
    pixels = read_image(path, channels=channels, warn=warn)
    found, size = _size_of(pixels), (int(size[0]), int(size[1]))
    if found == size:
        return pixels
    if found[::-1] != size or (steps := _STEPS_BACK.get(_orientation(path))) is None:
        reason = f"it is {found[1]} x {found[0]} pixels, but was annotated at {size[1]} x {size[0]}"
        raise UnreadableImage(path, reason)
    warn("its annotated size is that before its EXIF rotation, so it is read without the rotation")
    stored = np.ascontiguousarray(np.asarray(pixels).swapaxes(0, 1)[:: steps[0], :: steps[1]])
    return Image.fromarray(stored) if isinstance(pixels, Image.Image) else stored
