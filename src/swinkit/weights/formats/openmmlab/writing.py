"""Writes a checkpoint as mmengine does, with the config that builds its model."""

from dataclasses import replace
from typing import Any

from swinkit._log import log
from swinkit.models import SwinConfig
from swinkit.weights.checkpoint import Checkpoint
from swinkit.weights.formats.base import Converted, counted_from_one, require_same_shift
from swinkit.weights.formats.openmmlab import backbone, config_text, pipeline
from swinkit.weights.state_dicts.head import HeadLayout
from swinkit.weights.state_dicts.settings import as_written

# For each task: the library, its class that opens a checkpoint, its visualiser, and its plainest data set.
_LIBRARIES = {
    "detect": ("mmdet", "DetInferencer", "DetLocalVisualizer", "CocoDataset"),
    "segment": ("mmseg", "MMSegInferencer", "SegLocalVisualizer", "BaseSegDataset"),
}


def write_whole(layout: HeadLayout, checkpoint: Checkpoint, config: Any) -> Converted:
    model = as_written({"backbone": backbone.describe(config.backbone)} | layout.describe(config))
    require_same_shift(config.backbone, "OpenMMLab")
    state = backbone.write(checkpoint.backbone()) | layout.write(checkpoint.state, config)

    preprocessing = checkpoint.preprocessing
    preprocessor, steps = pipeline.describe(preprocessing, config.task, getattr(config, "pad_multiple", 1))
    if preprocessing.interpolation != "opencv" and len(steps) > 2:
        log.warning("OpenMMLab will resize images without this model's antialiasing, so its results will differ.")
    library, inferencer, visualiser, dataset = _LIBRARIES[config.task]
    names = {"classes": checkpoint.labels or tuple(map(str, range(config.num_classes)))}
    colours = {"palette": [list(colour) for colour in checkpoint.palette]} if checkpoint.palette else {}
    text = config_text.to_text(
        {
            "default_scope": library,
            "model": model | {"data_preprocessor": preprocessor, "train_cfg": None},
            "test_pipeline": steps,
            "test_dataloader": {"dataset": {"type": dataset, "pipeline": steps}},
            "visualizer": {"type": visualiser, "name": "visualizer"},
        }
    )
    from_one = config.task == "segment" and checkpoint.label_ids == counted_from_one(config.num_classes)
    meta = {"cfg": text, "dataset_meta": names | colours | ({"reduce_zero_label": True} if from_one else {})}
    return Converted(state, f"{library}.apis.{inferencer}", {"model": None}, meta=meta)


def write_backbone(checkpoint: Checkpoint, config: SwinConfig) -> Converted:
    """For a config's `init_cfg`, which starts a detector or a segmenter from it. Missing output norms start fresh."""
    arguments = as_written(backbone.describe(config))
    del arguments["type"]
    if config.num_classes:
        log.warning("OpenMMLab's Swin is a backbone, so the classifier's head is left out.")
    state = {key: tensor for key, tensor in checkpoint.state.items() if not key.startswith("head.")}
    return Converted(backbone.write(replace(checkpoint, state=state)), "mmdet.models.SwinTransformer", arguments)
