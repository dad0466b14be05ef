import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from image_files import picture
from PIL import Image

import swinkit
from swinkit._errors import UsageError

TINY = {"width": 8, "depths": (1,) * 4, "heads": (1,) * 4, "num_classes": 3, "size": 64}


@pytest.mark.parametrize(
    ("preset", "fields"), [("swin_t", {}), ("upernet_swin_t", {"head_width": 8}), ("atss_swin_t", {"head_width": 32})]
)
def test_it_gives_the_input_that_predict_gives_the_model(preset, fields):
    model, image, inputs = swinkit.create(preset, **TINY, **fields).eval(), Image.fromarray(picture(50, 70)), []
    first = next(module for name, module in model.named_modules() if name.endswith("patch_embed"))
    first.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    list(swinkit.predict(model, image))
    x = pickle.loads(pickle.dumps(swinkit.transform(model)))(image)
    torch.testing.assert_close(x, inputs[0][0, :, : x.shape[1], : x.shape[2]])
    assert x.shape == {"swin_t": (3, 64, 64), "upernet_swin_t": (3, 64, 90), "atss_swin_t": (3, 46, 64)}[preset]


def test_it_takes_a_saved_model_and_the_options_for_reading(tmp_path):
    swinkit.save(swinkit.create("swin_t", **TINY, mean=0, std=1), tmp_path)
    prepare = swinkit.transform(tmp_path, size=32, range=(0, 1000), bands=(5, 2, 1))
    x = prepare(np.tile(np.uint16([100, 200, 300, 400, 500]), (40, 40, 1)))
    assert x.shape == (3, 32, 32) and x.mean((1, 2)).tolist() == pytest.approx([0.5, 0.2, 0.1])
    assert len(pickle.dumps(prepare)) < 2000
    with pytest.raises(UsageError, match="not Linear"):
        swinkit.transform(torch.nn.Linear(1, 1))


def test_a_stream_that_cannot_seek_is_read_once(tmp_path):
    model = swinkit.create("swin_t", **TINY).eval()
    Image.fromarray(picture()).save(file := io.BytesIO(), "PNG")
    streams = [SimpleNamespace(read=io.BytesIO(file.getvalue()).read) for _ in range(2)]
    (result,) = swinkit.predict(model, streams[0], out=tmp_path / "out")
    scores = model(swinkit.transform(model)(streams[1])[None]).softmax(1)
    assert result.labels[0].score == pytest.approx(scores.max().item(), abs=1e-5)
