from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import tiny_swin, tiny_vit
from tiny_detectors import tiny_detector

import swinkit
from swinkit.ops import gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(gpu, "REQUESTED", "triton")
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("make", [tiny_swin, lambda: tiny_swin(version=2), tiny_vit], ids=["v1", "v2", "vit"])
def test_replays_give_the_models_results_and_leave_earlier_ones_alone(make, precision, replays):
    model = make().cuda().eval()
    fast = swinkit.optimize(model, precision)
    inputs = [torch.randn(shape, device="cuda") for shape in [(1, 3, 32, 32), (3, 3, 45, 70)] * 3]
    with torch.inference_mode():
        results = [(fast(x), fast.features(x)) for x in inputs[:4]]
    results += [(fast(x), fast.features(x)) for x in inputs[4:]]
    assert len(replays) == 8
    for x, (logits, maps) in zip(inputs, results, strict=True):
        with torch.no_grad():
            for ours, wanted in zip([logits, *maps], [model(x), *model.features(x)], strict=True):
                assert ours.dtype == torch.float32
                assert (ours - wanted).norm() / wanted.norm() < (1e-5 if precision == "fp32" else 0.05)


def test_threads_with_streams_of_their_own(replays):
    fast, inputs = swinkit.optimize(tiny_swin().cuda()), torch.randn(64, 2, 3, 32, 32, device="cuda")
    wanted = torch.stack([fast(x) for x in inputs])
    torch.cuda.synchronize()

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return fast(x).cpu()

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(torch.stack(list(pool.map(call, inputs))), wanted.cpu())
    assert len(replays) == 127


def test_a_detectors_backbone_is_replayed(replays):
    model, x = tiny_detector(masks=True).cuda().eval(), torch.randn(1, 3, 64, 80, device="cuda")
    fast = swinkit.optimize(model)
    first, second = fast(x), fast(x)
    assert len(replays) == 1
    torch.testing.assert_close(second, first)
