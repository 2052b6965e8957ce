"""What is known of AI Hub's language models before anything is installed."""

from functools import cache
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict

EXPORTER_QAIRT = "2.50"
"""The QAIRT release that the locked exporter asks for."""


class HubModel(BaseModel):
    """A row of hub_models.yaml says what a model needs for export, and if it is published."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    checkpoint: str
    billions: float
    """Parameters."""
    memory_gb: int | None = None
    """RAM and swap that an export needs."""
    environment: str | None = None
    """The lock in envs/ that can export it. That exporter reads `checkpoint`'s weights."""
    published: bool = False
    bare: bool = False
    """Whether the published archive lacks the model's config files."""

    @property
    def cache_gb(self) -> int:
        """The estimated disk space for the 16-bit weights, and the model as float32 ONNX."""
        return round(6 * self.billions)

    @property
    def scratch_gb(self) -> int:
        """The estimated disk space for the float32 parts, their zips, and the environment."""
        return round(8 * self.billions) + 10


@cache
def hub_models() -> dict[str, HubModel]:
    """Read the table of known models, by their ids in qai-hub-models."""
    rows = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return {name: HubModel(**row) for name, row in rows.items()}
