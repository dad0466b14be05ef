"""How a config prepares an image: its test pipeline and, from 3.x, its data preprocessor."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from swinkit._validation import Positive, to_tuple
from swinkit.models import Preprocessing
from swinkit.weights.presets import MMDET_COCO, MMSEG_ADE20K
from swinkit.weights.state_dicts.settings import Free, OneOf, Settings

_Numbers = tuple[float, ...]
_NO_EFFECT = (  # on the pixels of a test image
    *("LoadAnnotations", "RandomFlip", "ImageToTensor", "DefaultFormatBundle", "Collect"),
    *("PackDetInputs", "PackSegInputs"),
)
_STEPS = {
    "LoadImageFromFile": dict.fromkeys(
        ("to_float32", "color_type", "channel_order", "imdecode_backend", "file_client_args", "backend_args"), Free()
    ),
    "MultiScaleFlipAug": {
        "scale": Free(),
        "transforms": Free(),
        "flip_direction": Free(),
        "flip": False,
        "img_ratios": OneOf(None, 1.0, [1.0]),
        "scale_factor": OneOf(None, 1.0, [1.0]),
    },
    "Resize": {"scale": Free(), "keep_ratio": True, "interpolation": "bilinear", "backend": "cv2"},
    "Normalize": dict.fromkeys(("mean", "std", "to_rgb"), Free()),
    "Pad": {"size_divisor": Free(), "pad_val": 0, "seg_pad_val": Free()},
}
_PREPROCESSOR = {
    "type": OneOf("DetDataPreprocessor", "SegDataPreProcessor"),
    "pad_value": 0,
    **dict.fromkeys(("mean", "std", "bgr_to_rgb", "rgb_to_bgr", "pad_size_divisor"), Free()),
    # Only training reads these.
    **dict.fromkeys(("size", "size_divisor", "pad_val", "seg_pad_val", "batch_augments"), Free()),
    **dict.fromkeys(("pad_mask", "mask_pad_value", "pad_seg", "seg_pad_value", "boxtype2tensor"), Free()),
    "non_blocking": Free(),
}


@dataclass
class Pipeline:
    preprocessing: Preprocessing
    pad_multiple: int = 32  # of a detector
    is_bgr: bool = False  # the weights take blue first
    lacking: list[str] = field(default_factory=list)  # the settings that these do not follow
    assumed: list[str] = field(default_factory=list)  # "size", "mean" and "std", where the config does not say


def read(config: Settings, task: str) -> Pipeline:
    """What a config does not say is as in the published models."""
    pipeline = Pipeline(MMDET_COCO if task == "detect" else MMSEG_ADE20K)
    steps = {}
    for step in _steps(_test_pipeline(config, task)):
        kind = step.get("type", "")
        if kind in _NO_EFFECT:
            continue
        # Padding must come last, so that its zeros are normalised values.
        is_misplaced = kind in steps or (kind == "Pad" and (task != "detect" or "Normalize" not in steps))
        if kind in _STEPS and not is_misplaced:
            steps[kind] = step
            pipeline.lacking += step.differences(_STEPS[kind], is_partial=True)
        else:
            pipeline.lacking.append(f"{step.path}.type={kind!r:.60}")
    preprocessor = config["model.data_preprocessor"]
    if preprocessor:
        pipeline.lacking += preprocessor.differences(_PREPROCESSOR, is_partial=True)
    _read_sizes(pipeline, steps, config, task)
    _read_colours(pipeline, steps, preprocessor, is_whole=bool(steps) and "_base_" not in config.value)
    if preprocessor.get("type", ""):
        pipeline.pad_multiple = preprocessor.get("pad_size_divisor", 1)
    elif "Normalize" in steps:
        pipeline.pad_multiple = steps.get("Pad", Settings()).get("size_divisor", 1)
    return pipeline


def describe(preprocessing: Preprocessing, task: str, pad_multiple: int) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The data preprocessor and the test pipeline."""
    channels = len(preprocessing.mean)
    mean, std = ([round(255 * each, 8) for each in values] for values in (preprocessing.mean, preprocessing.std))
    colours = {"mean": mean, "std": std, "bgr_to_rgb": channels == 3}
    load = {"type": "LoadImageFromFile", "color_type": {1: "grayscale", 3: "color"}.get(channels, "unchanged")}
    if task == "detect":
        preprocessor = {"type": "DetDataPreprocessor", **colours, "pad_size_divisor": pad_multiple}
        scale: Any = max(preprocessing.size), min(preprocessing.size)
        keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
        pack: dict[str, Any] = {"type": "PackDetInputs", "meta_keys": keys}
    else:
        preprocessor = {"type": "SegDataPreProcessor", **colours, "size": preprocessing.size}
        scale = preprocessing.resize and (preprocessing.max_side or 4 * preprocessing.resize, preprocessing.resize)
        pack = {"type": "PackSegInputs"}
    return preprocessor, [load, *([{"type": "Resize", "scale": scale, "keep_ratio": True}] if scale else []), pack]


def test_data(config: Settings) -> Settings:
    """The test set, inside any wrappers."""
    data = config["test_dataloader.dataset"] or config["data.test"]
    while inner := data["dataset"] or data["datasets"]:
        data = inner
    return data


def _test_pipeline(config: Settings, task: str) -> Settings:
    """A config has two copies, which may differ. This is the one that the library's own inference takes."""
    of_data, named = test_data(config)["pipeline"], config["test_pipeline"]
    return (named or of_data) if task == "segment" and not config["data"] else (of_data or named)


def _steps(pipeline: Settings) -> Iterator[Settings]:
    for index in range(len(pipeline.checked((), tuple[dict, ...]))):
        yield (step := pipeline[str(index)])
        if step.get("type", "") == "MultiScaleFlipAug":
            yield from _steps(step["transforms"])


def _read_sizes(pipeline: Pipeline, steps: dict[str, Settings], config: Settings, task: str) -> None:
    outer, resize = (steps.get(kind, Settings()) for kind in ("MultiScaleFlipAug", "Resize"))
    scale = outer["scale"] or resize["scale"]
    if isinstance(scale["0"].value, tuple):  # a list of scales, whose results are merged
        pipeline.lacking += [f"{scale.path}={scale.value!r:.60}"] * (len(scale.value) > 1)
        scale = scale["0"]
    if resize and not outer and "keep_ratio" not in resize.value:  # 3.x changed its default
        pipeline.lacking.append(f"{resize.path}.keep_ratio=False")

    known = pipeline.preprocessing
    if task == "segment":
        crops = (step["crop_size"] for step in listed_steps(config["train_pipeline"]) if step["crop_size"])
        crop = config["model.data_preprocessor.size"] or next(crops, Settings())
        known = replace(known, size=to_tuple(crop.path, crop.value, 2) if crop else known.size)
    if resize and scale:
        short, long = sorted(scale.checked((), tuple[Positive, Positive]))
        # A detector's `resize` says that it scales even a very large image.
        sizes: dict[str, Any] = {"size": (short, long)} if task == "detect" else {"max_side": long}
        known = replace(known, resize=short, **sizes)
    elif steps and task == "segment":
        known = replace(known, resize=None, max_side=None)
    elif steps:
        pipeline.lacking.append("a test pipeline with no Resize to a scale")
    else:
        pipeline.assumed.append("size")
    pipeline.preprocessing = known


def listed_steps(pipeline: Settings) -> list[Settings]:
    return [pipeline[str(index)] for index in range(len(pipeline.value))] if isinstance(pipeline.value, tuple) else []


def _read_colours(pipeline: Pipeline, steps: dict[str, Settings], preprocessor: Settings, is_whole: bool) -> None:
    """OpenCV reads blue first, and each step that converts swaps red and blue."""
    normalize = steps.get("Normalize", Settings())
    if normalize and preprocessor["mean"]:
        pipeline.lacking.append("both Normalize and a data preprocessor's mean")
    if not (normalize or preprocessor.get("type", "") or is_whole):
        pipeline.assumed += ["mean", "std"]
        return
    swaps = [
        steps.get("LoadImageFromFile", Settings()).get("channel_order", "bgr") == "rgb",
        bool(normalize) and normalize.get("to_rgb", True),
        preprocessor.get("bgr_to_rgb", False) or preprocessor.get("rgb_to_bgr", False),
    ]
    pipeline.is_bgr = sum(swaps) % 2 == 0
    mean, std = (
        tuple(round(value / 255, 10) for value in (normalize or preprocessor).get(name, (neutral,), _Numbers))
        for name, neutral in (("mean", 0), ("std", 1))
    )
    pipeline.preprocessing = replace(pipeline.preprocessing, mean=mean, std=std)
