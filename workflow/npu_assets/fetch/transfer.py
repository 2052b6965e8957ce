"""Downloading one large file over HTTP, from wherever the last try stopped."""

import re
import shutil
import time
from pathlib import Path

import requests
import urllib3

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.base.files import MAX_BYTES

_TIMEOUT_SECONDS = (10, 60)
_CHUNK_BYTES = 1 << 20
_FRUITLESS_TRIES = 6
_FIRST_PAUSE_SECONDS = 0.5
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class _InterruptedError(Exception):
    """This try failed, and another may not."""


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _check_room(name: str, total: int, missing: int, folder: Path) -> None:
    if total > MAX_BYTES:
        raise BuildError(f"{name} is over the limit of {MAX_BYTES >> 30} GiB. Check `hub_model`.")
    if missing > (free := shutil.disk_usage(folder).free):
        raise BuildError(
            f"{name} needs {missing / 1e9:.1f} GB more, and the disk has {free / 1e9:.1f} GB free."
            " Free some space, then run again."
        )


def _download_rest(url: str, name: str, partial: Path, version: Path) -> None:
    """Add to `partial` until it is whole. `version` holds the server's tag for its content."""
    have, headers = _size(partial), {"Accept-Encoding": "identity"}
    if have and _size(version):
        headers |= {"Range": f"bytes={have}-", "If-Range": version.read_text("latin-1")}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        status, span = response.status_code, response.headers.get("Content-Range", "")
        if status == 416 and span == f"bytes */{have}":
            return
        if status == 416 or (status == 206 and not span.startswith(f"bytes {have}-")):
            partial.unlink(missing_ok=True)
            raise _InterruptedError("the server cannot resume")
        if status in _TRANSIENT_STATUSES:
            raise _InterruptedError(f"HTTP {status}")
        if status not in (200, 206):
            raise BuildError(
                f"The server refuses {name} with HTTP {status}. Try another `hub_release`, or get"
                " the file by hand and use `source: binaries`."
            )
        if status == 200:
            have = 0
            partial.unlink(missing_ok=True)
            tag = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
            version.write_text(tag, "latin-1")
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdigit() else 0
        _check_room(name, total, total - have, partial.parent)
        meter = progress.Meter(f"{name}, in MB", total >> 20, have >> 20)
        with partial.open("ab") as file:
            while chunk := response.raw.read1(_CHUNK_BYTES):
                have += file.write(chunk)
                _check_room(name, have, 0, partial.parent)
                meter.reach(have >> 20)
        if have < total:
            raise _InterruptedError("the connection closed early")


def download(url: str, work: Path) -> Path:
    """Return the whole file, which lies in `work`. A later call resumes from what is there."""
    name = re.sub(r"\?.*", "", url).rpartition("/")[2]
    partial, version = (work / f"{files.digest(url)}.{kind}" for kind in ("part", "version"))
    progress.say(f"  {'resuming' if _size(partial) else 'downloading'} {name}")
    fruitless, furthest = 0, _size(partial)
    while True:
        try:
            _download_rest(url, name, partial, version)
            return partial
        except (
            _InterruptedError,
            requests.RequestException,
            urllib3.exceptions.HTTPError,
        ) as error:
            cause = str(error) if isinstance(error, _InterruptedError) else type(error).__name__
            fruitless = 0 if _size(partial) > furthest else fruitless + 1
            furthest = max(furthest, _size(partial))
            if fruitless == _FRUITLESS_TRIES:
                raise BuildError(
                    f"Cannot download {name} ({cause}). Check the network and run again; the"
                    f" {_size(partial):,} bytes so far are kept."
                ) from error
            progress.say(f"  {name} was interrupted ({cause}); trying again")
            time.sleep(_FIRST_PAUSE_SECONDS * 2**fruitless)
