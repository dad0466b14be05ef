"""What every model has besides its layers."""

from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn
from torch.overrides import TorchFunctionMode

from swinkit.models.image_record import ImageRecord
from swinkit.models.preprocessing import Preprocessing

Channel = Annotated[int, Field(ge=0, le=255)]
Palette = tuple[tuple[Channel, Channel, Channel], ...]  # red, green and blue


class Network(nn.Module):
    """Its input is normalised float NCHW of any height and width."""

    task: str  # its config's, or "regress" for a backbone whose outputs are numbers instead of class scores
    is_exported = False  # an ONNX file, which can only be run

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config  # a backbone's or a dense head's
        self.labels: tuple[str, ...] | None = None  # the name of each class
        self.label_ids: tuple[str, ...] | None = None  # a second name for each: a synset, a category id, a mask's value
        self.palette: Palette | None = None  # the colour that each is drawn in
        self.multi_label = False  # whether a classifier's scores are sigmoids instead of a softmax
        self.preprocessing = Preprocessing(size=config.image_size, resize=None).for_new_channels(config.in_channels)
        self.source: Path | None = None  # the file or folder it was loaded from
        self.image_record: ImageRecord | None = None  # None unless `train` made it


def meta_model(config: Any) -> Any:
    """A config's model on the meta device, where tensors have shapes and no memory."""
    with torch.device("meta"), _SkipNormalInit():
        return config.build()


class _SkipNormalInit(TorchFunctionMode):
    """On the meta device `normal_` does nothing, but it imports torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is nn.init.normal_ else func(*args, **kwargs or {})
