"""Finding context binaries, and the model's own files beside them, in a folder or a zip.

No name from an archive ever becomes a path here: members are read, and written under new names.
"""

import errno
import lzma
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.files import MAX_BYTES
from npu_assets.config.model_files import DESCRIPTIVE, TEMPLATE_FILES

MAX_MEMBERS = 100_000
GENIE_CONFIG, GENIEX_METADATA = "genie_config.json", "metadata.json"
ESSENTIAL = ("config.json", "tokenizer.json", "tokenizer_config.json")

_HEADER = re.compile(rb"\0\0\0[\x01-\x0f]\0\0\0")
_TAKEN_STEMS = (
    *("manifest", "genai_config", "metadata", "inference_model"),
    *("tokenizer", "tokenizer_config", "special_tokens_map"),
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OverflowError)


@dataclass(frozen=True)
class Item:
    """An item is one file of a delivery, on disk or inside a zip."""

    name: PurePosixPath
    size: int
    place: Path | zipfile.ZipInfo


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(folder: Path) -> Iterator[Item]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_clutter(name)]
        for path in (Path(parent, name) for name in names if not _is_clutter(name)):
            if path.is_file():
                yield Item(PurePosixPath(path.relative_to(folder)), path.stat().st_size, path)


def _list(archive: zipfile.ZipFile, title: str) -> Iterator[Item]:
    members = archive.infolist()
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_BYTES:
        raise BuildError(
            f"{title} is over the limits of {MAX_BYTES >> 30} GiB unpacked and {MAX_MEMBERS:,}"
            " files. Unpack what you need, and name that folder."
        )
    for member in members:
        name = PurePosixPath(member.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise BuildError(
                f"{title} holds {member.filename!r}, which points outside it. Get a sound copy."
            )
        special = member.filename.endswith(("/", "\\")) or stat.S_ISLNK(member.external_attr >> 16)
        if name.parts and not special and not any(map(_is_clutter, name.parts)):
            yield Item(name, member.file_size, member)


class Delivery:
    """A delivery is a folder or zip that holds context binaries, and perhaps model files."""

    def __init__(self, title: str, items: list[Item], archive: zipfile.ZipFile | None) -> None:
        self.title, self._archive = title, archive
        self.items = sorted(items, key=lambda item: item.name)

    def open(self, item: Item) -> IO[bytes]:
        """Open an item to read its bytes."""
        if isinstance(item.place, Path):
            return item.place.open("rb")
        assert self._archive
        try:
            return self._archive.open(item.place)
        except RuntimeError as error:  # and its subclass NotImplementedError
            raise BuildError(
                f"{self.title} is encrypted, or packed in a way that Python cannot read. Unpack"
                " it, and name the folder."
            ) from error

    def _is_binary(self, item: Item) -> bool:
        """A file that is named as a part counts even if damaged, so that its fault is reported."""
        if item.name.suffix.lower() != ".bin":
            return False
        with self.open(item) as file:
            return bool(_HEADER.match(file.read(8)) or re.search(r"\d_of_\d", item.name.name))

    def find_binaries(self) -> dict[str, Item]:
        """Return the uppermost context binaries, by a stem that is safe as a file name.

        Deeper ones are an exporter's intermediate files, or older copies.
        """
        found = [item for item in self.items if self._is_binary(item)]
        if not found:
            zips = [str(item.name) for item in self.items if item.name.suffix.lower() == ".zip"]
            fix = f"Name {zips[0]} itself." if zips else "Name an export's folder or zip."
            raise BuildError(f"{self.title} holds no QNN context binary (*.bin). {fix}")
        depth = min(len(item.name.parts) for item in found)
        found = [item for item in found if len(item.name.parts) == depth]
        uses = Counter(item.name.name for item in found)
        named: dict[str, Item] = {}
        for item in found:
            words = item.name.with_suffix("").parts[-2 if uses[item.name.name] > 1 else -1 :]
            stem = re.sub(r"[^A-Za-z0-9_.+-]|^[.+-]|\.$", "_", "_".join(words)[-150:])
            while stem.lower() in (*_TAKEN_STEMS, *map(str.lower, named)):
                stem += "_"
            named[stem] = item
        return named

    def find_beside_binaries(self, name: str) -> Item | None:
        """Return the file of this name in the binaries' own folder, if there is one."""
        wanted = next(iter(self.find_binaries().values())).name.with_name(name)
        return next((item for item in self.items if item.name == wanted), None)

    def find_model_files(self) -> dict[str, Item]:
        """Return the tokenizer, config and licence files that lie nearest to the binaries."""
        home = next(iter(self.find_binaries().values())).name.parent
        above = [home, *home.parents]

        def distance(item: Item) -> tuple[int, int]:
            common = next(i for i, folder in enumerate(above) if item.name.is_relative_to(folder))
            return common, len(item.name.parts)

        patterns = (*DESCRIPTIVE, GENIE_CONFIG)
        wanted = [i for i in self.items if any(fnmatch(i.name.name, p) for p in patterns)]
        found = {item.name.name: item for item in sorted(wanted, key=distance, reverse=True)}
        for item in sorted(self.items, key=distance, reverse=True):
            if (name := "/".join(item.name.parts[-2:])) in TEMPLATE_FILES:
                found[name] = item
        return found

    def extract(self, item: Item, target: Path) -> None:
        """Copy an item's content to `target`."""
        if isinstance(item.place, Path):
            files.copy(item.place, target)
            return
        with self.open(item) as reader, target.open("wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)


@contextmanager
def open_delivery(path: Path, title: str | None = None) -> Iterator[Delivery]:
    """Open a folder or a zip as a delivery. `title` names it in messages."""
    title = title or str(path)
    if path.is_dir():
        yield Delivery(title, list(_walk(path)), None)
        return
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            yield Delivery(title, list(_list(archive, title)), archive)
    except (*_DAMAGE, NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # those two are a bad bzip2 stream and an offset before the start
        raise BuildError(
            f"{title} is neither a folder nor a whole zip file ({error}). Copy or download it"
            " again; unpack any other kind of archive yourself."
        ) from error


def check_archive(path: Path, title: str) -> None:
    """Read every member to its end, where its CRC is checked."""
    with open_delivery(path, title) as delivery:
        delivery.find_binaries()
        for item in delivery.items:
            with delivery.open(item) as reader:
                while reader.read(1 << 20):
                    pass
