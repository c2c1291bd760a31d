import pytest

from flopwatch import files
from flopwatch.errors import InputError


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")

    with pytest.raises(KeyboardInterrupt), files.replacing(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt

    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("report.json", "old")]


def test_a_write_keeps_permissions_and_links(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)

    files.write_text(link, "né")

    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, "né".encode(), 0o600)


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "is a folder"), ("missing/r.json", "no folder"), ("x" * 300, "too long")]
)
def test_unwritable_paths(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        files.write_text(tmp_path / name, "")
