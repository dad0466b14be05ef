"""The named models. timm's repositories hold the authors' weights, and their names say how each was trained."""

from dataclasses import dataclass, field, replace
from typing import Any

from swinkit._errors import suggest
from swinkit.models import BackboneConfig, Config, Dinov2Config, Preprocessing, ResNetConfig, SwinConfig, ViTConfig
from swinkit.models.costs import Costs, model_costs
from swinkit.models.heads import HEADS, dense_config


@dataclass(frozen=True)
class Preset:
    backbone: BackboneConfig  # with no `head`, the whole classifier
    preprocessing: Preprocessing
    source: str | None = None  # the Hugging Face repository or the URL of its weights, if any are published
    licence: str | None = None
    starts_from: str | None = None  # otherwise, the preset whose weights its backbone starts from
    head: str | None = None  # a name in `HEADS`
    head_fields: dict[str, Any] = field(default_factory=dict)
    # Counting a dense head or a ResNet imports torch's compiler, too slow for listing the presets. A test checks these.
    recorded_costs: Costs | None = None
    scores: dict[str, float] | None = None  # as published, on the validation split, under the names that `eval` uses

    @property
    def is_file(self) -> bool:
        return "://" in (self.source or "")

    @property
    def task(self) -> str:
        return HEADS[self.head].task if self.head else self.backbone.task

    @property
    def config(self) -> Config:
        return dense_config(self.head, self.backbone, **self.head_fields) if self.head else self.backbone

    @property
    def costs(self) -> Costs:
        return self.recorded_costs or model_costs(self.config, self.preprocessing.size)[0]


_T = SwinConfig()
_S = replace(_T, depths=(2, 2, 18, 2))
_B = replace(_S, width=128, heads=(4, 8, 16, 32))
_L = replace(_S, width=192, heads=(6, 12, 24, 48))
_VIT_TI = ViTConfig(width=192, heads=3)
_VIT_S = ViTConfig(width=384, heads=6)
_VIT_B = ViTConfig()
_VIT_L = ViTConfig(width=1024, depth=24, heads=16)
_DINOV2_S = Dinov2Config()
_DINOV2_B = Dinov2Config(width=768, heads=12)
_DINOV2_L = Dinov2Config(width=1024, depth=24, heads=16)

DINOV2_PREPROCESSING = Preprocessing()  # as its authors evaluate, though its positions are stored for 518 px
_VIT_PREPROCESSING = Preprocessing(resize=248, mean=(0.5,) * 3, std=(0.5,) * 3)
ADE20K = Preprocessing(size=(512, 512), resize=512, interpolation="bilinear")
_COCO = Preprocessing(size=(800, 1333), resize=None, interpolation="bilinear")

# OpenMMLab's published settings, which a file with no config gets too.
MMSEG_ADE20K = replace(ADE20K, max_side=2048, interpolation="opencv")
MMDET_COCO = replace(_COCO, resize=800, interpolation="opencv")
MMDET_RCNN: dict[str, Any] = {
    "anchor_offset": 0.0,
    "level_candidates": 1000,
    "clamp_shrinking": True,
    "roi_samples": 0,
    "keep_empty_boxes": True,
}
MMDET_CASCADE_STDS = ((0.1, 0.1, 0.2, 0.2), (0.05, 0.05, 0.1, 0.1), (0.033, 0.033, 0.067, 0.067))


def paper_preprocessing(size: tuple[int, int]) -> Preprocessing:
    """As the Swin authors evaluate: a crop of 7/8, but the whole image from 384 px."""
    return Preprocessing(size=size, resize=None if min(size) >= 384 else min(size) * 8 // 7)


def _swin(base: SwinConfig, size: int, window: int, source: str, version: int = 1, from_22k: bool = False) -> Preset:
    fields: dict = {"version": version, "window": (window, window, window, min(window, size // 32))}
    config = replace(base, image_size=(size, size), pretrained_window=(12, 12, 12, 6) if from_22k else None, **fields)
    return Preset(config, paper_preprocessing((size, size)), source, "MIT")


def _vit(config: ViTConfig, source: str) -> Preset:
    return Preset(config, _VIT_PREPROCESSING, f"timm/{source}.augreg_in21k_ft_in1k", "Apache-2.0")


def _deit(config: ViTConfig, name: str, distilled: bool = False) -> Preset:
    source = f"timm/deit_{name}{'_distilled' * distilled}_patch16_224.fb_in1k"
    return Preset(replace(config, distilled=distilled), Preprocessing(), source, "Apache-2.0")


def _dinov2(config: Dinov2Config, name: str, registers: bool = False) -> Preset:
    config = replace(config, registers=4, antialias=True) if registers else config
    return Preset(config, DINOV2_PREPROCESSING, f"facebook/dinov2{'-with-registers' * registers}-{name}", "Apache-2.0")


def _resnet(depths: tuple[int, ...], name: str, costs: Costs) -> Preset:
    source = f"timm/{name}.a1_in1k"
    return Preset(ResNetConfig(depths=depths), Preprocessing(resize=235), source, "Apache-2.0", recorded_costs=costs)


def _cifar(config: SwinConfig | ViTConfig) -> Preset:
    size = (32, 32)
    config = replace(config, image_size=size, num_classes=10, init="fan_in")
    return Preset(config, Preprocessing(size=size, resize=None))


def _upernet(base: SwinConfig, window: int, name: str, costs: Costs) -> Preset:
    backbone = replace(base, image_size=ADE20K.size, window=(window,) * 4).for_dense_preset()
    source, fields = f"openmmlab/upernet-swin-{name}", {"num_classes": 150}
    return Preset(backbone, ADE20K, source, "MIT", head="upernet", head_fields=fields, recorded_costs=costs)


def _detector(base: SwinConfig, starts_from: str, head: str, costs: Costs, masks: bool = True) -> Preset:
    backbone, fields = replace(base, image_size=_COCO.size).for_dense_preset(), {"num_classes": 80, "masks": masks}
    return Preset(backbone, _COCO, starts_from=starts_from, head=head, head_fields=fields, recorded_costs=costs)


PRESETS = {
    "swin_t": _swin(_T, 224, 7, "microsoft/swin-tiny-patch4-window7-224"),
    "swin_s": _swin(_S, 224, 7, "timm/swin_small_patch4_window7_224.ms_in1k"),
    "swin_b": _swin(_B, 224, 7, "timm/swin_base_patch4_window7_224.ms_in1k"),
    "swin_b_384": _swin(_B, 384, 12, "timm/swin_base_patch4_window12_384.ms_in1k"),
    "swin_l": _swin(_L, 224, 7, "timm/swin_large_patch4_window7_224.ms_in22k_ft_in1k"),
    "swin_l_384": _swin(_L, 384, 12, "timm/swin_large_patch4_window12_384.ms_in22k_ft_in1k"),
    "swinv2_t": _swin(_T, 256, 8, "timm/swinv2_tiny_window8_256.ms_in1k", 2),
    "swinv2_s": _swin(_S, 256, 8, "timm/swinv2_small_window8_256.ms_in1k", 2),
    "swinv2_b": _swin(_B, 256, 8, "timm/swinv2_base_window8_256.ms_in1k", 2),
    "swinv2_b_384": _swin(_B, 384, 24, "timm/swinv2_base_window12to24_192to384.ms_in22k_ft_in1k", 2, from_22k=True),
    "swinv2_l": _swin(_L, 256, 16, "timm/swinv2_large_window12to16_192to256.ms_in22k_ft_in1k", 2, from_22k=True),
    "swinv2_l_384": _swin(_L, 384, 24, "timm/swinv2_large_window12to24_192to384.ms_in22k_ft_in1k", 2, from_22k=True),
    "vit_ti16": _vit(_VIT_TI, "vit_tiny_patch16_224"),
    "vit_s16": _vit(_VIT_S, "vit_small_patch16_224"),
    "vit_b16": Preset(
        replace(_VIT_B, norm_eps=1e-12, antialias=False),
        replace(_VIT_PREPROCESSING, resize=None, interpolation="bilinear"),
        "google/vit-base-patch16-224",
        "Apache-2.0",
    ),
    "vit_l16": _vit(_VIT_L, "vit_large_patch16_224"),
    "deit_ti": _deit(_VIT_TI, "tiny"),
    "deit_s": _deit(_VIT_S, "small"),
    "deit_b": _deit(_VIT_B, "base"),
    "deit_ti_distilled": _deit(_VIT_TI, "tiny", distilled=True),
    "deit_s_distilled": _deit(_VIT_S, "small", distilled=True),
    "deit_b_distilled": _deit(_VIT_B, "base", distilled=True),
    "dinov2_s": _dinov2(_DINOV2_S, "small"),
    "dinov2_b": _dinov2(_DINOV2_B, "base"),
    "dinov2_l": _dinov2(_DINOV2_L, "large"),
    "dinov2_s_reg": _dinov2(_DINOV2_S, "small", registers=True),
    "dinov2_b_reg": _dinov2(_DINOV2_B, "base", registers=True),
    "dinov2_l_reg": _dinov2(_DINOV2_L, "large", registers=True),
    "resnet50": _resnet((3, 4, 6, 3), "resnet50", Costs(25_557_032, 4_089_184_256)),
    "resnet101": _resnet((3, 4, 23, 3), "resnet101", Costs(44_549_160, 7_801_405_440)),
    "vit_cifar": _cifar(ViTConfig(patch_size=4, width=192, depth=6, heads=4, dropout=0.1)),
    "swin_cifar": _cifar(
        SwinConfig(
            patch_size=2, width=64, depths=(2, 2, 2), heads=(4, 8, 16), window=(4, 4, 4), mlp_ratio=2.0, patch_pool=True
        )
    ),
    "upernet_swin_t": _upernet(_T, 7, "tiny", Costs(59_941_862, 234_819_158_016)),
    "upernet_swin_s": _upernet(_S, 7, "small", Costs(81_259_766, 257_024_851_968)),
    "upernet_swin_b": _upernet(_B, 12, "base", Costs(121_415_076, 295_842_086_912)),
    "upernet_swin_l": _upernet(_L, 12, "large", Costs(233_962_976, 398_439_481_344)),
    "mask_rcnn_swin_t": _detector(_T, "swin_t", "rcnn", Costs(47_794_602, 271_581_091_072)),
    "mask_rcnn_swin_s": _detector(_S, "swin_s", "rcnn", Costs(69_112_506, 362_659_132_672)),
    "cascade_mask_rcnn_swin_t": _detector(_T, "swin_t", "cascade", Costs(85_629_804, 749_832_099_072)),
    "cascade_mask_rcnn_swin_s": _detector(_S, "swin_s", "cascade", Costs(106_947_708, 840_910_140_672)),
    "cascade_mask_rcnn_swin_b": _detector(_B, "swin_b", "cascade", Costs(144_977_002, 985_142_870_272)),
    "atss_swin_t": _detector(_T, "swin_t", "atss", Costs(35_734_548, 220_197_580_800), masks=False),
    "reppoints_v2_swin_t": _detector(_T, "swin_t", "reppoints-v2", Costs(44_916_394, 279_214_869_504), masks=False),
    "sparse_rcnn_swin_t": _detector(_T, "swin_t", "sparse-rcnn", Costs(109_741_154, 178_357_478_400), masks=False),
}

_AUTHORS = "https://github.com/SwinTransformer/storage/releases/download"
_MMSEG = "https://download.openmmlab.com/mmsegmentation/v0.5/swin"


def _published(like: Preset, url: str, preprocessing: Preprocessing, fields: dict[str, Any], **scores: float) -> Preset:
    """An OpenMMLab checkpoint, whose model is another preset's but for these fields."""
    preset = replace(like, preprocessing=preprocessing, head_fields=like.head_fields | fields, starts_from=None)
    return replace(preset, source=url, licence="Apache-2.0", scores=scores)


def _coco(untrained: str, schedule: str, box_ap: float, mask_ap: float) -> Preset:
    """The authors' weights for one of the presets above, trained for 12 epochs ("1x") or for 36 ("3x")."""
    preset, (model, _, letter) = PRESETS[untrained], untrained.rpartition("_")
    stem = f"{model}_{_SIZE_NAMES[letter]}_patch4_window7"
    url = f"{_AUTHORS}/v1.0.3/{stem}_1x.pth" if schedule == "1x" else f"{_AUTHORS}/v1.0.2/{stem}.pth"
    stages = 3 if preset.head == "cascade" else 1
    fields = MMDET_RCNN | {"pad_multiple": 32, "delta_stds": MMDET_CASCADE_STDS[:stages]}
    fields["box_norm"] = "batch" if stages > 1 else "none"
    return _published(preset, url, MMDET_COCO, fields, box_ap=box_ap, mask_ap=mask_ap)


def _ade20k(like: Preset, url: str, miou: float) -> Preset:
    return _published(like, url, MMSEG_ADE20K, {"resize_twice": True}, miou=miou)


def _authors_upernet(size: str) -> str:
    return f"{_AUTHORS}/v1.0.1/upernet_swin_{size}_patch4_window7_512x512.pth"


def _mmseg_upernet(window: int, side: int, stamp: str) -> str:
    stem = f"upernet_swin_base_patch4_window{window}_512x512_160k_ade20k_pretrain_{side}x{side}_22K"
    return f"{_MMSEG}/{stem}/{stem}_{stamp}.pth"


_SIZE_NAMES = {"t": "tiny", "s": "small", "b": "base"}
_UPERNET_B7 = _upernet(_B, 7, "base", Costs(121_279_716, 292_754_030_592))

PRESETS |= {
    "mask_rcnn_swin_t_coco": _coco("mask_rcnn_swin_t", "3x", 0.460, 0.416),
    "mask_rcnn_swin_t_coco_1x": _coco("mask_rcnn_swin_t", "1x", 0.437, 0.398),
    "mask_rcnn_swin_s_coco": _coco("mask_rcnn_swin_s", "3x", 0.485, 0.433),
    "cascade_mask_rcnn_swin_t_coco": _coco("cascade_mask_rcnn_swin_t", "3x", 0.504, 0.437),
    "cascade_mask_rcnn_swin_t_coco_1x": _coco("cascade_mask_rcnn_swin_t", "1x", 0.481, 0.417),
    "cascade_mask_rcnn_swin_s_coco": _coco("cascade_mask_rcnn_swin_s", "3x", 0.519, 0.450),
    "cascade_mask_rcnn_swin_b_coco": _coco("cascade_mask_rcnn_swin_b", "3x", 0.519, 0.450),
    "upernet_swin_t_ade20k": _ade20k(PRESETS["upernet_swin_t"], _authors_upernet("tiny"), 0.4451),
    "upernet_swin_s_ade20k": _ade20k(PRESETS["upernet_swin_s"], _authors_upernet("small"), 0.4764),
    "upernet_swin_b_ade20k": _ade20k(_UPERNET_B7, _authors_upernet("base"), 0.4813),
    "upernet_swin_b_22k_ade20k": _ade20k(_UPERNET_B7, _mmseg_upernet(7, 224, "20210526_211650-762e2178"), 0.5013),
    "upernet_swin_b_384_22k_ade20k": _ade20k(
        PRESETS["upernet_swin_b"], _mmseg_upernet(12, 384, "20210531_125459-429057bf"), 0.5076
    ),
}


def is_preset(name: object) -> bool:
    """A `Path` is never a preset: it means the file or folder of that name."""
    return isinstance(name, str) and name in PRESETS


def is_untrained(name: object) -> bool:
    """Whether this is a preset that has no weights to start from, not even for its backbone."""
    return is_preset(name) and PRESETS[str(name)].source is None and PRESETS[str(name)].starts_from is None


def pretrained_backbone(preset: str) -> str | None:
    """The ImageNet preset that starts one with no published weights. None for a preset that has its own."""
    return PRESETS[preset].starts_from


def suggest_preset(name: str) -> str:
    """A sentence for the error about a name that is no preset. It knows the presets by timm's names too."""
    name = name.lower().replace("-", "_")
    for ours, preset in PRESETS.items():
        if preset.source and preset.source.rpartition("/")[2].replace("-", "_").startswith(name) and "_" in name:
            return f" Did you mean {ours!r}?"
    return suggest(name, PRESETS)
