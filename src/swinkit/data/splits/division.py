"""A data set's images, each with the split that it goes to."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from swinkit.data.samples import LabelledData, Samples

D = TypeVar("D", bound=LabelledData)

NAMES = ("train", "val", "test")
TRAIN, VAL, TEST, LEFT_OUT = range(4)


@dataclass
class Division:
    samples: Samples  # of all the splits, joined
    given: np.ndarray  # (N,): the split that the data puts each in. Unsplit data is all TRAIN
    sides: np.ndarray  # (N,): the split that the run puts it in, or LEFT_OUT

    @staticmethod
    def as_given(data: LabelledData) -> "Division":
        codes = [TRAIN if name == "all" else NAMES.index(name) for name in data.splits]
        given = np.repeat(np.array(codes, np.uint8), list(map(len, data.splits.values())))
        return Division(Samples.joined(*data.splits.values()), given, given.copy())

    @property
    def holds_out(self) -> bool:
        """Whether any validation image was drawn from the training ones."""
        return bool(((self.sides == VAL) & (self.given == TRAIN)).any())

    def apply(self, data: D) -> D:
        left_out = self._by_split(np.where(self.sides == LEFT_OUT, self.given, LEFT_OUT))
        return replace(data, splits=self._by_split(self.sides), left_out=left_out)

    def _by_split(self, codes: np.ndarray) -> dict[str, Samples]:
        return {name: self.samples.select(codes == code) for code, name in enumerate(NAMES) if code in codes}
