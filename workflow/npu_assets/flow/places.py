"""Keeping an entry's inputs out of the folders that publishing replaces."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from npu_assets.bundle.ownership import Ownership

_TOPS = ("assets", "twins", "kits", "dist")


def _variant(top: str, name: str) -> str:
    return {"kits": name.rpartition("-")[0], "dist": name.removesuffix(".tar")}.get(top, name)


def in_published(paths: Iterable[Path], variants: Collection[str]) -> Iterator[tuple[Path, str]]:
    """Each of `paths` that lies in a target of one of `variants`, with that variant's name."""
    real = cache(os.path.realpath)
    tops = {f"{form(top)}/": top for top in _TOPS for form in (os.path.abspath, real)}
    for path in paths:
        forms = [os.path.abspath(path), f"{real(path.parent)}/{path.name}"]  # noqa: PTH100
        for form in dict.fromkeys([*forms, *([real(path)] if path.is_symlink() else [])]):
            for start, top in tops.items():
                if form.startswith(start):
                    name = form.removeprefix(start).partition("/")[0]
                    if (variant := _variant(top, name)) in variants:
                        yield Path(top, form.removeprefix(start)), variant


def target_of(place: Path) -> Path:
    return Path(*place.parts[:2])


def is_ours(place: Path) -> bool:
    return Ownership(target_of(place)).wrote(place)
