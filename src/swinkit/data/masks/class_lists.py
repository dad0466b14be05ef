"""The file that names a data set's classes, one to a line, perhaps with each one's value or colour."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swinkit._errors import SwinkitError
from swinkit.data.masks.decoding import colour_code, parse_code, show_code
from swinkit.data.samples import class_key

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
_HEADERS = {"name", "names", "class", "classes", "class name", "class_name", "class names", "label", "labels"}
_APART = r"[\s,;:=|\"()\[\]]"
_NUMBER = r"(?:-?\d{1,9}|#[0-9a-fA-F]{6})"
_LINE = re.compile(rf"{_APART}*((?:{_NUMBER}(?:{_APART}+|$))*)(.*?)((?:{_APART}+{_NUMBER})*){_APART}*")


@dataclass(frozen=True)
class ClassList:
    source: str  # for messages
    names: tuple[str, ...]
    values: tuple[int, ...] | None = None
    colours: tuple[int, ...] | None = None  # as codes
    as_ade20k: bool = False  # the values count from 1, and 0 is unlabelled


class _Line(NamedTuple):
    number: int
    text: str
    name: str  # the text without its value and colour
    value: int | None
    colour: int | None

    @property
    def form(self) -> tuple[bool, bool]:
        return self.value is not None, self.colour is not None


def find_class_list(root: Path) -> ClassList | None:
    files = {path.name.lower(): path for folder in (root / "train", root) for path in folder.glob("*.*")}
    voc = ClassList("Pascal VOC", tuple(_VOC.split())) if re.fullmatch(r"VOC20\d\d", root.resolve().name) else None
    return next((read_class_list(files[name]) for name in _FILES if name in files), voc)


def read_class_list(path: Path) -> ClassList:
    try:
        texts = [text.strip() for text in path.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise SwinkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(texts) > 2 * MAX_CLASSES or max(map(len, texts), default=0) > 1000:
        raise SwinkitError(f"{path} should name up to {MAX_CLASSES:,} classes, one to a line.")
    if path.name.lower() == _ADE20K:  # a value, three statistics, and some synonyms
        synonyms = [text.split(maxsplit=4)[-1] for text in texts if text[:1].isdecimal()]
        firsts = [re.split("[,;]", names)[0] for names in synonyms]
        names = (first if firsts.count(first) == 1 else whole for first, whole in zip(firsts, synonyms, strict=True))
        return ClassList(str(path), tuple(names), as_ade20k=True)
    if len(filled := list(filter(None, texts))) == 1 and not re.search(r"\d|#", filled[0]):
        texts = re.split(r"\s*[,;\t]\s*", filled[0])
    lines = [
        _parse(path, number, text)
        for number, text in enumerate(texts, 1)
        if re.search(r"\w", text) and not re.match(r"#(?![0-9a-fA-F]{6}\b)", text)
    ]
    lines = [line for line in lines if line.name != "__ignore__"]  # LabelMe's, which has no value of its own
    if not lines:
        raise SwinkitError(f"{path} names no classes.")
    table = _table(path, lines)
    if table is None:
        table = [line._replace(name=line.text.strip('",;\t '), value=None, colour=None) for line in lines]
        table = table[table[0].name.lower() in _HEADERS :]
    _check_distinct(path, table)
    return ClassList(
        str(path),
        tuple(unicodedata.normalize("NFC", line.name) for line in table),
        tuple(line.value for line in table if line.value is not None) or None,
        tuple(line.colour for line in table if line.colour is not None) or None,
    )


def _parse(path: Path, number: int, text: str) -> _Line:
    """A name, with a value and a colour on either side. Three numbers in a row are a colour."""
    match = _LINE.fullmatch(re.sub(r"^([^:]+:\d+,\d+,\d+):.*", r"\1", text))  # CVAT adds parts and actions
    assert match
    name, values, colours = match[2], [], []
    for side in match[1], match[3]:
        words = re.findall(_NUMBER, side)
        colours += [parse_code(word) for word in words if word.startswith("#")]
        numbers = [int(word) for word in words if not word.startswith("#")]
        if len(numbers) >= 3:
            if not all(0 <= part <= 255 for part in numbers[-3:]):
                raise SwinkitError(f"{path}, line {number}: red, green and blue go from 0 to 255, in {text!r}.")
            colours.append(colour_code(*numbers[-3:]))
            del numbers[-3:]
        values += numbers
    if values and (len(values) > 1 or (colours and re.match(r" \d+[,;:\t]", match[3]))):  # as in "zone 2"
        name = f"{name} {values.pop()}"
    name += ")" * (name.count("(") > name.count(")"))
    value, colour = next(iter(values), None), next(iter(colours), None)
    return _Line(number, text, name or text, value, colour)


def _table(path: Path, lines: list[_Line]) -> list[_Line] | None:
    """The lines below any title and header, if they give values or colours. None if their numbers are part of names."""
    numbered = [line for line in lines if any(line.form)]
    table = lines[lines.index(numbered[0]) :] if numbered else []
    if not any(line.colour is not None for line in lines):
        are_names = len({line.name for line in numbered}) < len(numbered)  # as in "zone 1" and "zone 2"
        is_marked = all(re.search(r"[,;:=|\t]", line.text) for line in numbered)
        if not is_marked and (are_names or 2 * len(numbered) <= len(lines)):
            return None
    for line in table:
        if line.form != table[0].form:
            raise SwinkitError(
                f"{path}, line {line.number}: {line.text!r} is not written like {table[0].text!r}. "
                "Give every class a value or a colour, or none."
            )
    return table or None


def _check_distinct(path: Path, table: list[_Line]) -> None:
    """Two values may share a name, which makes them one class. Two names may not share a value."""
    first: dict[int | str | None, _Line] = {}
    for line in table:
        key = next((code for code in (line.value, line.colour) if code is not None), class_key(line.name))
        if (other := first.setdefault(key, line)) is not line:
            what = repr(line.name) if isinstance(key, str) else show_code(key)
            raise SwinkitError(f"{path}: lines {other.number} and {line.number} both give {what}.")
