"""How a checkpoint asks to be run: the ids that end a reply, and its sampling settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from tokenizers import Tokenizer

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.runtime import Sampling
from npu_assets.models.checkpoint_config import read_config
from npu_assets.text.chat_template import Conversation, find_text_around_turns, render
from npu_assets.text.examples import describe_first_error

GENERATION_CONFIG = "generation_config.json"
DEFAULT_TOP_K = 50
"""What `transformers` samples from unless it is told otherwise."""

_UNSUPPORTED = {
    "num_beams": 1,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "stop_strings": [],
}
"""Settings that neither runtime has, each with the value at which it does nothing."""


def read_generation_config(checkpoint: Path) -> dict[str, Any]:
    """Read generation_config.json, or return nothing if the checkpoint has none."""
    path = checkpoint / GENERATION_CONFIG
    return files.read_json(path) if path.is_file() else {}


def parse_id_list(value: object) -> list[int]:
    """Read a setting such as eos_token_id, which holds an id, a list of them or null."""
    if value is None:
        return []
    return TypeAdapter(list[int]).validate_python(value if isinstance(value, list) else [value])


def _find_ids_after_reply(
    tokenizer: Tokenizer, template: str, tokens: Mapping[str, str]
) -> list[int]:
    around = find_text_around_turns(
        lambda turns: render(template, Conversation("", turns), tokens) or "", 3
    )
    return list(tokenizer.encode(around[2], add_special_tokens=False).ids) if around else []


def choose_eos(
    checkpoint: Path, tokenizer: Tokenizer, template: str, tokens: Mapping[str, str]
) -> list[int]:
    """Return the ids that end a reply, starting with the one that the template ends it with.

    Those of generation_config.json count, as in `transformers`. Only if none of them ends a turn is
    one added that does, from the tokenizer or config.json. Without any, those two count.
    """
    own = parse_id_list(tokenizer.token_to_id(tokens.get("eos_token", "")))
    configured = parse_id_list(read_config(checkpoint).get("eos_token_id"))
    eos = parse_id_list(read_generation_config(checkpoint).get("eos_token_id"))
    after_reply = _find_ids_after_reply(tokenizer, template, tokens)
    if not eos:
        # Beside a real EOS, an id of ordinary text is a config class's default that was left in.
        markers = {*tokenizer.get_added_tokens_decoder(), *after_reply}
        stale = {n for n in configured if own and n not in markers and _is_text(tokenizer, n)}
        eos = own + [number for number in configured if number not in stale]
    ending = [number for number in after_reply if number in eos]
    if not ending:
        ending = [number for number in after_reply if number in own + configured]
    return list(dict.fromkeys(ending[:1] + eos))


def _is_text(tokenizer: Tokenizer, number: int) -> bool:
    return 0 <= number < tokenizer.get_vocab_size()


def _read_settings(checkpoint: Path) -> tuple[str, dict[str, Any]]:
    """Older checkpoints keep these settings in config.json."""
    name = GENERATION_CONFIG if (checkpoint / GENERATION_CONFIG).is_file() else "config.json"
    settings = files.read_json(checkpoint / name)
    return name, {key: value for key, value in settings.items() if value is not None}


def read_sampling(checkpoint: Path) -> Sampling:
    """Return how `generate` of `transformers` would choose this checkpoint's tokens."""
    name, settings = _read_settings(checkpoint)
    chosen = {}
    if settings.get("repetition_penalty", 1) != 1:
        chosen["repetition_penalty"] = settings["repetition_penalty"]
    if (
        settings.get("do_sample")
        and settings.get("temperature") != 0
        and settings.get("top_p") != 0
    ):
        top_k = settings.get("top_k", DEFAULT_TOP_K)
        chosen["top_k"] = read_config(checkpoint)["vocab_size"] if top_k in (0, -1) else top_k
        chosen |= {key: settings.get(key, 1.0) for key in ("temperature", "top_p")}
    try:
        return Sampling.model_validate(chosen)
    except ValidationError as error:
        raise BuildError(
            f"The checkpoint's {name} has {describe_first_error(error)}. Correct it."
        ) from error


def find_unsupported_settings(checkpoint: Path) -> list[str]:
    """Name the checkpoint's generation settings that neither GenAI nor Genie can apply."""
    settings = _read_settings(checkpoint)[1]
    return [key for key, idle in _UNSUPPORTED.items() if settings.get(key, idle) != idle]


def choose_sampling(asked: Sampling, checkpoint: Sampling) -> Sampling:
    """Return the entry's `runtime.sampling`; or the checkpoint's, if that has at most a seed."""
    if asked.model_dump(exclude_none=True, exclude={"random_seed"}):
        return asked
    return checkpoint.model_copy(update={"random_seed": asked.random_seed})
