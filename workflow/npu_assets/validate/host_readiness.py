"""This tells whether the host can build, and what to do where it cannot."""

import ctypes
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from npu_assets.base import host
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.base.resources import ROOT
from npu_assets.base.versions import parse_release

_OLDEST_GLIBC = (2, 35)  # the onnxruntime-qnn wheel's
_GB = 2**30
_LEAST_MEMORY, _LARGE_MODEL_MEMORY = 4 * _GB, 12 * _GB
_LEAST_DISK, _LARGE_MODEL_DISK = 3 * _GB, 40 * _GB
_WINDOWS_DRIVES = ("9p", "drvfs", "virtiofs")


@dataclass(frozen=True)
class Finding:
    """A finding is one line of what `npu-assets doctor` prints."""

    status: Literal["ok", "warning", "problem"]
    topic: str
    detail: str


@dataclass(frozen=True)
class Host:
    """These facts about a machine and its working folder decide whether it can build."""

    machine: str
    glibc: tuple[int, ...] | None
    python: tuple[int, ...]
    wsl: bool
    memory: int
    free_disk: int
    file_system: str
    hard_links: bool | None
    """`None` where the folder cannot be written at all."""
    crlf_files: tuple[str, ...]
    has_libatomic: bool = True


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _has_hard_links(folder: Path) -> bool | None:
    try:
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError:
        return None
    with scratch as name:
        Path(name, "a").touch()
        try:
            os.link(Path(name, "a"), Path(name, "b"))
        except OSError:
            return False
    return True


def find_crlf_files(root: Path) -> tuple[str, ...]:
    """Name the workflow's rules and scripts that have Windows line endings."""
    paths = [root / "Snakefile", *root.glob("rules/*.smk"), *root.glob("scripts/*")]
    return tuple(
        sorted(str(p.relative_to(root)) for p in paths if p.is_file() and b"\r\n" in p.read_bytes())
    )


def observe(folder: Path) -> Host:
    """Gather the facts about this machine, and about the file system of `folder`."""
    library, release = platform.libc_ver()
    return Host(
        machine=platform.machine(),
        glibc=parse_release(release)[:2] if library == "glibc" else None,
        python=tuple(sys.version_info[:2]),
        wsl=host.under_wsl(),
        memory=host.memory_bytes(),
        free_disk=shutil.disk_usage(folder).free,
        file_system=host.file_system(folder),
        hard_links=_has_hard_links(folder),
        crlf_files=find_crlf_files(ROOT),
        has_libatomic=_can_load("libatomic.so.1"),
    )


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _assess_platform(found: Host) -> Iterator[Finding]:
    if found.machine == "x86_64":
        yield Finding("ok", "processor", "x86-64" + (", under WSL" if found.wsl else ""))
    elif found.machine == "aarch64":
        yield Finding(
            "warning",
            "processor",
            "aarch64. Known: all three ONNX Runtime wheels exist for it, and the emulator does not,"
            " so that level is reported as not run. Not known: whether compiling works here, and"
            " whether it gives an x86-64 host's bytes. Under WSL, a `local` device runs on the"
            " Windows side. An x86-64 host is the tested way to build.",
        )
    else:
        yield Finding("problem", "processor", f"{found.machine} has no compiler. Use x86-64.")
    if found.glibc and found.glibc >= _OLDEST_GLIBC:
        yield Finding("ok", "glibc", _format_version(found.glibc))
    else:
        has = _format_version(found.glibc) if found.glibc else "none"
        needs = f"Qualcomm's compiler needs {_format_version(_OLDEST_GLIBC)}"
        yield Finding("problem", "glibc", f"{has}. {needs}: use Ubuntu 22.04, Debian 12 or later.")
    if found.has_libatomic:
        yield Finding("ok", "libatomic", "installed")
    else:
        fix = "Install it: `sudo apt-get install libatomic1`."
        yield Finding("problem", "libatomic", f"QNN needs libatomic.so.1, which is missing. {fix}")
    if (3, 11) <= found.python < (3, 14):
        yield Finding("ok", "python", _format_version(found.python))
    else:
        yield Finding(
            "problem", "python", f"{_format_version(found.python)}. Use 3.11, 3.12 or 3.13."
        )


def _assess_amount(topic: str, has: float, least: float, ample: float, remedy: str) -> Finding:
    words = f"{has / _GB:.0f} GB"
    if has >= ample:
        return Finding("ok", topic, words)
    if has >= least:
        return Finding("warning", topic, f"{words}; a 3B model needs {ample / _GB:.0f}. {remedy}")
    return Finding("problem", topic, f"{words}; any build needs {least / _GB:.0f}. {remedy}")


def _assess_folder(found: Host) -> Iterator[Finding]:
    if found.hard_links is None:
        yield Finding("problem", "folder", "This folder cannot be written. Build in another.")
    elif found.wsl and found.file_system in _WINDOWS_DRIVES:
        yield Finding(
            "warning",
            "folder",
            "This is a Windows drive, which is slow from WSL and cannot swap a bundle in one step."
            " Build under your Linux home, and copy the bundle over.",
        )
    elif not found.hard_links:
        detail = f"{found.file_system} has no hard links, so cached work takes more disk space."
        yield Finding("warning", "folder", f"{detail} Build on ext4, XFS or Btrfs if you can.")
    else:
        yield Finding("ok", "folder", f"{found.file_system}, with hard links")
    if found.crlf_files:
        yield Finding(
            "problem",
            "line endings",
            f"{found.crlf_files[0]} has CRLF line endings, which break scripts. Clone again from"
            " Linux, or with `git -c core.autocrlf=false clone`.",
        )


def assess(found: Host) -> list[Finding]:
    """Judge a host's platform, memory, disk and folder, with a fix for each shortfall."""
    more_memory = (
        "WSL gets half of Windows's memory by default: raise `memory=` under `[wsl2]` in"
        " %UserProfile%\\.wslconfig, then run `wsl --shutdown`."
        if found.wsl
        else "Use a larger machine, or raise the container's limit."
    )
    more_disk = "Free some space; `npu-assets prune` drops stale work."
    return [
        *_assess_platform(found),
        _assess_amount("memory", found.memory, _LEAST_MEMORY, _LARGE_MODEL_MEMORY, more_memory),
        _assess_amount("free disk", found.free_disk, _LEAST_DISK, _LARGE_MODEL_DISK, more_disk),
        *_assess_folder(found),
    ]


def try_compiler() -> Finding:
    """Compile one quantised operator, and read the binary back."""
    try:
        from npu_assets.qnn.trial import compile_trial  # a broken install may fail right here

        build = isolated(compile_trial, "The compiler", quiet=True)
        return Finding("ok", "compiler", f"QAIRT {build} compiles a test graph")
    except (BuildError, ImportError, OSError) as error:
        remedy = "Install npu-assets again in a fresh environment."
        return Finding("problem", "compiler", f"{str(error).rstrip('.')}. {remedy}")
