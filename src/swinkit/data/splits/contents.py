"""A key for each image's content, which is the same under any name and in any folder."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH123

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from hashlib import sha256

import numpy as np

from swinkit._progress import with_progress
from swinkit.data.samples import Samples, stable_hash

UNKNOWN = 0  # the key of a file that has not been read, is empty, or cannot be read

_BLOCK = 4096
_MAX_BLOCKS = 16_384  # 64 MB. A larger file is sampled
# In these formats a changed pixel changes the length or the bytes after it, so three blocks tell files apart.
_COMPRESSED = (b"\xff\xd8\xff", b"\x89PNG")


def content_keys(samples: Samples) -> np.ndarray:
    """The key of each sample's whole file, or of its pixels if it is in no file."""
    return _with_keys(samples, np.ones(len(samples), bool))


def with_keys_of_copies(samples: Samples) -> Samples:
    """The samples, with `contents` known for all that may be copies. Only files of equal size are opened."""
    sizes = file_sizes(samples)
    _, size_of, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    return replace(samples, contents=_with_keys(samples, (counts[size_of] > 1) & (sizes > 0)))


def window_keys(samples: Samples, keys: np.ndarray) -> np.ndarray:
    """The files' keys, made to differ between the windows of one file."""
    if samples.windows is None:
        return keys
    windows = np.array([stable_hash(window.tobytes()) for window in samples.windows.astype("<i8")], np.uint64)
    return np.where(keys == UNKNOWN, keys, keys ^ windows)


def file_sizes(samples: Samples) -> np.ndarray:
    """In bytes. 0 for an image that is in no file, or whose file cannot be reached."""
    return _measure_files(os.path.getsize, samples, "Comparing sizes")


def file_key(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_BLOCK)
        if not head:
            return UNKNOWN
        digest, blocks = sha256(b"%d " % size + head), 3 if head.startswith(_COMPRESSED) else _MAX_BLOCKS
        if size <= blocks * _BLOCK:
            digest.update(file.read())
        else:
            for block in range(1, blocks):
                file.seek((size - _BLOCK) * block // (blocks - 1))
                digest.update(file.read(_BLOCK))
    return int.from_bytes(digest.digest()[:8])


def _with_keys(samples: Samples, wanted: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(samples), np.uint64) if samples.contents is None else samples.contents.copy()
    missing = wanted & (keys == UNKNOWN)
    keys[missing] = _measure_files(file_key, samples.select(missing), "Hashing images")
    return keys


def _measure_files(measure: Callable[[str], int], samples: Samples, title: str) -> np.ndarray:
    """0 where it fails: reading the image will report that."""
    results = np.zeros(len(samples), np.uint64)
    if samples.items is not None:
        return results
    if samples.windows is not None:  # they share a few large files
        measure = cache(measure)
    for index, path in enumerate(with_progress(samples.paths(), len(samples), title)):
        try:
            results[index] = measure(path)
        except (OSError, ValueError):
            continue
    return results
