import os
import stat

import pytest

from dataflow import atomic


def write(path, content=b"new", **options):
    with atomic.replacing(path, **options) as file:
        file.write(content)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.mark.parametrize(("private", "mode"), [(False, 0o640), (True, 0o600)])
def test_a_new_file_is_private_or_follows_the_umask(tmp_path, umask, private, mode):
    write(tmp_path / "file", private=private)
    assert mode_of(tmp_path / "file") == mode


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444, 0o755])
def test_a_replaced_file_keeps_its_mode_and_so_does_its_draft(tmp_path, umask, mode):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    path.chmod(mode)
    with atomic.replacing(path) as file:
        assert {mode_of(each) for each in tmp_path.iterdir()} == {mode}
        file.write(b"new")
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_written(tmp_path, exists):
    link, target = tmp_path / "link", tmp_path / ("t" * 255)
    if exists:
        target.write_bytes(b"old")
    link.symlink_to(target)
    write(link)
    assert link.is_symlink()
    assert target.read_bytes() == b"new"


def test_a_failure_leaves_the_old_file_and_no_draft(tmp_path):
    write(tmp_path / "file", b"old")
    with pytest.raises(TypeError):
        write(tmp_path / "file", "no bytes")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_regular_file_is_replaced(tmp_path, make):
    make(tmp_path / "other")
    with pytest.raises(OSError, match="not a regular file"):
        write(tmp_path / "other")


def test_removing_one_files_drafts_leaves_anothers(tmp_path):
    with atomic.replacing(tmp_path / "kept"):
        lost = atomic.replacing(tmp_path / "lost")
        lost.__enter__()
        atomic.remove_drafts(tmp_path / "lost")
        assert len(list(tmp_path.iterdir())) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
