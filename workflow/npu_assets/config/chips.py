"""The chip table, and finding a chip by any name that people use for it."""

import re
from functools import cache
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict

from npu_assets.base.errors import BuildError, did_you_mean

_NPU_FIELDS = ("soc_model", "hexagon", "vtcm_mb", "fp16", "weight_sharing")
OLDEST_SHARING_HEXAGON = 73
MAX_BINARIES = 32
"""The most context binaries of one model that GenieX loads. Few more exhaust any runtime."""
PROCESS_DOMAIN_BYTES = 3_500_000_000
"""About what one process on the NPU can address. A binary cannot span two."""
WHEEL_SKELS = {"win_arm64": (68, 73, 81), "linux_aarch64": (68, 69, 73, 75, 79, 81)}
"""The Hexagon versions that each onnxruntime-qnn 2.7.0 wheel has a Skel for."""


class Chip(BaseModel):
    """One row of the table. `None` means that no source gives the figure."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    soc_model: int
    hexagon: int
    vtcm_mb: int
    fp16: bool
    weight_sharing: bool
    os: str | None = None
    hub_device: str | None = None
    hub_chipset: str | None = None
    litert_soc: str | None = None
    litert_soc_model: int | None = None
    aliases: tuple[str, ...] = ()

    @property
    def can_share_weights(self) -> bool:
        """AI Hub flags two v68 chips as sharing, but Qualcomm's runtime needs v73 for it."""
        return self.weight_sharing and self.hexagon >= OLDEST_SHARING_HEXAGON

    @property
    def may_run_linux(self) -> bool:
        """Whether the chip's boards run Linux, or no source says what they run."""
        return not (self.os or "").startswith(("Android", "Windows"))

    @property
    def may_run_windows(self) -> bool:
        """Whether the chip's machines run Windows, or no source says what they run."""
        return (self.os or "Windows").startswith("Windows")

    @property
    def soc_models(self) -> set[int]:
        """Every number by which a toolchain knows this chip."""
        return {self.soc_model, self.litert_soc_model or self.soc_model}

    @property
    def hub_chipsets(self) -> list[str]:
        """AI Hub's names for the chips with this NPU, its own first. Binaries suit them all."""
        same = (chip for chip in (self, *all_chips()) if chip.soc_model == self.soc_model)
        return list(dict.fromkeys(chip.hub_chipset for chip in same if chip.hub_chipset))

    @property
    def names(self) -> list[str]:
        """Every name by which the chip can be looked up."""
        return [n for n in (self.name, *self.aliases, self.hub_device, self.hub_chipset) if n]


@cache
def all_chips() -> tuple[Chip, ...]:
    """Read the chip table. A row with `npu_of` takes its NPU's figures from that other row."""
    rows = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    chips = []
    for name, row in rows.items():
        same_npu = rows.get(row.pop("npu_of", None), {})
        inherited = {field: same_npu[field] for field in _NPU_FIELDS if field in same_npu}
        chips.append(Chip(name=name, **inherited, **row))
    return tuple(chips)


def _normalize_name(name: str) -> str:
    return re.sub("qualcomm|snapdragon|dragonwing|[^a-z0-9]", "", name.casefold())


@cache
def find_chip(name: str) -> Chip:
    """Look a chip up by name, part number or AI Hub name, in any letter case and punctuation."""
    for chip in all_chips():
        if _normalize_name(name) in map(_normalize_name, chip.names):
            return chip
    hint = did_you_mean(name, (known for chip in all_chips() for known in chip.names))
    raise BuildError(f"Unknown chip '{name}'.{hint} `npu-assets chips` lists them all.")
