"""Which class each value in a data set's masks stands for. An uncertain guess is logged or refused."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NoReturn

import numpy as np

from swinkit._errors import SwinkitError, quote_some
from swinkit._log import log
from swinkit.data.masks.class_lists import ClassList
from swinkit.data.masks.decoding import COLOUR, MISSING, MaskHistogram, parse_code, show_code
from swinkit.data.samples import class_key

IGNORED = -1
BINARY = ("background", "foreground")
MAX_UNNAMED_CLASSES = 256  # with no class list
_MAX_VALUES_PER_MASK = 100  # with no class list, more values than this indicate blurred edges
_MIN_GREY_GAP = 20  # grey levels this far apart were chosen to be seen, and are not indices
_BACKGROUND = ("background", "_background_", "bg", "other")
_VOID_NAME = re.compile(r"void|ignor|unlabel|unknown|undefined|unclassified|background|no.?data|^(bg|none|other)$")


@dataclass(frozen=True)
class Coding:
    """The mapping from the codes in masks to class indices."""

    classes: tuple[str, ...]
    ids: tuple[str, ...]  # each class's value or colour
    table: dict[int, int]  # the class, or IGNORED, of each code that occurs
    by_colour: bool = False  # palette masks are read by colour, not by index
    ignores_nodata: bool = False  # each file's no-data value has the code MISSING


def infer_coding(masks: Sequence[MaskHistogram], listed: ClassList | None, ignore: int | str | None) -> Coding:
    if listed and listed.plain_names and _numbers_are_in_names(masks, listed, ignore):
        listed = ClassList(listed.source, listed.plain_names)
    declared = {mask.nodata for mask in masks if mask.nodata is not None and mask.nodata in mask.codes}
    ignores_nodata = bool(declared) and not _nodata_is_a_class(masks, listed, declared)
    if ignores_nodata:
        log.info(f"The masks declare {_show_codes(sorted(declared))} as no data, so those pixels are ignored.")
        masks = [mask.without_nodata() for mask in masks]
        if ignore is None and len(declared) == 1 and _names_as_void(listed, *declared):
            (ignore,) = declared
    by_colour = str(ignore).startswith("#") or _use_palette_colours(masks, listed)
    if by_colour:
        masks = [mask if mask.colours is None else mask._replace(codes=mask.colours, colours=None) for mask in masks]
    return replace(_CodingInference(masks, listed, ignore).coding(), by_colour=by_colour, ignores_nodata=ignores_nodata)


def _numbers_are_in_names(masks: Sequence[MaskHistogram], listed: ClassList, ignore: int | str | None) -> bool:
    """Whether the list's numbers are parts of names, as in "Boeing 737": the masks fit only the lines' positions."""
    assert listed.plain_names and listed.values
    unlabelled = {255, MISSING, None if ignore is None else parse_code(ignore)}
    codes = {code for mask in masks for code in mask.codes.tolist()} - unlabelled
    has_unnumbered_line = len(listed.plain_names) > len(listed.names)
    is_misfit = not codes <= set(listed.values) if has_unnumbered_line else codes.isdisjoint(listed.values)
    return is_misfit and codes <= set(range(len(listed.plain_names)))


def _name_of(listed: ClassList | None, value: int) -> str:
    """In lower case. Empty if the list does not have that value."""
    values = listed.values or range(len(listed.names)) if listed else ()
    return listed.names[values.index(value)].lower() if listed and value in values else ""


def _names_as_void(listed: ClassList | None, value: int) -> bool:
    return bool(_VOID_NAME.search(_name_of(listed, value)))


def _nodata_is_a_class(masks: Sequence[MaskHistogram], listed: ClassList | None, declared: set[int]) -> bool:
    """Tools that rasterise shapes often declare the background, 0, as no data."""
    if len(declared) > 1:
        return False
    (value,) = declared
    if listed and listed.values:
        name = _name_of(listed, value)
        return name in _BACKGROUND or (bool(name) and not _names_as_void(listed, value))
    others = {code for mask in masks for code in mask.codes.tolist()} - {value, MISSING}
    return value == 0 and (len(others) < 2 or _name_of(listed, 0) in _BACKGROUND)


def _use_palette_colours(masks: Sequence[MaskHistogram], listed: ClassList | None) -> bool:
    """Indices are used, unless they look inconsistent, as when an editor builds a palette for each file."""
    pairs = {pair for m in masks if m.colours is not None for pair in zip(m.codes.tolist(), m.colours.tolist())}  # noqa: B905
    plain = [mask for mask in masks if mask.colours is None]
    if len({index for index, _ in pairs}) < len(pairs) or any(mask.codes[-1] >= COLOUR for mask in plain):
        return True
    if listed and listed.colours:
        values = dict(zip(listed.colours, listed.values or range(len(listed.names)), strict=True))
        return any(values.get(colour, index) != index for index, colour in pairs)
    return bool(plain) and all(colour < COLOUR for _, colour in pairs)


class _CodingInference:
    """Applies the rules in docs/segmentation.md. Its `_classes_from_*` methods give (code, class name) pairs."""

    def __init__(self, masks: Sequence[MaskHistogram], listed: ClassList | None, ignore: int | str | None) -> None:
        self.masks, self.listed = masks, listed
        self.ignore = None if ignore is None else parse_code(ignore)
        self.occurring = np.unique(np.concatenate([mask.codes for mask in masks])).tolist()
        # Copies of ADE20K that other tools have converted count from 0, and mark unlabelled pixels with 255.
        if listed and listed.as_ade20k and (255 not in self.occurring or len(listed.names) in self.occurring):
            self.listed = replace(listed, values=tuple(range(1, len(listed.names) + 1)))
            if self.ignore is None:
                log.info("As in ADE20K, the classes are counted from 1, and 0 is unlabelled.")
                self.ignore = 0
        unlabelled = {self.ignore, MISSING, *(listed.ignored if listed else ())}
        self.codes = [code for code in self.occurring if code not in unlabelled]  # those that need a class
        if not self.codes:
            raise SwinkitError(f"No pixel of any mask has a label, in {masks[0].path} for one.")

    def coding(self) -> Coding:
        if self._is_blurred_binary():
            log.warning("The masks are black and white with blurred edges, so values from 128 count as white.")
            shades, self.codes = self.codes, [0, 255]
            coding = self._exact_coding()
            dark, light = coding.table[0], coding.table[255]
            return replace(coding, table=coding.table | {code: light if code > 127 else dark for code in shades})
        for mask in self.masks:
            if mask.lossy or (len(mask.codes) > _MAX_VALUES_PER_MASK and not self.listed):
                raise SwinkitError(
                    f"{mask.path} holds {len(mask.codes):,} different values. JPEG and smooth resizing make up values "
                    "along edges: save the masks as PNG, and resize them only by nearest neighbour. "
                    + ("" if mask.lossy else "If these are all classes, name them in classes.txt.")
                )
        return self._exact_coding()

    def _exact_coding(self) -> Coding:
        pairs = self._classes_from_list(self.listed) if self.listed else self._classes_from_values()
        if left_out := [name for code, name in pairs if code == self.ignore]:
            log.info(f"The class {left_out[0]!r} is the one that is ignored.")
        firsts: dict[str, tuple[int, str]] = {}
        for code, name in pairs:
            if code != self.ignore:
                firsts.setdefault(class_key(name), (code, name))
        if len(firsts) < 2:
            raise SwinkitError(
                f"The masks have one class, in {self.masks[0].path} for one, and segmentation needs two or more. "
                "A background is a class: it must be neither ignored nor left out of the class list."
            )
        if self.codes == [0] and self.ignore == 255 and 255 in self.occurring:
            raise SwinkitError(
                f"Only {pairs[0][1]!r} occurs once 255 is ignored. In {self._path_with(255)} it is probably the "
                "foreground, so leave out --ignore-index."
            )
        index_of = {key: index for index, key in enumerate(firsts)}
        table = dict.fromkeys(self.occurring, IGNORED)
        table |= {code: index_of[class_key(name)] for code, name in pairs if code != self.ignore}
        codes, names = zip(*firsts.values(), strict=True)
        return Coding(names, tuple(_ids(codes)), table)

    def _is_blurred_binary(self) -> bool:
        """Whether the masks are black and white, with so few grey pixels that those must be blurred edges."""
        codes = np.array(self.codes)
        if self.ignore in (0, 255) or not (0 <= codes[0] < 8 and 248 <= codes[-1] <= 255):
            return False
        if self.listed and len(self.listed.names) > 2:
            return False
        counts = sum(np.bincount(mask.codes.clip(0, 256), mask.counts, 257)[:256] for mask in self.masks)
        assert isinstance(counts, np.ndarray)
        if any(mask.lossy for mask in self.masks):
            return bool(counts[48:208].max() < 0.05 * counts[208:].sum())
        is_ramp = len(codes) > 4 and counts[1:65].any() and counts[190:255].any()
        return bool(is_ramp and counts[1:255].max() < 0.1 * counts[255])

    def _classes_from_values(self) -> list[tuple[int, str]]:
        codes = self.codes
        if len(codes) > 2 and codes[-1] == 255 and not self._are_spaced_grey_levels():
            if not self._is_255_beside_a_class():
                self._refuse([255], "which may be a class or may mark unlabelled pixels")
            codes = self._ignore_255()
        if len(codes) == 2 and codes[0] == 0 and codes[1] < COLOUR:
            return list(zip(codes, BINARY, strict=True))
        if codes[0] < 0:
            self._refuse(codes[:1], "and a class's value cannot be negative")
        if len(codes) > MAX_UNNAMED_CLASSES:
            raise SwinkitError(
                f"The masks hold {len(codes):,} different values, as in {self._path_with(codes[-1])}. A mask gives "
                "each pixel's class, not its object's number. If these are all classes, name them in classes.txt."
            )
        names = _ids(codes)
        log.info(f"There is no classes.txt, so the classes are the masks' values: {quote_some(names)}.")
        return list(zip(codes, names, strict=True))

    def _classes_from_list(self, listed: ClassList) -> list[tuple[int, str]]:
        names, codes = listed.names, self.codes
        if len(names) == 1 and not _VOID_NAME.search(names[0].lower()) and 0 in codes:
            only = codes[1] if len(codes) == 2 else (listed.values or (1,))[0]
            return self._pair_values_with_names([0, only], (BINARY[0], *names))
        if listed.colours and (codes[-1] >= COLOUR or set(codes) <= set(listed.colours)):
            return self._pair_values_with_names(listed.colours, names)
        if codes[-1] >= COLOUR:
            if len(names) == len(codes) == 2 and codes[0] == 0:
                return list(zip(codes, names, strict=True))
            raise SwinkitError(
                f"{self._path_with(codes[-1])} is in colour, and {listed.source} gives no colours. "
                f"Write each class's colour beside its name, as in: {names[-1]} {show_code(codes[-1])}"
            )
        values = listed.values or self._implicit_values(listed)
        binary = ([0, 1], [0, 255])  # either value may mark the foreground
        if sorted(values) in binary and codes in binary:
            values = [codes[1] if value else 0 for value in values]
        return self._pair_values_with_names(values, names)

    def _implicit_values(self, listed: ClassList) -> Sequence[int]:
        """The values for a list of names alone: counted from 0, unless the masks clearly show another numbering."""
        count, codes, ignore = len(listed.names), self.codes, self.ignore
        if len(codes) == count and codes[0] != 1 and self._are_spaced_grey_levels():
            if count > 2:
                log.info(f"The grey levels {', '.join(map(str, codes))} are taken for the classes, in their order.")
            return codes
        zero_is_nodata = ignore is None and codes[0] > 0 and any(mask.nodata == 0 for mask in self.masks)
        if zero_is_nodata and not _names_as_void(listed, 0):
            return range(1, count + 1)
        if ignore is not None and 0 <= ignore < count and not _VOID_NAME.search(listed.names[ignore].lower()):
            if count in codes:  # the list has no line for the ignored value
                return [value for value in range(count + 1) if value != ignore]
            if ignore == 0:
                raise SwinkitError(
                    f"With --ignore-index 0, {listed.names[0]!r} in {listed.source} may have the value 0 or 1. "
                    f"Write each class's value before its name, as in: 1 {listed.names[0]}"
                )
        if 0 not in self.occurring and codes[0] == 1 and count in codes:
            log.info(f"No mask holds 0, so the classes in {listed.source} are counted from 1.")
            return range(1, count + 1)
        return range(count)

    def _pair_values_with_names(self, values: Sequence[int], names: Sequence[str]) -> list[tuple[int, str]]:
        assert self.listed
        unlisted = sorted(set(self.codes) - set(values))
        # If the last class never occurs, 255 may be its value.
        is_certain = self.listed.values or self.listed.colours or values[-1] in self.occurring or len(values) > 8
        if 255 in unlisted and is_certain and self._is_255_beside_a_class():
            self._ignore_255()
            unlisted.remove(255)
        if unlisted:
            advice = ""
            if unlisted[0] == len(names) == values[-1] + 1 and 0 in self.codes:
                advice = (
                    f" If instead {names[0]!r} has the value 1, put a background first in the list, "
                    "or give --ignore-index 0 to leave the zeros out."
                )
            self._refuse(unlisted, f"which is none of the {len(names):,} classes of {self.listed.source}", advice)
        return list(zip(values, names, strict=True))

    def _are_spaced_grey_levels(self) -> bool:
        are_grey = self.codes[-1] < COLOUR and all(mask.colours is None for mask in self.masks)
        return (are_grey or len(self.codes) == 2) and all(
            high - low >= _MIN_GREY_GAP for low, high in pairwise(self.codes)
        )

    def _is_255_beside_a_class(self) -> bool:
        """Whether a mask holds both 255 and another non-zero class. Beside 0 alone, 255 is the foreground."""
        return any(255 in mask.codes and ((mask.codes > 0) & (mask.codes < 255)).any() for mask in self.masks)

    def _ignore_255(self) -> list[int]:
        log.warning(
            f"The value 255, as in {self._path_with(255)}, is taken for unlabelled pixels and ignored. "
            "If it is a class, write each class's value before its name in classes.txt."
        )
        return [code for code in self.codes if code != 255]

    def _path_with(self, code: int) -> str:
        return next((mask for mask in self.masks if code in mask.codes), self.masks[0]).path

    def _refuse(self, codes: Sequence[int], why: str, advice: str = "") -> NoReturn:
        value, path = show_code(codes[0]), self._path_with(codes[0])
        if len(codes) > 1:
            advice += f" So too with {_show_codes(codes[1:])}; smooth resizing makes up such values along edges."
        option = f"'{value}'" if value.startswith("#") else value
        raise SwinkitError(
            f"{path} holds the value {value}, {why}. If it marks unlabelled pixels, give --ignore-index {option}. "
            f"If it is a class, give each class its value in classes.txt, as in '{value} name'.{advice}"
        )


def _ids(codes: Sequence[int]) -> list[str]:
    """Each code as text. If any is a colour, grey levels are written as colours too."""
    return [f"#{f'{code:02x}' * 3}" if code < 256 and max(codes) >= COLOUR else show_code(code) for code in codes]


def _show_codes(codes: Iterable[int]) -> str:
    return quote_some([show_code(code) for code in codes]).replace("'", "")
