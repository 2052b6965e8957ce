"""Every file that npu-assets stores carries a version field."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from npu_assets.base import files
from npu_assets.base.errors import BuildError

T = TypeVar("T", bound=BaseModel)


def read_versioned(
    path: Path,
    model: type[T],
    remedy: str,
    migrate: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> T:
    """Read `path` as `model`, whose `format_version` defaults to the newest that it knows.

    `migrate`, from `migrations`, brings what an earlier release wrote up to date. `remedy` ends
    the message about a damaged file.
    """
    document = files.read_json(path)
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise BuildError(f"{path} has no valid format_version. {remedy}")
    if version > model.model_fields["format_version"].default:
        raise BuildError(f"{path} has format version {version}. Upgrade npu-assets to read it.")
    try:
        return model.model_validate(migrate(document) if migrate else document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BuildError(f"{path} is damaged ({where}: {first['msg']}). {remedy}") from error
