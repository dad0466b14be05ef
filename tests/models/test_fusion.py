"""Whatever a user does to a model, the fused path gives the same result as calling each module."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from helpers import randomise, tiny_swin, tiny_vit
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from swinkit import ops

X = torch.randn(2, 3, 45, 38, generator=torch.Generator().manual_seed(0))  # every stage needs padding


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def model(request):
    return tiny_swin(version=request.param)


@pytest.fixture
def unfused(monkeypatch):
    """Calls a function with the fused steps and the kernels off."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(ops, "REQUESTED", "reference")
            return function(*arguments)

    return call


def optimiser_step(model):
    model(X).square().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def block(model):
    return model.stages[0].blocks[1]


CHANGES = {
    "optimiser step": optimiser_step,
    "load_state_dict": lambda m: m.load_state_dict(randomise(copy.deepcopy(m)).state_dict()),
    "to": lambda m: m.bfloat16().float(),
    "in-place edit": lambda m: block(m).mlp.fc1.weight.detach().mul_(2),
    "edit through data": lambda m: block(m).attn.qkv.weight.data.mul_(2),
    "new parameter": lambda m: setattr(block(m).attn.proj, "weight", nn.Parameter(torch.randn(16, 16).T)),
    "other norm": lambda m: setattr(block(m), "norm1", nn.RMSNorm(16)),
    "norm without weights": lambda m: setattr(block(m), "norm2", nn.LayerNorm(16, elementwise_affine=False)),
    "norm over more axes": lambda m: setattr(block(m), "norm2", nn.LayerNorm((10, 16))),
    "other mlp": lambda m: setattr(block(m), "mlp", nn.Linear(16, 16)),
    "other convolution": lambda m: setattr(m.patch_embed, "proj", nn.Conv2d(3, 16, 4, 2, 1)),
    "replaced forward": lambda m: setattr(block(m).mlp.fc2, "forward", lambda x: x[..., :16]),
    "parametrisation": lambda m: parametrizations.spectral_norm(block(m).attn.qkv),
    "pruning": lambda m: prune.l1_unstructured(block(m).mlp.fc1, "weight", 0.5),
    "hook": lambda m: block(m).attn.register_forward_hook(lambda module, inputs, out: -out),
    "pre-hook": lambda m: m.stages[1].downsample.reduction.register_forward_pre_hook(lambda module, x: -x[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_takes_effect_on_the_next_call(model, unfused, change):
    with torch.no_grad():
        before = model(X)
    CHANGES[change](model)
    with torch.no_grad():
        after = model(X)
        torch.testing.assert_close(after, unfused(model, X), atol=2e-5, rtol=0)
    assert (after - before).abs().max() > 2e-4


def test_a_hook_on_any_module_fires_once(model):
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            continue
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)), torch.no_grad():
            model(X)
        assert calls == [1], name


def test_global_and_backward_hooks_fire(model):
    seen, layer = [], block(model).mlp.fc1
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(X)
    assert layer in seen
    layer.register_full_backward_hook(lambda *_: seen.append("backward"))
    model(X).sum().backward()
    assert seen[-1] == "backward"


def test_a_captured_output_is_not_overwritten_later(model):
    captured = []
    block(model).register_forward_hook(lambda module, inputs, out: captured.append((out, out.clone())))
    with torch.no_grad():
        model(X), model(-X)
    assert all(torch.equal(*pair) for pair in captured)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}], ids=["lora", "dora", "bias"])
def test_lora_merged_or_not(options):
    model = tiny_swin()
    plain = model(X)
    config = peft.LoraConfig(r=2, target_modules=["qkv", "proj", "fc1", "fc2"], init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        unmerged = adapted(X)
        torch.testing.assert_close(adapted.merge_and_unload()(X), unmerged, atol=1e-4, rtol=0)
    assert (unmerged - plain).abs().max() > 0.01


@pytest.mark.parametrize("trained", ["bias", "stages.1", "norm", "qkv.weight", "patch_embed"])
def test_frozen_parameters_and_drop_path(unfused, trained):
    model = tiny_swin(drop_path=0.5).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)

    def gradients():
        torch.manual_seed(3)
        return torch.autograd.grad(model(X).square().sum(), [p for p in model.parameters() if p.requires_grad])

    torch.testing.assert_close(gradients(), unfused(gradients), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [tiny_swin, lambda: tiny_swin(version=2), tiny_vit], ids=["v1", "v2", "vit"])
def test_a_gradient_penalty(unfused, make):
    model = make()

    def penalty_gradients():
        x = X.clone().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # as any ViT needs
            loss = model(x).square().sum()
        slopes = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), model.parameters())

    for ours, expected in zip(penalty_gradients(), unfused(penalty_gradients), strict=True):
        assert (ours - expected).abs().max() <= 1e-3 * expected.abs().max()


def test_backward_can_run_twice_and_detects_an_in_place_edit(model):
    loss, weight = model(X).square().sum(), block(model).mlp.fc1.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_vmap_and_grad_match_autograd(model):
    each = torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sum()))(X)
    x = X.clone().requires_grad_()
    torch.testing.assert_close(each, torch.autograd.grad(model(x).sum(), x)[0], atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_records_the_arithmetic(model):
    torch.testing.assert_close(torch.jit.trace(model, X)(-X), model(-X), atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [tiny_swin, tiny_vit])
def test_an_operation_counter_sees_every_layer(make, unfused):
    def count():
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            make()(X)
        return counter.get_total_flops()

    assert count() == unfused(count)


def test_several_threads_at_once(model):
    inputs = [torch.randn(1, 3, 40 + 9 * index, 64) for index in range(8)] * 4
    run = torch.no_grad(model)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, inputs)), [run(x) for x in inputs], atol=1e-5, rtol=0)


def test_in_and_after_forked_workers(model):
    run = torch.no_grad(model)
    expected = run(X)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    in_workers = list(DataLoader(X, collate_fn=lambda images: run(torch.stack(images)), **options))
    torch.testing.assert_close(torch.cat(in_workers), expected, atol=1e-5, rtol=0)
    assert torch.equal(run(X), expected)
