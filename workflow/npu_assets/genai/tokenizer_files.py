"""The tokenizer step: the files that GenAI's tokenizer reads, and the special token ids."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from npu_assets.base import files
from npu_assets.base.errors import BuildError

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_IDS = "genai_config.json"  # the least with which GenAI opens the folder as a tokenizer
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_MAX_TEMPLATE_BYTES = 1 << 20


class TokenIds(BaseModel):
    bos: int
    eos: list[int]
    pad: int

    def for_genai(self) -> dict[str, Any]:
        return {f"{role}_token_id": value for role, value in self.model_dump().items()}


def read_token_ids(tokenizer: Path) -> TokenIds:
    """Read the ids from this step's folder."""
    model = files.read_json(tokenizer / _IDS)["model"]
    return TokenIds(**{role: model[f"{role}_token_id"] for role in TokenIds.model_fields})


def _optional(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _chat_template(checkpoint: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := checkpoint / "chat_template.jinja").is_file():
        return files.read_text(path, _MAX_TEMPLATE_BYTES)
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {item["name"]: item["template"] for item in template}.get("default")
    return template


def _vocabulary(tokenizer: Mapping[str, Any]) -> dict[str, int]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    return {**vocabulary, **added}


def _choose_pad(tokenizer: Mapping[str, Any], size: int, in_use: set[int], template: str) -> int:
    """An id that no prompt holds, because GenAI takes it for the end of one."""
    vocabulary = _vocabulary(tokenizer)
    unassigned = sorted(set(range(size)) - set(vocabulary.values()), reverse=True)
    # No UTF-8 text holds the byte 0xFF, which a byte-level vocabulary writes as a letter.
    byte_level = "ByteLevel" in str(tokenizer.get("decoder"))
    spare = [token["content"] for token in tokenizer.get("added_tokens") or () if token["special"]]
    spare = [name for name in reversed(spare) if name not in template]
    reserved = [name for name in spare if re.search("reserved|unused|placeholder|pad", name)]
    names = [*reserved, "ÿ" if byte_level else "<0xFF>", *spare]
    for candidate in (*unassigned, *(vocabulary[name] for name in names if name in vocabulary)):
        if candidate < size and candidate not in in_use:
            return candidate
    raise BuildError(
        "Every token of this tokenizer can occur in a prompt, so none is safe for padding. Add an"
        " unused special token to tokenizer.json."
    )


def _token_ids(checkpoint: Path, settings: Mapping[str, Any], roles: Mapping[str, Any]) -> TokenIds:
    tokenizer = files.read_json(checkpoint / "tokenizer.json")
    vocabulary = _vocabulary(tokenizer)
    config = files.read_json(checkpoint / "config.json")
    generation = _optional(checkpoint / "generation_config.json")

    def ids_of(role: str) -> list[int]:
        found = [vocabulary.get(_content(source.get(role))) for source in (settings, roles)]
        for source in (generation, config):
            value = source.get(f"{role}_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(token for token in found if token is not None))

    size, eos, bos = int(config["vocab_size"]), ids_of("eos_token"), ids_of("bos_token")
    if not eos or not all(0 <= token < size for token in eos):
        raise BuildError(
            f"The checkpoint's EOS ids are {eos}, for a vocabulary of {size}. Correct eos_token_id"
            " in its config.json and generation_config.json."
        )
    in_use = {*eos, *bos, *ids_of("unk_token")}
    pad = _choose_pad(tokenizer, size, in_use, settings.get("chat_template") or "")
    return TokenIds(bos=(bos or eos)[0], eos=eos, pad=pad)


def write(*, checkpoint: Path, output: Path) -> None:
    for name in FILES[:2]:
        if not (checkpoint / name).is_file():
            raise BuildError(
                f"The checkpoint has no {name}. Add it; `AutoTokenizer.save_pretrained` writes it."
            )
    settings = files.read_json(checkpoint / "tokenizer_config.json")
    roles = _optional(checkpoint / "special_tokens_map.json") or {
        role: _content(settings[role]) for role in _ROLES if settings.get(role)
    }
    try:
        if template := _chat_template(checkpoint, settings):
            settings["chat_template"] = template
        ids = _token_ids(checkpoint, settings, roles)
    except (KeyError, TypeError, ValueError) as error:
        raise BuildError(
            f"The checkpoint's tokenizer or config files are damaged ({error!r}). Get whole copies."
        ) from error
    output.mkdir()
    files.copy(checkpoint / "tokenizer.json", output / "tokenizer.json")
    files.write_json(output / "tokenizer_config.json", settings)
    files.write_json(output / "special_tokens_map.json", roles)
    model = {"type": "decoder-pipeline", "context_length": 1, **ids.for_genai()}
    files.write_json(output / _IDS, {"model": model})
