"""What every model promises."""

import copy
import pickle

import pytest
import torch
from helpers import tiny_dinov2, tiny_resnet, tiny_swin, tiny_vit
from hypothesis import given, settings
from hypothesis import strategies as st

from swinkit._errors import UsageError
from swinkit.models import SwinConfig, ViTConfig, build

MODELS = {
    "swin": tiny_swin,
    "swinv2": lambda **fields: tiny_swin(version=2, position="both", output_norms=(0, 1), **fields),
    "pooled swin": lambda **fields: tiny_swin(patch_pool=True, **fields),
    "vit": tiny_vit,
    "deit": lambda **fields: tiny_vit(distilled=True, **fields),
    "dinov2": lambda **fields: tiny_dinov2(pooling="token_and_mean", **fields),
    "resnet": tiny_resnet,
}
# Tracing takes seconds for each block, so these have the fewest blocks that still include every kind of layer.
SHALLOW = {
    "swin": {"depths": (2,), "heads": (2,), "window": (4,)},
    "swinv2": {"depths": (2, 1)},
    "pooled swin": {"depths": (1, 1)},
    "vit": {"depth": 1},
    "deit": {"depth": 1},
}


@pytest.fixture(scope="module", params=MODELS)
def make(request):
    return MODELS[request.param]


@pytest.fixture(scope="module", params=[name for name in MODELS if name != "resnet"])
def make_transformer(request):
    return MODELS[request.param]


@pytest.fixture(params=SHALLOW)
def shallow_model(request):
    return MODELS[request.param](**SHALLOW[request.param])


def gradients(model, x):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    loss = model(x).square().sum() + sum(level.square().mean() for level in model.features(x))
    return torch.autograd.grad(loss, [x, *model.parameters()])


@settings(max_examples=12)
@given(height=st.integers(1, 70), width=st.integers(1, 70), channels=st.integers(1, 5))
def test_any_size_and_channels_in_any_precision(make, height, width, channels):
    model, x = make(in_channels=channels), torch.randn(2, channels, height, width)
    exact = copy.deepcopy(model).double()  # float64 calls every module and the reference op
    with torch.no_grad():
        torch.testing.assert_close(model(x).double(), exact(x.double()), atol=1e-4, rtol=0)
        shapes = [tuple(level.shape) for level in model.features(x)]
    pairs = zip(model.feature_channels, model.feature_strides, strict=True)
    assert shapes == [(2, c, -(-height // stride), -(-width // stride)) for c, stride in pairs]


def test_gradients_match_the_unfused_float64_model(make):
    model, x = make(), torch.randn(3, 3, 45, 38)
    for ours, exact in zip(gradients(model, x), gradients(copy.deepcopy(model).double(), x.double()), strict=True):
        assert (ours - exact).abs().max() <= 1e-4 * exact.abs().max() + 1e-6


def test_forward_keeps_no_state(make):
    model, large = make(), torch.randn(1, 3, 448, 448)
    with torch.no_grad():
        first = model(large)
        model(torch.randn(2, 3, 224, 224))
        model(torch.randn(1, 3, 3, 3))
        assert torch.equal(model(large), first)


def test_an_empty_batch(make):
    assert make()(torch.empty(0, 3, 32, 32)).shape == (0, 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(make, dtype):
    model, x = make(), torch.randn(2, 3, 41, 30)  # a padded key in V2 is zero, and must not become NaN
    expected = model(x)
    with torch.autocast("cpu", dtype):
        mixed = model(x)
    mixed.sum().backward()
    assert all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in model.parameters())
    for result in (mixed, model.to(dtype)(x.to(dtype))):
        assert result.dtype == dtype
        torch.testing.assert_close(result.float(), expected, atol=0.12, rtol=0)


def test_it_runs_on_the_meta_device(make):
    assert make().to("meta")(torch.empty(2, 3, 50, 37, device="meta")).shape == (2, 5)


@pytest.mark.slow
def test_compiles_as_one_graph_with_gradients(shallow_model):
    torch.compiler.reset()
    compiled = torch.compile(shallow_model, fullgraph=True, backend="aot_eager")
    for x in (torch.randn(2, 3, 32, 32, requires_grad=True), torch.randn(2, 3, 45, 38, requires_grad=True)):
        ours, eager = compiled(x), shallow_model(x)
        torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            torch.autograd.grad(ours.sum(), x), torch.autograd.grad(eager.sum(), x), atol=1e-4, rtol=0
        )


@pytest.mark.slow
def test_compiles_with_inductor():
    model, x = tiny_swin(depths=(2,), heads=(2,), window=(4,)), torch.randn(2, 3, 37, 32)
    # Otherwise inductor probes each instruction set, with a build and a new interpreter for each.
    compiled = torch.compile(model, fullgraph=True, options={"cpp.vec_isa_ok": True})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_export_holds_only_standard_operators(shallow_model):
    model, x = shallow_model, torch.randn(2, 3, 45, 38)
    program = torch.export.export(model, (x,))
    assert not [node for node in program.graph.nodes if "swinkit" in str(node.target)]
    other = torch.randn_like(x)
    torch.testing.assert_close(program.module()(other), model(other), atol=1e-4, rtol=0)


def test_copies_and_pickles(make):
    model, x = make(), torch.randn(1, 3, 32, 32)
    expected = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), expected)


def test_checkpointing_keeps_fewer_activations_and_gives_the_same_gradients(make_transformer):
    model, x = make_transformer(drop_path=0.4).train(), torch.randn(4, 3, 32, 32)
    results, kept = [], []
    for model.checkpointing in (False, True):
        results.append(gradients(model, x))
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()), lambda _: None):
            model(x)
        kept.append(sum(sizes))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert kept[1] < kept[0] / 2


def test_checkpointing_needs_no_rewinding_of_the_generator(make_transformer, monkeypatch):
    """torch does not rewind that of an Apple GPU."""
    model, x = make_transformer(drop_path=0.4).train(), torch.randn(4, 3, 32, 32)
    expected = gradients(model, x)
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    model.checkpointing = True
    torch.testing.assert_close(gradients(model, x), expected, atol=0, rtol=0)


@pytest.mark.parametrize("field", ["dropout", "drop_path"])
def test_dropout_and_drop_path_act_only_in_training(make_transformer, field):
    model, x = make_transformer(**{field: 0.5}), torch.randn(8, 3, 32, 32)
    assert torch.equal(model(x), model(x))
    model.train()
    assert not torch.equal(model(x), model(x))


@pytest.mark.parametrize("x", [torch.zeros(3, 32, 32), torch.zeros(1, 3, 32, 32, dtype=torch.uint8)])
def test_an_unbatched_or_integer_input_is_refused(make, x):
    with pytest.raises(UsageError, match="float tensor"):
        make()(x)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (SwinConfig, {"heads": (5, 6, 12, 24)}),
        (SwinConfig, {"window": (7, 7)}),
        (SwinConfig, {"window": (7, 7, 7, 0)}),
        (SwinConfig, {"position": "rotary"}),
        (SwinConfig, {"drop_path": 1.0}),
        (SwinConfig, {"mlp_ratio": 0.001}),
        (ViTConfig, {"heads": 7}),
        (ViTConfig, {"num_classes": -1}),
        (ViTConfig, {"in_channels": 2.5}),
    ],
)
def test_a_bad_config_names_the_field(kind, fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        kind(**fields)


@pytest.mark.parametrize("shift", [False, True])
def test_information_crosses_windows_only_with_the_shift(shift):
    model, x = tiny_swin(shift=shift), torch.randn(1, 3, 32, 32, requires_grad=True)
    (gradient,) = torch.autograd.grad(model.features(x)[0][0, :, 3, 3].square().sum(), x)
    assert gradient[..., :16, :16].all()
    assert gradient[..., 16:, 16:].any() == shift


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("position", "order_matters", "place_matters"),
    [("none", False, False), ("relative", True, False), ("absolute", True, True), ("both", True, True)],
)
def test_each_position_encoding_is_sensitive_to_patch_order_or_window_place(
    version, position, order_matters, place_matters
):
    model = tiny_swin(version=version, position=position, shift=False, depths=(1,), heads=(2,), window=(4,))
    x = torch.randn(1, 3, 32, 32)
    swapped = x.clone()
    swapped[..., :4, :4], swapped[..., 4:8, :4] = x[..., 4:8, :4], x[..., :4, :4]  # two patches of one window
    assert torch.allclose(model(swapped), model(x), atol=1e-6) != order_matters
    assert torch.allclose(model(x.roll(16, -1)), model(x), atol=1e-6) != place_matters  # two whole windows


def test_a_fresh_v2_starts_as_the_identity_and_can_learn():
    model = build(SwinConfig(version=2, width=8, depths=(2,), heads=(1,), window=(4,)))
    x = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(model.features(x)[0], model.patch_embed(x).permute(0, 3, 1, 2))
    model(x).square().sum().backward()
    assert model.stages[0].blocks[0].norm1.weight.grad.any()
