"""What DINOv2 adds to a ViT."""

import tomllib

import torch
from helpers import tiny_dinov2, tiny_vit
from image_files import picture
from training_helpers import write_folders

import swinkit
from swinkit.models.backbones.layers import Block


def test_its_default_rate_is_lower_and_its_heads_is_not(tmp_path):
    data, options = write_folders(tmp_path / "data", all=(3, 3)), {}
    for name, model in ("vit", tiny_vit(depth=1)), ("dinov2", tiny_dinov2(depth=1)):
        swinkit.train(data, tmp_path / name, model=model, epochs=1, freeze=0, batch_size=16)
        options[name] = tomllib.loads((tmp_path / name / "config.toml").read_text())
    assert [(each["lr"], each["head_lr"]) for each in options.values()] == [(5e-5, 1e-3), (1e-5, 1e-3)]


def test_rollout_starts_from_the_class_token_and_leaves_out_the_registers():
    model, image, attention = tiny_dinov2(depth=1), picture(35, 35), []
    model.preprocessing = type(model.preprocessing)(size=(35, 35), resize=None)
    (explanation,) = swinkit.explain(model, [image])
    (block,) = (module for module in model.modules() if isinstance(module, Block))
    block.attn.qkv.register_forward_hook(lambda *call: attention.append(call[2]))
    model(swinkit.transform(model)(image)[None])
    q, k, _ = attention[0][0].unflatten(-1, (3, 3, 8)).permute(1, 2, 0, 3)
    weights = (q @ k.mT / 8**0.5).softmax(-1).mean(0)[0, 3:].view(5, 5).detach()
    at_centres = torch.from_numpy(explanation.rollout[3::7, 3::7].copy())
    torch.testing.assert_close(at_centres, weights / weights.max(), atol=1e-3, rtol=0)
