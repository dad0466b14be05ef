"""The record of the images that a model was trained and validated on, and looking images up in it."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._files import atomic_path
from swinkit.data.samples import Samples
from swinkit.data.splits.contents import UNKNOWN, content_keys, file_sizes, window_keys
from swinkit.models.image_record import KEY_BYTES, ImageRecord

HELD_OUT = "held_out.json"  # in a run folder

_SPARE_BITS = np.uint64(64 - 8 * KEY_BYTES)
_SOME_WINDOW = np.uint64(0x9E3779B97F4A7C15)  # XORed with a file's key to record that some window of it was seen


class Seen(NamedTuple):
    """Boolean masks of the samples."""

    trained: np.ndarray
    validated: np.ndarray


class Memory(NamedTuple):
    """Which images a model has seen. A format 1 model has no record, only its run's list of held-out files."""

    record: ImageRecord | None = None
    held_out: Path | None = None

    @staticmethod
    def of(record: ImageRecord | None, source: Path | None) -> "Memory":
        run = None if record else run_folder_of(source)
        return Memory(record, run / HELD_OUT if run and (run / HELD_OUT).is_file() else None)

    @property
    def is_empty(self) -> bool:
        return not (self.record or self.held_out)

    def recall(self, samples: Samples) -> Seen:
        if self.record:
            keys = content_keys(samples)
            return Seen(*(_is_among(samples, keys, known) for known in (self.record.trained, self.record.validated)))
        if self.held_out and (held := _find_held_out(samples, self.held_out)) is not None:
            return Seen(~held, held)
        return Seen(*np.zeros((2, len(samples)), bool))


def extend_record(record: ImageRecord | None, train: Samples, val: Samples | None) -> ImageRecord:
    """The record of a model after one more run."""
    record = record or ImageRecord()
    trained = np.union1d(_unpack(record.trained), _keys_to_record(train))
    validated = np.union1d(_unpack(record.validated), _keys_to_record(val or train.select(slice(0))))
    return ImageRecord(_pack(trained), _pack(np.setdiff1d(validated, trained)))


def save_held_out(samples: Samples, run: Path) -> None:
    sizes = {samples.name(index): size or None for index, size in enumerate(file_sizes(samples).tolist())}
    with atomic_path(run / HELD_OUT, overwrite=True) as draft:
        draft.write_text(json.dumps({"format": 1, "sizes": sizes}, indent=0), encoding="utf-8")


def read_held_out(path: Path) -> dict[str, int | None]:
    """The files' sizes by their names."""
    try:
        return dict(json.loads(path.read_bytes())["sizes"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise SwinkitError(f"{path} is damaged ({error}), so the run's validation images are not known.") from error


def run_folder_of(source: Path | None) -> Path | None:
    """The folder that holds the run's records, if a model with this source came from a run."""
    if source is None:
        return None
    folder = source.parent if source.is_file() else source
    return folder.parent if folder.name in ("best", "last") else folder


def _find_held_out(samples: Samples, path: Path) -> np.ndarray | None:
    """None if most of the listed files are absent. Sizes must match too, since many sets number their files alike."""
    sizes = read_held_out(path)
    named = np.array([samples.name(index) in sizes for index in range(len(samples))], bool)
    found = samples.select(named)
    same = sum(size == sizes[found.name(index)] for index, size in enumerate(file_sizes(found).tolist()))
    return named if same > len(sizes) / 2 else None


def _keys_to_record(samples: Samples) -> np.ndarray:
    keys = content_keys(samples)
    known = keys != UNKNOWN
    scenes = keys[known & (samples.windows is not None)] ^ _SOME_WINDOW
    return np.r_[window_keys(samples, keys)[known], scenes] >> _SPARE_BITS


def _is_among(samples: Samples, keys: np.ndarray, packed: bytes) -> np.ndarray:
    """A window has been seen if its whole file has, and a whole file if any window of it has."""
    others = keys ^ _SOME_WINDOW if samples.windows is None else window_keys(samples, keys)
    return np.isin(np.c_[keys, others] >> _SPARE_BITS, _unpack(packed)).any(1) & (keys != UNKNOWN)


def _pack(keys: np.ndarray) -> bytes:
    return keys.astype(">u8").view(np.uint8).reshape(-1, 8)[:, -KEY_BYTES:].tobytes()


def _unpack(packed: bytes) -> np.ndarray:
    padded = np.pad(np.frombuffer(packed, np.uint8).reshape(-1, KEY_BYTES), ((0, 0), (8 - KEY_BYTES, 0)))
    return padded.view(">u8").ravel().astype(np.uint64)
