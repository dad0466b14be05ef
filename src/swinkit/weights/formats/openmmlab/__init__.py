"""mmdet and mmseg, 2.x and 3.x, and the Swin authors' forks of them: whole detectors and segmenters, or a backbone."""

from functools import partial

from swinkit.weights.formats.base import Format
from swinkit.weights.formats.openmmlab import backbone, reading, writing
from swinkit.weights.state_dicts.atss import ATSSLayout
from swinkit.weights.state_dicts.rcnn import RCNNLayout
from swinkit.weights.state_dicts.sparse_rcnn import SparseRCNNLayout
from swinkit.weights.state_dicts.upernet import UperNetLayout

HEAD_LAYOUTS = [RCNNLayout(), ATSSLayout(), SparseRCNNLayout(), UperNetLayout()]

_WHOLE_WRITERS = {head: partial(writing.write_whole, layout) for layout in HEAD_LAYOUTS for head in layout.heads}

FORMAT = Format(
    layouts=[backbone.SWIN],
    read_whole=partial(reading.read_whole, HEAD_LAYOUTS),
    writers={"swin": writing.write_backbone, **_WHOLE_WRITERS},
    file_key="state_dict",
)
