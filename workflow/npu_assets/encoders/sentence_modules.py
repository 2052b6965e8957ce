"""This module reads what sentence-transformers does around a checkpoint's transformer."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.checkpoint_tasks import MODULES, Description
from npu_assets.config.model_files import is_within
from npu_assets.models.tensors import Floats, list_stored_tensors
from npu_runner.encoder.pooling import ACTIVATIONS, POOLINGS

SENTENCE_TASKS = ("embedding", "reranking")
"""sentence-transformers has a say in the answers of these tasks."""

TRANSFORMER_FILE = "sentence_bert_config.json"
_RERANKER_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}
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
    """These are the steps from a text to its tokens, and from their states to the answer."""

    modules: list[dict[str, Any]] = field(default_factory=list)
    dense_weights: dict[str, Floats] = field(default_factory=dict)
    prompt: str = ""
    """This goes before every text, or before the first of a pair."""
    named_prompts: dict[str, str] = field(default_factory=dict)
    """These are all that the checkpoint names, such as one for queries."""
    lower_case: bool = False
    max_length: int | None = None
    activation: str | None = None
    """This turns a reranker's logit into its score, if the checkpoint names one."""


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
    if settings.get("use_residual"):
        raise BuildError(f"A Dense module with use_residual is not supported. {_BY_HAND}")
    if not path.is_file():
        raise BuildError(f"{folder.name} has no {path.name}. Save the model again, as safetensors.")
    tensors = {stored.name: stored.read() for stored in list_stored_tensors(path)}
    if "linear.weight" not in tensors:
        raise BuildError(f"{folder.name}/{path.name} has no linear.weight. Save the model again.")
    weight, number = tensors["linear.weight"], len(found.modules)
    bias = tensors.get("linear.bias", np.zeros(len(weight), np.float32))
    found.dense_weights |= {f"{number}.weight": weight, f"{number}.bias": bias}
    found.modules.append({"type": "Dense", "activation": activation})


def _refuse_other_inputs(transformer: dict[str, Any]) -> None:
    """A bundle gives the tokenizer a text as it is, with the tokenizer's own settings."""
    if "message" in (transformer.get("modality_config") or ()):
        raise BuildError(f"Texts that go through a chat template are not supported. {_BY_HAND}")
    if transformer.get("processing_kwargs"):
        raise BuildError(f"processing_kwargs in {TRANSFORMER_FILE} are not supported. {_BY_HAND}")


def _choose_default_pooling(config: dict[str, Any]) -> str:
    """In a causal model, only the last token has seen the whole text."""
    is_causal = Description(config).has_head("ForCausalLM") and config.get("is_causal", True)
    return "lasttoken" if is_causal else "mean"


def _add_embedding_modules(found: SentenceModules, folder: Path, model: dict[str, Any]) -> None:
    listed = _list_modules(folder)
    kinds = [kind for kind, _ in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise BuildError(
            f"The modules {', '.join(kinds)} are not supported: only a Transformer and a Pooling,"
            f" followed by Dense and Normalize. {_BY_HAND}"
        )
    if (kind := model.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise BuildError(f"A {kind} of the modules {', '.join(kinds)} is not supported. {_BY_HAND}")
    for kind, path in listed[1:]:
        if kind == "Pooling":
            found.modules.append(_read_pooling(path, found.prompt))
        elif kind == "Dense":
            _add_dense(found, path)
        else:
            found.modules.append({"type": kind})
    if dimensions := model.get("truncate_dim"):
        found.modules.append({"type": "Truncate", "dimensions": dimensions})


def _read_reranker_activation(model: dict[str, Any], config: dict[str, Any]) -> str | None:
    """Each of three generations of sentence-transformers saves it in another place."""
    named = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not named:
        return None
    name = str(named).rpartition(".")[2]
    if name not in _RERANKER_ACTIVATIONS:
        raise BuildError(f"A reranker with the activation {name} is not supported. {_BY_HAND}")
    return _RERANKER_ACTIVATIONS[name]


def read_sentence_modules(checkpoint: Path, adapter: Path | None, task: str) -> SentenceModules:
    """Read the adapter's modules, or else the checkpoint's, for embeddings or for reranking."""
    folder = adapter if adapter and (adapter / MODULES).is_file() else checkpoint
    config = files.read_json(checkpoint / "config.json")
    model = _read_optional(folder / "config_sentence_transformers.json")
    transformer = _read_optional(folder / TRANSFORMER_FILE)
    _refuse_other_inputs(transformer)
    if task == "reranking" and model.get("model_type") != "CrossEncoder":
        model, transformer = {}, {}  # they are those of an embedding model that it was tuned from
    prompts = {name: text for name, text in (model.get("prompts") or {}).items() if text}
    found = SentenceModules(
        prompt=prompts.get(model.get("default_prompt_name"), ""),
        named_prompts=prompts,
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length"),
    )
    if task == "reranking":
        found.activation = _read_reranker_activation(model, config)
    elif (folder / MODULES).is_file():
        _add_embedding_modules(found, folder, model)
    else:
        found.modules.append({"type": "Pooling", "modes": [_choose_default_pooling(config)]})
    return found
