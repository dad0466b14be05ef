"""A patched model, against its unpatched twin."""

import copy
import pickle
import random
import re
from functools import partial

import peft
import pytest
import torch
import transformers
from helpers import tiny_swin
from other_models import (
    CopiedSwin,
    DetectionBlock,
    assert_same,
    from_timm,
    from_torchvision,
    from_transformers,
    mask_of,
    outputs,
    randomised,
    twins,
)
from torch import nn

import swinkit
from swinkit.integrations import blocks


@pytest.fixture
def kernel_calls(monkeypatch):
    """One entry for each block that swinkit computes."""
    calls, compute = [], blocks._fastest
    monkeypatch.setattr(blocks, "_fastest", lambda x, block: calls.append(block.window) or compute(x, block))
    return calls


def step(model, x, seed):
    """The outputs, and the gradients of the input and of every parameter."""
    torch.manual_seed(seed)
    x = x.clone().requires_grad_()
    results = outputs(model, x)
    loss = sum((result * torch.randn(result.shape)).sum() for result in results)
    return results, torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)


def test_outputs_and_gradients_are_the_unpatched_models_at_any_size_in_any_order(family, kernel_calls):
    plain, patched = twins(family)
    report, pick, compared = swinkit.patch(patched), random.Random(family), 0
    assert len(report.taken) >= 2 and not report.left, report
    sizes = [(64, 64), *[(pick.randrange(33, 90), pick.randrange(33, 90)) for _ in range(3)], (32, 48), (64, 64)]
    for index, size in enumerate(sizes):
        x = torch.randn(3, 3, *size)
        plain.train(index % 2 == 1), patched.train(index % 2 == 1)
        try:
            expected, expected_grads = step(plain, x, index)
        except (RuntimeError, AssertionError) as error:  # the library does not take this size
            with pytest.raises(type(error)):
                step(patched, x, index)
            continue
        kernel_calls.clear()
        found, grads = step(patched, x, index)
        assert len(kernel_calls) == len(report.taken)
        assert_same(found, expected)
        # A key's bias has no gradient but for rounding, so it is judged on the scale of the others.
        floor = 1e-2 * max(grad.abs().max() for grad in expected_grads)
        for ours, theirs in zip(grads, expected_grads, strict=True):
            assert (ours - theirs).abs().max() <= 1e-4 * max(theirs.abs().max(), floor)
        compared += 1
    assert compared >= (2 if family.startswith("authors") else 3)


def test_transformers_v2_where_a_mask_of_100_would_let_the_other_side_through(kernel_calls):
    """Tokens point one way in the top rows and the other way below. Keys oppose queries, at the largest scale."""
    plain, patched = twins("swinv2")
    x = torch.randn(16) * torch.where(torch.arange(8) < 2, 50.0, -50.0).repeat_interleave(8)[None, :, None]
    results = []
    swinkit.patch(patched)
    for model in plain, patched:
        block = model.encoder.layers[0].blocks[1]
        attention = block.attention.self
        attention.logit_scale.data.fill_(5)
        attention.key.weight.data = -attention.query.weight.data
        results.append(block(x, (8, 8)))
    assert_same(*results, 1e-3)
    assert len(kernel_calls) == 1


def test_patching_changes_no_name_class_or_random_number_and_can_be_undone(kernel_calls):
    plain, patched = twins("timm")
    parameters, state = list(patched.parameters()), torch.get_rng_state()
    first, second = swinkit.patch(patched), swinkit.patch(patched)
    assert torch.equal(torch.get_rng_state(), state)
    assert first == second
    assert repr(first) == f"swinkit runs 4 of 4 Swin blocks (timm).\nKernel: {swinkit.info(device='cpu')['kernel']}."
    assert (repr(patched), list(patched.state_dict())) == (repr(plain), list(plain.state_dict()))
    assert all(a is b for a, b in zip(patched.parameters(), parameters, strict=True))
    swinkit.unpatch(patched)
    x = torch.randn(1, 3, 64, 64)
    assert torch.equal(patched(x), plain(x)) and not kernel_calls
    assert b"swinkit" not in pickle.dumps(patched)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_runs_its_own_weights(duplicate, kernel_calls):
    plain, patched = twins("swin")
    swinkit.patch(patched)
    clone, x = duplicate(patched), torch.randn(1, 3, 64, 64)
    randomised(patched)
    assert_same(outputs(clone, x), outputs(plain, x))
    assert len(kernel_calls) == 4


def test_a_data_parallel_replica_runs_its_own_layers():
    _, patched = twins("torchvision")
    swinkit.patch(patched)
    replica = patched.features[1][0]._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_an_earlier_optimiser_trains_it_and_save_pretrained_writes_it(tmp_path):
    plain, patched = twins("swin")
    optimisers, x = [torch.optim.SGD(model.parameters(), 0.1) for model in (plain, patched)], torch.randn(2, 3, 64, 64)
    before = outputs(plain, x)
    swinkit.patch(patched)
    for model, optimiser in zip((plain, patched), optimisers, strict=True):
        model(x).pooler_output.sum().backward()
        optimiser.step()
    patched.save_pretrained(tmp_path)
    assert_same(outputs(transformers.SwinModel.from_pretrained(tmp_path), x), outputs(plain, x))
    assert not torch.allclose(outputs(plain, x)[0], before[0], atol=0.01)


@pytest.mark.parametrize("family", ["swin", "donut_swin", "timm", "mmdet"])
def test_checkpointing_recomputes_and_gives_the_same_gradients(family, kernel_calls):
    plain, patched = twins(family)
    swinkit.patch(patched)
    if family == "timm":
        patched.set_grad_checkpointing()
    elif family == "mmdet":
        for stage in patched.stages:
            for block in stage.blocks:
                block.with_cp = True
    else:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    plain.train(), patched.train()
    x = torch.randn(2, 3, 64, 64)
    assert_same(step(patched, x, 0)[1][:1], step(plain, x, 0)[1][:1])
    assert len(kernel_calls) >= 8


@pytest.mark.parametrize("family", ["swin", "swinv2", "donut_swin"])
def test_attention_maps_come_from_the_blocks_own_code(family):
    plain, patched = twins(family)
    for model in plain, patched:
        model.set_attn_implementation("eager")
    swinkit.patch(patched)
    x = torch.randn(1, 3, 64, 64)
    assert_same(outputs(patched, x, output_attentions=True), outputs(plain, x, output_attentions=True))
    plain.config.output_attentions = patched.config.output_attentions = True
    assert_same(outputs(patched, x), outputs(plain, x))


def test_hooks_and_lora_added_later_take_effect(kernel_calls):
    plain, patched = twins("timm")
    swinkit.patch(patched)
    for model in plain, patched:
        torch.manual_seed(1)
        model.layers[0].blocks[0].attn.softmax.register_forward_hook(lambda layer, x, y: y * 2)
        model.layers[0].blocks[1].register_forward_hook(lambda layer, x, y: y + 1)
        lora = peft.LoraConfig(target_modules=["layers.1.blocks.0.attn.qkv"], init_lora_weights=False)
        peft.inject_adapter_in_model(lora, model)
    x = torch.randn(1, 3, 64, 64)
    assert_same(outputs(patched, x), outputs(plain, x))
    assert len(kernel_calls) == 2


@pytest.mark.parametrize(
    "build",
    [
        partial(from_timm, "swin_tiny_patch4_window7_224", attn_drop_rate=0.3),
        partial(from_torchvision, [4, 4], attention_dropout=0.3),
        partial(from_transformers, transformers.SwinModel, attention_probs_dropout_prob=0.3),
    ],
)
def test_dropout_runs_in_the_blocks_own_code(build, kernel_calls):
    plain = randomised(build())
    patched, x = copy.deepcopy(plain), torch.randn(2, 3, 64, 64)
    swinkit.patch(patched)
    assert_same(step(patched.train(), x, 0)[0], step(plain.train(), x, 0)[0])
    assert not kernel_calls
    assert_same(outputs(patched.eval(), x), outputs(plain.eval(), x))
    assert len(kernel_calls) == 4


def test_it_follows_a_new_input_size_and_a_fixed_mask(kernel_calls):
    plain = randomised(from_timm("swin_tiny_patch4_window7_224", strict_img_size=True))
    patched, x = copy.deepcopy(plain), torch.randn(1, 3, 40, 88)
    swinkit.patch(patched)
    for model in plain, patched:
        model.set_input_size((40, 88), window_size=(3, 5))
    assert_same(outputs(patched, x), outputs(plain, x))
    assert [window[:2] for window in kernel_calls] == [(3, 5)] * 4


def test_autocast_and_other_types(kernel_calls):
    plain, patched = twins("torchvision v2")
    swinkit.patch(patched)
    x = torch.randn(1, 3, 50, 70)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = patched(x), plain(x)
    assert_same([found], [expected], 0.1)
    assert_same([patched.double()(x.double())], [plain.double()(x.double())], 1e-9)
    assert len(kernel_calls) == 8


def test_compile_and_tracing_see_the_blocks_own_code():
    plain, patched = twins("torchvision")
    swinkit.patch(patched)
    block, x = patched.features[1][1], torch.randn(1, 9, 10, 16)
    expected = [plain.features[1][1](x)]
    assert_same([torch.compile(block, backend="eager", fullgraph=True)(x)], expected)
    assert_same([torch.fx.symbolic_trace(patched.features[1])(x)], [plain.features[1](x)])
    assert_same([torch.export.export(block, (x,)).module()(x)], expected)


@pytest.mark.slow
def test_onnx_export(tmp_path):
    import onnxruntime

    plain, patched = twins("timm")
    swinkit.patch(patched)
    x = torch.randn(1, 3, 64, 64)
    torch.onnx.export(patched, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_same([torch.from_numpy(array) for array in found], outputs(plain, x))


@pytest.mark.parametrize(
    ("mask", "on_kernel"),
    [(partial(mask_of, value=-torch.inf), 2), (partial(mask_of, value=-1.0), 2), (lambda *a: mask_of(*a).flip(0), 1)],
)
def test_the_mask_that_a_stage_passes_is_obeyed(mask, on_kernel, kernel_calls):
    plain = randomised(CopiedSwin(mask=mask))
    patched, x = copy.deepcopy(plain), torch.randn(2, 3, 40, 52)
    swinkit.patch(patched)
    (found, grads), (expected, expected_grads) = step(patched, x, 0), step(plain, x, 0)
    assert_same([*found, grads[0]], [*expected, expected_grads[0]])
    assert len(kernel_calls) == on_kernel


class Scaled(DetectionBlock):
    """Its extra factor starts at one, so its own weights would hide it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.gamma = nn.Parameter(torch.ones(16))

    def forward(self, x, mask_matrix):
        return super().forward(x, mask_matrix) * self.gamma


class NoShiftOnSmallMaps(DetectionBlock):
    def forward(self, x, mask_matrix):
        return super().forward(x, mask_matrix * (min(self.H, self.W) > self.window_size))


class NoisyInTraining(DetectionBlock):
    def forward(self, x, mask_matrix):
        return super().forward(x + self.training * torch.randn_like(x) / 100, mask_matrix)


class StopsGradients(DetectionBlock):
    def forward(self, x, mask_matrix):
        return super().forward(x.detach() / 2 + x / 2, mask_matrix)


class Unknown(DetectionBlock):
    def forward(self, x, mask):
        return super().forward(x, mask)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (Scaled, "parameter that a Swin block lacks, gamma"),
        (NoShiftOnSmallMaps, "output differs"),
        (NoisyInTraining, "output differs"),
        (StopsGradients, "gradient differs"),
        (Unknown, "does not know the layout of Unknown"),
        (lambda block: setattr(block.mlp.act, "approximate", "tanh"), "output differs"),
        (lambda block: setattr(block.attn, "scale", 0.3), "output differs"),
        (lambda block: block.attn.relative_position_index.clamp_(max=47), "output differs"),
        (lambda block: setattr(block, "norm1", nn.RMSNorm(16)), "norm1 is a .*RMSNorm"),
        (lambda block: block.mlp.register_forward_hook(lambda *_: None), "has a hook"),
    ],
)
def test_an_edited_block_is_left_with_the_reason(edit, reason):
    plain = randomised(CopiedSwin())
    if isinstance(edit, type):
        plain.blocks[1] = randomised(edit(16, 2))
    else:
        edit(plain.blocks[1])
    patched, x = copy.deepcopy(plain), torch.randn(1, 3, 16, 40)
    report = swinkit.patch(patched)
    assert list(report.taken) == ["blocks.0"]
    assert re.search(f"runs 1 of 2 .*\nLeft blocks.1: .*{reason}", repr(report))
    assert_same(outputs(patched, x), outputs(plain, x))


def test_a_model_with_no_swin_is_an_error_and_our_own_is_not():
    with pytest.raises(swinkit.SwinkitError, match="Sequential holds no Swin block"):
        swinkit.patch(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(swinkit.SwinkitError, match="not a str"):
        swinkit.patch("swin_t")
    assert set(swinkit.patch(tiny_swin()).taken.values()) == {"swinkit"}
