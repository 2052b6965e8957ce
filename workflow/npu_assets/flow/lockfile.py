"""npu-assets.lock: the revision and the input hashes that each entry was last built from."""

from pathlib import Path

from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.base.formats import read_versioned

LOCK = Path("npu-assets.lock")


class Pins(BaseModel):
    revisions: dict[str, str] = Field(default_factory=dict)
    """From `<Hugging Face id>@<revision asked for>` to its commit."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """From a setting's name to the SHA-256 of the file or folder that it points to."""


class Lock(BaseModel):
    format_version: int = 1
    models: dict[str, Pins] = Field(default_factory=dict)


def read_lock() -> Lock:
    if not LOCK.exists():
        return Lock()
    return read_versioned(LOCK, Lock, "Restore it from version control, or delete it.")


def write_lock(lock: Lock) -> None:
    ordered = Lock(models=dict(sorted(lock.models.items())))
    files.write_json(LOCK, ordered.model_dump())
