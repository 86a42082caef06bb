import errno
import math
import os
import resource
import stat

import pytest
import torch
from safetensors.torch import load_file, save_file

from torch_erm.data import archive
from torch_erm.data.archive import ArchiveError, read_archive, remove_partial_writes, write_archive


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.safetensors"
    write_archive(path, "sample", 2, {"w": torch.arange(4.0)}, {"name": "é"})
    return path


def test_any_dense_tensors_come_back(tmp_path, device):
    base = torch.randn(4, 3, device=device, requires_grad=True)
    tensors = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "one of a column": base[:1, 1],
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 2),
        "mask": base > 0,
        "half": base.bfloat16(),
    }
    path = tmp_path / "new" / ("n" * 255)
    write_archive(path, "sample", 1, tensors, [math.inf, None])
    found = read_archive(path, "sample", 3)
    assert (found.content, found.version) == ([math.inf, None], 1)
    torch.testing.assert_close(found.tensors, tensors, rtol=0, atol=0, check_device=False)
    assert load_file(path).keys() == tensors.keys()
    assert list(path.parent.iterdir()) == [path]


def test_every_truncation_is_refused(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ArchiveError, match="truncated"):
            read_archive(path, "sample", 2)


def test_every_changed_byte_is_noticed(path):
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 1]) + whole[index + 1 :])
        with pytest.raises(ArchiveError):
            read_archive(path, "sample", 2)


def test_other_files_are_named_for_what_they_are(path):
    with pytest.raises(ArchiveError, match=r"version 2, newer .* upgrade"):
        read_archive(path, "sample", 1)
    with pytest.raises(ArchiveError, match="'sample' file, not a result file"):
        read_archive(path, "result", 2)
    save_file({"w": torch.ones(1)}, path)
    with pytest.raises(ArchiveError, match="safetensors file, but not a torch_erm"):
        read_archive(path, "sample", 2)
    torch.save({"w": torch.ones(1)}, path)
    with pytest.raises(ArchiveError, match="not a torch_erm sample file"):
        read_archive(path, "sample", 2)
    with pytest.raises(FileNotFoundError):
        read_archive(path.with_name("absent"), "sample", 2)
    with pytest.raises(IsADirectoryError):
        write_archive(path.parent, "sample", 2, {}, None)


def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*a\.safetensors.*too large"):
            write_archive(path, "sample", 2, {"w": torch.ones(10_000)}, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_disk_found_full_on_flushing_leaves_the_earlier_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*No space left"):
        write_archive(path, "sample", 2, {}, None)
    assert path.read_bytes() == before


def test_links_and_permissions_are_kept(path):
    link, plain = path.with_name("link"), path.with_name("plain")
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    link.symlink_to(path)
    path.chmod(0o640)
    write_archive(link, "sample", 2, {}, 7)
    assert read_archive(path, "sample", 2).content == 7
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_tensors_outlive_their_file(path):
    found = read_archive(path, "sample", 2)
    path.write_bytes(b"")
    assert found.tensors["w"].tolist() == [0, 1, 2, 3]


def test_only_this_files_partial_writes_are_removed(path):
    own, other = (
        path.with_name(f"{archive._prefix(target)}x.partial")
        for target in (path, path.with_name("b"))
    )
    own.mkdir()
    other.mkdir()
    remove_partial_writes(path)
    assert set(path.parent.iterdir()) == {path, other}
