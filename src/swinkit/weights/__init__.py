"""Making, loading and saving models."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from swinkit._errors import UsageError
from swinkit._files import atomic_path
from swinkit.models import Classifier, Preprocessing, SwinConfig, ViTConfig, build

_PRESETS = {"swin_t": SwinConfig(), "vit_b16": ViTConfig()}


def is_preset(name: object) -> bool:
    return name in _PRESETS


def has_weights(name: object) -> bool:
    return True


def create(preset: str, **fields: Any) -> Classifier:
    return build(dataclasses.replace(_PRESETS[preset], **fields))


def save(model: Classifier, folder: str | Path, overwrite: bool = False) -> None:
    kind = "swin" if isinstance(model.config, SwinConfig) else "vit"
    record = {
        "format_version": 1,
        "task": "classify",
        "architecture": {"type": kind, **dataclasses.asdict(model.config)},
        "labels": model.labels,
        "label_ids": model.label_ids,
        "multi_label": model.multi_label,
        "preprocessing": dataclasses.asdict(model.preprocessing),
    }
    with atomic_path(Path(folder), overwrite) as draft:
        draft.mkdir()
        save_file({k: v.detach().cpu().contiguous() for k, v in model.state_dict().items()}, draft / "model.safetensors")
        (draft / "config.json").write_text(json.dumps(record, indent=1))


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _tuples(v) for k, v in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def load(source: str | Path, **overrides: Any) -> Classifier:
    if source == "swin_t":
        from torchvision.models import Swin_T_Weights

        raw, state = load_file(hf_hub_download("microsoft/swin-tiny-patch4-window7-224", "model.safetensors")), {}
        for key, tensor in raw.items():
            if re.search(r"index$|\.(key|value)\.", key):
                continue
            if ".query." in key:
                tensor = torch.cat([raw[key.replace("query", part)] for part in ("query", "key", "value")])
            key = re.sub(r"layers.(\d).downsample", lambda m: f"layers.{int(m[1]) + 1}.downsample", key)
            for old, new in zip(
                "swin. encoder.layers embeddings.patch_embeddings.projection embeddings. self.query self. "
                "attention.output.dense attention intermediate.dense output.dense layernorm_before layernorm_after "
                "layernorm classifier".split(),
                ",stages,patch_embed.proj,patch_embed.,qkv,,attn.proj,attn,mlp.fc1,mlp.fc2,norm1,norm2,norm,head".split(","),
                strict=True,
            ):
                key = key.replace(old, new)
            state[key] = tensor
        ids = tuple(row[:9] for row in Path(__file__).with_name("imagenet.csv").read_text().split()[1:])
        config: Any = SwinConfig()
        record = {"labels": tuple(Swin_T_Weights.DEFAULT.meta["categories"]), "label_ids": ids, "preprocessing": {}}
    else:
        folder = Path(source, "best") if Path(source, "best").is_dir() else Path(source)
        if not (folder / "config.json").is_file():
            raise UsageError(f"{source} is not a preset or a saved model.")
        record = _tuples(json.loads((folder / "config.json").read_text()))
        config = (SwinConfig if record["architecture"].pop("type") == "swin" else ViTConfig)(**record["architecture"])
        state = load_file(folder / "model.safetensors")
    fields = {k: v for k, v in overrides.items() if v is not None and k in ("num_classes", "drop_path", "dropout")}
    model = build(dataclasses.replace(config, **fields))
    if model.config.num_classes == config.num_classes:
        model.labels, model.label_ids = record["labels"], record["label_ids"]
    else:
        state = {k: v for k, v in state.items() if not k.startswith("head")}
        state |= {k: v for k, v in model.state_dict().items() if k.startswith("head")}
    model.load_state_dict(state)
    model.multi_label, model.preprocessing = bool(record.get("multi_label")), Preprocessing(**record["preprocessing"])
    return model.eval()
