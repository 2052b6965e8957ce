"""The special token ids and sampling settings, as the tokenizer step leaves them for the others."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from npu_assets.base import files
from npu_assets.config.runtime import Sampling

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
IDS = "genai_config.json"  # the least with which GenAI opens the folder as a tokenizer


class TokenIds(BaseModel):
    bos: int
    eos: list[int]
    pad: int

    def for_genai(self) -> dict[str, Any]:
        return {f"{role}_token_id": value for role, value in self.model_dump().items()}


def read_token_ids(tokenizer: Path) -> TokenIds:
    """Read the ids from the tokenizer step's folder."""
    model = files.read_json(tokenizer / IDS)["model"]
    return TokenIds(**{role: model[f"{role}_token_id"] for role in TokenIds.model_fields})


def read_default_sampling(tokenizer: Path) -> Sampling:
    """Read the checkpoint's own sampling settings from the tokenizer step's folder."""
    return Sampling.model_validate(files.read_json(tokenizer / IDS)["search"])
