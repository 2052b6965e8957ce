"""The result of a validation on one device is kept as reports/<name>/devices/<device>.json."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from npu_assets.base import files
from npu_assets.bundle.results import Check, decide_verdict
from npu_assets.config.validation import Evidence
from npu_assets.devices.readiness import Facts


class DeviceResult(BaseModel):
    """A device's result holds its facts, its checks, and the verdict that they earn."""

    format_version: int = 1
    device: str
    transport: str
    emulator: bool
    verdict: Evidence | Literal["failed"] = "structure-only"
    manifest_sha256: str | None = None
    """Identifies the bundle that was checked."""
    facts: Facts | None = None
    sent_bytes: int = 0
    checks: list[Check] = Field(default_factory=list)

    def add(self, *checks: Check) -> None:
        """Add checks, and update the verdict.

        They take the device's name, to stay apart from other devices' in validation.json.
        """
        self.checks += [c.model_copy(update={"name": f"{self.device}/{c.name}"}) for c in checks]
        self.verdict = decide_verdict(self.checks)

    def write(self, path: Path) -> None:
        """Write the result as JSON, atomically."""
        files.write_json(path, self.model_dump(mode="json"))
