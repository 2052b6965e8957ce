"""This module reads what sentence-transformers does around a checkpoint's transformer."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.checkpoint_tasks import MODULES
from npu_assets.config.model_files import is_within
from npu_assets.models.tensors import Floats, list_stored_tensors
from npu_runner.encoder.pooling import ACTIVATIONS, POOLINGS

_BY_HAND = "Export the whole model to ONNX yourself, and build that with `source: onnx`."
# Older releases have a flag for each mode, and join the results in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass
class SentenceModules:
    """These are the steps from a text to its tokens, and from their states to an embedding."""

    modules: list[dict[str, Any]] = field(default_factory=list)
    dense_weights: dict[str, Floats] = field(default_factory=dict)
    prompt: str = ""
    """This goes before every text."""
    lower_case: bool = False
    max_length: int | None = None


def _read_optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _list_modules(folder: Path) -> list[tuple[str, Path]]:
    """Return the class and the folder of each module."""
    try:
        listed = json.loads(files.read_text(folder / MODULES, files.MAX_JSON_BYTES))
        if not all(is_within(item["path"]) for item in listed if item["path"]):
            raise ValueError("a module lies outside the checkpoint")
        return [(item["type"].rpartition(".")[2], folder / item["path"]) for item in listed]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BuildError(f"{MODULES} is damaged ({error}). Save the model again.") from error


def _read_pooling(folder: Path, prompt: str) -> dict[str, Any]:
    settings = files.read_json(folder / "config.json")
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if settings.get(flag)]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise BuildError(f"The pooling mode '{unknown[0]}' is not supported. {_BY_HAND}")
    if prompt and not settings.get("include_prompt", True):
        raise BuildError(f"Pooling that leaves out the prompt is not supported. {_BY_HAND}")
    return {"type": "Pooling", "modes": modes}


def _add_dense(found: SentenceModules, folder: Path) -> None:
    settings, path = files.read_json(folder / "config.json"), folder / "model.safetensors"
    activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise BuildError(f"A Dense module with {activation} is not supported. {_BY_HAND}")
    if not path.is_file():
        raise BuildError(f"{folder.name} has no {path.name}. Save the model again, as safetensors.")
    tensors = {stored.name: stored.read() for stored in list_stored_tensors(path)}
    weight, number = tensors["linear.weight"], len(found.modules)
    bias = tensors.get("linear.bias", np.zeros(len(weight), np.float32))
    found.dense_weights |= {f"{number}.weight": weight, f"{number}.bias": bias}
    found.modules.append({"type": "Dense", "activation": activation})


def read_sentence_modules(checkpoint: Path, adapter: Path | None) -> SentenceModules:
    """Read the modules of the adapter, or else of the checkpoint. With none, take the mean."""
    folder = adapter if adapter and (adapter / MODULES).is_file() else checkpoint
    if not (folder / MODULES).is_file():
        return SentenceModules([{"type": "Pooling", "modes": ["mean"]}])
    model = _read_optional(folder / "config_sentence_transformers.json")
    transformer = _read_optional(folder / "sentence_bert_config.json")
    found = SentenceModules(
        prompt=(model.get("prompts") or {}).get(model.get("default_prompt_name"), ""),
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length"),
    )
    listed = _list_modules(folder)
    kinds = [kind for kind, _ in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise BuildError(
            f"The modules {', '.join(kinds)} are not supported: only a Transformer and a Pooling,"
            f" followed by Dense and Normalize. {_BY_HAND}"
        )
    for kind, path in listed[1:]:
        if kind == "Pooling":
            found.modules.append(_read_pooling(path, found.prompt))
        elif kind == "Dense":
            _add_dense(found, path)
        else:
            found.modules.append({"type": kind})
    return found
