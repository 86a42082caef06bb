"""Tensors and JSON in one safetensors file, written atomically and checked when read.

docs/saving.md specifies the layout. Files that users hold depend on it.
"""

import glob
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

PathLike = str | os.PathLike[str]
_KIND = "torch_erm"
_PARTIAL = ".partial"


class ArchiveError(ValueError):
    """A file is damaged, of another kind, or from a newer release."""


class Archive(NamedTuple):
    tensors: dict[str, Tensor]
    """On the CPU, and independent of the file."""
    content: Any
    version: int


def write_archive(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], content: Any
) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the earlier file whole.

    The tensors may be on any device and may share memory. `content` is anything that `json` writes.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"cannot write {path}: it exists and is not a regular file")
    dense = _separate(tensors)
    header = {_KIND: kind, "version": str(version), "content": json.dumps(content)}
    header["crc32"] = _checksum(header, dense)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(_PARTIAL, _prefix(target), target.parent) as folder:
            partial = Path(folder, "archive")
            partial.touch()
            # safetensors makes its files private; keep the earlier file's mode, or the usual one.
            mode = (target if target.exists() else partial).stat().st_mode
            save_file(dense, partial, header)
            _flush(partial, os.O_RDWR)
            partial.chmod(mode)
            partial.replace(target)
        if os.name == "posix":
            _flush(target.parent, os.O_RDONLY)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def read_archive(path: PathLike, kind: str, version: int) -> Archive:
    """Read a file of this `kind` whose version is at most `version`, or raise `ArchiveError`."""
    # Python's errors for a missing file or a folder are clearer than those of safetensors.
    Path(path).open("rb").close()
    try:
        with safe_open(os.fspath(path), framework="pt") as file:
            header = file.metadata() or {}
            found = _version(path, header, kind, version)
            # The copies outlive the mapped file, which may be overwritten later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise ArchiveError(
            f"{path} is truncated, damaged or not a torch_erm {kind} file ({error})"
        ) from error
    if "content" not in header or header.get("crc32") != _checksum(header, tensors):
        raise ArchiveError(f"{path} is damaged: its checksum does not match its contents")
    try:
        return Archive(tensors, json.loads(header["content"]), found)
    except (ValueError, RecursionError) as error:
        raise ArchiveError(f"{path} is damaged: its JSON cannot be read ({error})") from error


def remove_partial_writes(path: PathLike) -> None:
    """Delete what killed writers left beside `path`. No other process may be writing to it."""
    target = Path(os.path.realpath(path))
    for folder in target.parent.glob(f"{glob.escape(_prefix(target))}*{_PARTIAL}"):
        shutil.rmtree(folder)


def _prefix(target: Path) -> str:
    """A hash, since the file's own name may already be as long as names can be."""
    return f".torch_erm-{zlib.crc32(os.fsencode(target.name)):08x}-"


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU tensors that share no memory, as safetensors requires."""
    dense, seen = {}, set()
    for name, tensor in tensors.items():
        if tensor.layout is not torch.strided:
            raise ValueError(f"cannot save {name}: only dense tensors can be saved")
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = tensor.untyped_storage().data_ptr()
        dense[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return dense


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(f"{header[_KIND]}\n{header['version']}\n{header['content']}".encode())
    for name, tensor in sorted(tensors.items()):
        dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        crc = zlib.crc32(f"\n{name}\n{dtype}\n{shape}\n".encode(), crc)
        if tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _version(path: PathLike, header: Mapping[str, str], kind: str, newest: int) -> int:
    if _KIND not in header:
        raise ArchiveError(f"{path} is a safetensors file, but not a torch_erm {kind} file")
    if header[_KIND] != kind:
        raise ArchiveError(f"{path} is a torch_erm {header[_KIND]!r} file, not a {kind} file")
    try:
        version = int(header.get("version", ""))
    except ValueError:
        raise ArchiveError(f"{path} is damaged: it has no format version") from None
    if version > newest:
        raise ArchiveError(
            f"{path} has format version {version}, newer than the version {newest} that this "
            "release reads; upgrade torch_erm"
        )
    return version


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
