"""A .tflite file may end in a zip archive of label files and vocabularies."""

import copy
import re
import shutil
import zipfile
import zlib
from pathlib import Path

from npu_assets.base.errors import BuildError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
# A member's header, up to its method. It is long enough that weights do not match it by chance.
_MEMBER_HEADER = re.compile(rb"PK\x03\x04[\x0a\x14\x2d]\x00[\x00\x08][\x00\x08][\x00\x08]\x00")


def check_archive_is_whole(path: Path) -> None:
    """Refuse a model that is cut short within its archive, which would pass for one without."""
    if not zipfile.is_zipfile(path) and _MEMBER_HEADER.search(path.read_bytes()):
        raise BuildError(
            f"{path.name} ends in the middle of its label files. Copy or download it again."
        )


def copy_associated_files(source: Path, target: Path) -> None:
    """Append the source's archive to a model made from it. LiteRT's tools all drop it."""
    if not zipfile.is_zipfile(source):
        return
    try:
        with zipfile.ZipFile(source) as original, zipfile.ZipFile(target, "a") as archive:
            archive.comment = original.comment
            for member in original.infolist():
                with original.open(member) as read, archive.open(copy.copy(member), "w") as write:
                    shutil.copyfileobj(read, write)
    except _DAMAGE as error:
        raise BuildError(
            f"The files that are packed into {source.name} are damaged ({error}). Copy or download"
            " it again."
        ) from error
