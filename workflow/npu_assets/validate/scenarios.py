"""Scenarios replay, with forced tokens, the ways of feeding a model that have broken pipelines."""

from collections.abc import Sequence
from dataclasses import dataclass

from npu_runner.sessions.genai import GenaiSession, Model
from npu_runner.sessions.interface import Logits

SCORED = 8
SECOND_TURN = "second turn"


@dataclass(frozen=True)
class Scenario:
    """A scenario appends runs of tokens, and then scores the logits of the next `SCORED`."""

    name: str
    appends: tuple[int, ...]
    reply: int = 0
    """Tokens that the model generates, and ends with EOS, between the first two appends."""

    @property
    def rows(self) -> range:
        """The positions whose logits are scored."""
        length = sum(self.appends) + self.reply
        return range(length - 1, length - 1 + SCORED)


def list_scenarios(window: int, capacity: int) -> list[Scenario]:
    """Return the scenarios that fit the context. The last fills it, after a late window."""
    lengths = sorted({1, 2, window - 1, window, window + 1, 2 * window + 1})
    found = [
        *(Scenario(f"prompt of {length}", (length,)) for length in lengths),
        Scenario("two appends", (window // 2 + 1, window // 2 + 2)),
        Scenario(SECOND_TURN, (window // 2 + 1, 5), reply=3),
        Scenario("context nearly full", (capacity - SCORED - 2, 3)),
    ]
    return [s for s in found if min(s.appends) > 0 and s.rows.stop <= capacity]


def play(model: Model, scenario: Scenario, tokens: Sequence[int]) -> tuple[Logits, GenaiSession]:
    """Play a scenario on `tokens`. Return the scored logits, and the session as it is left."""
    session = model.start()
    for turn, count in enumerate(scenario.appends):
        session.append(tokens[len(session.tokens) :][:count])
        if turn == 0 and scenario.reply:
            for token in (*tokens[len(session.tokens) :][: scenario.reply], model.eos[0]):
                session.logits()
                session.force(token)
    return session.force_reply(tokens[len(session.tokens) :][: SCORED - 1]), session


def find_overflow_faults(session: GenaiSession, token: int) -> list[str]:
    """Say what is wrong, unless a session with a full context clearly refuses one more token."""
    try:
        session.append([token])
    except RuntimeError as error:
        return [] if "exceeds max length" in str(error) else [f"Unclear error: {error}"]
    return [f"An input past the context of {len(session.tokens) - 1} tokens is accepted."]
