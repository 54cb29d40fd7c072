"""Tests of atomic file replacement."""

import os
import stat

import pytest

from boscage.utils.atomic_write import write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and pipes")


def write_text_atomically(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_old_content_is_visible_until_block_exits(tmp_path):
    path = tmp_path / ("x" * 250)
    path.write_text("old")
    with write_atomically(str(path)) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_exception_leaves_only_old_file(tmp_path, error_type):
    def write_and_raise(path):
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise error_type

    (tmp_path / "old").write_text("old")
    for name in "old", "new":
        with pytest.raises(error_type):
            write_and_raise(tmp_path / name)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "error_type"), [("absent/model", FileNotFoundError), ("", IsADirectoryError)])
def test_os_error_names_output_path(tmp_path, name, error_type):
    with pytest.raises(error_type) as exception_info:
        write_text_atomically(tmp_path / name, "text")
    assert exception_info.value.filename == str(tmp_path / name)


@posix_only
def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "plain").write_text("text")
    write_text_atomically(tmp_path / "atomic", "text")
    assert get_mode(tmp_path / "atomic") == get_mode(tmp_path / "plain")


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_existing_mode_is_preserved_and_never_widened(tmp_path, mode):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        assert get_mode(temporary_path) & 0o077 == mode & 0o077
    assert get_mode(path) == mode


@posix_only
def test_symbolic_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("target")
    for text in "first", "second":
        write_text_atomically(tmp_path / "link", text)
        assert (tmp_path / "link").is_symlink()
        assert (tmp_path / "target").read_text() == text


@posix_only
def test_named_pipe_is_written_without_replacement(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text_atomically(tmp_path / "pipe", "text")
        assert reader.read() == "text"
