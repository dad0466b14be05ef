"""NumPy arrays and torch tensors."""

import numpy as np
import torch

from swinkit.data.readers.base import ImageError, ImageReader, Metadata, Window, check_size, crop


class ArrayReader(ImageReader):
    """Bands come last in an array and first in a tensor, unless only the other end can be the bands.

    An axis can be the bands if its length is 1, 3, 4 or `channels`.
    """

    def __init__(self, source: np.ndarray | torch.Tensor, channels: int | None = None) -> None:
        bands_first = isinstance(source, torch.Tensor)
        if isinstance(source, torch.Tensor):
            source = source.detach().cpu()
            source = (source.float() if source.is_floating_point() else source).numpy()
        if source.ndim not in (2, 3):
            raise ImageError(f"its shape is {source.shape}, and an image has two or three axes")
        if source.ndim == 3:
            first_fits, last_fits = (length in (1, 3, 4, channels) for length in source.shape[::2])
            if bands_first if first_fits == last_fits else first_fits:
                source = np.moveaxis(source, 0, 2)
        self._values = np.atleast_3d(source)
        height, width, self.bands = self._values.shape
        self.size = height, width
        self.metadata = Metadata(alpha="straight" if self.bands == 4 and source.dtype == np.uint8 else None)

    def read(self, window: Window | None = None, short_side: int | None = None) -> np.ndarray:
        check_size(self.size)
        return crop(self._values, window)
