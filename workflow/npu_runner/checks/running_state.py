"""This check shows whether a runtime carries a hybrid's state over turns, and clears it."""

from collections.abc import Sequence

from npu_runner.results import Check, judge
from npu_runner.scoring import logits
from npu_runner.sessions.interface import Session, score_reply

_TURN_TOKENS = 3


def check_running_state(
    name: str,
    session: Session[Sequence[int], object],
    sample: Sequence[int],
    eos: Sequence[int],
    max_kl: float,
    *,
    feeds_eos: bool,
) -> Check:
    """Feed the same tokens as one prompt, as two turns, and as one prompt again after a reset.

    A runtime that `feeds_eos` puts the EOS that ends a reply before the next prompt by itself.
    """
    usable = [token for token in sample if token not in eos] * _TURN_TOKENS
    first, reply, second = usable[:_TURN_TOKENS], usable[-1:], usable[-_TURN_TOKENS:]
    whole = [*first, *reply, eos[0], *second]
    [wanted] = score_reply(session, whole, [])
    score_reply(session, first, reply)
    session.append(second if feeds_eos else [eos[0], *second])
    metrics = {"second_turn_kl": float(logits.measure_kl(wanted, session.logits()))}
    metrics["reset_kl"] = float(logits.measure_kl(wanted, score_reply(session, whole, [])[0]))
    limit = logits.ONE_ROW_ALLOWANCE * max_kl
    found = (
        "Against the same text as a first prompt, KL is {second_turn_kl:.4f} after a second turn"
        " and {reset_kl:.4f} after a reset (limit {limit:g})."
    ).format(**metrics, limit=limit)
    faults = [] if all(kl <= limit for kl in metrics.values()) else [found]
    return judge(name, faults, found, metrics=metrics)
