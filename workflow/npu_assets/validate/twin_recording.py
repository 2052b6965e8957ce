"""The record step keeps a short conversation with the twin, for emulator and devices to match."""

from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.models.reference import compute_float_logits
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.tokenizer import Tokenizer

_PROMPT = "What is the capital of France?"
# These words are hard to predict, so errors show in them. The tokens generated next are easy.
_REPLY = "Many visitors guess Lyon or Marseille, both large and old, but the capital of"
GENERATED = 2


def record(*, twin: Path, checkpoint: Path, output: Path) -> None:
    """Record a prompt and a few generated tokens, with the twin's and the float model's logits.

    `expected.json` has the tokens. `logits.npy` and `float_logits.npy` have a row for each.

    The prompt ends with the start of a reply, and only its rows are judged. A chat model is seldom
    trained to predict the rest, and there Granite 4 moves ten times as far at the same error.
    """
    model = load_model(twin, threads=1)
    tokenizer, room = Tokenizer(twin), min(model.window, model.capacity - GENERATED - 1)
    reply = tokenizer.encode(_REPLY)
    first, *rest = tokenizer.ask(_PROMPT) + reply
    prompt = [first, *rest[max(len(rest) + 1 - room, 0) :]]  # the first is the attention sink
    session = model.start()
    rows = list(session.score(prompt))
    for _ in range(GENERATED):
        likeliest = np.argsort(-rows[-1], kind="stable")
        session.force(next(int(token) for token in likeliest if token not in model.eos))
        rows.append(session.logits())
    output.mkdir()
    generated = session.tokens[len(prompt) :]
    first_judged = max(len(prompt) - len(reply) - 1, 0)
    expected = {"prompt": prompt, "generated": generated, "first_judged": first_judged}
    files.write_json(output / "expected.json", expected)
    np.save(output / "logits.npy", np.stack(rows))
    [ideal] = compute_float_logits(checkpoint, [session.tokens], [range(len(rows))], model.capacity)
    np.save(output / "float_logits.npy", ideal)
