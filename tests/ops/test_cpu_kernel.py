"""The fp32 kernels of each build, against the reference in float64."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from attention_cases import (
    AttentionCase,
    as_leaves,
    attention_cases,
    block_cases,
    norm_linear_cases,
    random_block,
    tensors,
)
from hypothesis import given, settings
from kernel_builds import INSTALLED, SANITISED, open_build

from swinkit.ops import Linear, Norm, Window, reference
from swinkit.ops.cpu.gemm import Gemm
from swinkit.ops.cpu.maps import Map
from swinkit.ops.cpu.roi_align import roi_align
from swinkit.ops.cpu.steps import CpuSteps


@pytest.fixture(scope="module", params=[*(b for b in INSTALLED if b in ("avx512", "avx2", "portable")), *SANITISED])
def kernel(request, tmp_path_factory):
    """The other installed builds share these builds' fp32 kernels."""
    with open_build(request.param, tmp_path_factory) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def steps(kernel):
    return CpuSteps(kernel, kernel.attention)


def assert_near(ours, exact, tolerance=3e-5):
    assert ours.shape == exact.shape
    assert (ours - exact).abs().max() <= tolerance * max(exact.abs().max(), 1)


def check_attention(kernel, case):
    exact = case.to(torch.float64)
    expected = reference.window_attention(*exact)
    assert_near(kernel.attention(*case), expected)

    grad = torch.randn(expected.shape)
    expected.backward(grad.double())
    gradients = kernel.attention_backward(grad, *case)
    assert_near(grad, expected)  # the pass leaves the output in the gradient's place
    for ours, operand in zip(gradients, exact[:4], strict=True):
        if operand is not None:
            assert_near(
                ours, operand.grad, 3e-5 if max(case.window[:2]) <= 16 else 1e-4
            )  # fp32 sums of up to 576 terms


def check_step(ours, oracle, operands, differentiable=tensors):
    single, double = as_leaves(operands, torch.float32), as_leaves(operands, torch.float64)
    expected = oracle(*double)
    with torch.no_grad():
        assert_near(ours(*single), expected)
    result, grad = ours(*single), torch.randn(expected.shape)
    assert_near(result, expected)
    untouched = grad.clone()
    for got, wanted in zip(
        torch.autograd.grad(result, differentiable(single), grad),
        torch.autograd.grad(expected, differentiable(double), grad.double()),
        strict=True,
    ):
        assert_near(got, wanted)
    assert torch.equal(grad, untouched)
    assert all(map(torch.equal, tensors(single), tensors(as_leaves(operands, torch.float32))))


def without_drop_path(operands):
    return tensors((operands[0], operands[1]._replace(keep1=None, keep2=None)))


@settings(max_examples=60)
@given(case=attention_cases())
def test_attention(kernel, case):
    check_attention(kernel, case)


@pytest.mark.slow
def test_attention_on_arm(tmp_path_factory):
    with open_build("arm", tmp_path_factory) as kernel:

        @settings(max_examples=25)
        @given(case=attention_cases(largest_window=9, largest_side=16))
        def check(case):
            check_attention(kernel, case)

        check()


@pytest.mark.parametrize("size", range(2, 25))
def test_attention_in_every_window(kernel, size):
    qkv, table = torch.randn(1, size + 2, 2 * size, 48), torch.randn((2 * size - 1) ** 2, 2)
    check_attention(kernel, AttentionCase(qkv, torch.randn(48), table, None, 2, Window.square(size, size // 2)))


def test_a_masked_pair_wins_when_its_logit_is_high_enough(kernel):
    qkv = torch.tensor([[[[1.0, -1, 0], [1, 1, 7]]]])
    out = kernel.attention(qkv, torch.tensor([1.0, -1, 0]), None, torch.tensor([100.0]), 1, Window.square(2, 1, True))
    assert out[0, 0, 0].item() == pytest.approx(7)


@settings(max_examples=40)
@given(case=block_cases())
def test_block(steps, case):
    check_step(steps.block, reference.block, case, without_drop_path)


@pytest.mark.parametrize("post_norm", [False, True])
def test_layer_scales(steps, post_norm):
    """A width of 203 takes two chunks of output channels, and ends in a part of a vector."""
    case = torch.randn(1, 50, 203), random_block(203, 7, None, post_norm), (torch.randn(203), torch.randn(203))
    check_step(steps.block, lambda x, block, scales: reference.block(x, block.scaled(scales)), case)


@pytest.mark.parametrize(("window", "post_norm"), [(Window.square(4, 2), False), (Window(2, 3), True), (None, False)])
@pytest.mark.parametrize("keep", [(0, 1.5, 0, 1.5), (0, 0, 0, 0)])
def test_a_dropped_image_is_skipped(steps, keep, window, post_norm):
    """Its NaNs would reach every gradient if it were computed, and then multiplied by zero."""
    keep, x = torch.tensor(keep).float(), torch.randn((4, 5, 6, 16) if window else (4, 30, 16))
    block = random_block(16, 2, window, post_norm)._replace(keep1=keep, keep2=keep)
    spoilt = as_leaves((x.index_fill(0, (keep == 0).nonzero()[:, 0], torch.nan), block), torch.float32)
    clean, grad = as_leaves((x, block), torch.float64), torch.randn(x.shape)
    for got, wanted in zip(
        torch.autograd.grad(steps.block(*spoilt), without_drop_path(spoilt), grad),
        torch.autograd.grad(reference.block(*clean), without_drop_path(clean), grad.double()),
        strict=True,
    ):
        assert_near(got, wanted)


def test_biases_train_under_frozen_weights(steps):
    keep = torch.tensor([2.0, 0, 2])
    x, block = torch.randn(3, 4, 4, 16), random_block(16, 2, Window.square(4))._replace(keep1=keep, keep2=keep)
    biases = [layer.bias.requires_grad_() for layer in (block.qkv, block.proj, block.fc1, block.fc2)]
    ours, exact = (torch.autograd.grad(run(x, block).square().sum(), biases) for run in (steps.block, reference.block))
    assert_near(torch.cat(ours), torch.cat(exact))


@settings(max_examples=25)
@given(case=norm_linear_cases())
def test_norm_linear(steps, case):
    check_step(steps.norm_linear, reference.norm_linear, case)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_any_number_of_threads(steps, threads, count):
    threads(count)

    @settings(max_examples=6)
    @given(case=block_cases())
    def check(case):
        check_step(steps.block, reference.block, case, without_drop_path)

    check()


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_threads_tiles_cover_every_token(kernel, threads, count):
    threads(count)
    fc1, fc2 = Linear(torch.randn(5, 3), None), Linear(torch.randn(3, 5), None)
    for tokens in (edge + step for edge in range(48, 1000, 48) for step in (-16, -1, 0, 1, 17)):
        x = torch.randn(tokens, 3)
        hidden = x @ fc1.weight.T
        torch.testing.assert_close(kernel.linear(x, fc1), hidden)
        torch.testing.assert_close(
            kernel.mlp(x, fc1, fc2, None, None), F.gelu(hidden) @ fc2.weight.T, atol=1e-4, rtol=0
        )


def test_a_step_repeats_bit_for_bit(steps, threads):
    threads(3)
    keep, x = torch.tensor([1.5, 0, 1.5]), torch.randn(3, 40, 40, 8)  # enough tokens to be cut into parts
    operands = as_leaves((x, random_block(8, 1, Window.square(4, 2))._replace(keep2=keep)), torch.float32)
    first, second = (torch.autograd.grad(steps.block(*operands), without_drop_path(operands), x) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_attention_gradients_do_not_depend_on_the_threads(kernel, threads):
    case = (torch.randn(5, 30, 30, 48), torch.randn(48), torch.randn(49, 2), torch.rand(2), 2, Window.square(4, 2))
    grad, results = torch.randn(5, 30, 30, 16), []
    for count in (1, 2, 5):
        threads(count)
        results.append(kernel.attention_backward(grad.clone(), *case))
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_gelu_and_its_slope_over_the_whole_range(kernel):
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e30, -1e4, 1e4, 1e30])])[:, None]
    exact, identity = x.double().requires_grad_(), Linear(torch.ones(1, 1), None)
    F.gelu(exact).sum().backward()
    torch.testing.assert_close(kernel.linear(x, identity, gelu=True).double(), F.gelu(exact), atol=4e-7, rtol=2e-7)
    slope = Gemm(kernel, torch.float32).input_gradient(Map(torch.ones_like(x)), identity, gelu_input=x)
    torch.testing.assert_close(slope.double(), exact.grad, atol=5e-7, rtol=0)


def test_norm_is_exact_far_from_zero(kernel):
    x, norm = 1000 + torch.randn(9, 100), Norm(torch.ones(100), torch.zeros(100), 1e-5)
    assert (kernel.norm(x, norm) - F.layer_norm(x.double(), (100,))).abs().max() < 5e-4


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_window_and_no_other(kernel, bad):
    qkv = torch.randn(2, 8, 8, 24)
    qkv[0, 1, 1, 8:16] = bad * torch.tensor([1, -1] * 4)  # one key
    spoilt = ~kernel.attention(qkv, None, None, None, 1, Window.square(4)).isfinite()
    assert spoilt[0, :4, :4].float().mean() > 0.9
    assert spoilt.sum() == spoilt[0, :4, :4].sum()


@pytest.mark.parametrize("samples", [2, 0, 3])
@pytest.mark.parametrize(("shape", "count"), [((2, 83, 9, 14), 100), ((1, 3, 1, 1), 20), ((1, 8, 4, 4), 0)])
def test_roi_align_and_its_gradient_match_torchvision(kernel, shape, count, samples):
    x, corners = torch.randn(shape, requires_grad=True), 70 * torch.rand(count, 2) - 12  # some reach past the map
    sides = 30 * torch.rand(count, 2) * (torch.rand(count, 2) > 0.1)
    margins = 200 * torch.rand(count, 2) * (torch.rand(count, 1) > 0.7)
    regions = torch.cat([torch.randint(len(x), (count, 1)), corners - margins, corners + sides + margins], 1)
    expected = torchvision.ops.roi_align(x, regions, 7, 0.25, samples, aligned=True).permute(0, 2, 3, 1)
    pooled, grad = roi_align(kernel, x.permute(0, 2, 3, 1), regions, 7, 0.25, samples), torch.randn(expected.shape)
    torch.testing.assert_close(pooled, expected, atol=2e-5, rtol=0)
    assert_near(*(torch.autograd.grad(result, x, grad)[0] for result in (pooled, expected)))


@pytest.mark.parametrize("samples", [2, 0])
def test_roi_align_reads_nothing_for_a_region_that_is_huge_or_not_finite(kernel, samples):
    edges = [[torch.nan, 0, 3, 3], [0, -torch.inf, 3, torch.inf], [1e30, 0, 2e30, 3], [-1e12, 0, 1e12, 3]]
    regions = F.pad(torch.tensor(edges), (1, 0))
    assert not roi_align(kernel, torch.ones(1, 4, 4, 5), regions, 2, 1, samples).any()


def test_operands_that_do_not_fit_are_refused(kernel):
    qkv, x = torch.randn(1, 4, 4, 24), torch.randn(3, 8)
    calls = [
        lambda: kernel.attention(qkv, None, torch.randn(9, 2), None, 2, Window.square(4)),
        lambda: kernel.attention(qkv, torch.randn(23), None, None, 2, Window.square(4)),
        lambda: kernel.attention(qkv, None, None, None, 5, Window.square(4)),
        lambda: kernel.attention(qkv, None, None, None, 2, Window.square(4, 4)),
        lambda: kernel.attention(qkv.half(), None, None, None, 2, Window.square(4)),
        lambda: kernel.linear(x, Linear(torch.randn(4, 9), None)),
        lambda: kernel.linear(x, Linear(torch.randn(4, 8), torch.randn(3))),
        lambda: Gemm(kernel, torch.float32).linear(Map(x), Linear(torch.randn(4, 9), None)),
        lambda: Gemm(kernel, torch.float32).linear(Map(x.bfloat16()), Linear(torch.randn(4, 8), None)),
        lambda: Gemm(kernel, torch.float32).layer_gradients(Map(x), Map(x[:2])),
        lambda: roi_align(kernel, qkv, torch.tensor([[1.0, 0, 0, 2, 2]]), 2, 1),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match=r"expected|Cannot attend"):
            call()
