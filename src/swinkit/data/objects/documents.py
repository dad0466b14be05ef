"""Parsing the JSON and XML files of annotations. What is malformed raises a ValueError that says why."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from lxml import etree

from swinkit.data.text import MAX_BYTES, read_bytes

Element: TypeAlias = etree._Element

MAX_SPLIT_BYTES = 4 * 2**30  # of a file that describes many images

_XML_OPTIONS = {"resolve_entities": False, "no_network": True, "remove_comments": True, "remove_pis": True}
_XML_PARSER = etree.XMLParser(**_XML_OPTIONS)


def parse_json(file: Path, limit: int = MAX_BYTES, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_bytes(file, limit), object_hook=object_hook)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON, or is cut off ({error})") from None


def parse_xml(file: Path) -> Element:
    """The root element, with every tag in lower case and without its namespace."""
    with _xml_errors():
        root = etree.fromstring(read_bytes(file).lstrip(), _XML_PARSER)  # as bytes, since XML declares its encoding
    _refuse_entities(root)
    for element in root.iter(etree.Element):
        if not (tag := element.tag).islower() or "}" in tag:
            element.tag = tag.rpartition("}")[2].lower()
    return root


def xml_children(file: Path) -> Iterator[Element]:
    """The root's children, one at a time. Each is freed when the next is taken, since a whole tree can be huge."""
    with _xml_errors():
        events = etree.iterparse(io.BytesIO(read_bytes(file, MAX_SPLIT_BYTES).lstrip()), **_XML_OPTIONS)
        for _, element in events:
            if (parent := element.getparent()) is not None and parent.getparent() is None:
                _refuse_entities(parent)
                yield element
                element.clear()
                del parent[: parent.index(element)]


def text_of(element: Element, path: str) -> str | None:
    return element.findtext(path, "").strip() or None


@contextmanager
def _xml_errors() -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        raise ValueError(f"it is not valid XML, or is cut off ({error.msg})") from None


def _refuse_entities(root: Element) -> None:
    """They can name other files, or expand without end."""
    if (declarations := root.getroottree().docinfo.internalDTD) is not None and declarations.entities():
        raise ValueError("it declares an XML entity, which is not allowed in an annotation")
