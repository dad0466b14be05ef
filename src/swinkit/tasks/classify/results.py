"""A classifier's answer for one image: as an object and as a picture."""

from dataclasses import asdict, dataclass
from typing import Any

from PIL import Image, ImageDraw
from torch import Tensor

from swinkit.models import Backbone
from swinkit.tasks.classify.metrics import THRESHOLD
from swinkit.tasks.drawing import font, truncate_text

TOP_K = 5


@dataclass(frozen=True)
class Label:
    label: str
    index: int
    score: float


@dataclass(frozen=True)
class Classification:
    path: str | None  # None for an image given in memory
    labels: tuple[Label, ...] = ()  # best first
    error: str | None = None  # why the image could not be read

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "labels": [asdict(label) for label in self.labels]}


def scores_of(model: Backbone, logits: Tensor) -> Tensor:
    return logits.sigmoid() if model.multi_label else logits.softmax(dim=-1)


def draw(result: Classification, picture: Image.Image) -> Image.Image:
    """The picture above a bar for each leading label."""
    labels, line, typeface = labels_to_show(result.labels), 26, font()
    width = max(picture.width, 360)
    page = Image.new("RGB", (width, picture.height + line * len(labels) + 8), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for rank, label in enumerate(labels):
        middle = picture.height + 4 + line * rank + line // 2
        pen.rectangle((4, middle - 11, width - 5, middle + 11), fill="#f0f2f5")
        pen.rectangle((4, middle - 11, 4 + (width - 9) * label.score, middle + 11), fill="#a8cdf0")
        text = truncate_text(label.label, typeface, width - 90)
        pen.text((10, middle), text, fill="black", font=typeface, anchor="lm")
        pen.text((width - 10, middle), f"{label.score:.1%}", fill="black", font=typeface, anchor="rm")
    return page


def labels_to_show(labels: tuple[Label, ...]) -> list[Label]:
    """The labels worth showing a person: the first few, and every other that the model says yes to."""
    return [label for rank, label in enumerate(labels) if rank < TOP_K or label.score >= THRESHOLD]
