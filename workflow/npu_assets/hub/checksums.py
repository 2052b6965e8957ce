"""npu-assets.downloads.json: the checksum that each published archive had when first fetched."""

from pathlib import Path

from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.formats import read_versioned

CHECKSUMS = Path("npu-assets.downloads.json")
_GUARD = Path("build/.downloads.lock")


class Checksums(BaseModel):
    """The file holds one SHA-256 for each published archive, by the asset's name."""

    format_version: int = 1
    sha256: dict[str, str] = Field(default_factory=dict)


def read_checksums() -> dict[str, str]:
    """Return the recorded checksums, which are none before the first download."""
    if not CHECKSUMS.exists():
        return {}
    return read_versioned(CHECKSUMS, Checksums, "Restore it from version control.").sha256


def record_checksum(asset: str, sha256: str) -> None:
    """Record `asset`'s checksum, or refuse it if another is on record."""
    with files.locked(_GUARD):
        known = read_checksums()
        if asset not in known:
            merged = dict(sorted({**known, asset: sha256}.items()))
            files.write_json(CHECKSUMS, Checksums(sha256=merged).model_dump())
        elif known[asset] != sha256:
            raise BuildError(
                f"The download of {asset} has the SHA-256 {sha256}, but {CHECKSUMS} records"
                f" {known[asset]}. Run again in case the transfer was at fault. If Qualcomm has"
                " replaced the file and you accept the new one, delete its line there."
            )
