"""The file that names a data set's classes, one to a line, perhaps with each one's value or colour."""

import csv
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swinkit._errors import SwinkitError
from swinkit.data.masks.decoding import colour_code, parse_code, show_code
from swinkit.data.samples import class_key
from swinkit.data.text import header_key, read_text

MAX_CLASSES = 10_000
_ADE20K = "objectinfo150.txt"
_FILES = (
    *("classes.txt", "classes.csv", "labelmap.txt", "class_names.txt", "class_dict.csv", "_classes.csv"),
    *("label_colors.txt", "labels.txt", _ADE20K),
)
_VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)
_COLUMNS = {  # the headers of each column, in order of preference, with no case, spaces or punctuation
    "name": ("name", "names", "classname", "classnames", "class", "classes", "label", "labels"),
    "value": ("pixelvalue", "value", "id", "classid", "index", "idx"),
    "hex": ("hex", "color", "colour"),
    **{primary: (primary[0], primary) for primary in ("red", "green", "blue")},
}
_SEPARATOR = r"[\s,;:=|\"()\[\]]"
_NUMBER = r"(?:-?\d{1,9}|#[0-9a-fA-F]{6})"
_LINE = re.compile(rf"{_SEPARATOR}*((?:{_NUMBER}(?:{_SEPARATOR}+|$))*)(.*?)((?:{_SEPARATOR}+{_NUMBER})*){_SEPARATOR}*")


@dataclass(frozen=True)
class ClassList:
    source: str  # for messages
    names: tuple[str, ...]
    values: tuple[int, ...] | None = None
    colours: tuple[int, ...] | None = None  # as codes
    as_ade20k: bool = False  # the values count from 1, and 0 is unlabelled
    ignored: tuple[int, ...] = ()  # the values of unlabelled pixels
    plain_names: tuple[str, ...] | None = None  # the whole lines, if their numbers may be parts of the names


class _Line(NamedTuple):
    number: int
    text: str
    name: str  # the text without its value and colour
    values: tuple[int, ...] = ()  # more than one is an error, unless the line turns out to be a title or a name
    colour: int | None = None

    @property
    def form(self) -> tuple[bool, bool]:
        return bool(self.values), self.colour is not None


class _BadLine(Exception):
    """A line, and what is wrong with it."""


def find_class_list(root: Path) -> ClassList | None:
    files = {path.name.lower(): path for folder in (root / "train", root) for path in folder.glob("*.*")}
    voc = ClassList("Pascal VOC", tuple(_VOC.split())) if re.fullmatch(r"VOC20\d\d", root.resolve().name) else None
    return next((read_class_list(files[name]) for name in _FILES if name in files), voc)


def read_class_list(path: Path) -> ClassList:
    texts = read_text(path).splitlines()
    if len(texts) > 2 * MAX_CLASSES or max(map(len, texts), default=0) > 1000:
        raise SwinkitError(f"{path} should name up to {MAX_CLASSES:,} classes, one to a line.")
    lines = [
        _Line(number, text, text.strip('",;\t '))
        for number, text in enumerate(texts, 1)
        # LabelMe lists __ignore__, which has no value of its own.
        if re.search(r"\w", text) and not re.match(r"\s*(#(?![0-9a-fA-F]{6}\b)|__ignore__)", text)
    ]
    if path.name.lower() == _ADE20K:
        return _parse_ade20k(path, lines)
    try:
        if (table := _parse_table(lines)) is None:
            table = _parse_numbered(lines) or _parse_names(lines)
        _check(table)
    except _BadLine as fault:
        line, reason = fault.args
        raise SwinkitError(f"{path}, line {line.number}: {line.text!r} {reason}.") from None
    if not table:
        raise SwinkitError(f"{path} names no classes.")
    return ClassList(
        str(path),
        tuple(unicodedata.normalize("NFC", line.name) for line in table),
        tuple(value for line in table for value in line.values) or None,
        tuple(line.colour for line in table if line.colour is not None) or None,
        plain_names=_plain_names(lines) if table[0].values and table[0].colour is None else None,
    )


def _plain_names(lines: list[_Line]) -> tuple[str, ...] | None:
    has_title = re.search(r"(?i)class|label|categor", lines[0].text) and not re.search(r"\d", lines[0].text)
    if has_title or any(re.search(r"[,;:=|\t]", line.name) for line in lines):
        return None
    return tuple(unicodedata.normalize("NFC", line.name) for line in lines)


def _parse_ade20k(path: Path, lines: list[_Line]) -> ClassList:
    """A line has a value, three statistics, and some synonyms."""
    synonyms = [line.text.split(maxsplit=4)[-1] for line in lines[1:]]
    firsts = [re.split("[,;]", names)[0] for names in synonyms]
    names = (first if firsts.count(first) == 1 else whole for first, whole in zip(firsts, synonyms, strict=True))
    return ClassList(str(path), tuple(names), as_ade20k=True)


def _parse_table(lines: list[_Line]) -> list[_Line] | None:
    """The rows of a table whose header has a name, and a value or a colour."""
    for at, header in enumerate(lines[:10]):
        for separator in ",;\t|":
            keys = list(map(header_key, _cells(header, separator)))
            found = {role: [keys.index(name) for name in names if name in keys] for role, names in _COLUMNS.items()}
            columns = {role: indices[0] for role, indices in found.items() if indices}
            if "name" in columns and len(columns) > 1:
                return [_parse_row(line, separator, columns) for line in lines[at + 1 :] if line.text != header.text]
    return None


def _cells(line: _Line, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line.text], delimiter=separator, skipinitialspace=True))]


def _parse_row(line: _Line, separator: str, columns: dict[str, int]) -> _Line:
    cells = _cells(line, separator)
    try:
        row = {role: cells[index] for role, index in columns.items()}
        whole = {role: int(re.sub(r"[.,]0*$", "", row[role])) for role in row.keys() - {"name", "hex"}}
        parts = [whole[primary] for primary in ("red", "green", "blue")] if "red" in whole else []
        if not parts and "hex" in row:
            digits = re.fullmatch("#?([0-9a-fA-F]{6})", row["hex"])
            parts = list(bytes.fromhex(digits[1]) if digits else map(int, re.findall(r"\d+", row["hex"])))
    except (LookupError, ValueError):
        raise _BadLine(line, "does not fill the header's columns with a name and whole numbers") from None
    values = (whole["value"],) if "value" in whole else ()
    return line._replace(name=row["name"] or line.name, values=values, colour=_colour(line, parts) if parts else None)


def _colour(line: _Line, parts: list[int]) -> int:
    if len(parts) != 3 or not all(0 <= part <= 255 for part in parts):
        raise _BadLine(line, "needs a colour as #rrggbb, or as red, green and blue from 0 to 255")
    return colour_code(*parts)


def _parse_numbered(lines: list[_Line]) -> list[_Line]:
    """The lines below any title, with their values or colours. Empty if the numbers are only parts of names."""
    lines = list(map(_parse_line, lines))
    numbered = [line for line in lines if any(line.form)]
    if all(line.colour is None for line in numbered):
        stems = [line.name for line in numbered if line.text.lstrip().startswith(line.name)]
        are_names = len(set(stems)) < len(stems) or 2 * len(numbered) <= len(lines)  # as in "zone 1" and "zone 2"
        if not numbered or (are_names and not all(re.search(r"[,;:=|\t]", line.text) for line in numbered)):
            return []
    titles = lines.index(numbered[0])
    return lines[titles:] if titles <= min(len(numbered), 3) else lines  # more cannot be titles; _check reports them


def _parse_line(line: _Line) -> _Line:
    """A name, with a value and a colour on either side. Three numbers in a row are a colour."""
    text = re.sub(r"^([^:]+:\d+,\d+,\d+):.*", r"\1", line.text)  # CVAT adds parts and actions
    match = _LINE.fullmatch(text)
    assert match
    (before, name, after), values, colours = match.groups(), [], []
    own = re.match(r" \(?\d+\)?(?=[,;:\t\"]|$)", text[match.end(2) :])  # as in "7 zone 2"
    if own and len(re.findall(r"\b(?<!#)\d+\b", after)) in (1, 4) and (before or after[own.end() :]):
        name, after = name + own[0], after[own.end() :]
    for side in before, after:
        words = re.findall(_NUMBER, side)
        colours += [parse_code(word) for word in words if word.startswith("#")]
        numbers = [int(word) for word in words if not word.startswith("#")]
        if len(numbers) >= 3:
            colours.append(_colour(line, numbers[-3:]))
            del numbers[-3:]
        values += numbers
    name += ")" * (name.count("(") > name.count(")"))
    return line._replace(name=name or line.name, values=tuple(values), colour=next(iter(colours), None))


def _parse_names(lines: list[_Line]) -> list[_Line]:
    if len(lines) == 1:
        return [lines[0]._replace(name=name) for name in re.split(r"\s*[,;\t]\s*", lines[0].name)]
    return lines[1:] if lines and header_key(lines[0].name) in _COLUMNS["name"] else lines


def _check(table: list[_Line]) -> None:
    """Two values may share a name, which makes them one class. Two names may not share a value."""
    first: dict[int | str, _Line] = {}
    for line in table:
        if len(line.values) > 1:
            raise _BadLine(line, "has several numbers. Give one value, or red, green and blue, or both")
        if line.form != table[0].form:
            raise _BadLine(
                line, f"is not written like {table[0].text!r}. Give every class a value or a colour, or none"
            )
        key = next((code for code in (*line.values, line.colour) if code is not None), class_key(line.name))
        if (other := first.setdefault(key, line)) is not line:
            raise _BadLine(line, f"repeats {key if isinstance(key, str) else show_code(key)}, from line {other.number}")
