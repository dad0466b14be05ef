import random

import pytest
import torch

from swinkit.ops import Window, gpu, reference
from swinkit.ops.gpu import sdpa

pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic")


def triton_attention(*arguments):
    from swinkit.ops.gpu import attention

    return attention.window_attention(*arguments)


def gpu_only(*values):
    return pytest.param(*values, marks=pytest.mark.slow_to_interpret)


both_paths = pytest.mark.parametrize("attend", [triton_attention, sdpa.window_attention], ids=["triton", "sdpa"])


def operands(device, dtype, shape, window, heads=2, dim=32, cosine=False, table=True, pad=True):
    """As under autocast: only qkv is in `dtype`."""
    tensors = {
        "qkv": torch.randn(*shape, 3 * heads * dim).to(dtype),
        "pad": torch.randn(3 * heads * dim).to(dtype).float() if pad else None,
        "table": torch.randn(window.table_rows, heads) if table else None,
        "scale": 2 + 6 * torch.rand(heads) if cosine else None,
    }
    return {name: None if x is None else x.to(device).requires_grad_() for name, x in tensors.items()}


def in_double(tensors):
    return {
        name: x if x is None else x.detach().double().requires_grad_(x.requires_grad) for name, x in tensors.items()
    }


def results(attend, tensors, window, heads=2):
    """The output, and the gradient of each tensor that learns."""
    out = attend(*tensors.values(), heads, window)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    learning = {name: x for name, x in tensors.items() if x is not None and x.requires_grad}
    grads = torch.autograd.grad(out, list(learning.values()), grad, materialize_grads=True)
    return {"out": out.detach(), **dict(zip(learning, grads, strict=True))}


def expected(tensors, window, heads=2):
    return results(reference.window_attention, in_double(tensors), window, heads)


@both_paths
@pytest.mark.parametrize("cosine", [False, True], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        gpu_only((2, 14, 7), Window.square(7)),
        ((1, 14, 14), Window.square(7, 3)),
        ((1, 9, 5), Window.square(8, 4)),  # padded, and shifted along one axis only
        gpu_only((2, 3, 4), Window.square(4, 2, keep_shift=True)),
        gpu_only((2, 13, 30), Window.square(12, 6)),
    ],
    ids=str,
)
def test_matches_the_reference(attend, cosine, shape, window, device, dtype, close):
    tensors = operands(device, dtype, shape, window, cosine=cosine)
    actual = results(attend, tensors, window)
    assert all(actual[name].dtype == x.dtype for name, x in tensors.items() if x is not None)
    close(actual, expected(tensors, window), dtype, slack=4 if cosine else 1)


@pytest.mark.parametrize("cosine", [False, True], ids=["v1", "v2"])
def test_a_window_of_several_tiles(cosine, device, close):
    window = Window.square(9, 4, keep_shift=True)
    tensors = operands(device, torch.float32, (1, 10, 7), window, cosine=cosine)
    close(results(triton_attention, tensors, window), expected(tensors, window), torch.float32, slack=4)


@pytest.mark.parametrize("seed", [*range(5), *map(gpu_only, range(5, 12))])
def test_random_shapes(seed, device, close):
    pick = random.Random(seed)
    size, heads, dim = (
        pick.choice([1, 2, 3, 5, 6, 9 if seed >= 5 else 4]),
        pick.randint(1, 3),
        pick.choice([3, 8, 20, 48]),
    )
    window = Window.square(size, pick.randrange(size), pick.random() < 0.5)
    shape = (pick.randint(1, 2), pick.randint(1, 2 * size), pick.randint(1, 2 * size))
    present = {name: pick.random() < 0.6 for name in ("cosine", "table")}
    tensors = operands(device, torch.float32, shape, window, heads, dim, **present, pad=present["cosine"] or seed % 2)
    for attend in (triton_attention, sdpa.window_attention):
        close(results(attend, tensors, window, heads), expected(tensors, window, heads), torch.float32, slack=4)


@pytest.mark.parametrize(
    ("size", "dim", "cosine"),
    [(14, 32, False), (16, 32, True), (24, 32, True), (32, 16, False), (7, 64, False), (8, 128, True), (12, 80, False)],
)
def test_large_windows_and_heads(size, dim, cosine, cuda, dtype, close):
    window = Window.square(size, size // 2)
    tensors = operands(cuda, dtype, (3, 2 * size + 3, 2 * size), window, dim=dim, cosine=cosine)
    close(results(gpu.window_attention, tensors, window), expected(tensors, window), dtype, slack=4 if cosine else 1)


@pytest.mark.parametrize("size", [4, gpu_only(9)])
def test_a_program_sums_over_many_windows_in_a_fixed_order(size, device, close, monkeypatch):
    from swinkit.ops.gpu import attention

    if device.type == "cpu":
        monkeypatch.setattr(attention, "multiprocessors", lambda device: 0)  # one program a head and tile
    window = Window.square(size, size // 2)
    shape = (2, size + 1, size) if device.type == "cpu" else (64, 61, 47)
    tensors = operands(device, torch.float16, shape, window, cosine=True)
    first, second = (results(triton_attention, tensors, window) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    close(first, expected(tensors, window), torch.float16, slack=4)


@both_paths
@pytest.mark.parametrize("size", [4, gpu_only(9)])
def test_the_mask_keeps_opposite_edges_apart(attend, size, device):
    """The last row and the first share windows after the roll, and so do the last column and the first."""
    window = Window.square(size, size // 2)
    qkv = torch.randn(1, 2 * size, 2 * size, 48, device=device)
    changed = qkv.clone()
    changed[:, -1, -1, 32:] += 100
    moved = (attend(changed, None, None, None, 1, window) - attend(qkv, None, None, None, 1, window)).abs().amax(-1)[0]
    corner = size + size // 2
    assert (moved[corner:, corner:] > 1e-3).all()
    assert moved[:corner].max() < 1e-6 and moved[:, :corner].max() < 1e-6


def test_the_mask_is_added_so_a_large_logit_outweighs_it(device, close):
    window = Window.square(2, 1, keep_shift=True)  # each token is a region of its own
    qkv = torch.randn(8, 2, 2, 48, device=device)
    qkv[..., 1:16] = qkv[..., 17:32] = 0
    tensors = {"qkv": qkv.requires_grad_(), "pad": None, "table": None, "scale": torch.tensor([100.0], device=device)}
    wanted = expected(tensors, window, 1)["out"]
    assert not torch.allclose(wanted, qkv[..., 32:].double(), atol=0.1)
    close({"out": results(triton_attention, tensors, window, 1)["out"]}, {"out": wanted}, torch.float32, slack=4)


@both_paths
def test_a_zero_key_in_cosine_attention_gets_no_gradient(attend, device, dtype, close):
    window = Window.square(4, 2)
    tensors = operands(device, dtype, (1, 5, 3), window, cosine=True)
    with torch.no_grad():
        tensors["pad"][64:128] = tensors["qkv"][:, 0, :, 64:128] = 0
    actual = results(attend, tensors, window)
    close(actual, expected(tensors, window), dtype, slack=4)
    assert not actual["pad"][64:128].any()


@both_paths
@pytest.mark.parametrize("size", [4, gpu_only(9)])
@pytest.mark.parametrize("learns", ["qkv", "pad", "table", "scale"])
def test_frozen_and_strided_operands(attend, size, learns, device, close):
    window = Window.square(size, size // 2, keep_shift=True)
    tensors = operands(device, torch.float32, (1, size - 1, 3), window, cosine=True)
    tensors = {name: torch.stack([x.detach()] * 2, -1)[..., 1] for name, x in tensors.items()}
    tensors[learns].requires_grad_()
    close(results(attend, tensors, window), expected(tensors, window), torch.float32, slack=4)


@both_paths
@pytest.mark.parametrize("table_learns", [False, True])
def test_second_derivatives(attend, table_learns, device, close):
    window = Window.square(4, 2)

    def curvature(attend, tensors):
        qkv, pad, table, scale = tensors.values()
        learning = {name: x for name, x in tensors.items() if x.requires_grad}
        out = attend(qkv + pad, pad, table, scale, 2, window)  # pad also reaches the output through qkv
        first = torch.autograd.grad(out.square().sum(), list(learning.values()), create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), list(learning.values()))
        return dict(zip(learning, second, strict=True))

    tensors = operands(device, torch.float32, (1, 5, 3), window, cosine=True)
    tensors["table"].requires_grad_(table_learns)
    with torch.no_grad():
        tensors["pad"][64:128] = 0  # as V2's padded keys are
    wanted = curvature(reference.window_attention, in_double(tensors))
    close(curvature(attend, tensors), wanted, torch.float32, slack=10)


@both_paths
@pytest.mark.parametrize("size", [4, gpu_only(9)])
def test_compiles_as_one_graph(attend, size, device, close):
    torch.compiler.reset()
    window = Window.square(size, size // 2)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for height in (size + 1, size + 2):  # the second call makes the size symbolic
        tensors = operands(device, torch.float32, (1, height, 3), window, cosine=True)
        close(results(compiled, tensors, window), expected(tensors, window), torch.float32, slack=4)


def test_follows_the_tf32_switch(cuda, monkeypatch):
    window = Window.square(7, 3)
    tensors = operands(cuda, torch.float32, (2, 14, 14), window)
    wanted = expected(tensors, window)["out"]

    def error():
        return (results(gpu.window_attention, tensors, window)["out"] - wanted).norm() / wanted.norm()

    assert error() < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-5 < error() < 5e-3


@pytest.mark.parametrize(
    ("kind", "batch", "size", "dim"),
    [(torch.float64, 1, 4, 8), (torch.float32, 1, 33, 8), (torch.float32, 1, 4, 136), (torch.float32, 0, 4, 8)],
    ids=str,
)
def test_beyond_the_kernels_limits(kind, batch, size, dim, cuda, close):
    window = Window.square(size, size // 2)
    tensors = operands(cuda, kind, (batch, size + 2, size), window, dim=dim)
    tensors = in_double(tensors) if kind == torch.float64 else tensors
    close(results(gpu.window_attention, tensors, window), expected(tensors, window), kind)


def test_offsets_past_32_bits(cuda, close):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    window, side = Window.square(7), 7 * 490
    tensors = operands(cuda, torch.bfloat16, (1, 7, 7), window, pad=False)
    qkv = tensors["qkv"].detach().repeat(1, side // 7, side // 7, 1).requires_grad_()
    assert qkv.numel() > 2**31
    out = gpu.window_attention(qkv, None, tensors["table"], None, 2, window)
    small = reference.window_attention(*(doubles := in_double(tensors)).values(), 2, window)
    actual = {"out": out[:, -7:, -7:], "qkv": torch.autograd.grad(out, qkv, out.detach())[0][:, -7:, -7:]}
    close(actual, {"out": small, "qkv": torch.autograd.grad(small, doubles["qkv"], small)[0]}, torch.bfloat16)
