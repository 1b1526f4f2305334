import os

import polars as pl
import pytest

import upweight as uw
from upweight.base.atomic_write import atomic_write, remove_temporary_paths
from upweight.data.parquet_writer import write_frames


def test_interrupted_write_leaves_only_previous_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"partial")
        remove_temporary_paths()
        assert list(tmp_path.iterdir()) == [path]
        raise KeyboardInterrupt

    assert path.read_bytes() == b"previous"


def test_atomic_write_keeps_mode_and_symlink(tmp_path):
    path, link = tmp_path / "out.csv", tmp_path / "link.csv"
    path.touch(0o600)
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")

    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, path]


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can change owners")
@pytest.mark.parametrize("name", ["out.parquet", "parts"])
def test_replaced_output_keeps_owner_and_group(tmp_path, name):
    path = tmp_path / name
    path.touch() if path.suffix else path.mkdir()
    os.chown(path, 1234, 5678)

    write_frames(path, [pl.DataFrame({"x": [1]})])

    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
    assert pl.read_parquet(path).item() == 1


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot sync a directory")
def test_part_file_is_synced_before_directory_appears(tmp_path, monkeypatch):
    path, synced = tmp_path / "parts", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))

    write_frames(path, [pl.DataFrame({"x": [1]})])

    expected = [(next(path.iterdir()), False), (path, False), (tmp_path, True)]
    assert synced == [(item.stat().st_ino, is_visible) for item, is_visible in expected]


def test_atomic_write_reports_missing_directory(tmp_path):
    with pytest.raises(uw.FileError, match="Cannot write"), atomic_write(tmp_path / "no" / "a"):
        pass
