"""task.json names the task of a twin or a bundle that `npu-assets run` can run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError

TASK_FILE = "task.json"


@dataclass(frozen=True)
class Request:
    """A request holds the one input that a model is run on."""

    texts: tuple[str, ...] = ()
    image: Path | None = None
    audio: Path | None = None


@dataclass(frozen=True)
class Answer:
    """An answer is a model's result, both for programs and for people."""

    fields: dict[str, Any]
    """The object that `--json` prints, which has the task's key."""
    text: str


def read_task(folder: Path, known: Collection[str]) -> str:
    """Return the task of a twin or a bundle, or refuse a folder whose task is not `known`."""
    if not folder.is_dir():
        raise BuildError(f"There is no folder {folder}. Name twins/<name> or assets/<name>.")
    if not (folder / TASK_FILE).is_file():
        raise BuildError(
            f"{folder} has no {TASK_FILE}. Talk to a language model with `npu-assets chat`. A"
            " bundle from an ONNX or LiteRT file takes tensors, as its example shows."
        )
    task = str(files.read_json(folder / TASK_FILE).get("task"))
    if task not in known:
        raise BuildError(f"This release cannot run the task '{task}' of {folder}. Build it again.")
    return task
