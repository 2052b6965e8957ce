"""An entry's inputs must stay out of the folders that publishing replaces."""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from npu_assets.bundle.ownership import Ownership

_TOPS = ("assets", "twins", "kits", "dist")


def _name_variant(top: str, name: str) -> str:
    return {"kits": name.rpartition("-")[0], "dist": name.removesuffix(".tar")}.get(top, name)


def find_in_targets(paths: Iterable[Path], variants: Collection[str]) -> Iterator[tuple[Path, str]]:
    """Yield each of `paths` that lies in a target of one of `variants`, with that variant."""
    real = cache(os.path.realpath)
    tops = {f"{form(top)}/": top for top in _TOPS for form in (os.path.abspath, real)}
    for path in paths:
        forms = [os.path.abspath(path), f"{real(path.parent)}/{path.name}"]  # noqa: PTH100
        if path.is_symlink():
            forms.append(real(path))
        for form in dict.fromkeys(forms):
            for start, top in tops.items():
                if form.startswith(start):
                    name = form.removeprefix(start).partition("/")[0]
                    variant = _name_variant(top, name)
                    if variant in variants:
                        yield Path(top, form.removeprefix(start)), variant


def locate_target(place: Path) -> Path:
    """Return the target, such as assets/<name>, that a published file lies in."""
    return Path(*place.parts[:2])


def is_ours(place: Path) -> bool:
    """Tell whether npu-assets published this file, and nobody has edited it since."""
    return Ownership(locate_target(place)).wrote(place)
