"""What fine-tuning does with a ResNet's batch norms."""

import copy

import pytest
import torch
from helpers import tiny_resnet
from training_helpers import write_folders

import swinkit


def with_unused_filter(model):
    """As weight decay leaves some filters of published weights."""
    block = model.stages[0].blocks[0]
    with torch.no_grad():
        block.conv3.weight[0], block.bn3.running_mean[0], block.bn3.running_var[0] = 1e-15, 0, 0
        block.bn3.bias[0] = 1
    return model


def test_preparing_changes_no_output_and_a_step_then_changes_it_little():
    model, x = with_unused_filter(tiny_resnet(width=16, depths=(1,))), torch.randn(2, 3, 32, 32)
    prepared, before = copy.deepcopy(model), model.features(x)[0].detach()
    prepared.prepare_fine_tuning(batch_size=2)
    torch.testing.assert_close(prepared.train()(x), model(x), atol=1e-5, rtol=1e-5)

    def change_after_a_step(model):
        model(x).square().sum().backward()
        torch.optim.Adam(model.parameters(), 1e-4).step()
        return (model.features(x)[0] - before)[:, 0].abs().max()

    assert change_after_a_step(prepared) < 0.2 * change_after_a_step(model)


@pytest.mark.parametrize(
    ("options", "live"),
    [
        ({"batch_size": 8}, set()),
        ({"batch_size": 16, "freeze": 1}, {"stages.1"}),
        ({"batch_size": 16, "tune": "head"}, set()),
        ({"batch_size": 8, "scratch": True}, {"stem.nor", "stages.0", "stages.1"}),
    ],
)
def test_which_norms_follow_the_batches(tmp_path, options, live):
    model, data = tiny_resnet(), write_folders(tmp_path / "data", all=(6, 6))
    for name, counter in model.named_buffers():
        if name.endswith("num_batches_tracked"):
            counter.zero_()
    swinkit.train(data, tmp_path / "run", model=model, epochs=1, **{"freeze": 0} | options)
    state = swinkit.load(tmp_path / "run").state_dict()
    assert {key[:8] for key, count in state.items() if key.endswith("num_batches_tracked") and count} == live


def test_drop_path_is_refused(tmp_path):
    with pytest.raises(swinkit.SwinkitError, match="drop_path does nothing"):
        swinkit.train(
            write_folders(tmp_path / "data", all=(6, 6)), tmp_path / "run", model=tiny_resnet(), drop_path=0.1
        )
