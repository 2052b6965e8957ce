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

import webencodings

from npu_assets.base.errors import BuildError

MAX_BYTES = 100 << 30
"""The most that one download or archive may hold."""
MAX_JSON_BYTES = 256 << 20
ENGINE_TIMESTAMP = ".snakemake_timestamp"
_FICLONE = 0x40049409
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def sha256(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signature(path: Path) -> list[int]:
    """Return numbers that change whenever the file does, even if its mtime is set back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def digest(value: object) -> str:
    """Return a short, stable digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BuildError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise BuildError(f"{path} is over the limit of {limit >> 20} MiB. Use a smaller file.")
    return data


def read_text(path: Path, limit: int) -> str:
    """Read at most `limit` bytes of UTF-8, or of UTF-16 with a byte-order mark, with LF endings."""
    try:
        text: str = webencodings.decode(_read_bytes(path, limit), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BuildError(
            f"{path} is not valid {error.encoding.upper()} at line {line}: it is in another"
            " encoding, such as Windows-1252, or is cut short. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise BuildError(
            f"{path} holds NUL characters: it is not text, or is UTF-32, or is UTF-16 with no"
            " byte-order mark. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        value = json.loads(read_text(path, MAX_JSON_BYTES))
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
    """Remove a file, link or folder if it exists."""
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
    """Return every file below `folder`, sorted, without the workflow engine's timestamp."""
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
