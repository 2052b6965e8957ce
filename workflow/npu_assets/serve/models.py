"""The folders that are served, each loaded for its task and known by its folder's name."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

import anyio

from npu_assets.base.errors import BuildError
from npu_assets.bundle.task_file import TASK_FILE, read_task
from npu_assets.config.checkpoint_tasks import Task
from npu_assets.encoders.loading import load_encoder
from npu_assets.serve.errors import ApiError
from npu_assets.serve.language_model import LanguageModel
from npu_assets.speech.transcriber import Transcriber

T = TypeVar("T")

_LOADERS: dict[str, Callable[[Path], Any]] = {
    "embedding": load_encoder,
    "speech-recognition": Transcriber,
}


@dataclass(frozen=True)
class Served:
    """This is a loaded model, which works for one request at a time."""

    name: str
    model: object
    created: int
    turn: anyio.Lock = field(default_factory=anyio.Lock)

    def require(self, kind: type[T], path: str) -> T:
        """Return the model if it is of the kind that an endpoint needs."""
        if not isinstance(self.model, kind):
            raise ApiError(f"The model {self.name} is not for {path}.", param="model")
        return self.model

    def describe(self) -> dict[str, Any]:
        """Return the model as /v1/models lists it."""
        return {"id": self.name, "object": "model", "created": self.created, "owned_by": "local"}


def _load(folder: Path) -> object:
    if not (folder / TASK_FILE).exists():
        return LanguageModel(folder)
    task = read_task(folder, known=get_args(Task))
    if task not in _LOADERS:
        raise BuildError(f"OpenAI's API has no endpoint for {task}. Use `npu-assets run {folder}`.")
    return _LOADERS[task](folder)


def load_models(folders: Sequence[Path]) -> dict[str, Served]:
    """Load each folder, after refusing any that is missing or would share another's name."""
    named: dict[str, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise BuildError(f"There is no folder {folder}. Name twins/<name> or assets/<name>.")
        name = os.fsencode(Path(os.path.abspath(folder)).name).decode(errors="replace")  # noqa: PTH100
        if named.setdefault(name, folder).resolve() != folder.resolve():
            raise BuildError(
                f"{named[name]} and {folder} would both be the model '{name}'. Serve one of them"
                " through a link of another name."
            )
    return {
        name: Served(name, _load(folder), int(folder.stat().st_mtime))
        for name, folder in named.items()
    }
