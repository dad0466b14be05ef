"""Reading a stored config without running it."""

import pytest

from swinkit.weights.checkpoint import Unusable
from swinkit.weights.formats.openmmlab.config_text import Computed, parse


def test_variables_arithmetic_and_both_spellings_of_a_dict():
    config = parse(
        "import os\n"
        "width = 2 * 48\n"
        "norm = dict(mean=[1, -2.5], to_rgb=True)\n"
        "model = dict(type='mmdet.MaskRCNN', a={'w': width / 2, **norm}, b=dict(m=norm['mean'][1], **norm))\n"
        "path = 'C:\\data\\coco'\n"
    )
    norm = {"mean": (1, -2.5), "to_rgb": True}
    assert config["model"] == {"type": "MaskRCNN", "a": {"w": 48, **norm}, "b": {"m": -2.5, **norm}}


def test_older_names_become_the_latest():
    config = parse(
        "a = dict(nms_pre=9, nms_post=8, max_num=7, nms_thr=0.6)\n"
        "b = dict(add_extra_convs=True, extra_convs_on_inputs=False, embed_dim=4, nms=dict(iou_thr=0.5))\n"
    )
    assert config["a"] == {"nms_pre": 9, "max_per_img": 7, "nms": {"type": "nms", "iou_threshold": 0.6}}
    assert config["b"] == {"add_extra_convs": "on_output", "embed_dims": 4, "nms": {"iou_threshold": 0.5}}


def test_nothing_is_run(tmp_path):
    call = f"open({str(tmp_path / 'made')!r}, 'w')"
    config = parse(f"{call}\na = dict(file={call}, n=9**9**9, s='a' * 10**12, z=1 / 0, kept=1)\n")
    assert not any(tmp_path.iterdir())
    assert [name for name, value in config["a"].items() if not isinstance(value, Computed)] == ["kept"]


@pytest.mark.parametrize("change", ["a['b'] = 2", "a.update(b=2)", "if x:\n    a = 2", "del a['b']", "a |= {}"])
def test_a_variable_that_a_statement_may_change_is_not_trusted(change):
    assert isinstance(parse(f"a = dict(b=1)\n{change}\n")["a"], Computed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = <class 'x'>", "not valid Python"),
        ("a = " + "[" * 10**4, "not valid Python"),
        ("a = 1\0", "not valid Python"),
        ("a = 3\n" + "a = [a, a]\n" * 50, "values"),
        ("a = 3\n" + "a = a * a\n" * 50, "values"),
        ("#" * 2**23, "characters"),
    ],
    ids=range(6),
)
def test_text_that_is_damaged_or_explodes_is_refused(text, message):
    with pytest.raises(Unusable, match=message):
        parse(text)
