"""A run's files. Writing `state.safetensors` is the commit point: a run resumes from what that file holds."""

import json
import shutil
import sqlite3
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from swinkit import weights
from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path
from swinkit.data.datasets import HELD_OUT
from swinkit.tasks.options import FlatOptions, read_config
from swinkit.training.schedule import best_epoch
from swinkit.weights.sources import WEIGHT_FILES

FORMAT_VERSION = 1

_STATE, _CONFIG, _IDENTITY, _METRICS = "state.safetensors", "config.toml", "run.json", "metrics.jsonl"
_TEST, _LOCK, _SCRATCH = "test.json", ".lock", ".swinkit-"
# In the order of deletion, so that a run which is half deleted cannot be resumed.
_ENTRIES = (_STATE, _CONFIG, "report.html", _TEST, HELD_OUT, "tensorboard", "best", "last", _METRICS, _IDENTITY)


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


State = tuple[RunProgress, dict[str, dict[str, Tensor]]]  # tensors by part: model, average, optimizer


class RunSummary(NamedTuple):
    """A run's options and results so far."""

    options: FlatOptions
    fingerprint: str
    history: list[dict[str, Any]]
    test_metrics: dict[str, Any]  # empty unless the present best weights have been scored


class RunFolder:
    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise UsageError("Either resume a run or overwrite it, not both.")
        self.path, self.resume, self.overwrite = path, resume, overwrite
        self._lock: sqlite3.Connection | None = None

    def check(self) -> None:
        """Refuse a folder that is in use, or whose contents would be lost. Writes nothing."""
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
        if _STATE not in names and names & {_METRICS, "best"}:
            raise SwinkitError(
                f"{self.path} has lost its {_STATE}, so it cannot be resumed. "
                f"To go on from its weights, start another run with --model {self.path}."
            )

    def saved_options(self) -> FlatOptions | None:
        return read_config(self.path / _CONFIG) if self.resume and (self.path / _CONFIG).exists() else None

    def identity(self) -> dict[str, Any]:
        """The data and total batch that the run started with. Empty for a run that has not started."""
        path = self.path / _IDENTITY
        if not (self.resume and path.exists()):
            return {}
        try:
            identity = json.loads(path.read_bytes())
            newer = identity["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SwinkitError(f"{path} is damaged: {error}.") from error
        if newer:
            raise SwinkitError(f"{self.path} was written by a newer swinkit. Upgrade to resume it.")
        return identity

    def summary(self) -> RunSummary:
        """Reads only small files and takes no lock, so the run may be in progress."""
        if not (identity := self.identity()):
            raise UsageError(f"{self.path} is not a run folder, which is what `swinkit train --out` makes.")
        if not (path := self.path / _METRICS).exists():
            raise SwinkitError(f"{self.path} has not finished an epoch yet.")
        options, test = read_config(self.path / _CONFIG), {}
        try:
            history = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
            best = best_epoch(history, options.metric)
            if (path := self.path / _TEST).exists() and (scored := json.loads(path.read_bytes()))["epoch"] == best:
                test = scored["metrics"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise SwinkitError(f"{path} is damaged: {error}.") from error
        return RunSummary(options, identity["fingerprint"], history, test)

    def record_test(self, epoch: int, metrics: dict[str, Any]) -> None:
        self.write(_TEST, json.dumps({"epoch": epoch, "metrics": metrics}) + "\n")

    def has_state(self) -> bool:
        return self.resume and (self.path / _STATE).exists()

    def begin(self, options: FlatOptions, identity: dict[str, Any]) -> None:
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
        self.write(_IDENTITY, json.dumps({"format_version": FORMAT_VERSION, **identity}, indent=2) + "\n")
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

    def publish(self, history: list[dict[str, Any]], best: nn.Module | None) -> None:
        """Write `best/` and the metrics after a commit. Resuming does it again, in case it was cut short."""
        if best is not None:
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
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise SwinkitError(f"{path} is damaged ({error}). Start another run with --model {self.path}.") from error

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
