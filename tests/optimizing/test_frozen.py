"""`swinkit.optimize`: what the copy computes, and what it refuses."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import randomise, tiny_dinov2, tiny_resnet, tiny_swin, tiny_vit
from image_files import picture, write_images
from tiny_detectors import KINDS, tiny_detector
from torch import nn

import swinkit
from swinkit.models.backbones.resnet import PackedBottleneck
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.ops import cpu
from swinkit.optimizing import layers

BACKBONES = {
    "v1": tiny_swin,
    "v1 as a detector's": lambda: tiny_swin(keep_shift=True, output_norms=(0, 1), position="both", patch_norm=False),
    "v1 with a pooled stem": lambda: tiny_swin(patch_pool=True, qkv_bias=False, position="none"),
    "v2": lambda: tiny_swin(version=2, in_channels=4),
    "vit": tiny_vit,
    "deit": lambda: tiny_vit(distilled=True),
    "dinov2": lambda: tiny_dinov2(pooling="token_and_mean"),
    "resnet": tiny_resnet,
}
TOLERANCES = {"fp32": 1e-5, "bf16": 0.03, "int8": 0.08}

pytestmark = pytest.mark.skipif(cpu.active_kernel() is None, reason="the CPU kernel is not built")


def error(ours, exact):
    assert ours.shape == exact.shape and ours.dtype == torch.float32
    return float((ours - exact).norm() / exact.norm())


def tiny_upernet(**fields):
    small = {"width": 32, "auxiliary_width": 0, "num_classes": 4, "pool_sizes": (1, 3)}
    model = randomise(
        UperNetConfig(backbone=tiny_swin(num_classes=0, output_norms=(0, 1)).config, **small | fields).build()
    )
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.2, 2)
    return model.eval()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", BACKBONES)
def test_the_copy_gives_the_models_results_at_any_size(name, precision):
    model = BACKBONES[name]()
    fast, exact = swinkit.optimize(model, precision), copy.deepcopy(model).double().requires_grad_(False)
    for size in [(32, 32), (5, 3), (45, 70)]:
        x = torch.randn(2, model.config.in_channels, *size)
        pairs = [(fast(x), exact(x.double())), (fast.embed(x), exact.embed(x.double()))]
        for ours, wanted in [*pairs, *zip(fast.features(x), exact.features(x.double()), strict=True)]:
            assert error(ours, wanted) < TOLERANCES[precision]
    assert fast(x[:0]).shape == (0, 5)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_segmenter(norm, precision):
    model, x = tiny_upernet(norm=norm), torch.randn(2, 3, 45, 70)
    assert error(swinkit.optimize(model, precision)(x), model(x).detach()) < 2 * TOLERANCES[precision]


def test_only_a_hooked_block_of_a_resnet_stays_unpacked(int8, caplog):
    model, x = tiny_resnet(), torch.randn(1, 3, 32, 32)
    model.stages[0].blocks[0].downsample[1].register_forward_hook(lambda *call: 2 * call[2])
    fast = swinkit.optimize(model, "int8")
    packed = [type(block) is PackedBottleneck for stage in fast.model.stages for block in stage.blocks]
    assert packed == [False, True, True] and "This model has 1." in caplog.text
    assert error(fast(x), model(x).detach()) < TOLERANCES["int8"]


def test_a_segmenters_head_is_packed(int8):
    fast = swinkit.optimize(tiny_upernet(), "int8")
    assert [name for name, layer in fast.model.named_modules() if type(layer) is nn.Conv2d] == ["head.classifier"]


@pytest.mark.parametrize(("head", "masks"), KINDS)
def test_a_detector(int8, head, masks):
    model, x = tiny_detector(head, masks, width=32).eval(), torch.randn(2, 3, 70, 50)
    with torch.no_grad():
        wanted, levels = model(x, min_score=0), model.neck(model.features(x))
    torch.testing.assert_close(swinkit.optimize(model, "fp32")(x, min_score=0), wanted, atol=1e-3, rtol=0)

    fast = swinkit.optimize(model, "int8")
    assert any(isinstance(layer, layers.Conv | layers.Linear) for layer in fast.model.head.modules())
    assert all(error(*pair) < 0.06 for pair in zip(fast.model.neck(fast.features(x)), levels, strict=True))
    for ours, theirs in zip(fast(x, min_score=0), wanted, strict=True):
        assert ours.keys() == theirs.keys()
        torch.testing.assert_close(ours["scores"], theirs["scores"], atol=0.02, rtol=0)


def test_the_original_and_the_copy_share_nothing():
    model, x = tiny_swin(drop_path=0.5).train(), torch.randn(1, 3, 32, 32)
    before = copy.deepcopy(model.state_dict())
    fast = swinkit.optimize(model, "int8")
    first = fast(x)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    randomise(model)
    fast.labels = tuple("abcde")
    assert torch.equal(fast(x), first) and model.labels is None
    original = weakref.ref(model)
    del model
    gc.collect()
    assert original() is None


def test_int8_keeps_about_a_quarter_of_the_memory(int8):
    model = tiny_swin(width=96, heads=(3, 6))

    def live_bytes():
        gc.collect()
        tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter))
        return sum(
            {
                t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
                for t in tensors
                if t.is_cpu and t.layout == torch.strided
            }.values()
        )

    before = live_bytes()
    fast = swinkit.optimize(model, "int8")
    assert 0.25 < (live_bytes() - before) / sum(parameter.nbytes for parameter in model.parameters()) < 0.33
    assert fast.precision == "int8"


def test_threads_can_share_a_copy():
    fast, inputs = swinkit.optimize(tiny_swin(), "int8"), [torch.randn(1, 3, 8 * side, 40) for side in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fast, inputs), map(fast, inputs)))


def test_an_outer_autocast_changes_nothing():
    fast, x = swinkit.optimize(tiny_vit(), "int8"), torch.randn(1, 3, 40, 24)
    with torch.autocast("cpu"):
        inside = fast(x)
    assert torch.equal(inside, fast(x))


def test_a_hooked_or_adapted_block_still_runs_its_own_code(int8, caplog):
    model, x, seen = tiny_swin(), torch.randn(1, 3, 32, 32), []
    model.stages[0].blocks[0].mlp.fc1.register_forward_hook(lambda *call: seen.append(1) or 2 * call[2])
    attention = model.stages[1].blocks[1].attn
    attention.proj = nn.Sequential(attention.proj, nn.Tanh())
    assert error(swinkit.optimize(model, "int8")(x), model(x).detach()) < 0.06
    assert len(seen) == 2
    assert "stay in fp32. This model has 2." in caplog.text


def test_a_lora_adapter_is_merged():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_swin(), LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False)).eval()
    x = torch.randn(1, 3, 32, 32)
    assert error(swinkit.optimize(model, "fp32")(x), model(x).detach()) < 1e-5


@pytest.mark.parametrize("image", [torch.zeros(3, 32, 32), torch.zeros(1, 3, 32, 32, dtype=torch.uint8)])
def test_a_wrong_input_gets_the_models_own_message(image):
    with pytest.raises(swinkit.SwinkitError, match="takes a float tensor"):
        swinkit.optimize(tiny_swin(), "int8")(image)


REFUSED = {
    "train()": lambda fast, folder: fast.train(),
    "requires_grad_": lambda fast, folder: fast.requires_grad_(),
    "gradients": lambda fast, folder: fast(torch.zeros(1, 3, 8, 8, requires_grad=True)),
    "train": lambda fast, folder: swinkit.train(folder / "data", folder / "out", model=fast),
    "teach": lambda fast, folder: swinkit.train(folder / "data", folder / "out", model=tiny_swin(), teacher=fast),
    "save": lambda fast, folder: swinkit.save(fast, folder / "out"),
    "convert": lambda fast, folder: swinkit.convert(fast, to="timm", out=folder / "out"),
    "state_dict": lambda fast, folder: fast.state_dict(),
    "torch.save": lambda fast, folder: torch.save(fast, io.BytesIO()),
    "load_state_dict": lambda fast, folder: fast.load_state_dict({}, strict=False),
    "export": lambda fast, folder: swinkit.export(fast, folder / "out.onnx"),
    "trace": lambda fast, folder: torch.jit.trace(lambda x: fast(x), torch.zeros(1, 3, 8, 8)),
    "explain": lambda fast, folder: swinkit.explain(fast, picture()),
    "half": lambda fast, folder: fast.half(),
    "optimize": lambda fast, folder: swinkit.optimize(fast, "fp32"),
    "another precision": lambda fast, folder: swinkit.predict(fast, picture(), precision="fp16"),
}


@pytest.mark.parametrize("action", REFUSED)
def test_all_but_inference_points_to_the_original(action, tmp_path):
    write_images(tmp_path / "data", [f"{label}/{index}.png" for label in "ab" for index in range(5)])
    with pytest.raises(swinkit.SwinkitError, match="use the original model"):
        REFUSED[action](swinkit.optimize(tiny_swin(), "int8"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_calls_that_change_nothing_are_allowed():
    fast = swinkit.optimize(tiny_swin(), "int8")
    assert fast.eval().to("cpu").float().requires_grad_(False) is fast is copy.deepcopy(fast)
