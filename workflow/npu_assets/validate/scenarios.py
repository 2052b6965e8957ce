"""Scenarios replay, with forced tokens, the ways of feeding a model that have broken pipelines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npu_runner.sessions.genai import GenaiSession, Model
from npu_runner.sessions.interface import Logits

SCORED = 8
_SECOND_TURN, _RESET, _FULL = "second turn", "after a reset", "context nearly full"
_LONGEST_REPLY = 256


@dataclass(frozen=True)
class Scenario:
    """A scenario appends runs of tokens, and then scores the logits of the next `SCORED`."""

    name: str
    appends: tuple[int, ...]
    reply: int = 0
    """Tokens that the model generates, and ends with EOS, between the first two appends."""
    forgotten: int = 0
    """Tokens of another conversation that come first, and that a reset must remove."""

    @property
    def rows(self) -> range:
        """The positions whose logits are scored."""
        length = sum(self.appends) + self.reply
        return range(length - 1, length - 1 + SCORED)


def list_scenarios(
    window: int, capacity: int, *, has_running_state: bool = False, brief: bool = False
) -> list[Scenario]:
    """Return the scenarios that fit the context. The last fills it, after a late window.

    Running state gathers rounding errors with each token, so a hybrid gets there by a long reply.
    With `brief`, only the second turn is played, and for a hybrid also the last two.
    """
    lengths = sorted({1, 2, window - 1, window, window + 1, 2 * window + 1})
    found = [
        *(Scenario(f"prompt of {length}", (length,)) for length in lengths),
        Scenario("two appends", (window // 2 + 1, window // 2 + 2)),
        Scenario(_SECOND_TURN, (window // 2 + 1, 5), reply=3),
    ]
    essential, reply = [_SECOND_TURN], 0
    if has_running_state:
        found.append(Scenario(_RESET, (2,), forgotten=window // 2 + 1))
        essential, reply = [_SECOND_TURN, _RESET, _FULL], min(_LONGEST_REPLY, capacity // 2)
    found.append(Scenario(_FULL, (capacity - SCORED - 2 - reply, 3), reply))
    found = [s for s in found if min(s.appends) > 0 and s.rows.stop <= capacity]
    if brief:
        return [s for s in found if s.name in essential] or found[:1]
    return found


def describe_running_state(kl: Mapping[str, float]) -> str:
    """Word the KL of the scenarios that show whether a hybrid's state is carried rightly."""
    moments = {
        _FULL: "at the end of a full context",
        _SECOND_TURN: "after a second turn",
        _RESET: "after a reset",
    }
    figures = (f"{kl[name]:.4f} {moment}" for name, moment in moments.items() if name in kl)
    return f"It is {', '.join(figures)}."


def play(model: Model, scenario: Scenario, tokens: Sequence[int]) -> tuple[Logits, GenaiSession]:
    """Play a scenario on `tokens`. Return the scored logits, and the session as it is left."""
    session = model.start()
    if scenario.forgotten:
        session.append(tokens[: scenario.forgotten][::-1])
        session.reset()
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
