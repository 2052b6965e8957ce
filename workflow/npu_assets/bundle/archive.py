"""Release archives whose bytes depend on nothing but the bundle's names and content."""

import hashlib
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import cast

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.seal import hash_files, require_sealed


def write_archive(*, bundle: Path, name: str, output: Path) -> None:
    """Pack a bundle as a reproducible tar file, and check what was packed against its seal.

    A fresh `TarInfo` has time 0, owner 0 and no owner's name, so nothing of the host goes in.
    """
    with tarfile.open(output, "w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        archive.copybufsize = 1 << 20  # type: ignore[attr-defined]
        top = tarfile.TarInfo(name)
        top.type, top.mode = tarfile.DIRTYPE, 0o755
        archive.addfile(top)
        for path in files.members(bundle):
            member = tarfile.TarInfo(f"{name}/{path.relative_to(bundle)}")
            member.size, member.mode = path.stat().st_size, 0o644
            with path.open("rb") as content:
                archive.addfile(member, content)
    with tarfile.open(output, "r:") as written:
        packed = {m.name.partition("/")[2]: _hash_member(written, m) for m in written if m.isfile()}
    require_sealed(bundle, packed)


def _hash_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> str:
    return hashlib.file_digest(
        cast(BufferedReader, archive.extractfile(member)), "sha256"
    ).hexdigest()


def read_archive(path: Path, folder: Path) -> None:
    """Unpack a release archive's files into `folder`, without the level that names the bundle."""
    try:
        with tarfile.open(path, "r:") as archive:
            tops = {Path(m.name).parts[0] for m in archive if Path(m.name).parts}
            if len(tops) > 1:
                raise tarfile.TarError(f"it has several top folders: {', '.join(sorted(tops)[:3])}")
            for member in (member for member in archive if not member.isdir()):
                top, *below = Path(member.name).parts
                content = archive.extractfile(member) if member.isfile() else None
                if content is None or top == "/" or ".." in below or not below:
                    raise tarfile.TarError(f"it holds {member.name}")
                target = folder.joinpath(*below)
                if target.exists():
                    raise tarfile.TarError(f"it holds {member.name} twice")
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, ValueError) as error:
        raise BuildError(
            f"{path} is no whole release archive ({error}). Name a dist/*.tar."
        ) from error


@contextmanager
def open_bundle(path: Path) -> Iterator[Path]:
    """Yield a bundle's folder. An archive is unpacked for as long as the block lasts."""
    if not path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        read_archive(path, Path(scratch))
        yield Path(scratch)


def write_checksums(*, archives: list[Path], names: list[str], output: Path) -> None:
    """Write the archives' hashes in the format that `sha256sum --check` reads."""
    lines = []
    for name, path in sorted(zip(names, archives, strict=True)):
        hashes = hash_files(path)
        require_sealed(path, hashes)
        lines.append(f"{hashes['.']}  {name}.tar\n")
    output.write_text("".join(lines))
