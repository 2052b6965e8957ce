"""A .tflite file may end in a zip archive of label files and vocabularies."""

import copy
import shutil
import zipfile
import zlib
from pathlib import Path

from npu_assets.base.errors import BuildError

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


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
