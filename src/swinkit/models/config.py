"""Everything that decides a network's shape and arithmetic. The defaults are Swin-T and ViT-B/16."""

from dataclasses import dataclass
from typing import Literal, get_args

from swinkit._errors import UsageError

Position = Literal["none", "absolute", "relative", "both"]


@dataclass(frozen=True, kw_only=True)
class _Shared:
    in_channels: int = 3
    num_classes: int = 1000  # 0: no head, and the model returns its embedding
    image_size: tuple[int, int] = (224, 224)  # what absolute positions are stored for; any size runs
    patch_size: int
    width: int
    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    dropout: float = 0.0
    drop_path: float = 0.0  # at the last block; it rises linearly from 0 at the first
    init: Literal["fixed", "fan_in"] = "fixed"  # fresh weights' spread: the papers' 0.02, or by each layer's inputs

    def __post_init__(self) -> None:
        counts(self, "in_channels", "image_size")
        counts(self, "num_classes", least=0)
        require(len(self.image_size) == 2, f"image_size must be (height, width), not {self.image_size}")
        counts(self, "patch_size", "width")
        require(self.width * self.mlp_ratio >= 1, f"mlp_ratio must leave the MLP a channel, not be {self.mlp_ratio}")
        require(self.init in ("fixed", "fan_in"), f"init must be fixed or fan_in, not {self.init!r}")
        for name in ("dropout", "drop_path"):
            require(0 <= getattr(self, name) < 1, f"{name} must be at least 0 and below 1, not {getattr(self, name)}")


@dataclass(frozen=True, kw_only=True)
class SwinConfig(_Shared):
    version: Literal[1, 2] = 1
    patch_size: int = 4
    width: int = 96  # of the first stage; each later one doubles it
    depths: tuple[int, ...] = (2, 2, 6, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: tuple[int, ...] = (7, 7, 7, 7)
    pretrained_window: tuple[int, ...] | None = None  # V2 scales its offsets by this; None is `window`
    shift: bool = True
    keep_shift: bool = False  # shift even along an axis that one window covers, as detection backbones do
    position: Position = "relative"
    patch_norm: bool = True
    patch_pool: bool = False  # embed every pixel's 3 x 3 neighbourhood, and keep the maximum around each patch
    output_norms: tuple[int, ...] = ()  # stages whose map in `features` is normalised
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        counts(self, "depths", "heads", "window")
        require(self.version in (1, 2), f"version must be 1 or 2, not {self.version!r}")
        kinds = get_args(Position)
        require(self.position in kinds, f"position must be one of {', '.join(kinds)}, not {self.position!r}")
        stages = len(self.depths)
        require(stages > 0, "depths must name at least one stage")
        if self.pretrained_window is not None:
            counts(self, "pretrained_window")
        for name in ("heads", "window", "pretrained_window"):
            value = getattr(self, name)
            require(value is None or len(value) == stages, f"{name} needs {stages} values, one a stage, not {value}")
        require(set(self.output_norms) <= set(range(stages)), f"output_norms must name stages 0 to {stages - 1}")
        for width, heads in zip(self.widths, self.heads, strict=True):
            require(width % heads == 0, f"heads: {heads} does not divide a stage's width, {width}")

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.width * 2**stage for stage in range(len(self.depths)))


@dataclass(frozen=True, kw_only=True)
class ViTConfig(_Shared):
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    distilled: bool = False  # DeiT's second token and head
    position: Literal["none", "absolute"] = "absolute"
    antialias: bool = True  # when positions are resized: timm does, transformers does not
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        counts(self, "depth", "heads")
        require(self.position in ("none", "absolute"), f"a ViT's position is none or absolute, not {self.position!r}")
        require(self.width % self.heads == 0, f"heads: {self.heads} does not divide the width, {self.width}")


Config = SwinConfig | ViTConfig


def patch_grid(config: Config) -> tuple[int, int]:
    """The rows and columns of patches in an image of the config's size."""
    height, width = config.image_size
    return -(-height // config.patch_size), -(-width // config.patch_size)


def require(holds: bool, message: str) -> None:
    if not holds:
        raise UsageError(f"{message}.")


def counts(config: object, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(config, name)
        for number in value if isinstance(value, tuple) else (value,):
            require(type(number) is int and number >= least, f"{name} takes whole numbers from {least}, not {value!r}")
