"""manifest.json says what a bundle holds, what it was made from, and what it needs to run."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from npu_assets import __version__
from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned
from npu_assets.base.migrations import migrate_manifest
from npu_assets.config.chips import Chip

MANIFEST = "manifest.json"
RUNTIMES = ("onnx", "onnxruntime", "onnxruntime-qnn", "onnxruntime-genai")


class FileRecord(BaseModel):
    """A file is identified by its hash and its size."""

    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    bytes: NonNegativeInt


class Target(BaseModel):
    """The target is the chip, with the figures that it had when the bundle was made."""

    name: str
    soc_model: int
    hexagon: int
    vtcm_mb: int | None = None

    @classmethod
    def of(cls, chip: Chip) -> "Target":
        """Take from a row of the chip table the figures that a manifest records."""
        return cls.model_validate(chip.model_dump())


class PortRecord(BaseModel):
    """A port is one input or output of a graph. The binary's JSON has its type and encoding."""

    name: str
    role: str


class GraphRecord(BaseModel):
    """A graph is identified by its context binary and its name there."""

    binary: str
    graph: str
    inputs: list[PortRecord] = Field(default_factory=list, exclude_if=lambda ports: not ports)
    """A language model's graphs list no ports, since their names give their roles."""
    outputs: list[PortRecord] = Field(default_factory=list, exclude_if=lambda ports: not ports)


class StateRecord(BaseModel):
    """State is what one layer carries from one call to the next, such as its cached keys."""

    kind: str
    layer: NonNegativeInt


class NetworkRecord(BaseModel):
    """A network lists its graphs in the order in which each of its phases runs them."""

    name: str
    phases: dict[str, list[GraphRecord]]
    state: list[StateRecord] = Field(default_factory=list)


class Manifest(BaseModel):
    """A manifest describes one bundle, and lists every other file in it."""

    format_version: int = 1
    kind: str
    """This is "llm", "speech", "onnx" or "litert"."""
    name: str
    source: dict[str, Any]
    settings: dict[str, Any]
    chip: Target
    qairt_build: str
    tools: dict[str, str]
    """These are the packages that made the bundle, with their versions."""
    runtime: dict[str, str]
    """This is the oldest version of each package, and of QAIRT, that can run it."""
    model: dict[str, Any] = Field(default_factory=dict)
    """These facts are for whoever loads the bundle, and depend on `kind`."""
    networks: list[NetworkRecord] = Field(default_factory=list)
    files: dict[str, FileRecord] = Field(default_factory=dict)

    @property
    def runtimes(self) -> list[str]:
        """These runtimes run the bundle, if it is a language model's."""
        return list(self.model.get("runtimes", ()))


def read_tool_versions(packages: Iterable[str]) -> dict[str, str]:
    """Return the installed versions of npu-assets and of `packages`."""
    return {"npu-assets": __version__, **{name: metadata.version(name) for name in packages}}


def _list_files(folder: Path) -> list[str]:
    names = (str(path.relative_to(folder)) for path in files.members(folder))
    return [name for name in names if name != MANIFEST]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write `manifest` into `folder`, with a record of every file that is there."""
    records = {
        name: FileRecord(sha256=files.sha256(folder / name), bytes=(folder / name).stat().st_size)
        for name in _list_files(folder)
    }
    complete = manifest.model_copy(update={"files": records})
    files.write_json(folder / MANIFEST, complete.model_dump(mode="json"))


def read_manifest(folder: Path) -> Manifest:
    """Read a bundle's manifest, or say why `folder` is no bundle."""
    if not folder.exists():
        raise BuildError(f"There is no {folder}. Build it, or name a bundle such as assets/<name>.")
    if not (folder / MANIFEST).is_file():
        raise BuildError(f"{folder} has no {MANIFEST}. Name a bundle, such as assets/<name>.")
    return read_versioned(
        folder / MANIFEST, Manifest, "Build or copy the bundle again.", migrate_manifest
    )


def find_file_faults(folder: Path, manifest: Manifest) -> list[str]:
    """Describe every file that is missing, changed, or not in the manifest."""
    present = _list_files(folder)
    faults = [f"{name} is not in the manifest." for name in present if name not in manifest.files]
    for name, record in manifest.files.items():
        if name not in present:
            faults.append(f"{name} is missing.")
        elif (size := (folder / name).stat().st_size) != record.bytes:
            faults.append(f"{name} has {size:,} bytes, not {record.bytes:,}.")
        elif files.sha256(folder / name) != record.sha256:
            faults.append(f"{name} has changed: its SHA-256 is not the manifest's.")
    return faults
