"""A PEFT LoRA adapter, merged into each tensor as it is read."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base.errors import BuildError
from npu_assets.base.files import read_json
from npu_assets.config.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from npu_assets.models.tensors import (
    EMBEDDING,
    HEAD,
    TOWER,
    Floats,
    Stored,
    canonicalize_name,
    list_stored_tensors,
)

_UNMERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_BASE_IS_LEFT = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_FIRST = "Merge it with PEFT's merge_and_unload, and name the result as `checkpoint`."
_PIECE = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?(?:base_layer\.)?(?:lora_(?:embedding_)?(?P<side>[AB])"
    r"|lora_(?P<magnitude>magnitude)_vector|trainable_tokens_(?P<tokens>delta)|(?P<whole>weight|bias))"
    r"(?:\.weight)?"
)
_SPARE = re.compile(r"\.(modules_to_save|original_module)\.")
"""PEFT adds these copies of a saved module when it stores the embeddings, and loads neither."""
_ROWS = 4096
LATER_ADAPTERS = "later_adapters"
"""A checkpoint's second adapter lies in the folder 2 within this one, and so on."""

Reader = Callable[[slice], Floats]


def read_settings(folder: Path) -> dict[str, Any]:
    """Refuse an adapter that no change of weights can stand for."""
    path = folder / ADAPTER_CONFIG
    settings = read_json(path)
    if (kind := str(settings.get("peft_type")).upper()) != "LORA":
        raise BuildError(f"{path}: adapters of type {kind} are not supported. {_MERGE_FIRST}")
    if key := next(filter(settings.get, _UNMERGEABLE), None):
        raise BuildError(f"{path}: a LoRA with {key} is not supported. {_MERGE_FIRST}")
    if (start := settings.get("init_lora_weights", True)) not in _BASE_IS_LEFT:
        raise BuildError(
            f"{path}: init_lora_weights '{start}' changes the base too. {_MERGE_FIRST}"
        )
    return settings


def _look_up_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    fitting = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(fitting, default)


class Adapter:
    """An adapter holds a LoRA's tensors, sorted by the base model's tensor that each changes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._settings = folder, read_settings(folder)
        path = next(filter(Path.is_file, (folder / name for name in ADAPTER_WEIGHTS)), None)
        if not path:
            raise BuildError(f"{folder} has no {ADAPTER_WEIGHTS[0]}. Save the adapter again.")
        self._path = path
        self.saved: dict[str, Stored] = {}
        """Whole tensors, which take the place of the base model's."""
        self.pieces: dict[str, dict[str, Stored]] = {}
        """What is added to each tensor: A and B, DoRA's magnitude, or trained tokens' rows."""
        self._scales: dict[str, float] = {}
        self._tokens: dict[str, list[int]] = {}
        tensors = {stored.name: stored for stored in list_stored_tensors(path)}
        for name, stored in tensors.items():
            if not (_SPARE.search(name) and _SPARE.sub(".", name) in tensors):
                self._take(stored)
        if not (self.saved or self.pieces):
            self.require_decoder_weights()
        self._column_norms = cache(self._measure_columns)

    def require_decoder_weights(self) -> None:
        """Refuse an adapter that changes nothing, or only a vision tower."""
        if all(name.startswith(TOWER) for name in (*self.saved, *self.pieces)):
            raise BuildError(f"{self._path} holds nothing for the language model.")

    def _take(self, stored: Stored) -> None:
        if not (found := _PIECE.fullmatch(stored.name.removeprefix("base_model.model."))):
            raise BuildError(f"{stored} is no part of a LoRA that is supported. {_MERGE_FIRST}")
        if (name := canonicalize_name(f"{found['module']}.{found['whole'] or 'weight'}")) is None:
            return
        if found["whole"]:
            self.saved[name] = stored
            return
        role = found["side"] or found["magnitude"] or found["tokens"]
        self.pieces.setdefault(name, {})[role] = stored
        if role == "A":
            self._scales[name] = self._read_scale(found["module"], stored)
        elif role == "delta":
            self._tokens[name] = self._list_trained_tokens(found["module"])

    def _list_trained_tokens(self, module: str) -> list[int]:
        """A tied head that the settings do not name follows the embedding."""
        given = self._settings.get("trainable_token_indices") or []
        if isinstance(given, dict):
            own = (tokens for key, tokens in given.items() if module.endswith(key))
            given = next(own, next(iter(given.values())))
        return list(given)

    def _read_scale(self, module: str, first: Stored) -> float:
        settings = self._settings
        try:
            rank = _look_up_pattern(settings.get("rank_pattern"), module, settings.get("r", 8))
            alpha = _look_up_pattern(
                settings.get("alpha_pattern"), module, settings.get("lora_alpha", 8)
            )
            if first.shape[:1] != (rank,):
                raise ValueError(f"{first.name} has not the rank {rank}")
            return float(alpha / (rank**0.5 if settings.get("use_rslora") else rank))
        except (TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
            raise BuildError(
                f"{self._folder / ADAPTER_CONFIG} does not fit the adapter's weights ({error})."
                " Use the files of one training run."
            ) from error

    def tie(self) -> None:
        """Follow a base whose head is its embedding. By default, PEFT unties what it trains."""
        pieces = self.pieces.get(EMBEDDING, {})
        if "delta" in pieces:
            if "A" in self.pieces.setdefault(HEAD, pieces):
                raise BuildError(
                    f"{self._folder} has both trainable tokens and a LoRA in a tied head, which is"
                    f" not supported. {_MERGE_FIRST}"
                )
            self._tokens.setdefault(HEAD, self._tokens[EMBEDDING])
        trained = self._settings.get("modules_to_save") or ()
        is_apart = {"embed_tokens", "lm_head"} & {str(name).rpartition(".")[2] for name in trained}
        if not is_apart:
            for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
                if name in self.saved:
                    self.saved.setdefault(other, self.saved[name])
        if self._settings.get("ensure_weight_tying") and pieces and HEAD not in self.pieces:
            raise BuildError(f"{self._folder} ties a LoRA to the head but lacks it. {_MERGE_FIRST}")

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse any piece that would go unused, or that is for another model."""
        fix = "Set `checkpoint` to the model that the adapter was trained on."
        for name, pieces in self.pieces.items():
            if len(shape := shapes.get(name, ())) != 2:
                raise BuildError(f"{next(iter(pieces.values()))} adapts no matrix here. {fix}")
            outputs, inputs = shape[::-1] if name == EMBEDDING else shape
            rank = pieces["A"].shape[0] if "A" in pieces else 0
            wanted: dict[str, tuple[int, ...]] = {"A": (rank, inputs), "B": (outputs, rank)}
            wanted |= {"magnitude": (outputs,)} if self._settings.get("use_dora") else {}
            if "delta" in pieces:
                wanted = {"delta": (len(self._tokens[name]), shape[1])}
            if (got := {role: piece.shape for role, piece in pieces.items()}) != wanted:
                raise BuildError(f"{self._folder} has {got} for {name}, not {wanted}. {fix}")

    def _add_low_rank(self, name: str, base: Reader, rows: slice) -> Floats:
        first, second = self.pieces[name]["A"], self.pieces[name]["B"]
        if name == EMBEDDING:
            change = first.read((slice(None), rows)).T @ second.read().T
        else:
            change = second.read(rows) @ first.read()
        return base(rows) + np.float32(self._scales[name]) * change

    def _measure_columns(self, base: Reader) -> Floats:
        size = self.pieces[EMBEDDING]["A"].shape[1]
        spans = (slice(start, min(start + _ROWS, size)) for start in range(0, size, _ROWS))
        squares = [
            np.square(self._add_low_rank(EMBEDDING, base, rows)).sum(axis=0) for rows in spans
        ]
        return np.asarray(np.sqrt(np.sum(squares, axis=0)))

    def read_merged(self, name: str, base: Reader, rows: slice) -> Floats:
        """Return rows of the tensor `name`, which `base` reads as it was before."""
        if not (pieces := self.pieces.get(name)):
            return base(rows)
        if "delta" in pieces:
            values, start = base(rows), rows.start or 0
            for token, row in zip(self._tokens[name], pieces["delta"].read(), strict=True):
                if 0 <= token - start < len(values):
                    values[token - start] = row
            return values
        values = self._add_low_rank(name, base, rows)
        if "magnitude" in pieces and name == EMBEDDING:
            values *= pieces["magnitude"].read() / self._column_norms(base)
        elif "magnitude" in pieces:
            values *= (pieces["magnitude"].read(rows) / np.linalg.norm(values, axis=1))[:, None]
        return values


def read_adapters(checkpoint: Path) -> list[Adapter]:
    """Return the adapters that lie with a checkpoint, in the order in which they are merged."""
    later = (checkpoint / LATER_ADAPTERS / str(number) for number in count(2))
    folders = takewhile(lambda each: (each / ADAPTER_CONFIG).exists(), chain([checkpoint], later))
    return list(map(Adapter, folders))
