"""Other libraries' checkpoints. Each has one `Format`, which recognises, reads and writes that library's."""

from typing import Any

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit.weights.checkpoint import Checkpoint, Unusable
from swinkit.weights.formats import official, openmmlab, timm, torchvision, transformers
from swinkit.weights.formats.base import Format
from swinkit.weights.sources import Folder
from swinkit.weights.state_dicts.reader import BackboneReader
from swinkit.weights.state_dicts.source import Metadata, Source
from swinkit.weights.state_dicts.swin import OUR_SWIN

# Where two libraries' names fit a file equally well, the first is taken.
FORMATS: dict[str, Format] = {
    "timm": timm.FORMAT,
    "official": official.FORMAT,
    "openmmlab": openmmlab.FORMAT,
    "torchvision": torchvision.FORMAT,
    "transformers": transformers.FORMAT,
}
LAYOUTS = [OUR_SWIN, *(layout for each in FORMATS.values() for layout in each.layouts)]


def read_metadata(record: dict[str, Any], folder: Folder) -> Metadata:
    """What a folder's config.json, given as `record`, and the files beside it say about its weights."""
    try:
        for each in FORMATS.values():
            if each.read_metadata and (metadata := each.read_metadata(record, folder)):
                return metadata
    except UsageError as error:
        raise Unusable(f"its config is not valid. {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unusable(f"its config is not as transformers or timm writes it ({error!r:.100}).") from error
    log.warning("Passed over config.json, which is not from swinkit, transformers or timm.")
    return Metadata()


def read(source: Source) -> Checkpoint:
    """The model as it was made, or its backbone if no format reads it whole."""
    for each in FORMATS.values():
        if each.read_whole and (whole := each.read_whole(source, _read_backbone)):
            return whole
    if source.overrides.keep_head and source.overrides.num_classes != 0 and not source.metadata.fields:
        raise Unusable("`keep_head` is for a detector or a segmenter, and this has no decode_head or detector's head.")
    return _read_backbone(source)


def _read_backbone(source: Source) -> Checkpoint:
    return BackboneReader(source, LAYOUTS).read()
