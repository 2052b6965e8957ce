"""The whole config, and the bundles that it asks for."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.base.isolation import isolated
from npu_assets.config.boards import LitertEntry, OnnxEntry
from npu_assets.config.chips import Chip
from npu_assets.config.devices import AnyDevice
from npu_assets.config.entry import Entry
from npu_assets.config.fields import (
    DESCRIBING,
    Name,
    OneOrMore,
    Settings,
    UserPath,
    fault_at,
    lower_tag,
)
from npu_assets.config.hub import BinariesEntry, HubExportEntry, HubPrebuiltEntry
from npu_assets.config.local import LocalEntry

E = TypeVar("E", bound=Entry, covariant=True)

_KEY_TEXT = re.compile(r"PRIVATE KEY-----|^LS0tLS1CRUdJT")  # PEM, plain or in base64

AnyEntry = Annotated[
    LocalEntry | HubExportEntry | HubPrebuiltEntry | BinariesEntry | OnnxEntry | LitertEntry,
    Field(discriminator="source"),
    BeforeValidator(lower_tag),
]


@dataclass(frozen=True)
class Variant(Generic[E]):
    """One entry for one chip: the thing that `assets/<name>` is built from."""

    name: str
    entry_name: str
    entry: E
    chip: Chip


def _refuse_key_text(value: object) -> object:
    """Taken for a path, a key would be quoted in messages and logs."""
    if _KEY_TEXT.search(str(value)):
        raise ValueError("This is the key itself. Save it in a file, and give that file's path.")
    return value


class Config(Settings):
    """These are the keys at the top of a config file."""

    models: dict[Name, AnyEntry] = Field(default_factory=dict)
    """The entries that can be built, each under the name that it has in `assets/`. A name has up to
    100 letters, digits and `. _ + -`."""
    devices: dict[Name, AnyDevice] = Field(default_factory=dict)
    """The machines that can check a bundle, each under the name that entries list."""
    release: Annotated[tuple[Name, ...], OneOrMore] = ()
    """The entries that the target `release` packs into `dist/`."""
    signing_key: Annotated[UserPath, BeforeValidator(_refuse_key_text)] | None = None
    """A private elliptic-curve key in a PEM file. With it, each `dist/<name>.tar` gets
    [a signature](../guides/release.md#sign-the-archives) beside it.

    It needs the `signing` extra. An encrypted key's password goes in `NPU_ASSETS_KEY_PASSWORD`.
    """
    locked: bool = False
    """Refuse any build that would change `npu-assets.lock`, and any published archive that has no
    checksum in `npu-assets.downloads.json`."""
    qnn_sdk_root: UserPath | None = None
    """The folder of a QAIRT SDK, which holds `bin/` and `lib/`.

    `compiler: qairt` and `adb` devices need it. With it, the SDK's own utility also writes the
    metadata of a language model's binaries. It does not replace the built-in compiler.
    """
    torch_python: UserPath | None = None
    """A Python that has PyTorch and `transformers`, for exporting encoders. The default is the
    variable `NPU_ASSETS_TORCH_PYTHON`.

    With neither, the first encoder installs `envs/torch.txt` into `build/`, which takes gigabytes.
    """

    @cached_property
    def variants(self) -> dict[str, Variant[Entry]]:
        """Every bundle that the config asks for, by its name under assets/."""
        variants: dict[str, Variant[Entry]] = {}
        for entry_name, entry in self.models.items():
            for chip in entry.chips:
                name = entry_name if isinstance(entry.chip, str) else f"{entry_name}-{chip.name}"
                if name in variants or (name != entry_name and name in self.models):
                    raise fault_at(("models", name), f"Two entries make '{name}'. Rename one.")
                variants[name] = Variant(name, entry_name, entry, chip)
        return variants

    def select(self, name: str) -> list[Variant[Entry]]:
        """Return the variant called `name`, or all those of the entry called `name`."""
        if name in self.variants:
            return [self.variants[name]]
        if name in self.models:
            return [variant for variant in self.variants.values() if variant.entry_name == name]
        hint = did_you_mean(name, self.variants) or " Add it, or pass its file with --configfile."
        raise BuildError(f"There is no entry '{name}' under `models:` in the config.{hint}")

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        known = {*self.variants, *self.models}
        for name in self.release:
            if name not in known:
                raise fault_at("release", f"'{name}' is not an entry.{did_you_mean(name, known)}")
        for entry_name, entry in self.models.items():
            for name in entry.devices:
                if name not in self.devices:
                    hint = did_you_mean(name, self.devices) or " Describe it there."
                    place = ("models", entry_name, "devices")
                    raise fault_at(place, f"'{name}' is not under the top-level `devices:`.{hint}")
        return self


def bare_name(typed: str) -> str:
    """Return the entry's name, also where it was typed as its bundle's folder."""
    return typed.removeprefix("assets/").rstrip("/")


def _described() -> dict[str, Any]:
    return Config.model_json_schema() | {"patternProperties": {"^x-": {}}}


def json_schema() -> dict[str, Any]:
    """Return the config's JSON schema, with each setting's description.

    Top-level keys that start with `x-` are free for YAML anchors.
    """
    return isolated(_described, "Describing the config", env={DESCRIBING: "1"})
