"""A backbone that is no transformer needs only its own classes and a line in the table."""

from dataclasses import dataclass

import pytest
import torch
from PIL import Image
from tiny_detectors import scene
from torch import nn
from training_helpers import write_folders

import swinkit
from swinkit import ops
from swinkit.models import Backbone, BackboneConfig
from swinkit.models.backbones import BACKBONES
from swinkit.models.backbones.base import StageSummary, linear_head
from swinkit.models.heads import HEADS, dense_config
from swinkit.models.packing import Packable, is_plain


@dataclass(frozen=True, kw_only=True)
class ConvNetConfig(BackboneConfig):
    kind = "convnet"
    input_layer = "stem"
    feature_channels = (4, 8)
    feature_strides = (8, 16)

    def build(self):
        return ConvNet(self)

    def stages(self, size):
        maps = zip(self.feature_channels, self.map_sizes(size), self.feature_strides, strict=True)
        return [
            StageSummary(shape=(width, *sides), stride=stride, blocks=1, heads=None, window=None, multiply_adds=0)
            for width, sides, stride in maps
        ]


class Stage(nn.Conv2d, Packable):
    def packed(self, packer):
        return packer.convolution(self, ops.Linear(self.weight, self.bias)) if is_plain(self, Stage) else None


class ConvNet(Backbone):
    def __init__(self, config):
        super().__init__(config)
        self.stem = nn.Conv2d(config.in_channels, 4, 7, 4, 3)
        self.stages = nn.ModuleList(Stage(4, width, 3, 2, 1) for width in config.feature_channels)
        self.head = linear_head(8, config.num_classes)

    def features(self, x):
        first = self.stages[0](self.stem(x).relu())
        return [first, self.stages[1](first.relu())]

    def embed(self, x):
        return self.features(x)[-1].mean((2, 3))

    def stage_blocks(self):
        return [[stage] for stage in self.stages]

    def grad_cam_layer(self):
        return self.stages[-1]

    def grad_cam_patches(self, output):
        return output.flatten(2).mT


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(BACKBONES, "convnet", ConvNetConfig)
    return ConvNetConfig(num_classes=3, image_size=(32, 32)).build().eval()


def test_it_is_saved_adapted_and_described(tmp_path, model):
    swinkit.save(model, tmp_path)
    adapted = swinkit.load(tmp_path, in_channels=1, num_classes=2, size=48)
    assert adapted(torch.randn(1, 1, 48, 48)).shape == (1, 2)
    with pytest.raises(swinkit.SwinkitError, match="no `window`"):
        swinkit.load(tmp_path, window=4)
    with pytest.raises(swinkit.SwinkitError, match="goes to swinkit"):
        swinkit.convert(model, tmp_path / "out", to="timm")
    assert [stage["shape"] for stage in swinkit.info(tmp_path)["stages"]] == [(4, 4, 4), (8, 2, 2)]


def test_it_is_explained(model):
    (explanation,) = swinkit.explain(model, [Image.effect_noise((40, 40), 50)])
    assert explanation.error is None


def test_its_own_layers_run_in_int8(model, int8):
    fast, x = swinkit.optimize(model, "int8"), torch.randn(2, 3, 40, 33)
    assert [stage.packed.precision for stage in fast.model.stages] == ["int8", "int8"]
    torch.testing.assert_close(fast.embed(x), model.embed(x), atol=0.01, rtol=0)


def test_it_trains_with_a_frozen_stage(tmp_path, model):
    swinkit.train(write_folders(tmp_path / "data", all=(6, 6)), tmp_path / "run", model=model, epochs=1, freeze=1)
    trained = swinkit.load(tmp_path / "run").state_dict()
    unchanged = {key.rpartition(".")[0] for key, tensor in model.state_dict().items() if tensor.equal(trained[key])}
    assert unchanged == {"stem", "stages.0"}


@pytest.mark.parametrize("head", HEADS)
def test_it_carries_every_head(tmp_path, model, head):
    swinkit.save(dense_config(head, model.config, 2, light=True, width=8).build(), tmp_path)
    dense, (image, target) = swinkit.load(tmp_path), scene([[6, 8, 30, 52]], [1])
    if dense.task == "segment":
        assert dense(image[None]).shape == (1, 2, 64, 80)
    else:
        assert sum(dense.losses([image], None, [target]).values()).isfinite()


@pytest.mark.slow
def test_it_exports(tmp_path, model):
    assert swinkit.export(model, tmp_path / "model.onnx")["checks"]
