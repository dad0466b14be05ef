"""Checks that GDAL will open only local images for a file, and run no code.

A VRT names other files, and GDAL opens whatever it names: a URL, a description of a web service, or another VRT. The
same holds for the overviews and the mask beside any image.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from swinkit.data.readers.base import HEADER_BYTES, ImageError

MAX_VRT_BYTES = 64 * 2**20

_DRIVERS = {  # by how a file begins
    "GTiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "JP2OpenJPEG": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    "PNG": (b"\x89PNG",),
    "JPEG": (b"\xff\xd8\xff",),
}
# These can name a file, a URL or a driver's option in ways of their own.
_REFUSED_NAMES = {"sourcedataset", "openoptions", "arraysource", "group", "pixelfunctioncode", "subclass"}
_NOT_A_LOCAL_PATH = re.compile(r"^[/\\]vsi|^[/\\]{2}|^[^/\\]{2,}:|://|<", re.IGNORECASE)


def driver_for(header: bytes) -> str | None:
    """GDAL's name for the format, if it is one that GDAL may open."""
    if re.match(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<VRTDataset", header):
        return "VRT"
    return next((driver for driver, starts in _DRIVERS.items() if header.startswith(starts)), None)


def files_behind(path: Path) -> Iterator[tuple[Path, str]]:
    """The file and each one that GDAL may open for it, with its driver. Raises at any that is not a local image."""
    pending, seen = [path], set()
    while pending:
        file = pending.pop()
        if (place := file.parent.resolve() / file.name) in seen:
            continue
        seen.add(place)
        if not file.is_file():
            raise ImageError(f"it needs {file}, and there is no such file")
        with file.open("rb") as handle:
            driver = driver_for(handle.read(HEADER_BYTES))
        if driver is None:
            raise ImageError(f"GDAL would open {file}, which is not a TIFF, JPEG 2000, PNG, JPEG or VRT file")
        if driver == "VRT":
            pending += _sources(file)
        sidecars = (Path(f"{file}{ending}") for ending in (".ovr", ".OVR", ".msk", ".MSK"))
        pending += filter(Path.is_file, sidecars)
        yield file, driver


def _sources(vrt: Path) -> list[Path]:
    """GDAL ignores the case of names, and takes an attribute for an element of the same name."""
    sources = []
    for element in _parse(vrt).iter():
        tag, attributes = _plain(element.tag), {_plain(name): value for name, value in element.attrib.items()}
        kind = attributes.pop("subclass", "VRTSourcedRasterBand")
        refused = ({tag} | attributes.keys()) & _REFUSED_NAMES | attributes.keys() & {"sourcefilename"}
        if refused or kind != "VRTSourcedRasterBand":
            raise ImageError(
                f"{vrt.name} uses {min(refused, default=kind)!r:.40}, and a VRT may only join and crop local images; "
                "convert it to a GeoTIFF with gdal_translate"
            )
        if tag == "sourcefilename":
            name = element.text or ""
            if len(element) or name != name.strip() or _NOT_A_LOCAL_PATH.search(name):
                raise ImageError(f"{vrt.name} names {name!r:.80}, and a VRT may only use local files")
            flags = {value for key, value in element.attrib.items() if _plain(key) == "relativetovrt"}
            if flags not in (set(), {"0"}, {"1"}):
                raise ImageError(f"{vrt.name} has a relativeToVRT that is neither 0 nor 1")
            sources.append(vrt.resolve().parent / name if flags == {"1"} else Path(name).absolute())
    return sources


def _parse(vrt: Path) -> ElementTree.Element:
    if vrt.stat().st_size > MAX_VRT_BYTES:
        raise ImageError(f"{vrt.name} is larger than {MAX_VRT_BYTES // 2**20} MB")
    text = vrt.read_text(encoding="utf-8-sig")
    if re.search(r"<!(?!--)", text):  # GDAL's parser reads these differently
        raise ImageError(f"{vrt.name} has a DOCTYPE or CDATA, and a VRT may only join and crop local images")
    builder = ElementTree.TreeBuilder(insert_comments=True, insert_pis=True)
    return ElementTree.fromstring(text, ElementTree.XMLParser(target=builder))


def _plain(name: object) -> str:
    """Without its namespace, and in lower case."""
    return str(name).rpartition("}")[2].lower()
