"""transformers' Swin, Swin V2, ViT, DeiT, DINOv2, ResNet and UperNet, which come as folders."""

from swinkit.weights.formats.base import Format
from swinkit.weights.formats.transformers import names, reading, writing

FORMAT = Format(
    layouts=[
        *(names.layout_of(kind, has_head=True) for kind in names.MODEL_TYPES),
        *(names.layout_of(kind, has_head=False) for kind in ("swin", "vit", "dinov2", "resnet")),
    ],
    read_whole=reading.read_whole,
    read_metadata=reading.read_metadata,
    writers={
        "swin": writing.write_swin,
        "vit": writing.write_vit,
        "dinov2": writing.write_dinov2,
        "resnet": writing.write_resnet,
        "upernet": writing.write_upernet,
    },
    writes_files=False,
    folder_call=writing.folder_call,
    stores_multi_label=True,
)
