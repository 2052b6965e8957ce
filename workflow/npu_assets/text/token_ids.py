"""The special token ids and sampling settings, as the tokenizer step leaves them for the others."""

from pathlib import Path

from pydantic import BaseModel

from npu_assets.base import files
from npu_assets.config.runtime import Sampling

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_DEFAULTS = "generation_defaults.json"


class TokenIds(BaseModel):
    """These ids open a text, end a reply, and pad."""

    bos: int
    eos: list[int]
    pad: int


def write_defaults(tokenizer: Path, ids: TokenIds, sampling: Sampling) -> None:
    """Write the checkpoint's ids and sampling settings into the tokenizer step's folder."""
    defaults = {"ids": ids.model_dump(), "sampling": sampling.model_dump(exclude_none=True)}
    files.write_json(tokenizer / _DEFAULTS, defaults)


def read_token_ids(tokenizer: Path) -> TokenIds:
    """Read the ids from the tokenizer step's folder."""
    return TokenIds.model_validate(files.read_json(tokenizer / _DEFAULTS)["ids"])


def read_default_sampling(tokenizer: Path) -> Sampling:
    """Read the checkpoint's own sampling settings from the tokenizer step's folder."""
    return Sampling.model_validate(files.read_json(tokenizer / _DEFAULTS)["sampling"])
