"""Reading another library's checkpoint: from its tensors, and whatever was published with them, to ours."""

import logging
import re
from dataclasses import replace
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit.models import Config, Preprocessing, SwinConfig, ViTConfig
from swinkit.weights import architecture, imagenet, layouts, packing, values
from swinkit.weights.adapt import Overrides
from swinkit.weights.checkpoint import Checkpoint, State, Unusable, check_tensors, listing, skeleton
from swinkit.weights.presets import paper_preprocessing
from swinkit.weights.published import Published

logger = logging.getLogger("swinkit")

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PLACE_IN_HEAD = re.compile(r"(?<![^.])(heads?|fc|classifier)\.\d+(?=\.(weight|bias)$)")  # in an nn.Sequential
_PRETRAINING_PARTS = re.compile(r"(\w+\.)?(pooler\.dense\.|(embeddings\.)?mask_token$)|decoder[._]|n_averaged$")


def read(tensors: State, published: Published, overrides: Overrides, name: str) -> Checkpoint:
    """The model as it was made. Overrides are used here only where they tell what the file cannot."""
    return _Reader(tensors, published, overrides, name).checkpoint()


class _Reader:
    def __init__(self, tensors: State, published: Published, overrides: Overrides, name: str) -> None:
        self.published, self.overrides, self.name = published, overrides, name
        self.assumptions: list[str] = []
        self.state: State = {}
        self.buffers: State = {}
        self.spelling: dict[str, str] = {}  # our key to the file's
        self.unexpected: list[str] = []
        self.left: dict[str, None] = {}  # the parts of a larger model, in order

        bare = {key: _PLACE_IN_HEAD.sub(r"\1", _WRAPPERS.sub("", key)) for key in tensors}
        self.layout, self.prefix, names = layouts.recognise(list(bare.values()))
        for key, tensor in tensors.items():
            ours = names.get(bare[key])
            if ours and ours not in self.spelling:
                self.spelling[ours] = key
                (self.buffers if ours.endswith(layouts.BUFFERS) else self.state)[ours] = tensor
            elif not bare[key].startswith(self.prefix):
                self.left[".".join(bare[key].split(".")[: self.prefix.count(".")])] = None
            elif part := _PRETRAINING_PARTS.match(bare[key].removeprefix(self.prefix)):
                self.left[part[0].rstrip("._")] = None
            else:
                self.unexpected.append(key)

    def checkpoint(self) -> Checkpoint:
        try:
            config = self._swin() if self.layout.family == "swin" else self._vit()
        except architecture.Untold as error:
            raise Unusable(f"{self._spell(error.args[0])} is missing or misshapen.") from None
        expected = packing.unpack(skeleton(config).state_dict(), self.layout)
        is_backbone = isinstance(config, SwinConfig) and not config.num_classes
        if is_backbone and not any(key.startswith("norm.") for key in self.state):
            shape = expected["norm.weight"].shape
            self.state |= {"norm.weight": torch.ones(shape), "norm.bias": torch.zeros(shape)}
            self.assumptions.append("a plain norm before pooling, since it has none (features() is not affected)")
        check_tensors(self.state, expected, self._spell, self.unexpected)

        preprocessing = self.published.preprocessing or self._preprocessing(config)
        labels, label_ids = self._labels(config)
        if _PLACE_IN_HEAD.search(head := self.spelling.get("head.weight", "")):
            self.assumptions.append(f"that {head.removesuffix('.weight')} is the whole head, but for dropout")
        multi_label = self.published.multi_label
        if config.num_classes == 1 and not multi_label:  # a softmax would always give 100%
            multi_label = True
            self.assumptions.append("that its one output is scored by a sigmoid (for a regression, call the model)")
        if self.left:
            taken = self.prefix.rstrip(".") or "the model"
            hint = " For a whole UperNet, give `keep_head`." if "decode_head" in self.left else ""
            logger.warning(f"{self.name}: took {taken}, and left {listing(self.left, 10)}.{hint}")
        if self.assumptions:
            logger.warning(f"{self.name} ({self.layout.name} layout): assumed {'; '.join(self.assumptions)}.")
        state = packing.pack(self.state, self.layout)
        return Checkpoint(config, state, preprocessing, labels, label_ids, multi_label)

    def _spell(self, key: str) -> str:
        """The file's name for a tensor. A missing one is spelled as its like in the other blocks."""
        if key in self.spelling:
            return self.spelling[key]
        stage, block = (re.search(rf"{part}\.(\d+)", key) for part in ("(?:stages|output_norms)", "blocks"))
        depths = [0] * (int(stage[1]) if stage else 0) + [int(block[1]) + 1 if block else 0]
        names = filter(None, (layouts.rename(key, {ours: theirs}) for ours, theirs in self.layout.pairs(depths)))
        present = re.sub(r"\d+", "", " ".join(self.spelling.values()))
        return self.prefix + max(names, key=lambda name: re.sub(r"\d+", "", name) in present, default=key)

    def _swin(self) -> SwinConfig:
        fields = architecture.swin_fields(self.state, self.buffers) | self.published.fields
        stages = values.count_stages(fields["depths"])
        fields["patch_norm"] |= self.layout.name in ("timm", "torchvision", "transformers")
        if not fields["patch_norm"]:
            self.assumptions.append("that it was made with no norm after the patch embedding")
        self._output_norms(fields, stages)
        if "window" not in fields:
            self._v2_window(fields, stages)
        if "pos_embed" in self.state:
            self._positions(fields, prefix=0)
        if "image_size" not in fields:
            fields["image_size"] = (architecture.swin_side(fields, self.buffers),) * 2
        config = values.make(SwinConfig, fields)
        if self.layout.name == "timm" and self.published.fields and architecture.shifts_padded_map(config):
            logger.warning(
                f"{self.name}: windows {config.window} do not divide its maps at {config.image_size}. timm shifts "
                "before it pads and swinkit after, so the outputs will differ from timm's."
            )
        return config

    def _output_norms(self, fields: dict[str, Any], stages: int) -> None:
        """A detection backbone has a norm on each stage's output, and the last of them is our `norm`."""
        normed = {int(key.split(".")[1]) for key in self.state if key.startswith("output_norms.")}
        if normed and self.layout.name == "swinkit":
            normed.add(stages - 1)
        for kind in ("weight", "bias"):
            if (key := f"output_norms.{stages - 1}.{kind}") in self.state:  # transformers keeps an unused `norm` too
                self.state[f"norm.{kind}"], self.spelling[f"norm.{kind}"] = self.state.pop(key), self.spelling[key]
        if normed:
            fields["output_norms"] = sorted(stage for stage in normed if stage < stages)
            if "keep_shift" not in fields and self.overrides.keep_shift is None:
                self.assumptions.append("a backbone that shifts even where one window covers the map (keep_shift)")
            fields.setdefault("keep_shift", True)

    def _v2_window(self, fields: dict[str, Any], stages: int) -> None:
        """V2's weights fit any window, so only a config, the buffers or the user can tell."""
        window, size = self.published.window, fields.get("image_size")
        if window is None:
            asked = 8 if self.overrides.window is None else self.overrides.window
            window = values.each("window", asked, stages)
            usual = {12: 192, 24: 384}.get(window[0], 256)
            size = (self.overrides.size if self.overrides.window else None) or (usual, usual)
            fields["image_size"] = size
        window = values.each("window", window, stages)
        if len(set(window)) == 1 and not fields.get("keep_shift"):
            maps = architecture.map_sizes(size, fields["patch_size"], stages)  # type: ignore[arg-type]
            if any(min(sides) < window[0] and sides[0] != sides[1] for sides in maps):
                raise Unusable(f"at its size, {size}, some of its windows are not square.")
            window = tuple(min(window[0], *sides) for sides in maps)
        fields["window"] = window
        if pretrained := fields.get("pretrained_window"):  # the libraries write 0 for a stage that kept its window
            fields["pretrained_window"] = [old or new for old, new in zip(pretrained, window, strict=False)]
        if self.published.window is None:
            also = "" if self.overrides.pretrained_window else ", and pretrained with them"
            self.assumptions.append(f"that it was made with windows {window}{also} (window, pretrained_window)")

    def _vit(self) -> ViTConfig:
        fields = architecture.vit_fields(self.state)
        if self.layout.name == "transformers":
            fields |= {"norm_eps": 1e-12, "antialias": False}
        fields |= self.published.fields
        if "heads" not in fields and self.overrides.heads is not None:
            (fields["heads"],) = values.each("heads", self.overrides.heads, 1)
        elif "heads" not in fields:
            if fields["width"] % 64:
                raise UsageError(f"{self.name} does not say how many attention heads it has. Give `heads`.")
            fields["heads"] = min(fields["width"] // 64, 16)
            self.assumptions.append(f"{fields['heads']} attention heads (heads)")
        self._positions(fields, prefix=2 if fields["distilled"] else 1)
        if self.spelling.get("head.weight", "").split(".")[-2:-1] == ["classifier"] and fields["distilled"]:
            self._second_head()
        return values.make(ViTConfig, fields)

    def _second_head(self) -> None:
        """DeiTForImageClassification has both tokens and one head. Twice that head and zero have the same mean."""
        for key in [key for key in self.state if key.startswith("head.")]:
            tensor = self.state[key]
            self.state |= {key: 2 * tensor, key.replace("head", "head_dist"): torch.zeros_like(tensor)}
        logger.warning(
            f"{self.name} has no distillation head. Added one of zeros and doubled the other, to equal effect."
        )

    def _positions(self, fields: dict[str, Any], prefix: int) -> None:
        """The image size that the absolute positions are for."""
        positions, patch = self.state.get("pos_embed"), fields["patch_size"]
        if positions is not None and positions.ndim == 4 and not prefix:  # detection backbones keep them as a map
            self.state["pos_embed"] = positions.flatten(2).mT
            fields["image_size"] = [side * patch for side in positions.shape[2:]]
        if "image_size" in fields and (self.published.fields or positions is None or positions.ndim == 4):
            return
        if positions is None or positions.ndim != 3:
            raise architecture.Untold("pos_embed")
        count, size = positions.shape[1] - prefix, self.overrides.size
        if size and count == -(-size[0] // patch) * -(-size[1] // patch):
            fields["image_size"] = size
        elif side := architecture.square_root(count):
            fields["image_size"] = (side * patch,) * 2
        else:
            raise Unusable(
                f"{self._spell('pos_embed')} has {count} positions, which is no square grid. "
                "If it was made for another shape of image, give that as `size`."
            )

    def _preprocessing(self, config: Config) -> Preprocessing:
        """What each library's own ImageNet weights of this kind use."""
        size, vit = config.image_size, isinstance(config, ViTConfig)
        guess = paper_preprocessing(size)
        if self.layout.name == "torchvision":
            guess = replace(guess, interpolation="bilinear") if vit else guess
        elif vit and not config.distilled and not self._is_deit:  # type: ignore[union-attr]
            guess = replace(guess, mean=(0.5,) * 3, std=(0.5,) * 3)
        if config.in_channels != 3:
            guess = replace(guess, mean=(0.5,) * config.in_channels, std=(0.5,) * config.in_channels)
        framing = f"a resize to {guess.resize} and a crop" if guess.resize else "a resize"
        unknown = [f"{n} {getattr(guess, n)}" for n in ("mean", "std") if getattr(self.overrides, n) is None]
        self.assumptions.append(", ".join([f"{framing} to {size[0]} x {size[1]} (size)", *unknown]))
        return guess

    @property
    def _is_deit(self) -> bool:
        """Plain DeiT has ViT's keys and ImageNet's mean. Its files are named for it."""
        return "deit" in self.name.lower()

    def _labels(self, config: Config) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
        labels, label_ids = self.published.labels, self.published.label_ids
        if config.num_classes == 0:
            return None, None
        if labels is None and config.num_classes == 1000:
            if self.overrides.num_classes in (None, 1000) and not self.overrides.new_head:
                self.assumptions.append("that its 1000 classes are ImageNet's (model.labels)")
            labels = imagenet.names()
        elif labels == imagenet.synsets():
            labels = imagenet.names()
        return labels, label_ids or (imagenet.synsets() if labels and imagenet.are_names(labels) else None)
