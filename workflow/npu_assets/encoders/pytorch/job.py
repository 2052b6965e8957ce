"""A job tells the PyTorch environment what to export. Both sides import this module."""

import json
from pathlib import Path
from typing import NamedTuple

from npu_assets.base.errors import BuildError

MODEL = "model.onnx"
LENGTH_AXIS = "length"
PROBE_TEXTS = ("Where does Zoë's ferry stop?", "It calls at Oban, twice a day.")
# The export leaves these in the job's scratch folder.
FACTS, PROBE, REFUSAL = "facts.json", "probe.npz", "refusal.txt"


class Job(NamedTuple):
    """A job holds the settings of one export. Its paths are absolute."""

    task: str
    checkpoint: str
    adapter: str | None
    lengths: list[int]
    """With none, the graph gets `default_length`, or the model's limit if that is less."""
    default_length: int
    image_size: list[int] | None
    probe_picture: str
    scratch: str
    output: str


def run_job(settings: str) -> None:
    """Do the job that the JSON describes, and leave the reason if the checkpoint is refused."""
    from npu_assets.encoders.pytorch.graph import export_checkpoint

    job = Job(**json.loads(settings))
    try:
        export_checkpoint(job)
    except BuildError as error:
        Path(job.scratch, REFUSAL).write_text(str(error), "utf-8")
