"""One look at the names in a data set's folders, which every layout shares."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH118

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from swinkit._errors import SwinkitError
from swinkit._files import expand_home
from swinkit.data.files import Listing, scan_folder
from swinkit.data.options import DataOptions

T = TypeVar("T")

MAX_DEPTH = 100  # of nested folders


@dataclass(frozen=True, eq=False)
class Survey:
    """What the user gave and asked for, with the listings of the folders, each made once."""

    path: str  # a folder or a file
    task: str | None = None
    options: DataOptions = field(default_factory=DataOptions)
    as_released: bool = False  # read as version 0.1 did, so that its runs resume on the same labels
    model_classes: Any = None  # a ClassList, for masks that come with none
    whole_scenes: bool = False  # cut a scene into blocks only if it is too large to hold
    _listings: dict[str, Listing | None] = field(default_factory=dict, repr=False)

    @cached_property
    def is_folder(self) -> bool:
        return Path(self.path).is_dir()

    @cached_property
    def images(self) -> Path | None:
        """The folder that --images names."""
        return (self.options.images and self.existing_folder(self.options.images, "--images")) or None

    def locate_folder(self, written: str) -> Path | None:
        """A folder that an option names: inside the data's own, or else from the working folder."""
        base, written = Path(self.path) if self.is_folder else Path(self.path).parent, expand_home(written)
        return next((folder for folder in (base / written, Path(written)) if folder.is_dir()), None)

    def existing_folder(self, written: str, flag: str) -> Path:
        if not (folder := self.locate_folder(written)):
            raise SwinkitError(f"{flag} is {written}, and there is no such folder here or in {self.path}.")
        return folder

    def listing(self, folder: str | Path) -> Listing:
        """Empty if the folder cannot be listed."""
        return self._scan(os.fspath(folder)) or Listing([], [], [])

    def _scan(self, folder: str) -> Listing | None:
        if folder not in self._listings:
            try:
                self._listings[folder] = scan_folder(folder)
            except OSError:
                self._listings[folder] = None
        return self._listings[folder]

    def below(
        self, folder: str | Path, ancestors: frozenset[str] = frozenset()
    ) -> Iterator[tuple[str, Listing | None]]:
        """A folder and those inside it, each with its listing, or None if it cannot be listed.

        Links are followed, except to the real paths in `ancestors` or back to a folder on the way.
        """
        folder = os.fspath(folder)
        if (real := os.path.realpath(folder)) in ancestors:
            return
        if len(ancestors) > MAX_DEPTH:
            raise SwinkitError(f"{folder} lies more than {MAX_DEPTH} folders deep, which is the limit.")
        yield folder, self._scan(folder)
        for name in self.listing(folder).folders:
            yield from self.below(os.path.join(folder, name), ancestors | {real})

    def walk(self, folder: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
        """The images in a folder and below it. One that cannot be listed is itself yielded, to be reported."""
        for inner, listing in self.below(folder, ancestors):
            prefix = os.path.join(inner, "")
            yield from [inner] if listing is None else (prefix + name for name in listing.images)

    @cached_property
    def folders(self) -> dict[str, Listing]:
        """Every folder of the data, from the top down. Empty if the user gave a file."""
        return {folder: listing for folder, listing in self.below(self.path) if listing} if self.is_folder else {}

    def once(self, look: Callable[["Survey"], T]) -> T:
        """`look(self)`, cached, for a search that several layouts need."""
        if look not in self._results:
            self._results[look] = look(self)
        return self._results[look]

    @cached_property
    def _results(self) -> dict[Any, Any]:
        return {}
