"""A data set of images with masks. Every mask is scanned before its values are given a meaning."""

import os
import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.images import Source, UnreadableImage, name_of, read_orientation, read_size
from swinkit.data.masks.class_lists import ClassList
from swinkit.data.masks.coding import IGNORED, Coding, infer_coding
from swinkit.data.masks.decoding import MISSING, MaskHistogram, histogram, read_mask
from swinkit.data.readers.orientation import Steps, make_upright, steps_for
from swinkit.data.samples import SPLITS, LabelledData, Samples
from swinkit.data.stream import Input, pick_workers, read_batches

_MAX_WARNINGS = 10  # about files that are left out


class Pair(NamedTuple):
    split: str
    image: str
    mask: str | None


@dataclass(frozen=True)
class MaskDataset(LabelledData):
    """Its arrays have an entry for each of `Samples.rows`."""

    coding: Coding
    masks: Samples  # the masks' paths
    sizes: np.ndarray  # (N, 2): the upright height and width
    orientations: np.ndarray  # (N,): the EXIF orientation that brings a mask upright
    areas: np.ndarray  # the pixels of each class in `masks.labels`
    checksums: np.ndarray  # (N,): of each mask's values
    skipped: tuple[tuple[str, UnreadableImage], ...]  # each with its split

    def mask(self, row: int) -> np.ndarray:
        """(H, W) int16: each pixel's class, or IGNORED. Raises UnreadableImage."""
        values, palette, _, nodata = read_mask(self.masks[row])
        values = make_upright(values, self.orientations[row])
        stored = histogram(values)[0]
        codes = palette[stored] if self.coding.by_colour and palette is not None else stored
        if self.coding.ignores_nodata:
            codes = np.where(stored == nodata, MISSING, codes)
        if values.shape != tuple(self.sizes[row]) or not self.coding.table.keys() >= set(codes.tolist()):
            raise UnreadableImage(self.masks[row], "the mask has changed since it was scanned")
        classes = np.array([self.coding.table[code] for code in codes.tolist()], np.int16)
        if values.dtype != np.uint8:
            return classes[np.searchsorted(stored.astype(values.dtype), values)]
        table = np.zeros(256, np.int16)
        table[stored] = classes
        return np.ascontiguousarray(table[values])

    def pixels(self, samples: Samples) -> np.ndarray:
        """How many of these images' pixels each class has."""
        labels, areas = self.masks.labels[samples.rows], self.areas[samples.rows]
        return np.bincount(labels[labels >= 0], areas[labels >= 0], len(self.classes)).astype(np.int64)


class _ScannedPair(NamedTuple):
    pair: Pair
    stats: MaskHistogram
    size: tuple[int, int]  # the upright image's
    orientation: int  # the image's
    is_sideways: bool  # the mask has the shape of the image before its EXIF rotation


def scan_pairs(
    path: str,
    root: Path,
    pairs: list[Pair],
    listed: ClassList | None,
    ignore_index: int | str | None,
    *,
    as_released: bool = False,
) -> MaskDataset:
    entries, skipped = _scan(pairs)
    _report_skipped(path, pairs, entries, [error for _, error in skipped])
    histograms = [entry.stats._replace(nodata=None) if as_released else entry.stats for entry in entries]
    coding = infer_coding(histograms, listed, ignore_index)

    found = [_areas(entry.stats, coding) for entry in entries]
    images, masks = (
        Samples.of(str(root), [_name_from(root, name) for name in names], found)
        for names in ([entry.pair.image for entry in entries], [entry.stats.path for entry in entries])
    )
    areas = np.zeros(masks.labels.shape, np.int64)
    areas[masks.labels >= 0] = [pixels for each in found for _, pixels in sorted(each.items())]
    split_of = np.array([entry.pair.split for entry in entries])
    return MaskDataset(
        path,
        coding.classes,
        True,
        {split: images.select(split_of == split) for split in SPLITS if split in split_of},
        coding,
        masks,
        np.array([entry.size for entry in entries]),
        _mask_orientations(entries),
        areas,
        np.array([entry.stats.checksum for entry in entries], np.uint32),
        tuple(skipped),
    )


def _name_from(root: Path, path: str) -> str:
    inside = path.removeprefix(f"{root}{os.sep}")
    return (inside if inside != path else os.path.relpath(path, root)).replace(os.sep, "/")


def _scan(pairs: list[Pair]) -> tuple[list[_ScannedPair], list[tuple[str, UnreadableImage]]]:
    skipped = [(pair.split, UnreadableImage(pair.image, "it has no mask")) for pair in pairs if pair.mask is None]
    pairs, entries = [pair for pair in pairs if pair.mask], []
    inputs = (Input(str(pair.mask)) for pair in pairs)
    reads = chain.from_iterable(read_batches(_scan_mask, inputs, batch_size=32, workers=pick_workers(None), ahead=1))
    for read, pair in zip(with_progress(reads, len(pairs), "Scanning masks"), pairs, strict=True):
        try:
            if read.error:
                raise read.error
            assert read.value
            (stats, shape), size = read.value, read_size(pair.image)
            # Finding a PNG's orientation means decoding it, and few have one.
            orientation = 1 if shape == size and pair.image.lower().endswith(".png") else read_orientation(pair.image)
            if shape != size and (shape[::-1] != size or not steps_for(orientation).transpose):
                reason = f"it is {shape[1]} x {shape[0]} pixels, and its image, {pair.image}, is {size[1]} x {size[0]}"
                raise UnreadableImage(stats.path, reason)
            entries.append(_ScannedPair(pair, stats, size, orientation, shape != size))
        except UnreadableImage as error:
            skipped.append((pair.split, UnreadableImage(error.name, error.reason)))
    return entries, skipped


def _scan_mask(source: Source) -> tuple[MaskHistogram, tuple[int, ...]]:
    path = name_of(source)
    values, palette, lossy, nodata = read_mask(path)
    codes, counts = histogram(values)
    if len(codes) > 2**16:
        raise UnreadableImage(path, f"it has {len(codes):,} different values, so it is a picture and not a mask")
    colours, checksum = None if palette is None else palette[codes], zlib.crc32(np.ascontiguousarray(values).data)
    return MaskHistogram(path, codes, counts, colours, lossy, nodata, checksum), values.shape


def _report_skipped(path: str, pairs: list[Pair], entries: list[_ScannedPair], skipped: list[UnreadableImage]) -> None:
    if not entries or len(skipped) > len(entries):
        raise SwinkitError(
            f"Only {len(entries):,} of the {len(pairs):,} images in {path} can be used. "
            + "".join(f"{error}. " for error in skipped[:3])
            + "A mask has its image's size, and its name but for the extension or an ending such as _mask."
        )
    for error in skipped[:_MAX_WARNINGS]:
        log.warning(f"Left out: {error}.")
    if len(skipped) > _MAX_WARNINGS:
        log.warning(f"{len(skipped) - _MAX_WARNINGS:,} more are left out. `swinkit check` lists them all.")


def _areas(stats: MaskHistogram, coding: Coding) -> Counter[int]:
    stats = stats.without_nodata() if coding.ignores_nodata else stats
    codes = stats.colours if coding.by_colour and stats.colours is not None else stats.codes
    areas: Counter[int] = Counter()
    for code, count in zip(codes.tolist(), stats.counts.tolist(), strict=True):
        areas[coding.table[code]] += count
    del areas[IGNORED]
    return areas


def _mask_orientations(entries: list[_ScannedPair]) -> np.ndarray:
    """The EXIF orientation to apply to each mask, since some tools label a photo as stored and not upright.

    The mask's shape decides. For a square or merely flipped photo it cannot, so the other photos' masks decide.
    """
    rotated = [entry for entry in entries if steps_for(entry.orientation) != Steps()]
    transposed = [entry for entry in rotated if steps_for(entry.orientation).transpose]
    known = {entry.pair: entry.is_sideways for entry in transposed if entry.size[0] != entry.size[1]}
    unknown = [entry.pair.image for entry in rotated if entry.pair not in known]
    votes = set(known.values())
    if sideways := [pair.mask for pair, is_sideways in known.items() if is_sideways]:
        log.info(f"Masks such as {sideways[0]} were drawn before their photos' EXIF rotation, and are turned to match.")
    if unknown and len(votes) != 1:
        log.warning(
            f"{unknown[0]} has an EXIF rotation, and its mask is taken to fit it upright. "
            "`swinkit check --out` shows some images under their masks."
        )
    return np.array([entry.orientation if known.get(entry.pair, votes == {True}) else 1 for entry in entries])
