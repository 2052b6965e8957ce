"""The calibration_tokens step: text and chats as the token sequences to calibrate on."""

import json
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.text.attachments import read_text_examples
from npu_assets.text.examples import MAX_TEXT_BYTES, Example, is_jsonl, read_examples
from npu_assets.text.tokenizer import Tokenizer

_FEWEST_TOKENS = 64
_CHARACTERS_A_TOKEN = 12  # more than any tokenizer averages
_RUNS_AN_EXAMPLE, _GOLDEN_RATIO = 4, 0.6180339887
_LONGEST_MERGE = 16  # copies of a sign, such as "!", that one token can hold
_STRESS_TEXT_TOKENS = 64
# Channels that detect a repeat stay small for its first dozens of tokens.
_STRESS_REPEAT_TOKENS = 96

Runs = list[list[int]]


def _cut_windows(tokenizer: Tokenizer, text: str, length: int, count: int) -> Runs:
    """Return up to `count` runs of `length` tokens, spread over the whole text."""
    span = length * _CHARACTERS_A_TOKEN
    if len(text) >= count * span:
        starts = (len(text) * i // count for i in range(count))
        return [tokenizer.encode(text[start : start + span])[:length] for start in starts]
    tokens = tokenizer.encode(text)
    step = max(length, len(tokens) // count)
    return [tokens[start : start + length] for start in range(0, len(tokens), step)][:count]


def _pack_examples(tokenizer: Tokenizer, examples: list[Example], length: int, count: int) -> Runs:
    """Return such runs of examples from all over the file, end to end. Each gives only a few."""
    tokens: list[int] = []
    for number in sorted(range(len(examples)), key=lambda number: number * _GOLDEN_RATIO % 1):
        if len(tokens) < length * count:
            most = length * max(_RUNS_AN_EXAMPLE, -(-count // len(examples)))
            tokens += tokenizer.example(examples[number], most * _CHARACTERS_A_TOKEN)[:most]
    runs = [tokens[start : start + length] for start in range(0, len(tokens), length)][:count]
    opening = tokenizer.opening
    return [run[len(opening) :] if run[: len(opening)] == opening else run for run in runs]


def encode_repeat(tokenizer: Tokenizer, *, start: str, unit: str, length: int) -> list[int]:
    """Return the first `length` tokens of `start` followed by `unit` over and over."""
    return tokenizer.encode(start + unit * length * _LONGEST_MERGE)[:length]


def _encode_stress_texts(tokenizer: Tokenizer, length: int) -> Runs:
    """Tokenise the built-in scripts, emoji and repeats, which reach outliers that prose does not.

    Each is a sequence of its own, so that the attention sink forms on many different tokens.
    """
    stress = files.read_json(Path(__file__).with_suffix(".stress.json"))
    runs = [tokenizer.encode(text)[:_STRESS_TEXT_TOKENS] for text in stress["texts"].values()]
    for repeat in stress["repeats"]:
        runs.append(encode_repeat(tokenizer, **repeat, length=_STRESS_REPEAT_TOKENS))
    return [(tokenizer.opening + run)[:length] for run in runs]


def write_tokens(
    *,
    tokenizer: Path,
    text: Path,
    chats: Path,
    length: int,
    total: int,
    output: Path,
    picture_calibration: Path | None = None,
) -> None:
    """Write up to `total` tokens of `text` and `chats`, and after them the stress texts.

    The chats and the stress texts go in whatever `text` is. Activation ranges are static, and a
    template's own tokens, other scripts and repeats set the widest of them.

    What has no picture in `picture_calibration` comes before `text`, which fills the room left.
    """
    encoder = Tokenizer(tokenizer)
    count = -(-total // length)
    conversations = json.loads(chats.read_bytes())[: count // 4] if encoder.original else []
    sequences = [encoder.chat(chat, ask=False)[:length] for chat in conversations]
    run_length, count = length - len(encoder.opening), count - len(sequences)
    own = read_text_examples(picture_calibration) if picture_calibration else []
    encoder.require_tools_rendered(own)
    windows = _pack_examples(encoder, own, run_length, count)
    room = run_length, count - len(windows)
    if is_jsonl(text):
        examples = read_examples(text)
        encoder.require_tools_rendered(examples)
        windows += _pack_examples(encoder, examples, *room)
    else:
        windows += _cut_windows(encoder, files.read_text(text, MAX_TEXT_BYTES), *room)
    if (found := sum(map(len, windows))) < _FEWEST_TOKENS:
        raise BuildError(
            f"The calibration text {text} has only {found} tokens. Give at least {_FEWEST_TOKENS},"
            " and better a few thousand."
        )
    sequences += (encoder.opening + window for window in windows if len(window) > 1)
    sequences += _encode_stress_texts(encoder, length)
    files.write_json(output, {"sequences": sequences})
