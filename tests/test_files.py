import os
import stat

import pytest

from swinkit._errors import SwinkitError
from swinkit._files import NotWritten, atomic_path


def write(path, text, overwrite=False):
    with atomic_path(path, overwrite) as draft:
        draft.write_text(text)


def test_a_link_stays_and_its_target_keeps_its_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    link.symlink_to(target.name)
    write(link, "old")
    target.chmod(0o600)
    write(link, "new", overwrite=True)
    assert (link.is_symlink(), target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (True, "new", 0o600)


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe, "text")
        assert reader.read() == "text" and pipe.is_fifo()


@pytest.mark.parametrize(
    ("name", "cause"), [("file/a/b", "file is a file, not a folder"), ("n" * 300, "name too long"), ("file", "exists")]
)
def test_a_fault_of_one_file_gives_its_true_cause(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(NotWritten, match=cause):
        write(tmp_path / name, "text")


def test_a_full_disk_is_not_the_fault_of_one_file(tmp_path, full_disk):
    write(tmp_path / "a", "old")
    with full_disk(10), pytest.raises(SwinkitError, match="File too large") as raised:
        write(tmp_path / "a", "x" * 100, overwrite=True)
    assert not isinstance(raised.value, NotWritten)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]
