"""Field types that take values as people write them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.base.host import under_wsl
from npu_assets.base.resources import ROOT
from npu_assets.config.chips import find_chip

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,99}"
# Reading each field's docstring from the source slows every job, and only the schema needs it.
DESCRIBING = "NPU_ASSETS_DESCRIBING"


class Settings(BaseModel):
    """A block of the config. Unknown keys are refused; a key with no value takes its default."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=DESCRIBING in os.environ,
        defer_build=True,
    )

    @classmethod
    def advice_for(cls, key: str) -> str:
        """Return what to tell someone who wrote the unknown key `key`."""
        known = ", ".join(cls.model_fields)
        return did_you_mean(key, cls.model_fields).strip() or f"The keys here are {known}."

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, block: Any) -> Any:
        if not isinstance(block, dict):
            return block
        for key in block:
            if key not in cls.model_fields:
                raise fault_at(str(key), f"Unknown key '{key}'. {cls.advice_for(str(key))}")
        return {key: value for key, value in block.items() if value is not None}


def fault_at(key: str | tuple[str, ...], message: str) -> PydanticCustomError:
    """Return an error for a model validator to raise. It is reported at the line of `key`."""
    keys = (key,) if isinstance(key, str) else key
    return PydanticCustomError("fault_at", "{message}", {"message": message, "keys": keys})


def _text(value: object) -> object:
    if isinstance(value, float):
        raise ValueError(f"{value} was read as a number, which drops end zeros. Put it in quotes.")
    return str(value) if type(value) is int else value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_integer(value: object) -> object:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def lower_tag(block: Any) -> Any:
    """Lower the case of `source` or `transport`, which says what kind of block this is."""
    tags = {"source", "transport"} & set(block) if isinstance(block, dict) else ()
    return {**block, **{tag: _lower(block[tag]) for tag in tags}} if tags else block


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError(
            f"'{name}' cannot name a folder. Start with a letter or digit, and use up to 100"
            " letters, digits and . _ + -"
        )
    return name


def host_path(text: str, wsl: Callable[[], bool] = under_wsl) -> Path:
    """Expand `~`, and turn the paths that Windows shows into the ones that WSL has."""
    if not text.strip() or "\0" in text:
        raise ValueError("The path is empty or not valid.")
    if share := re.fullmatch(r"\\\\wsl(?:\$|\.localhost)\\[^\\]+(.*)", text, re.IGNORECASE):
        return Path(share[1].replace("\\", "/") or "/")
    if drive := re.fullmatch(r"([A-Za-z]):[\\/](.*)", text):
        if not wsl():
            raise ValueError(f"{text} is a Windows path, and this is not WSL. Give a Linux path.")
        return Path("/mnt", drive[1].lower(), drive[2].replace("\\", "/").lstrip("/"))
    if wsl() and not os.path.lexists(text):
        text = text.replace("\\", "/")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on an unknown user)


def _path(value: object) -> object:
    value = _text(value)
    return host_path(value) if isinstance(value, str) else value


def _chip(name: str) -> str:
    try:
        return find_chip(name).name
    except BuildError as error:
        raise ValueError(str(error)) from error


AnyCase = BeforeValidator(_lower)
Whole = BeforeValidator(_parse_integer)
"""For a choice of numbers. A config file gives every value as text."""
OneOrMore = BeforeValidator(_as_list, json_schema_input_type=str | list[str])
Text = Annotated[str, BeforeValidator(_text)]
Name = Annotated[Text, AfterValidator(_name)]
ChipName = Annotated[Text, AfterValidator(_chip)]
UserPath = Annotated[Path, BeforeValidator(_path)]


def _example(path: Path) -> Path:
    name = str(path).removeprefix("example:")
    return path if name == str(path) else ROOT / "config" / "examples" / name


MayBeExample = AfterValidator(_example)
"""`example:NAME` is a file that ships in config/examples/."""
