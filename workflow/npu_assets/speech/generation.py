"""How a Whisper checkpoint asks to be decoded: its prompt, and the tokens that it suppresses."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.models.tensors import Floats
from npu_assets.speech.languages import find_language_code
from npu_assets.speech.whisper import read_shape
from npu_assets.text.examples import describe_first_error
from npu_runner.transcription import Prompting

_SUPPRESSED = -1e4


class _Settings(BaseModel):
    decoder_start_token_id: int
    eos_token_id: int | list[int]
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    language: str | None = None
    task: str | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    no_timestamps_token_id: int | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None


@dataclass(frozen=True)
class Generation:
    """This holds the prompt, and the biases that keep suppressed tokens from being chosen."""

    prompting: Prompting
    bias: Floats
    first_bias: Floats
    """This takes the place of `bias` for the transcript's first token."""

    @property
    def first_position(self) -> int:
        """The position of the prompt's last token, whose logits start the transcript."""
        return len(self.prompting.prompt) - 1


def _make_prompt(settings: _Settings, languages: dict[str, int]) -> list[int | None]:
    """Follow `generate` of `transformers`. `None` stands for the language that is detected."""
    forced: list[int | None] = []
    if not (settings.language or settings.task):
        forced = [token for _, token in settings.forced_decoder_ids or ()]
    elif languages:
        language = languages[find_language_code(settings.language)] if settings.language else None
        forced = [language, (settings.task_to_id or {})[settings.task or "transcribe"]]
    if languages and not forced:
        forced = [None]
    if not languages:
        forced = [token for token in forced if token is not None]
    if settings.no_timestamps_token_id not in (None, *forced):
        forced.append(settings.no_timestamps_token_id)
    return [settings.decoder_start_token_id, *forced]


def read_generation(checkpoint: Path) -> Generation:
    """Read generation_config.json, or the same keys from the config.json of an older checkpoint."""
    shape, config = read_shape(checkpoint), files.read_json(checkpoint / "config.json")
    path = checkpoint / "generation_config.json"
    given = files.read_json(path) if path.is_file() else config
    inherited = ("decoder_start_token_id", "eos_token_id", "forced_decoder_ids")
    given |= {key: config.get(key) for key in inherited if given.get(key) is None}
    try:
        settings = _Settings.model_validate(given)
        languages = {find_language_code(k): v for k, v in (settings.lang_to_id or {}).items()}
        prompt = _make_prompt(settings, languages)
    except ValidationError as error:
        raise BuildError(f"{path}: {describe_first_error(error)}. Correct it.") from error
    except KeyError as error:
        raise BuildError(
            f"{path}: the model has no language or task {error}. Correct it."
        ) from error
    eos = int(np.ravel(settings.eos_token_id)[0])
    ids = [eos, *languages.values(), *(token for token in prompt if token is not None)]
    if not all(0 <= token < shape.vocab_size for token in ids) or len(prompt) >= shape.slots:
        raise BuildError(f"{path} is not for the model in config.json. Use the model's own.")
    vocabulary = np.arange(shape.vocab_size)
    always = np.isin(vocabulary, settings.suppress_tokens or [])
    at_first = always | np.isin(vocabulary, settings.begin_suppress_tokens or [])
    bias, first_bias = (np.where(x, _SUPPRESSED, 0).astype(np.float32) for x in (always, at_first))
    return Generation(Prompting(prompt, languages, eos, shape.slots), bias, first_bias)
