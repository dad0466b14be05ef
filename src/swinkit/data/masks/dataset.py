"""A data set of images with masks. Every mask is scanned before its values are given a meaning."""

import os
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.blocks import FEW_IMAGES, MAP_SUFFIXES, Candidate, check_same_ground, cut_scenes
from swinkit.data.images import SceneWindow, Source, UnreadableImage, name_of, read_orientation, read_size
from swinkit.data.masks.class_lists import ClassList
from swinkit.data.masks.coding import IGNORED, Coding, infer_coding
from swinkit.data.masks.decoding import MISSING, DecodedMask, MaskHistogram, histogram, read_mask
from swinkit.data.readers.base import Window
from swinkit.data.readers.orientation import Steps, make_upright, steps_for
from swinkit.data.samples import SPLITS, LabelledData, Samples, stable_hash
from swinkit.data.stream import Input, pick_workers, read_batches

_MAX_WARNINGS = 10  # about files that are left out


class Pair(NamedTuple):
    split: str
    image: str
    mask: str | None
    window: Window | None = None  # of both, for a block of a scene
    group: str = ""


@dataclass(frozen=True)
class MaskDataset(LabelledData):
    """Its arrays have an entry for each of `Samples.rows`."""

    coding: Coding
    masks: Samples  # the masks' paths
    sizes: np.ndarray  # (N, 2): the upright height and width
    orientations: np.ndarray  # (N,): the EXIF orientation that brings a mask upright
    areas: np.ndarray  # shaped like `masks.labels`: the pixel count of each class listed there
    checksums: np.ndarray  # (N,): of each mask's values
    skipped: tuple[tuple[str, UnreadableImage], ...]  # each with its split

    def mask(self, row: int) -> np.ndarray:
        """(H, W) int16: each pixel's class, or IGNORED. Raises UnreadableImage."""
        values, palette, _, nodata = _read(self.masks[row])
        values = make_upright(values, self.orientations[row])
        stored = histogram(values)[0]
        codes = palette[stored] if self.coding.by_colour and palette is not None else stored
        if self.coding.ignores_nodata:
            codes = np.where(stored == nodata, MISSING, codes)
        if values.shape != tuple(self.sizes[row]) or not self.coding.table.keys() >= set(codes.tolist()):
            raise UnreadableImage(name_of(self.masks[row]), "the mask has changed since it was scanned")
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
    whole_scenes: bool = False,
) -> MaskDataset:
    pairs, unusable = _as_blocks(pairs, whole_scenes or as_released)
    entries, skipped = _scan(pairs)
    skipped += unusable
    _report_skipped(path, entries, [error for _, error in skipped])
    histograms = [entry.stats._replace(nodata=None) if as_released else entry.stats for entry in entries]
    coding = infer_coding(histograms, listed, ignore_index)

    found = [_areas(entry.stats, coding) for entry in entries]
    windows = [entry.pair.window for entry in entries if entry.pair.window] or None
    images, masks = (
        Samples.of(str(root), [_name_from(root, name) for name in names], found, windows=windows)
        for names in ([entry.pair.image for entry in entries], [str(entry.pair.mask) for entry in entries])
    )
    if windows:
        groups = [stable_hash(entry.pair.group.encode()) for entry in entries]
        images = replace(images, groups=np.array(groups, np.uint64))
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


def _as_blocks(pairs: list[Pair], only_if_huge: bool) -> tuple[list[Pair], list[tuple[str, UnreadableImage]]]:
    """If any image is a scene: a pair for each block, and the images that cannot be used, each with its split."""
    masked = [pair for pair in pairs if pair.mask]
    if len(masked) >= FEW_IMAGES and not any(pair.image.lower().endswith(MAP_SUFFIXES) for pair in masked):
        return pairs, []
    usable, candidates, unusable = [], [], []
    for pair in masked:
        try:
            candidates.append(Candidate(pair.image, read_size(pair.image), pair.split))
            usable.append(pair)
        except UnreadableImage as error:
            unusable.append((pair.split, error))
    if (blocks := cut_scenes(candidates, only_if_huge)) is None:
        return pairs, []
    misfits = {}
    for index, (pair, candidate) in enumerate(zip(usable, candidates, strict=True)):
        try:
            check_same_ground(str(pair.mask), pair.image, candidate.size)
        except UnreadableImage as error:
            misfits[index] = pair.split, error
    cut = [
        usable[index]._replace(window=window, group=group) for index, window, group in blocks if index not in misfits
    ]
    return cut + [pair for pair in pairs if not pair.mask], [*unusable, *misfits.values()]


def _scan(pairs: list[Pair]) -> tuple[list[_ScannedPair], list[tuple[str, UnreadableImage]]]:
    skipped = [(pair.split, UnreadableImage(pair.image, "it has no mask")) for pair in pairs if pair.mask is None]
    pairs, entries = [pair for pair in pairs if pair.mask], []
    inputs = (Input(SceneWindow(str(pair.mask), pair.window) if pair.window else str(pair.mask)) for pair in pairs)
    reads = chain.from_iterable(read_batches(_scan_mask, inputs, batch_size=32, workers=pick_workers(None), ahead=1))
    for read, pair in zip(with_progress(reads, len(pairs), "Scanning masks"), pairs, strict=True):
        try:
            if read.error:
                raise read.error
            assert read.value
            if pair.window:
                entries.append(_ScannedPair(pair, read.value[0], pair.window[2:], 1, False))
                continue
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


def _read(source: Source) -> DecodedMask:
    return read_mask(source.path, source.window) if isinstance(source, SceneWindow) else read_mask(name_of(source))


def _scan_mask(source: Source) -> tuple[MaskHistogram, tuple[int, ...]]:
    path = name_of(source)
    values, palette, lossy, nodata = _read(source)
    codes, counts = histogram(values)
    if len(codes) > 2**16:
        raise UnreadableImage(path, f"it has {len(codes):,} different values, so it is a picture and not a mask")
    colours, checksum = None if palette is None else palette[codes], zlib.crc32(np.ascontiguousarray(values).data)
    return MaskHistogram(path, codes, counts, colours, lossy, nodata, checksum), values.shape


def _report_skipped(path: str, entries: list[_ScannedPair], skipped: list[UnreadableImage]) -> None:
    if not entries or len(skipped) > len(entries):
        raise SwinkitError(
            f"Only {len(entries):,} of the {len(entries) + len(skipped):,} images in {path} can be used. "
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
