"""Greedy transcription with Whisper, whatever runs the model: its prompt, language and windows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

SAMPLE_RATE = 16_000
WINDOW = 30 * SAMPLE_RATE

_EARLIEST_CUT, _SHORTEST_REST = 15 * SAMPLE_RATE, 3 * SAMPLE_RATE
_LONGEST_UNSPLIT = 10 * SAMPLE_RATE
_STEP, _PAUSE_STEPS = SAMPLE_RATE // 50, 15
_SILENCE = 1e-4


@dataclass(frozen=True)
class Prompting:
    """This says how a transcript starts and ends. task.json has the same keys."""

    prompt: Sequence[int | None]
    """`None` stands for the token of the language that is heard."""
    languages: Mapping[str, int]
    """The token of each language, by its code. An English-only model has none."""
    eos: int
    """This token ends a transcript, and no id from it on is text."""
    max_tokens: int
    """The most tokens that a window holds, with its prompt."""

    @property
    def start(self) -> int:
        """The prompt's first token."""
        assert self.prompt[0] is not None
        return self.prompt[0]


class WindowSession(Protocol):
    """Such a session has heard one window, and has been fed the prompt's first token."""

    def append(self, token: int) -> None:
        """Feed one token."""

    def logits(self) -> Floats:
        """Return the logits of the next token."""


class Listener(Protocol):
    """A listener is a Whisper: the float model, a twin or a bundle."""

    prompting: Prompting

    def start(self, samples: Floats) -> WindowSession:
        """Encode up to 30 seconds of sound, and feed the prompt's first token."""


@dataclass(frozen=True)
class Decoded:
    """This is what one window was decoded to."""

    prompt: list[int]
    tokens: list[int]
    language: str | None
    logits: list[Floats]
    """These are the logits after the prompt and after each token, if they were asked for."""
    is_discarded: bool = False
    """Whether the recording's transcript goes without these tokens."""


def _choose_language(session: WindowSession, prompting: Prompting, asked: str | None) -> str | None:
    languages = prompting.languages
    if not languages:
        return None
    if asked:
        return asked
    if None not in prompting.prompt:
        return next((code for code, token in languages.items() if token in prompting.prompt), None)
    logits = session.logits()
    return max(languages, key=lambda code: logits[languages[code]])


def decode_window(
    session: WindowSession,
    prompting: Prompting,
    language: str | None = None,
    *,
    keep_logits: bool = False,
) -> Decoded:
    """Decode greedily. Without `language`, take the checkpoint's own, or else the likeliest."""
    language = _choose_language(session, prompting, language)
    prompt = [token for token in prompting.prompt if token is not None]
    if language:
        rest = (token for token in prompt[1:] if token not in prompting.languages.values())
        prompt = [prompting.start, prompting.languages[language], *rest]
    for token in prompt[1:]:
        session.append(token)
    decoded = Decoded(prompt, [], language, [])
    while True:
        logits = session.logits()
        if keep_logits:
            decoded.logits.append(logits)
        token = int(logits.argmax())
        if token == prompting.eos or len(prompt) + len(decoded.tokens) >= prompting.max_tokens:
            return decoded
        decoded.tokens.append(token)
        session.append(token)


def force_transcript(
    session: WindowSession, prompt: Sequence[int], tokens: Sequence[int]
) -> Floats:
    """Return the logits after `prompt`, and after each of `tokens`."""
    for token in prompt[1:]:
        session.append(token)
    rows = [session.logits()]
    for token in tokens:
        session.append(token)
        rows.append(session.logits())
    return np.stack(rows)


def _cut_at_pause(samples: Floats, earliest: int, latest: int) -> list[Floats]:
    """Cut a sound in two, in the middle of the quietest 0.3 seconds between two places."""
    steps = (latest - earliest) // _STEP
    energy = np.square(samples[earliest:][: steps * _STEP]).reshape(steps, _STEP).sum(axis=1)
    pauses = np.convolve(energy, np.ones(_PAUSE_STEPS), "valid")
    last_quietest = len(pauses) - 1 - int(pauses[::-1].argmin())
    return np.split(samples, [earliest + (last_quietest + _PAUSE_STEPS // 2) * _STEP])


def _is_silent(samples: Floats) -> bool:
    return bool(np.abs(samples).max() <= _SILENCE)


def cut_windows(samples: Floats) -> list[Floats]:
    """Cut a recording at pauses into windows of at most 30 seconds.

    Silent windows are left out, but there is always one window.
    """
    windows = []
    while len(samples) > WINDOW:
        latest = min(WINDOW, len(samples) - _SHORTEST_REST)
        window, samples = _cut_at_pause(samples, _EARLIEST_CUT, latest)
        windows.append(window)
    windows.append(samples)
    return [window for window in windows if not _is_silent(window)] or windows[:1]


def decode_recording(
    model: Listener, samples: Floats, language: str | None = None, *, keep_logits: bool = False
) -> Iterator[Decoded]:
    """Decode each window in the language of the first. `keep_logits` is for that one alone.

    Whisper makes up words for silence, so those are discarded. In a script that takes several
    tokens for a letter, a window's speech may not fit in the decoder. Its halves are then decoded.
    """
    waiting = deque(cut_windows(samples))
    while waiting:
        window = waiting.popleft()
        decoded = decode_window(
            model.start(window), model.prompting, language, keep_logits=keep_logits
        )
        is_cut_off = len(decoded.prompt) + len(decoded.tokens) >= model.prompting.max_tokens
        if _is_silent(window):
            decoded = replace(decoded, language=language, is_discarded=True)
        elif is_cut_off and len(window) > _LONGEST_UNSPLIT:
            third = len(window) // 3
            waiting.extendleft(reversed(_cut_at_pause(window, third, 2 * third)))
            decoded = replace(decoded, is_discarded=True)
        language, keep_logits = decoded.language, False
        yield decoded


def list_text_tokens(windows: Sequence[Decoded], prompting: Prompting) -> list[int]:
    """Return the tokens of a recording's transcript, without timestamps and other markers."""
    kept = (window for window in windows if not window.is_discarded)
    return [token for window in kept for token in window.tokens if token < prompting.eos]
