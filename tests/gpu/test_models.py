"""Whole models through the fused steps, against the same weights in float64 on the reference."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import randomise, tiny_swin, tiny_vit

import swinkit
from swinkit import ops
from swinkit.ops import gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic")

MODELS = {
    "v1": lambda **fields: tiny_swin(width=48, depths=(2, 1), heads=(1, 3), keep_shift=True, **fields),
    "v2": lambda **fields: tiny_swin(version=2, depths=(2, 1), heads=(1, 1), keep_shift=True, **fields),
    "vit": lambda **fields: tiny_vit(depth=1, **fields),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def blocks_run(device, monkeypatch):
    """Lists the fused blocks that ran."""
    from swinkit.ops.gpu.steps import TritonSteps

    calls, block = [], TritonSteps.block
    monkeypatch.setattr(TritonSteps, "block", lambda *arguments: calls.append(1) or block(*arguments))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device.type == "cpu":
        monkeypatch.setattr(gpu, "_uses_triton", lambda device: True)
        monkeypatch.setattr(ops, "steps_for", gpu.steps_for)
    return calls


@pytest.fixture
def exact(monkeypatch):
    def run(function, model, x):
        with monkeypatch.context() as patch:
            patch.setattr(ops, "window_attention", ops.reference.window_attention)
            return function(copy.deepcopy(model).double(), x.double())

    return run


def step(model, x, context=None):
    x = x.detach().requires_grad_(x.requires_grad)
    with context or nullcontext():
        logits = model(x)
    learning = {name: tensor for name, tensor in [("x", x), *model.named_parameters()] if tensor.requires_grad}
    grads = torch.autograd.grad(logits[:, 0].sum() - logits[:, 1].sum(), list(learning.values()))
    results = {"logits": logits.detach(), **dict(zip(learning, grads, strict=True))}
    if scales := [name for name in results if "logit_scale" in name]:  # one alone may be a sum that nearly cancels
        results["scales"] = torch.cat([results.pop(name).flatten() for name in scales])
    return results


def images(device, dtype=torch.float32):
    size = (13, 10) if device.type == "cpu" else (75, 110)  # the interpreter is slow
    return torch.randn(2, 3, *size).to(device, dtype).requires_grad_()


def fix_drop_path(model):
    """The same draws in every type: the first image skips the branch."""
    for block in model.modules():
        if hasattr(block, "drop_path"):
            block._keep = lambda x: x.new_tensor([0.0, 1.25])
    return model


@each_model
def test_training_step(name, device, dtype, close, exact, blocks_run):
    model, x = fix_drop_path(MODELS[name]()).to(device, dtype), images(device, dtype)
    close(step(model, x), exact(step, model, x), dtype, slack=25)
    assert blocks_run


@each_model
def test_autocast_keeps_the_types_of_the_plain_model(name, device, dtype, close, exact, monkeypatch):
    if dtype == torch.float32:
        pytest.skip("not a type of autocast")
    model, x = MODELS[name]().to(device), images(device)
    close(step(model, x, torch.autocast(device.type, dtype)), exact(step, model, x), dtype, slack=25)
    if device.type == "cuda":  # the CPU's autocast has other rules for LayerNorm
        with torch.autocast("cuda", dtype), torch.inference_mode():
            fused = model.features(x)
            monkeypatch.setattr(ops, "steps_for", lambda x: None)
            assert [out.dtype for out in fused] == [out.dtype for out in model.features(x)]


@each_model
@pytest.mark.slow_to_interpret
def test_inference_changes_no_input_and_caches_no_weight(name, device, dtype, close, exact):
    model, x = MODELS[name](qkv_bias=False).to(device, dtype), images(device, dtype).detach()
    before = x.clone()
    for _ in range(2):
        with torch.inference_mode():
            actual = model(x)
        close({"logits": actual}, {"logits": exact(lambda model, x: model(x), model, x)}, dtype, slack=5)
        randomise(model)
    assert torch.equal(x, before)


@pytest.mark.parametrize(("name", "learns"), [("v1", "norm2"), ("v1", "fc1.bias"), ("v2", "fc2"), ("v2", "attn")])
def test_frozen_weights_with_checkpointing(name, learns, device, close, exact):
    model, x = MODELS[name]().to(device), images(device).detach()
    model.checkpointing = True
    for path, parameter in model.named_parameters():
        parameter.requires_grad_(learns in path)
    actual = step(model, x, torch.autocast(device.type, torch.float16))
    close(actual, exact(step, model, x), torch.float16, slack=25)


@pytest.mark.parametrize(("name", "kind"), [("v1", torch.float16), ("v2", torch.float32)], ids=str)
def test_gradient_penalty(name, kind, device, close, exact):
    def penalty(model, x):
        x, learning = x.detach().requires_grad_(), dict(model.stages.named_parameters())
        first = torch.autograd.grad(model(x)[:, 0].sum(), [x, *learning.values()], create_graph=True)
        second = torch.autograd.grad(sum(grad.square().mean() for grad in first), list(learning.values()))
        return {"all": torch.cat([grad.flatten() for grad in second])}

    model, x = fix_drop_path(MODELS[name]()).to(device, kind), images(device, kind)
    close(penalty(model, x), exact(penalty, model, x), kind, slack=25)


def test_a_strided_map_and_a_broadcast_gradient(device, close, exact):
    def run(block, x):
        x = x.detach().requires_grad_()
        out = block(x.permute(0, 2, 3, 1))
        return {"out": out.detach(), "x": torch.autograd.grad(out.sum(), x)[0]}

    block, x = MODELS["v1"]().stages[0].blocks[1].to(device), torch.randn(2, 48, 5, 6, device=device)
    close(run(block, x), exact(run, block, x), torch.float32)


def test_inference_without_biases(device, close, exact):
    model, x = MODELS["v1"](qkv_bias=False).to(device), images(device)
    with torch.autocast(device.type, torch.float16), torch.no_grad():
        actual = model(x)
    close({"logits": actual}, {"logits": exact(lambda model, x: model(x), model, x)}, torch.float16, slack=5)


@pytest.mark.parametrize("width", [160, 208, *(pytest.param(w, marks=pytest.mark.slow_to_interpret) for w in (16, 96))])
def test_the_mlp_as_one_kernel_and_as_two(width, device, close):
    from swinkit.ops.gpu.mlp import mlp

    def results(function, x, *others):
        names = ("x", "fc1", "fc1 bias", "fc2", "fc2 bias", "stream")
        tensors = [tensor.detach().requires_grad_() for tensor in (x, *others)]
        out = function(*tensors)
        return {"out": out.detach(), **dict(zip(names, torch.autograd.grad(out, tensors, out.detach()), strict=True))}

    def ours(x, first, first_bias, second, bias, stream):
        return mlp(x, ops.Linear(first, first_bias), ops.Linear(second, bias), stream, keep)

    def plain(x, first, first_bias, second, bias, stream):
        return stream + keep[:, None, None] * F.linear(F.gelu(F.linear(x, first, first_bias)), second, bias)

    keep, tokens = torch.tensor([1.25, 0.0, 1.25], device=device), 47 if device.type == "cpu" else 4099
    shapes = [(3, tokens, width), (144, width), (144,), (width, 144), (width,), (3, tokens, width)]
    x, *others = (torch.randn(shape, device=device) / 4 for shape in shapes)
    wanted = results(plain, x.half().double(), *(tensor.double() for tensor in others))
    close(results(ours, x.half(), *others), wanted, torch.float16)


def test_gelu_is_the_exact_one_for_every_half(device):
    from swinkit.ops.gpu.mlp import mlp

    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.float16)
    x, identity = x[x.isfinite()].view(-1, 64), torch.eye(64, device=device)
    with torch.autocast(device.type, torch.float16):
        actual = mlp(x, ops.Linear(identity, None), ops.Linear(identity, None))
    torch.testing.assert_close(actual.double(), F.gelu(x.double()), rtol=2**-11, atol=1e-6)


@pytest.mark.parametrize("preset", ["swin_t", "swinv2_t"])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
def test_full_size_models_err_no_more_than_the_reference(preset, kind, cuda, exact, monkeypatch):
    model, x = swinkit.create(preset).to(cuda).eval(), torch.randn(8, 3, 250, 300, device=cuda)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    wanted = exact(step, model, x)

    def errors():
        actual = step(model, x, torch.autocast("cuda", torch.bfloat16, enabled=kind == torch.bfloat16))
        return torch.stack([(actual[name] - value).norm() / value.norm() for name, value in wanted.items()])

    ours = errors()
    monkeypatch.setattr(ops, "REQUESTED", "reference")
    plain = errors()
    assert ours[0] < 1.5 * plain[0] + 1e-5
    assert ours.median() < 1.5 * plain.median() + 1e-5
    assert ours.max() < 3 * plain.max() + 1e-4


def test_offsets_past_32_bits(cuda, close):
    from swinkit.ops.gpu.mlp import mlp
    from swinkit.ops.gpu.residual import residual

    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    tile, weight = torch.randn(1, 128, 64, device=cuda).bfloat16(), torch.randn(64, 64, device=cuda).bfloat16() / 8

    def last_tile(function, repeats):
        x = tile.repeat(1, repeats, 1).requires_grad_()
        out = function(x)
        return {"out": out.detach()[:, -128:].clone(), "x": torch.autograd.grad(out, x, x)[0][:, -128:].clone()}

    for function in (
        lambda x: mlp(x, ops.Linear(weight, None), ops.Linear(weight, None)),
        lambda x: residual(x, norm=ops.Norm(weight[0], weight[1], 1e-5))[1],
    ):
        close(last_tile(function, 2**18 + 1), last_tile(function, 1), torch.bfloat16)


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_hooks_fire_and_change_nothing(name, cuda, close, exact, blocks_run):
    model, x, seen = MODELS[name]().to(cuda), images(cuda), []
    wanted = exact(step, model, x)
    for stage in model.stages:
        for block in stage.blocks:
            block.attn.qkv.register_forward_hook(lambda *arguments: seen.append(1))
    close(step(model, x), wanted, torch.float32, slack=25)
    assert len(seen) == 3 and not blocks_run


@pytest.mark.parametrize("name", ["v1", pytest.param("v2", marks=pytest.mark.slow_to_interpret)])
def test_torch_compile(name, device, close, exact):
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()
    model, x = MODELS[name]().to(device), images(device)
    wanted = exact(step, model, x)
    traced = set()

    def backend(graph, inputs):
        traced.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")(graph, inputs)

    model.compile(fullgraph=True, backend=backend)
    close(step(model, x, torch.autocast(device.type, torch.float16)), wanted, torch.float16, slack=25)
    assert "swinkit.gpu_window_attention.default" in traced


def test_cuda_graph_replays_on_new_input(cuda):
    model, x = MODELS["v1"]().to(cuda, torch.bfloat16), images(cuda, torch.bfloat16).detach()
    with torch.inference_mode():
        model(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(out, model(x))


def test_a_new_image_size_compiles_nothing(cuda, monkeypatch):
    import triton

    model, compiled = MODELS["v1"]().to(cuda, torch.bfloat16), []

    def run(batch, height, width):
        step(model, torch.randn(batch, 3, height, width).to(cuda, torch.bfloat16))

    run(2, 32, 32), run(2, 36, 36)  # a map with padding and one without have a kernel each
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for size in [(1, 4, 4), (16, 64, 64), (3, 50, 131)]:
        run(*size)
    assert not compiled
    step(tiny_swin(window=(11, 2)).to(cuda), images(cuda))
    assert compiled


def test_a_block_keeps_half_of_what_its_modules_would(device, monkeypatch):
    block, x = MODELS["v1"]().stages[0].blocks[0].to(device).half(), torch.randn(1, 8, 8, 48, device=device).half()

    def maps_kept():
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
            block(x)
        weights = {parameter.data_ptr() for parameter in block.parameters()}
        return sum(tensor.nbytes for address, tensor in kept.items() if address not in weights) / x.nbytes

    assert maps_kept() == 8  # the input, the sum between the branches, both norms, q, k, v and their attention
    monkeypatch.setattr(ops, "steps_for", lambda x: None)
    assert maps_kept() >= 16
