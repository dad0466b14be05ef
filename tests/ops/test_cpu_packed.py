"""Each build's kernels for packed weights, against the same rounding in plain torch."""

import pytest
import rounding
import torch
import torch.nn.functional as F
from attention_cases import block_cases, random_block, random_layer, random_norm
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_builds import ARM, EMULATED, INSTALLED, SANITISED, open_build
from torch.utils._pytree import tree_map_only

from swinkit.ops import Linear, Window, reference
from swinkit.ops.cpu.builds import BUILDS
from swinkit.ops.cpu.packed import BlockPrecisions, PackedBlocks, PackedPatches, Patch, add_upsampled_taps


@pytest.fixture(scope="module", params=[*INSTALLED, *SANITISED, *EMULATED, *ARM])
def kernel(request, tmp_path_factory):
    with open_build(request.param, tmp_path_factory) as kernel:
        yield kernel


def precisions_of(kernel):
    return ["int8", "fp32", *(["bf16"] if "bf16" in BUILDS[kernel.name].instructions else [])]


def double(operands):
    return tree_map_only(torch.Tensor, torch.Tensor.double, operands)


def pack(kernel, blocks, precision):
    return PackedBlocks(kernel, blocks, [BlockPrecisions(*[precision] * 4)] * len(blocks))


def multiply(kernel, x, layer, precision):
    return PackedPatches(kernel, layer, precision, Patch())(x[None, None, None])[0, 0]


def assert_rounds_alike(ours, simulated, exact, share=0.1):
    """A value near a tie may round either way, so the two differ by a small share of the rounding error."""
    assert ours.shape == exact.shape
    assert (ours - simulated).norm() <= share * (simulated - exact).norm() + 1e-5 * exact.norm()


@settings(max_examples=25)
@given(tokens=st.integers(1, 130), inputs=st.integers(1, 900), outputs=st.integers(1, 120), seed=st.integers(0, 99))
def test_a_linear_layer(kernel, tokens, inputs, outputs, seed):
    torch.manual_seed(seed)
    x, layer = torch.randn(tokens, inputs) * torch.randn(tokens, 1).mul(3).exp(), random_layer(outputs, inputs)
    exact = rounding.linear(x, layer, "fp32", kernel.name)
    for precision in precisions_of(kernel):
        simulated = rounding.linear(x, layer, precision, kernel.name)
        assert_rounds_alike(multiply(kernel, x, layer, precision), simulated, exact)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(kernel, sign):
    """Every byte is at its largest, and the weights of one sum round upward as far as they can."""
    weight = torch.stack([torch.ones(768), torch.tensor([15.51, 15.51, 15.51, 15.47] * 192), torch.rand(768)])
    x, layer = torch.stack([torch.ones(768), -torch.ones(768)]), Linear(sign * weight, None)
    x[0, ::384] = -1e-4  # so that the zero point is 1 and the rest become 255
    torch.testing.assert_close(multiply(kernel, x, layer, "int8"), F.linear(x, *layer), rtol=0.04, atol=0)


def test_zero_is_exact(kernel):
    x, layer = torch.randn(9, 500), random_layer(20, 500)
    x[4], x[:, 7] = 0, 0
    layer.weight[3], layer.weight[5] = 0, torch.eye(500)[7]
    for precision in precisions_of(kernel):
        out = multiply(kernel, x, layer, precision)
        assert torch.equal(out[4], layer.bias)
        assert torch.equal(out[:, [3, 5]], layer.bias[[3, 5]].expand(9, 2))


def test_an_outlier_token_or_chunk_costs_the_others_nothing(kernel):
    x, layer = torch.randn(8, 768), random_layer(16, 768)
    layer.weight[:8, :384] = 0
    loud = x.clone()
    loud[0] *= 1e6
    loud[1, 5] = 1e6
    quiet_out, loud_out = multiply(kernel, x, layer, "int8"), multiply(kernel, loud, layer, "int8")
    assert torch.equal(loud_out[2:], quiet_out[2:])
    assert torch.equal(loud_out[1, :8], quiet_out[1, :8])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_the_outputs_that_read_it(kernel, bad):
    x, layer = torch.randn(20, 401), random_layer(19, 401)
    x[3, 0] = x[11, 400] = x[12, 200] = layer.weight[7, 390] = layer.weight[8, 1] = bad
    for precision in precisions_of(kernel):
        assert torch.equal(multiply(kernel, x, layer, precision).isfinite(), F.linear(x, *layer).isfinite())


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 50]), st.integers(4, 14), st.integers(4, 14)),
    patch=st.builds(Patch, st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.booleans()),
    channels_last=st.booleans(),
    relu=st.booleans(),
)
def test_patches_are_a_convolution(kernel, shape, patch, channels_last, relu):
    x, weight, bias = torch.randn(shape), torch.randn(21, shape[1], patch.side, patch.side), torch.randn(21)
    extra = patch.stride - 1 if patch.partial else 0
    expected = F.conv2d(F.pad(x, (0, extra, 0, extra)), weight, bias, patch.stride, patch.margin)
    layer = Linear((weight.permute(0, 2, 3, 1) if channels_last else weight).flatten(1), bias)
    packed = PackedPatches(kernel, layer, "fp32", patch, relu=relu)
    out = packed(x.permute(0, 2, 3, 1)[:, None] if channels_last else x[..., None]).permute(0, 3, 1, 2)
    torch.testing.assert_close(out, expected.relu() if relu else expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("post_norm", [False, True])
def test_patches_with_a_norm(kernel, post_norm):
    x, layer, norm = torch.randn(37, 410), random_layer(53, 410), random_norm(53 if post_norm else 410)
    packed = PackedPatches(kernel, layer, "fp32", Patch(), **{"norm_after" if post_norm else "norm_before": norm})
    expected = reference.norm_linear(x, norm, layer, post_norm)
    torch.testing.assert_close(packed(x[None, None, None])[0, 0], expected, atol=2e-5, rtol=0)


@settings(max_examples=15)
@given(coarse=st.tuples(st.integers(1, 7), st.integers(1, 7)), fine=st.tuples(st.integers(1, 20), st.integers(1, 20)))
def test_upsampled_taps_are_a_convolution_of_the_upsampled_map(kernel, coarse, fine):
    x, weight, out = torch.randn(2, 4, *coarse), torch.randn(19, 4, 3, 3), torch.randn(2, *fine, 19)
    expected = out + F.conv2d(F.interpolate(x, fine, mode="bilinear"), weight, padding=1).permute(0, 2, 3, 1)
    add_upsampled_taps(kernel, out, torch.einsum("bihw,oiyx->bhwyxo", x, weight).flatten(3))
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)


@settings(max_examples=16)
@given(case=block_cases(), data=st.data())
def test_a_block_in_any_mix_of_precisions(kernel, case, data):
    x, block = case
    x, block = x[:2, :14], block._replace(keep1=None, keep2=None)
    exact, untouched = reference.block(*double((x, block))), x.clone()
    mixed = BlockPrecisions(*(data.draw(st.sampled_from(precisions_of(kernel))) for _ in range(4)))
    for precisions in (BlockPrecisions(*["fp32"] * 4), mixed):
        simulated = rounding.block(*double((x, block)), precisions, kernel.name)
        assert_rounds_alike(PackedBlocks(kernel, [block], [precisions])(x), simulated, exact, share=0.4)
    assert torch.equal(x, untouched)


def test_the_rough_gelu_is_within_its_bound():
    x = torch.linspace(-50, 50, 100_001, dtype=torch.float64)
    assert (rounding.rough_gelu(x) - F.gelu(x)).abs().max() < 6e-4


@pytest.mark.parametrize("tokens", [1, 65, 500])
def test_global_attention_over_several_blocks_of_keys(kernel, tokens):
    block, x = random_block(26, 2, None), torch.randn(2, tokens, 26)
    block.qkv.weight[:52] *= 5  # sharp attention, so that later keys keep raising the largest logit
    expected = reference.block(*double((x, block)))
    torch.testing.assert_close(pack(kernel, [block], "fp32")(x).double(), expected, atol=2e-4, rtol=0)
    qkv = 2 * torch.randn(2, tokens, 3 * 26)
    expected = reference.global_attention(qkv.double(), 2)
    torch.testing.assert_close(kernel.global_attention(qkv, 2).double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("tokens", "width"), [(257, 26), (483, 6), (577, 64)])
def test_int8_attention_over_many_tokens(kernel, threads, tokens, width):
    """The block is its attention branch alone. All keys share a large part, which must cost no precision."""
    block, x = random_block(width, 2, None), torch.randn(2, tokens, width)
    block.qkv.weight[: 2 * width] *= 1.5
    block.qkv.bias[width : 2 * width] *= 30
    block = block._replace(fc2=Linear(torch.zeros_like(block.fc2.weight), None))
    precisions = BlockPrecisions("int8", "fp32", "fp32", "fp32")
    packed = PackedBlocks(kernel, [block], [precisions])
    threads(1)
    ours, branch = packed(x), rounding.block(*double((x, block)), precisions, kernel.name) - x  # its attention is exact
    assert (ours - x - branch).norm() < 0.03 * (branch - branch.mean(1, keepdim=True)).norm()
    threads(3)
    x[0, -1, 0] = torch.nan
    spoilt = packed(x)
    assert spoilt[0].isnan().all() and torch.equal(spoilt[1], ours[1])


@pytest.mark.parametrize("post_norm", [False, True])
def test_results_depend_on_neither_the_threads_nor_the_batch(kernel, threads, post_norm):
    """One thread takes these windows whole, while 16 share each step."""
    blocks = [random_block(104, 2, Window.square(4, shift), post_norm) for shift in (0, 2, 0)]
    x = expected = torch.randn(2, 9, 7, 104)
    for block in blocks:
        expected = reference.block(expected, block)
    for precision in precisions_of(kernel):
        packed = pack(kernel, blocks, precision)
        threads(1)
        alone = packed(x)
        assert (alone - expected).norm() < {"fp32": 1e-5, "bf16": 0.01, "int8": 0.04}[precision] * expected.norm()
        for count in (3, 16):
            threads(count)
            assert torch.equal(packed(x), alone)
        assert torch.equal(packed(x[1:]), alone[1:])


def test_nan_stays_in_its_image(kernel):
    packed, x = pack(kernel, [random_block(16, 2, Window.square(4))], "int8"), torch.randn(2, 4, 8, 16)
    x[0, 1, 1, 3] = torch.nan
    spoilt = torch.zeros(x.shape, dtype=torch.bool)
    spoilt[0, :, :4] = True
    assert torch.equal(packed(x).isnan(), spoilt)


def test_operands_that_do_not_fit_are_refused(kernel):
    block = random_block(16, 2, Window.square(4))
    calls = [
        lambda: pack(kernel, [block], "int8")(torch.randn(1, 4, 4, 15)),
        lambda: pack(kernel, [block], "int8")(torch.randn(1, 4, 4, 16).half()),
        lambda: pack(kernel, [block._replace(heads=3)], "int8"),
        lambda: pack(kernel, [block._replace(table=torch.randn(9, 2))], "int8"),
        lambda: pack(kernel, [block._replace(fc2=random_layer(16, 60))], "int8"),
        lambda: multiply(kernel, torch.randn(3, 9), random_layer(4, 8), "int8"),
        lambda: add_upsampled_taps(kernel, torch.randn(1, 4, 4, 2), torch.randn(1, 2, 2, 17)),
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match=r"expected|Cannot attend"):
            call()
