"""Layering config files, and wording what is wrong with them by file and line."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from npu_assets.base.errors import BuildError, did_you_mean
from npu_assets.base.resources import ROOT
from npu_assets.config.settings import Config
from npu_assets.config.strict_yaml import Block, read_yaml

PROJECT_CONFIG = Path("config/config.yaml")
_MAX_FAULTS_SHOWN = 10


def _merge(base: Block, extra: Mapping[Any, Any]) -> Block:
    """Mappings merge and all else replaces. An entry or device of another kind starts afresh."""
    merged = Block()
    if all(
        str(base[kind]).lower() == str(extra[kind]).lower()
        for kind in ("source", "transport")
        if kind in base and kind in extra
    ):
        merged.update(base)
        merged.places.update(base.places)
    for raw_key, value in extra.items():
        key = str(raw_key)
        if isinstance(value, Mapping):
            old = merged.get(key)
            value = _merge(old if isinstance(old, Block) else Block(), value)
        elif value is None and isinstance(merged.get(key), Block):
            continue
        merged[key] = value
        merged.places[key] = extra.places[key] if isinstance(extra, Block) else "--config"
    return merged


def _locate(document: Block, keys: Iterable[str | int]) -> tuple[str, str]:
    """Follow `keys` as far as the document has them; pydantic mixes in names of its own."""
    value: Any = document
    place, path = "config", []
    for key in keys:
        if isinstance(value, Block) and str(key) in value:
            place = value.places[str(key)]
            value = value[str(key)]
        elif isinstance(value, list) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            continue
        path.append(str(key))
    return place, ".".join(path)


def _word_error(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    match error["type"]:
        case "missing":
            return f"The key '{error['loc'][-1]}' is required. Add it."
        case "union_tag_not_found":
            return f"The key {context['discriminator']} is required. Add it."
        case "union_tag_invalid" if context["tag"] == "None":
            return f"The value is missing. Give one of {context['expected_tags']}."
        case "literal_error" | "union_tag_invalid":
            given = str(context.get("tag", error["input"]))
            expected = context.get("expected") or context["expected_tags"]
            hint = did_you_mean(given, re.findall("'(.*?)'", expected))
            return f"'{given}' is not one of {expected}.{hint}"
        case "value_error":
            return str(context["error"])
        case "fault_at":
            return error["msg"]
        case "model_type" | "dict_type" | "model_attributes_type":
            return "Expected a block of `key: value` lines."
        case "tuple_type":
            return "Expected a list, as in [a, b]."
    given = f", not '{error['input']}'" if isinstance(error["input"], str | int | float) else ""
    return f"{error['msg']}{given}."


def _describe(document: Block, errors: list[ErrorDetails]) -> str:
    # A value that fits no branch of a union fails once for each; show the branch of its own type.
    errors = sorted(errors, key=lambda error: error["type"].endswith("_type"))
    faults: dict[str, str] = {}
    for error in errors:
        context = error.get("ctx", {})
        tag = [context["discriminator"].strip("'")] if "discriminator" in context else []
        place, path = _locate(document, [*error["loc"], *context.get("keys", tag)])
        if error["type"] == "missing" or not any(f"{k}.".startswith(f"{path}.") for k in faults):
            faults[f"{path}.{len(faults)}"] = f"{place}: {path}: {_word_error(error)}"
    return "\n".join(list(faults.values())[:_MAX_FAULTS_SHOWN])


def load_config(
    paths: Iterable[Path] = (), overrides: Mapping[str, Any] | None = None, folder: Path = Path()
) -> Config:
    """Layer the shipped entries, the config/config.yaml of `folder`, `paths` and `overrides`."""
    own = [folder / PROJECT_CONFIG] if (folder / PROJECT_CONFIG).exists() else []
    document = Block()
    for path in (ROOT / PROJECT_CONFIG, *own, *paths):
        document = _merge(document, read_yaml(path))
    document = _merge(document, overrides or {})
    settings = {key: value for key, value in document.items() if not key.startswith("x-")}
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise BuildError(_describe(document, error.errors())) from error
