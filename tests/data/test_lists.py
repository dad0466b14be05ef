import os

import pytest

from swinkit._errors import SwinkitError
from swinkit.data.lists import PathList

NAMES = ["a b.jpg", "sub/猫.png"]


@pytest.mark.parametrize(
    "text", ["{}\n{}\n", "{}\n{}", "\ufeff{}\r\n{}\r\n", "{}\r{}\r", "\n{} \n \n\t{}\n\n", '"{}"\r\n"{}"\r\n']
)
def test_a_list_as_people_save_it(tmp_path, text):
    (tmp_path / "list.txt").write_bytes(text.format(*NAMES).encode())
    assert list(PathList("first.png", tmp_path / "list.txt")) == ["first.png", *NAMES]


def test_odd_names_of_real_files_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [" a.png ", '"b".png', os.fsdecode(b"\xff.png")]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / "list").write_bytes(os.fsencode("\n".join(names)))
    assert list(PathList(None, "list")) == names


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a.png\n".encode("utf-16"), "as UTF-8"),
        (b"a\nb" * 3 + b"c" * 10**5, "Line 4"),
        (b" \n", "no paths"),
        (None, "No such"),
    ],
    ids=["UTF-16", "not lines", "empty", "missing"],
)
def test_what_is_no_list_is_refused_with_its_cause(tmp_path, data, cause):
    if data:
        (tmp_path / "list").write_bytes(data)
    with pytest.raises(SwinkitError, match=cause):
        list(PathList(None, tmp_path / "list"))
