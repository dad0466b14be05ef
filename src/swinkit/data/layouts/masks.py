"""Images with a mask each: in folders with the usual names, in those that the user names, or found by content."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from swinkit._errors import SwinkitError, quote_some
from swinkit._log import log
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.masks import folders
from swinkit.data.masks.class_lists import find_class_list
from swinkit.data.masks.dataset import MaskDataset, Pair, scan_pairs
from swinkit.data.masks.discovery import Link, discover
from swinkit.data.masks.series import ANY, Series
from swinkit.data.objects.search import split_of
from swinkit.data.survey import Survey


def find(survey: Survey) -> Iterator[Evidence]:
    if not survey.is_folder:
        return
    root, options = folders.unwrap(Path(survey.path)), survey.options
    masks = survey.locate_folder(options.masks) if options.masks else None
    if masks and options.images and (images := survey.locate_folder(options.images)):
        yield _in_folders(Path(survey.path), folders.splits_inside(images, masks), Strength.STRONG)
        return
    links = [] if survey.as_released else discover(survey).links
    if options.images or options.masks:
        yield from _as_asked(survey, root, links, masks)
        return
    parts = folders.find_folders(root)
    if usual := tuple(os.path.join(part.masks, "") for part in parts if part.masks):  # noqa: PTH118
        inside = [link for link in links if _lies_in(link.masks, usual)]
        links = [link for link in links if not _lies_in(link.masks, usual)]
        is_field_of_view = any(link.is_field_of_view for link in inside) and not all(
            link.is_field_of_view for link in links
        )
        labelled = tuple(link.images.paths[0] for link in links)
        parts = [part for part in parts if part.masks or not any(map(part.holds, labelled))]
        yield _in_folders(root, parts, Strength.FAIR if is_field_of_view else Strength.STRONG)
    yield from _by_looks(survey, root, links)


def read_masks(survey: Survey, parts: Sequence[Evidence]) -> MaskDataset:
    pairs: list[Pair] = []
    for part in parts:
        part.add(pairs)
    listed = find_class_list(parts[0].root) or survey.model_classes
    return scan_pairs(
        survey.path,
        parts[0].root,
        pairs,
        listed,
        survey.options.ignore_index,
        as_released=survey.as_released,
        whole_scenes=survey.whole_scenes,
    )


def _in_folders(root: Path, parts: list[folders.Folders], strength: Strength) -> Evidence:
    masks = list(dict.fromkeys(part.masks for part in parts if part.masks))
    return Evidence(
        task="segment",
        strength=strength,
        summary=f"the masks in {_listed([os.path.relpath(folder, root) for folder in masks])}",
        root=root,
        files=masks,
        splits={part.split for part in parts if part.masks and part.split},
        add=partial(folders.add_pairs, root, parts),
        read=read_masks,
        takes=("images", "masks"),
        options={"masks": next((part for part in masks[0].parts[::-1] if split_of(part) == "all"), "")}
        if masks
        else {},
    )


def _as_asked(survey: Survey, root: Path, links: list[Link], masks: Path | None) -> Iterator[Evidence]:
    """For --images and --masks, each of which is a path or the name of a folder inside every split."""
    options = survey.options
    if options.images:
        links = [link for link in links if _is_called(survey, link.images, options.images)]
    if options.masks:
        links = [
            link
            for link in links
            if options.masks in (link.name, _pattern(link.masks)) or _is_called(survey, link.masks, options.masks)
        ]
    if links:
        yield from _by_looks(survey, root, links, are_asked_for=bool(options.masks))
    elif options.masks and not options.images:
        masks = survey.existing_folder(options.masks, "--masks")
        if not (images := folders.images_folder(root)):
            raise SwinkitError(f"No images in {survey.path} go with the masks in {masks}. Give --images DIR too.")
        yield _in_folders(root, folders.splits_inside(images, masks), Strength.STRONG)
    elif options.masks:
        survey.existing_folder(*((str(options.images), "--images") if masks else (options.masks, "--masks")))


def _is_called(survey: Survey, series: Series, name: str) -> bool:
    if (folder := survey.locate_folder(name)) is not None:
        return Path(series.paths[0]).parent.resolve().is_relative_to(folder.resolve())
    return name in series.kind.place


def _lies_in(series: Series, prefixes: tuple[str, ...]) -> bool:
    return str(Path(series.paths[0])).startswith(prefixes)


def _by_looks(survey: Survey, root: Path, links: list[Link], *, are_asked_for: bool = False) -> Iterator[Evidence]:
    """One reading, unless some images have several sets of masks, or some masks several sets of images."""
    if not links:
        return
    if not all(Path(link.images.paths[0]).is_relative_to(root) for link in links):
        root = Path(survey.path)
    pairs = Counter(image for link in links for image in link.pairs)
    owners = Counter(mask for link in links for mask in link.pairs.values())
    has_rival_masks, has_rival_images = (max(each.values(), default=1) > 1 for each in (pairs, owners))
    share_a_name = len({(link.name, image) for link in links for image in link.pairs}) < pairs.total()
    readings: dict[tuple[str, str], list[Link]] = {}
    for link in links:
        images = next((part for part in link.images.kind.place[::-1] if part not in (ANY, *link.masks.kind.place)), "")
        name = _pattern(link.masks) if share_a_name else link.name
        readings.setdefault((name * has_rival_masks, images * has_rival_images), []).append(link)
    counts = {key: sum(len(link.pairs) for link in each) for key, each in readings.items()}
    image_count = sum(len(series.paths) for series in _images(survey))
    has_labels = not all(link.is_field_of_view for link in links)
    for (masks, images), each in readings.items():
        is_sure = (
            counts[masks, images] >= max(0.75 * max(counts.values()), image_count / (2 + 2 * has_rival_images))
            and not (has_labels and has_rival_masks and all(link.is_field_of_view for link in each))
            and (not has_rival_images or each[0].masks.is_named_as_masks)
        )
        splits = _splits(each)
        yield Evidence(
            task="segment",
            strength=Strength.GOOD if is_sure or are_asked_for else Strength.FAIR,
            summary=f"the masks {_listed([_pattern(link.masks) for link in each])}" + f" for {images}" * bool(images),
            root=root,
            files=[Path(mask) for link in each for mask in link.pairs.values()],
            splits=set(splits.values()) - {""},
            add=partial(_add_links, survey, each, splits),
            read=read_masks,
            takes=("images", "masks"),
            options={"masks": masks or each[0].name, **({"images": images} if images else {})},
        )


def _images(survey: Survey) -> list[Series]:
    masks = {link.masks for link in discover(survey).links}
    return [series for series in discover(survey).series if series not in masks]


def _splits(links: list[Link]) -> dict[Series, str]:
    """Each series of images with its split, which is "" for a series outside the split folders."""
    splits = {link.images: split_of("/".join(link.images.kind.place)) for link in links}
    named = sum(len(series.paths) for series, split in splits.items() if split != "all")
    if 2 * named < sum(len(series.paths) for series in splits):
        return dict.fromkeys(splits, "all")
    return {series: split.removeprefix("all") for series, split in splits.items()}


def _add_links(survey: Survey, links: list[Link], splits: dict[Series, str], pairs: list[Pair]) -> None:
    mask_of = {image: mask for link in links for image, mask in link.pairs.items()}
    labelled = {series.kind[:2]: split for series, split in splits.items()}  # whatever the extension
    left_out = []
    for series in _images(survey):
        if split := labelled.get(series.kind[:2]):
            pairs += [Pair(split, path, mask_of.get(path)) for path in series.paths]
        elif not any(series is link.images for link in discover(survey).links):
            left_out.append(series)
    folders.warn_of_unpaired(
        [path for series in dict.fromkeys(link.masks for link in links) for path in series.paths], set(mask_of.values())
    )
    if left_out:
        count, patterns = sum(len(series.paths) for series in left_out), _listed(list(map(_pattern, left_out)))
        log.warning(f"{survey.path}: left out {count:,} other pictures, with no mask or in no split: {patterns}.")


def _pattern(series: Series) -> str:
    place, marker, suffix = series.kind
    return "/".join([*place, f"*{marker}*" if marker else "*"]) + f".{suffix}" * bool(suffix)


def _listed(names: list[str]) -> str:
    return quote_some(list(dict.fromkeys(names))).replace("'", "")
