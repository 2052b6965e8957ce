"""The version field that every stored file of ours carries."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from npu_assets.base import files
from npu_assets.base.errors import BuildError

T = TypeVar("T", bound=BaseModel)


def read_versioned(path: Path, model: type[T], remedy: str) -> T:
    """Read `path` as `model`, whose `format_version` defaults to the newest that it knows."""
    document = files.read_json(path)
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise BuildError(f"{path} has no valid format_version. {remedy}")
    if version > model.model_fields["format_version"].default:
        raise BuildError(f"{path} has format version {version}. Upgrade npu-assets to read it.")
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BuildError(f"{path} is damaged ({where}: {first['msg']}). {remedy}") from error
