"""Loading an image the way up in which its objects were annotated."""

import warnings
from contextlib import suppress

import tifffile
from PIL import ExifTags, Image
from torch import Tensor

from swinkit.data.images import UnreadableImage, read_image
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
