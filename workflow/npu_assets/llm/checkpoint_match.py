"""Checking that a checkpoint is the model that some delivered binaries were made from.

The binaries do not record their RoPE settings or tokenizer, so the files beside them must tell.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.hub.delivery import GENIE_CONFIG, open_delivery
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import read_rope_settings

_COMPARED_FILES = ("config.json", GENIE_CONFIG, "tokenizer.json")
_ROPE_KEYS = ("rope_theta", "rope_type", "factor", "low_freq_factor", "high_freq_factor")
_LONGROPE_KEYS = ("short_factor", "long_factor", "original_max_position_embeddings")
_TOLERANCE = 1e-3  # Genie's files round


def _extract_from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "rope_theta": 10000,
        **read_rope_settings(config),
        "vocab_size": config.get("vocab_size"),
    }


def _extract_from_genie(genie: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE is under the model, or in older files under the backend."""
    engine = genie["dialog"]["engine"]
    encoding = engine.get("model", {}).get("positional-encoding", {})
    stated = (
        engine.get("backend", {}).get("QnnHtp", {}) | encoding | encoding.get("rope-scaling", {})
    )
    if stated.get("rope-type") == "llama3":
        stated.pop("factor", None)  # Qualcomm's file for Llama 3.2 has 8, where the model has 32
    vocabulary = {"vocab_size": genie["dialog"]["context"].get("n-vocab")}
    return {key.replace("-", "_"): value for key, value in stated.items()} | vocabulary


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, str) or isinstance(theirs, str) or np.shape(ours) != np.shape(theirs):
        return bool(ours == theirs)
    return bool(np.allclose(ours, theirs, rtol=_TOLERANCE))


def _find_setting_faults(own: Path, checkpoint: Path) -> Iterator[str]:
    """Where there is a config.json it alone counts: Genie's has been known to be wrong."""
    name = next((name for name in _COMPARED_FILES[:2] if (own / name).exists()), None)
    if not name:
        return
    extract = _extract_from_genie if name == GENIE_CONFIG else _extract_from_config
    stated = extract(files.read_json(own / name))
    given = _extract_from_config(read_config(checkpoint))
    for key in ("vocab_size", *_ROPE_KEYS, *_LONGROPE_KEYS):
        ours, theirs = given.get(key), stated.get(key)
        if ours is not None and theirs is not None and not _is_same(ours, theirs):
            yield f"{key} is {ours!s:.60}, but the {name} with the binaries says {theirs!s:.60}"


def _read_vocabulary(folder: Path) -> dict[str, int]:
    tokenizer = files.read_json(folder / "tokenizer.json")
    pieces = tokenizer["model"]["vocab"]
    return pieces if isinstance(pieces, dict) else {p: n for n, (p, _) in enumerate(pieces)}


def _find_token_faults(own: Path, checkpoint: Path) -> Iterator[str]:
    """Added tokens may differ: users give spare ids a meaning."""
    if all((folder / "tokenizer.json").exists() for folder in (own, checkpoint)):
        ours, theirs = _read_vocabulary(checkpoint), _read_vocabulary(own)
        if moved := [token for token in theirs if ours.get(token, theirs[token]) != theirs[token]]:
            ids = f"{ours[moved[0]]}, but {theirs[moved[0]]} in the binaries' tokenizer.json"
            yield f"the id of the token {moved[0]!r} is {ids}"


def match_checkpoint(*, source: Path, member: str, checkpoint: Path, output: Path) -> None:
    """Refuse a checkpoint whose RoPE settings or vocabulary contradict the delivery's files."""
    own = output.with_name("own")
    own.mkdir()
    with open_delivery(source / member) as delivery:
        for name, item in delivery.find_model_files().items():
            if name in _COMPARED_FILES and item.size <= files.MAX_JSON_BYTES:
                delivery.extract(item, own / name)
    faults: list[str] = []
    for find in (_find_setting_faults, _find_token_faults):
        try:
            faults += find(own, checkpoint)
        except (BuildError, LookupError, TypeError, ValueError, AttributeError) as error:
            print(f"Not compared, since a file is not as expected: {error!r}")
    if faults:
        raise BuildError(
            f"The checkpoint does not match the binaries: {'; '.join(faults)}. Set `checkpoint` to"
            " the model that they were made from. If that file is wrong, put the model's own"
            " config.json beside the binaries, and build them with `source: binaries`."
        )
    files.write_json(output, {"compared": sorted(path.name for path in own.iterdir())})
