"""DICOM images, through pydicom. Grey ones are given in their modality's units, with high values bright."""

import os
import re
import struct
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from swinkit.data.readers.base import (
    HEADER_BYTES,
    Display,
    FileReader,
    ImageError,
    Metadata,
    Pixels,
    Size,
    Window,
    check_single,
    check_size,
    crop,
    import_extra,
    without_warnings,
)

# By transfer syntax, imagecodecs' decoders for what pydicom cannot always decode by itself.
_DECODERS = {
    "1.2.840.10008.1.2.4.51": "jpeg_decode",  # 12-bit
    "1.2.840.10008.1.2.4.57": "jpeg_decode",  # lossless
    "1.2.840.10008.1.2.4.70": "jpeg_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
    "1.2.840.10008.1.2.4.90": "jpeg2k_decode",
    "1.2.840.10008.1.2.4.91": "jpeg2k_decode",
    "1.2.840.10008.1.2.4.201": "jpeg2k_decode",  # high-throughput
    "1.2.840.10008.1.2.4.202": "jpeg2k_decode",
    "1.2.840.10008.1.2.4.203": "jpeg2k_decode",
}
_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


class DicomReader(FileReader):
    formats = ("DICOM",)
    suffixes = (".dcm", ".dicom", ".ima")

    @staticmethod
    def recognises(header: bytes) -> bool:
        """Old files have no preamble, and begin with one of the first tags of group 2 or 8."""
        return header[128:132] == b"DICM" or re.match(rb"[\x02\x08]\0[\0-\x16]\0([A-Z]{2}|.\0\0\0)", header) is not None

    def __init__(self, file: BinaryIO) -> None:
        with without_warnings():
            self._tags = tags = _read_tags(file, defer_size=2**16)
            if not tags.get("Rows") or not any(name in tags for name in _PIXEL_DATA):
                raise ImageError("this DICOM file holds no image, or is cut off")
            check_single(int(tags.get("NumberOfFrames") or 1), "frames")
            self._file, self.size = file, (tags.Rows, tags.Columns)
            self._colours = tags.get("PhotometricInterpretation", "MONOCHROME2")
            self.bands = 1 if self._colours.startswith("MONOCHROME") else 3
            self._bits = tags.get("BitsStored") or tags.BitsAllocated
            self._rescale, self._voi = _group(tags, "PixelValueTransformation"), _group(tags, "FrameVOILUT")
            self._padding: np.ndarray | None = None
            depth_sets_white = self._bits < 8 or (self._bits > 8 and self._colours == "RGB")
            self.metadata = Metadata(bits=self._bits if depth_sets_white else None)
            if self.bands == 1:
                self.metadata = replace(self.metadata, display=self._display())

    def read(self, window: Window | None = None, short_side: int | None = None) -> np.ndarray:
        from pydicom.pixels import apply_color_lut

        stored = self._decode()
        if self._colours == "PALETTE COLOR":
            colours = apply_color_lut(stored[..., 0], self._tags)[..., :3]
            return crop((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8), window)
        if (display := self.metadata.display) is None:
            return crop(stored, window)
        if (padding := self._tags.get("PixelPaddingValue")) is not None:
            ends = np.array([padding, self._tags.get("PixelPaddingRangeLimit", padding)]).astype(stored.dtype)
            self._padding = (stored >= ends.min()) & (stored <= ends.max())
        values = self._in_units(stored)
        if not display.hounsfield:
            values = self._with_curve(values)
        if display.inverted_from is not None:
            values = (display.inverted_from - values).astype(values.dtype)
        return crop(values, window)

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        return crop(self._decode(), window), None

    def find_nodata(self, pixels: Pixels, window: Window | None) -> np.ndarray | None:
        return None if self._padding is None else crop(self._padding, window)

    def _decode(self) -> np.ndarray:
        from pydicom.encaps import get_frame
        from pydicom.pixels import convert_color_space, pixel_array

        check_size(self.size, self.bands * max(self._tags.BitsAllocated // 8, 1))
        with without_warnings():
            tags = _read_tags(self._file)
            syntax = tags.file_meta.TransferSyntaxUID
            if syntax not in _DECODERS:
                try:
                    return np.atleast_3d(pixel_array(tags, index=0))
                except NotImplementedError:
                    raise ImageError(f"its DICOM compression, {syntax.name:.60}, is not supported") from None
        frame = get_frame(tags.PixelData, 0, number_of_frames=1)
        stored = _decompress(frame, _DECODERS[syntax], self.size, self.bands)
        if self._colours == "YBR_FULL" and _DECODERS[syntax] != "jpeg_decode":  # which gives RGB itself
            return convert_color_space(stored, "YBR_FULL", "RGB")
        kind = "i" if tags.get("PixelRepresentation") else "u"
        if stored.dtype.kind == kind:
            return stored
        spare = max(8 * stored.itemsize - self._bits, 0)  # the tags decide whether the top stored bit is a sign
        return (stored << spare).view(f"{kind}{stored.itemsize}") >> spare

    def _in_units(self, stored: np.ndarray) -> np.ndarray:
        """After the rescale or the modality's table. Whole numbers stay integers."""
        from pydicom.pixels import apply_modality_lut

        if self._tags.get("ModalityLUTSequence"):
            return apply_modality_lut(stored.astype(np.int32), self._tags)
        slope = _first(self._rescale, "RescaleSlope") or 1.0
        intercept = _first(self._rescale, "RescaleIntercept") or 0.0
        if (slope, intercept) == (1, 0):
            return stored
        is_whole = slope.is_integer() and intercept.is_integer() and stored.itemsize <= 2
        return (stored * slope + intercept).astype(np.int32 if is_whole else np.float32)

    def _window(self) -> tuple[float, float] | None:
        """The first of the file's windows, or the values that its table of grey levels covers."""
        if tables := self._voi.get("VOILUTSequence"):
            entries, first, _ = tables[0].LUTDescriptor
            return first, first + max((entries or 2**16) - 1, 1)
        centre, width = _first(self._voi, "WindowCenter"), _first(self._voi, "WindowWidth")
        function = self._voi.get("VOILUTFunction") or "LINEAR"
        if centre is None or width is None or not width > (function == "LINEAR"):
            return None
        return centre - width / 2, centre + width / 2 - (function == "LINEAR")

    def _with_curve(self, values: np.ndarray) -> np.ndarray:
        """Apply a VOI table or sigmoid inside the window's range, so that linear windowing then gives the result."""
        if (window := self._window()) is None:
            return values
        low, high = window
        if tables := self._voi.get("VOILUTSequence"):
            levels = tables[0].LUTData
            levels = np.frombuffer(levels, "<u2") if isinstance(levels, bytes) else np.array(levels)
            white = 2 ** int(levels.max()).bit_length() - 1  # the declared depth is often larger than the one in use
            brightness = np.interp(values, low + np.arange(len(levels)), levels / max(white, 1))
        elif self._voi.get("VOILUTFunction") == "SIGMOID":
            brightness = 0.5 + 0.5 * np.tanh(2 * (values - (low + high) / 2) / (high - low))
        else:
            return values
        return (low + brightness * (high - low)).astype(np.float32)

    def _display(self) -> Display | None:
        """None for plain 8-bit grey."""
        tags, window, total = self._tags, self._window(), None
        hounsfield = tags.get("Modality") == "CT" and self._bits > 8
        lowest = -(2 ** (self._bits - 1)) if tags.get("PixelRepresentation") else 0
        ends = self._in_units(np.array([lowest, lowest + 2 ** min(self._bits, 32) - 1], np.float64)).tolist()
        if self._colours == "MONOCHROME1":
            total = float(sum(ends))
            window = window and (total - window[1], total - window[0])
        is_plain = ends == [0, 255] and window is None and total is None
        return None if is_plain else Display(hounsfield, window, total)


def is_unnamed_dicom(path: str) -> bool:
    """Whether this is a DICOM file named as scanners name them: with no suffix, or by a UID's numbers."""
    name = os.path.basename(path)  # noqa: PTH119
    if name.upper() == "DICOMDIR" or ("." in name and not name.rpartition(".")[2].isdigit()):
        return False
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return DicomReader.recognises(file.read(HEADER_BYTES))
    except OSError:
        return False


def patient_id(path: str) -> str | None:
    """None if it is blank, or if this is not a DICOM file that can be read. Reading its pixels will then say why."""
    try:
        with open(path, "rb") as file, without_warnings():  # noqa: PTH123
            if not DicomReader.recognises(file.read(HEADER_BYTES)):
                return None
            tags = _read_tags(file, stop_before_pixels=True, specific_tags=["PatientID"])
            return str(tags.get("PatientID") or "").strip() or None
    except Exception:  # a damaged file can raise anything
        return None


def _decompress(frame: bytes, decoder: str, size: Size, bands: int) -> np.ndarray:
    """A frame states a size of its own, and must not take more memory than the tags allow."""
    import imagecodecs

    if decoder == "jpeg2k_decode":  # which decodes before it looks at `out`
        width, height, left, top = struct.unpack_from(">4I", frame, frame.index(b"\xff\x4f\xff\x51") + 8)
        check_size((height - top, width - left))
    stored = np.atleast_3d(getattr(imagecodecs, decoder)(frame, out=bytearray(4 * size[0] * size[1] * bands)))
    if stored.shape != (*size, bands):
        raise ImageError("its compressed pixels do not have the size that its DICOM tags give")
    return stored


def _read_tags(file: BinaryIO, **options: Any) -> Any:
    pydicom = import_extra("pydicom", "medical", "it is a DICOM file")
    file.seek(0)
    tags = pydicom.dcmread(file, force=True, **options)
    if not tags.file_meta.get("TransferSyntaxUID"):
        is_implicit, _ = tags.original_encoding
        uid = pydicom.uid
        tags.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return tags


def _group(tags: Any, name: str) -> Any:
    """Where the tags of a functional group are. Enhanced files nest them, and the others have them at the top."""
    for groups in (tags.get("PerFrameFunctionalGroupsSequence"), tags.get("SharedFunctionalGroupsSequence")):
        if groups and (found := groups[0].get(f"{name}Sequence")):
            return found[0]
    return tags


def _first(tags: Any, name: str) -> float | None:
    """The first number of a tag that may have several, or be blank."""
    if name not in tags or not tags[name].VM:
        return None
    return float(tags[name].value[0] if tags[name].VM > 1 else tags[name].value)
