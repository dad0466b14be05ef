"""A run's files. Writing `state.safetensors` is the commit point: a run resumes from what that file holds."""

import json
import os
import shutil
import sqlite3
import zlib
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from swinkit import weights
from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path, write_errors
from swinkit._validation import Positive, validate
from swinkit.data.splits.seen import HELD_OUT
from swinkit.tasks.options import FlatOptions, read_config
from swinkit.training.schedule import best_epoch
from swinkit.weights.sources import WEIGHT_FILES

FORMAT_VERSION = 2  # a run keeps the version that it began with, since each has its own fingerprint

_STATE, _CONFIG, _IDENTITY, _METRICS = "state.safetensors", "config.toml", "run.json", "metrics.jsonl"
_TEST, _LOCK, _SCRATCH = "test.json", ".lock", ".swinkit-"
# In the order of deletion, so that a run which is half deleted cannot be resumed.
_ENTRIES = (_STATE, _CONFIG, "report.html", _TEST, HELD_OUT, "tensorboard", "best", "last", _METRICS, _IDENTITY)
_DAMAGE = (OSError, ValueError, LookupError, TypeError, RecursionError, zlib.error)  # what reading a bad file raises
_MAX_IMAGES = 2**30


class Identity(NamedTuple):
    """What a run must find again in order to resume: run.json."""

    format_version: int
    data: str
    fingerprint: str
    total_batch: int
    sides: bytes | None = None  # each image's split, as `Division` numbers them. Version 1 has only held_out.json
    reading: dict[str, Any] | None = None  # the layout and the files that were chosen. Version 1 has none

    def to_json(self) -> str:
        sides = self.sides and b64encode(zlib.compress(self.sides)).decode()
        return json.dumps(self._asdict() | {"sides": sides}, indent=2) + "\n"

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Identity":
        hints = {"format_version": Positive, "data": str, "fingerprint": str, "total_batch": Positive}
        fields = {name: validate(name, record[name], hint) for name, hint in hints.items()}
        if fields["format_version"] > 1 or record.get("sides"):
            fields["sides"] = zlib.decompressobj().decompress(b64decode(record["sides"]), _MAX_IMAGES)
            fields["reading"] = validate("reading", record["reading"], dict[str, Any])
        return Identity(**fields)


@dataclass
class EpochTotals:
    """Running totals of the epoch in progress."""

    steps: int = 0
    images: int = 0
    loss_sum: float = 0.0
    skipped_steps: int = 0
    seconds: float = 0.0


@dataclass
class RunProgress:
    """All of a run's state but its tensors."""

    history: list[dict[str, Any]] = field(default_factory=list)  # a line for each finished epoch
    totals: EpochTotals = field(default_factory=EpochTotals)
    skipped_in_a_row: int = 0
    unreadable: list[str] = field(default_factory=list)
    loss_scale: dict[str, Any] = field(default_factory=dict)


State = tuple[RunProgress, dict[str, dict[str, Tensor]]]  # tensors by part: model, average, optimizer, top


class RunSummary(NamedTuple):
    """A run's options and results so far."""

    options: FlatOptions
    fingerprint: str
    history: list[dict[str, Any]]
    test: dict[str, Any]  # test.json; empty unless the present best weights have been scored


class RunFolder:
    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise UsageError("Either resume a run or overwrite it, not both.")
        self.path, self.resume, self.overwrite = path, resume, overwrite
        self._lock: sqlite3.Connection | None = None

    def check(self) -> None:
        """Refuse a folder that is in use, or whose contents would be lost. Writes nothing."""
        with write_errors(self.path):
            self._check()

    def _check(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file, and a run needs a folder.")
        if (self.path / _LOCK).exists():
            self._take_lock()
        names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith(".")}
        if _IDENTITY not in names:
            # Weights would be loaded in place of the run's. Some file systems take Best for best.
            if clashes := sorted(name for name in names if name.lower() in (*_ENTRIES, *WEIGHT_FILES)):
                raise UsageError(
                    f"{self.path} holds no run, and its {clashes[0]} is in the way. Choose another folder."
                )
            if names and not (self.resume or self.overwrite):
                raise UsageError(
                    f"{self.path} is not empty and holds no run. Choose another folder, or add --overwrite."
                )
            return
        if self.overwrite:
            return
        if not self.resume:
            raise UsageError(
                f"{self.path} already holds a run. Continue it with --resume, or replace it with --overwrite."
            )
        self.identity()
        if _STATE in names:
            self._check_whole()
        if _STATE not in names and names & {_METRICS, "best"}:
            raise SwinkitError(
                f"{self.path} has lost its {_STATE}, so it cannot be resumed. "
                f"To go on from its weights, start another run with --model {self.path}."
            )

    def _check_whole(self) -> None:
        """Without these, the run would go on with default options or a guessed preprocessing."""
        for name in _CONFIG, "last/config.json":
            if not (self.path / name).exists():
                raise SwinkitError(f"{self.path} has lost its {name}, so it cannot be resumed.")
        if read_config(self.path / _CONFIG).tensorboard is None:  # every run writes this option last
            raise SwinkitError(f"{self.path / _CONFIG} is cut off, so the run cannot be resumed.")

    def saved_options(self) -> FlatOptions | None:
        return read_config(self.path / _CONFIG) if self.resume and (self.path / _CONFIG).exists() else None

    def identity(self) -> Identity | None:
        """None for a run that has not started."""
        path = self.path / _IDENTITY
        if not (self.resume and os.path.exists(path)):  # noqa: PTH110 (Path.exists can raise)
            return None
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] > FORMAT_VERSION:
                raise SwinkitError(f"{self.path} was written by a newer swinkit. Upgrade to resume it.")
            return Identity.from_record(record)
        except _DAMAGE as error:
            raise _damaged(path, error) from error

    def summary(self) -> RunSummary:
        """Reads only small files and takes no lock, so the run may be in progress."""
        if not (identity := self.identity()):
            raise UsageError(f"{self.path} is not a run folder, which is what `swinkit train --out` makes.")
        if not (path := self.path / _METRICS).exists():
            raise SwinkitError(f"{self.path} has not finished an epoch yet.")
        options, test = read_config(self.path / _CONFIG), {}
        try:
            history = [_checked_line(line) for line in path.read_bytes().splitlines() if line.strip()]
            best = best_epoch(history, options.metric)
            if (path := self.path / _TEST).exists() and (scored := json.loads(path.read_bytes()))["epoch"] == best:
                test = {"metrics": dict(scored["metrics"]), "intervals": dict(scored.get("intervals", {}))}
        except _DAMAGE as error:
            raise _damaged(path, error) from error
        return RunSummary(options, identity.fingerprint, history, test)

    def record_test(self, scores: dict[str, Any]) -> None:
        self.write(_TEST, json.dumps(scores) + "\n")

    def has_state(self) -> bool:
        return self.resume and (self.path / _STATE).exists()

    def begin(self, options: FlatOptions, identity: Identity) -> None:
        """Lock and set up the folder. An old run is deleted only here, once the new one is known to be valid."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            self.check()
            old_entries = [self.path / name for name in _ENTRIES] if self.overwrite else []
            for entry in [*old_entries, *self.path.glob(f"{_SCRATCH}*"), *self.path.glob(f"*/{_SCRATCH}*")]:
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink(missing_ok=True)
        except OSError as error:
            raise SwinkitError(f"Could not write {self.path}: {error.strerror}.") from error
        self.write(_IDENTITY, identity.to_json())
        self.write(_CONFIG, options.to_toml())

    def commit(self, state: State, last: nn.Module) -> None:
        """`last/` goes first, since resuming builds the model from it and then takes the weights from the state."""
        weights.save(last, self.path / "last", overwrite=True)
        progress, parts = state
        record = asdict(progress)
        record["tally"] = record.pop("totals")  # its key in format 1
        tensors = {f"{part}/{name}": t.cpu().contiguous() for part, named in parts.items() for name, t in named.items()}
        with atomic_path(self.path / _STATE, overwrite=True) as draft:
            try:
                save_file(tensors, draft, {"position": json.dumps(record)})
            except SafetensorError as error:
                raise OSError(error) from error
            shutil.copymode(self.path / _CONFIG, draft)  # safetensors makes its files private

    def publish(self, history: list[dict[str, Any]], best: nn.Module) -> None:
        """Write `best/` and the metrics after a commit. Resuming does it again, in case it was cut short."""
        weights.save(best, self.path / "best", overwrite=True)
        self.write(_METRICS, "".join(json.dumps(line, allow_nan=False) + "\n" for line in history))

    def read_state(self) -> State:
        path = self.path / _STATE
        parts: dict[str, dict[str, Tensor]] = {}
        try:
            with safe_open(path, "pt") as file:
                record = json.loads(file.metadata()["position"])
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    part, _, name = key.partition("/")
                    parts.setdefault(part, {})[name] = file.get_tensor(key)
            totals = EpochTotals(**record.pop("tally"))
            return RunProgress(totals=totals, **record), parts
        except (*_DAMAGE, SafetensorError) as error:
            raise self.damaged_state(error) from error

    def damaged_state(self, error: Exception) -> SwinkitError:
        reason = " ".join(str(error).split())[:300]
        return SwinkitError(f"{self.path / _STATE} is damaged ({reason}). Start another run with --model {self.path}.")

    def write(self, name: str, text: str) -> None:
        with atomic_path(self.path / name, overwrite=True) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    def release(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def _take_lock(self) -> None:
        """SQLite's lock works on every system and ends with its process: unlike `flock`, workers don't inherit it."""
        if self._lock:
            return
        try:
            self._lock = sqlite3.connect(self.path / _LOCK, timeout=0.5)
            self._lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            self.release()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SwinkitError(f"{self.path} is in use by another training process.") from None
            raise SwinkitError(f"Could not lock {self.path}: {error}.") from error


def _checked_line(text: bytes) -> dict[str, Any]:
    line = dict(json.loads(text))
    for name, hint in {"epoch": Positive, "seconds": float}.items():
        validate(name, line[name], hint)
    return line


def _damaged(path: Path, error: Exception) -> SwinkitError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return SwinkitError(f"{path} is damaged: {reason}.")
