"""Training's matrix products in each precision, and the fused steps under autocast."""

from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from attention_cases import as_leaves, random_block, random_layer, random_norm, tensors
from helpers import tiny_swin
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kernel_builds import INSTALLED, SANITISED, open_build

from swinkit.ops import Window, cpu, reference
from swinkit.ops.cpu import builds, structs
from swinkit.ops.cpu.builds import BUILDS, Feature
from swinkit.ops.cpu.gemm import Gemm
from swinkit.ops.cpu.kernel import Kernel
from swinkit.ops.cpu.maps import DropPath, Map
from swinkit.ops.cpu.steps import AutocastSteps, CpuSteps

BF16 = [
    name if name in INSTALLED else pytest.param(f"emulated {name}", marks=pytest.mark.slow)
    for name in ("avx512_bf16", "amx")
]
needs_steps = pytest.mark.skipif(cpu._AUTOCAST_STEPS is None, reason="this machine has no fused steps under autocast")


@pytest.fixture(scope="module", params=[*(b for b in INSTALLED if b in ("avx512", "avx2")), *SANITISED, *BF16])
def gemm(request, tmp_path_factory):
    with open_build(request.param, tmp_path_factory) as kernel:
        yield Gemm(kernel, torch.bfloat16 if "bf16" in BUILDS[kernel.name].instructions else torch.float32)


@pytest.fixture(scope="module", params=BF16)
def bf16_steps(request, tmp_path_factory):
    """An emulated build has only the bf16 product, so an installed one does the rest."""
    if not INSTALLED:
        pytest.skip("the CPU kernel is not built")
    with open_build(request.param, tmp_path_factory) as bf16, open_build(INSTALLED[0], tmp_path_factory) as kernel:
        steps = CpuSteps(kernel, kernel.attention, torch.bfloat16)
        steps.gemm.library = bf16
        yield AutocastSteps(steps)


def product(gemm, left, right):
    """In float64, of operands that are rounded as the kernel rounds them."""
    return left.float().to(gemm.dtype).double() @ right.float().to(gemm.dtype).double()


def assert_near(ours, exact, near_ties=False):
    """An operand that the kernel computes may lie near a tie, and round the other way in bf16."""
    assert ours.shape == exact.shape
    tolerance = 2.0**-8 if ours.dtype == torch.bfloat16 else 5e-4 if near_ties else 2e-6
    assert (ours - exact).norm() <= tolerance * exact.norm()


@settings(max_examples=12)
@given(
    tokens=st.integers(1, 70),
    inputs=st.sampled_from([2, 31, 96, 385]),
    outputs=st.sampled_from([1, 17, 64, 401]),
    keep=st.none() | st.lists(st.sampled_from([0.0, 1.25]), min_size=3, max_size=3),
    count=st.sampled_from([1, 2, 16]),
)
@example(tokens=1100, inputs=20, outputs=33, keep=None, count=2)  # the tokens are cut into parts
@example(tokens=150, inputs=790, outputs=35, keep=[0.0, 1.25, 1.25], count=1)
@example(tokens=4, inputs=8, outputs=8, keep=[0.0, 0.0, 0.0], count=2)
def test_the_three_products(gemm, tokens, inputs, outputs, keep, count):
    x, base, grad = torch.randn(3, tokens, inputs), *torch.randn(2, 3, tokens, outputs)
    layer, norm, is_bf16 = random_layer(outputs, inputs), random_norm(inputs), gemm.dtype == torch.bfloat16
    factors = torch.tensor(keep or [1.0] * 3)[:, None, None]
    kept, drop_path = factors.flatten() != 0, DropPath.of(keep and factors.flatten(), 3)
    hidden, scaled = x[kept].to(gemm.dtype), (grad * factors)[kept]
    activated = F.gelu(before := hidden.double().requires_grad_())
    slope = torch.autograd.grad(activated.sum(), before)[0]
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)

        some = Map(x, drop_path).unscaled()
        assert_near(gemm.linear(some, layer), product(gemm, x[kept], layer.weight.T) + layer.bias)
        normed = reference.layer_norm(x[kept], norm)
        assert_near(gemm.linear(some, layer, norm, rounded=True), product(gemm, normed, layer.weight.T) + layer.bias)
        expected = base.double()
        expected[kept] += factors[kept] * (product(gemm, activated, layer.weight.T) + layer.bias)
        assert_near(gemm.linear(Map(hidden), layer, gelu=True, base=Map(base, drop_path)), expected, is_bf16)

        through_gelu = gemm.input_gradient(Map(grad, drop_path), layer, gelu_input=hidden)
        assert_near(through_gelu, product(gemm, scaled, layer.weight) * slope)

        weight, bias = gemm.layer_gradients(Map(hidden), Map(grad, drop_path), gelu=True)
        assert_near(weight, product(gemm, scaled.flatten(0, 1).T, activated.flatten(0, 1)), is_bf16)
        torch.testing.assert_close(bias.double(), scaled.double().sum((0, 1)), atol=2e-4, rtol=0)


def test_a_value_that_is_not_finite_spoils_only_the_results_that_read_it(gemm):
    x, grad, layer = torch.randn(1, 37, 45), torch.randn(1, 37, 19), random_layer(19, 45)
    x[0, 36, 44], grad[0, 36, 18] = torch.nan, torch.inf
    assert torch.equal(gemm.linear(Map(x), layer).isfinite(), F.linear(x, *layer).isfinite())
    assert torch.equal(gemm.input_gradient(Map(grad), layer).isfinite(), (grad @ layer.weight).isfinite())
    assert torch.equal(gemm.layer_gradients(Map(x), Map(grad)).weight.isfinite(), (grad[0].T @ x[0]).isfinite())


@pytest.mark.parametrize(
    ("window", "post_norm"), [(Window.square(4, 2), False), (Window.square(4), True), (None, False)]
)
def test_a_bf16_block_is_as_exact_as_torchs_autocast(bf16_steps, window, post_norm):
    x = torch.randn(3, 6, 7, 48) if window else torch.randn(3, 42, 48)
    block = random_block(48, 3, window, post_norm)._replace(scale=torch.full((3,), 5.0) if post_norm else None)
    keep1, keep2, grad = torch.tensor([1.5, 0, 1.5]), torch.tensor([0, 1.5, 1.5]), torch.randn(x.shape)

    def results(run, dtype):
        leaves = as_leaves((x, block), dtype)
        with torch.autocast("cpu", torch.bfloat16):
            out = run(leaves[0], leaves[1]._replace(keep1=keep1.to(dtype), keep2=keep2.to(dtype)))
        return out, *torch.autograd.grad(out, tensors(leaves), grad.to(dtype))

    ours, theirs = results(bf16_steps.block, torch.float32), results(reference.block, torch.float32)
    for own, other, exact in zip(ours, theirs, results(reference.block, torch.float64), strict=True):
        assert own.dtype == torch.float32
        assert (own - exact).norm() <= 1.5 * (other - exact).norm() + 1e-6 * exact.norm()
    assert (ours[0] - results(reference.block, torch.float64)[0]).abs().max() > 1e-3  # so bf16 did run


@needs_steps
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_trains_on_the_fused_steps_under_autocast(monkeypatch, dtype):
    model, x, jobs = tiny_swin().train().to(dtype), torch.randn(2, 3, 32, 32), []
    expected = torch.autograd.grad(model(x.to(dtype)).square().sum(), list(model.parameters()))
    monkeypatch.setattr(Kernel, "run", lambda *call, run=Kernel.run: (jobs.append(call[1]), run(*call)))
    with torch.autocast("cpu", torch.bfloat16):
        model(x).float().square().sum().backward()
    assert any(isinstance(job, structs.GemmJob) and job.left_totals for job in jobs)
    found, expected = (
        torch.cat([g.flatten() for g in grads]) for grads in ((p.grad for p in model.parameters()), expected)
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("build", "features", "dtype"),
    [
        ("avx2", "AVX2", torch.float32),
        ("avx512_bf16", "AVX512_BF16", torch.bfloat16),
        ("amx", "AVX512_BF16 AMX_BF16", torch.bfloat16),
        ("avx512_bf16", "AVX512_BF16 AMX_BF16", None),
        ("avx512_vnni", "AVX512_BF16", None),
        ("neon_dot", "NEON_DOT", None),
    ],
)
def test_autocast_is_left_to_torch_where_that_is_faster(monkeypatch, build, features, dtype):
    monkeypatch.setattr(builds, "cpu_features", lambda: Feature(sum(Feature[name] for name in features.split())))
    kernel = Kernel.__new__(Kernel)
    kernel.name = build
    steps = cpu._fused_steps(kernel)[1]
    assert (steps and steps.steps.gemm.dtype) == dtype
