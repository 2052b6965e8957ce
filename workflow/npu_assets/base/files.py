"""Reading and writing files so that a crash never leaves half of one."""

import ctypes
import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_assets.base import progress
from npu_assets.base.errors import BuildError

MAX_BYTES = 100 << 30
"""The most that one download or archive may hold."""
MAX_JSON_BYTES = 256 << 20
ENGINE_TIMESTAMP = ".snakemake_timestamp"
_FICLONE = 0x40049409
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# Left to choose among all code pages, the library takes short Western text for other languages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signature(path: Path) -> list[int]:
    """Numbers that change whenever the file does, even if its modification time is set back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def digest(value: object) -> str:
    """A short, stable digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BuildError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise BuildError(f"{path} is over the limit of {limit >> 20} MiB. Use a smaller file.")
    return data


def read_text(path: Path, limit: int) -> str:
    """Read Unicode or Windows-1252 text of at most `limit` bytes, with LF endings."""
    from charset_normalizer import from_bytes  # most jobs read no text

    readings = from_bytes(_read_bytes(path, limit), cp_isolation=_ENCODINGS, threshold=1.0)
    found = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if found is None or "\0" in str(found):
        raise BuildError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if found.encoding != "utf_8" and not found.bom:
        progress.say(f"{path} is read as {found.encoding}. If it is not that, save it as UTF-8.")
    return str(found).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object. People edit a config; all else is Unicode."""
    is_config = path.name.endswith("config.json")
    try:
        value = json.loads(read_text(path, MAX_JSON_BYTES) if is_config else _read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise BuildError(f"{path} is not valid JSON ({error}). Get a whole copy of it.") from error
    if not isinstance(value, dict):
        raise BuildError(f"{path} does not hold a JSON object. Check that it is the right file.")
    return value


def write_json(path: Path, value: object) -> None:
    """Write JSON atomically. Key order is kept: GenAI runs its pipeline in that order."""
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")  # names of any bytes


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Remove `path` so that an interruption cannot leave a part of it under its name."""
    if path.is_dir() and not path.name.endswith(".partial"):
        doomed = path.with_name(f".{path.name}.discarded.partial")
        remove(doomed)
        path = path.rename(doomed)
    remove(path)


def copy(source: Path, target: Path) -> None:
    """Make an independent copy; a reflink where the file system has them."""
    with source.open("rb") as reader, target.open("wb") as writer:
        try:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError:
            pass
        else:
            return
    shutil.copyfile(source, target)


def link(source: Path, target: Path) -> None:
    """Hard-link one file of cached work to another place in it; copy where links fail."""
    try:
        os.link(source.resolve(), target)
    except FileExistsError:
        raise
    except OSError:
        copy(source, target)


def members(folder: Path) -> list[Path]:
    """Every file below `folder`, sorted, without the workflow engine's timestamp."""
    return sorted(p for p in folder.rglob("*") if p.is_file() and p.name != ENGINE_TIMESTAMP)


def replace(source: Path, target: Path) -> None:
    """Put a file or folder in the place of `target`, which is never absent meanwhile.

    File systems that cannot exchange two names (NFS, WSL's /mnt/c) take two renames instead.
    """
    if not os.path.lexists(target) or (source.is_file() and not target.is_dir()):
        source.replace(target)
        return
    libc = ctypes.CDLL(None, use_errno=True)
    names = (_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target))
    if libc.renameat2(*names, _RENAME_EXCHANGE) != 0:
        code = ctypes.get_errno()
        if code not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise OSError(code, os.strerror(code), str(target))
        previous = source.with_name(f"{source.name}.previous")
        target.rename(previous)
        source.rename(target)
        source = previous
    remove(source)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path, not yet made, that replaces `target` if the block ends without an error.

    It has the target's own name and lies in a scratch folder, where temporary files may go too.
    """
    scratch = target.with_name(f".{target.name}.partial")
    remove(scratch)
    scratch.mkdir(parents=True)
    try:
        yield scratch / target.name
        replace(scratch / target.name, target)
    finally:
        remove(scratch)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for, then hold, a lock that the kernel frees when the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
