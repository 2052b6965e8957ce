"""The record step keeps a short conversation with the twin, for emulator and devices to match."""

from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.models.reference import compute_float_logits
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.tokenizer import Tokenizer

_PROMPT = "What is the capital of France?"
GENERATED = 2


def record(*, twin: Path, checkpoint: Path, output: Path) -> None:
    """Record a prompt and a few generated tokens, with the twin's and the float model's logits.

    `expected.json` has the tokens. `logits.npy` and `float_logits.npy` have a row for each.
    """
    model = load_model(twin, threads=1)
    prompt = Tokenizer(twin).ask(_PROMPT)[-min(model.window, model.capacity - GENERATED - 1) :]
    session = model.start()
    rows = list(session.score(prompt))
    for _ in range(GENERATED):
        likeliest = np.argsort(-rows[-1], kind="stable")
        session.force(next(int(token) for token in likeliest if token not in model.eos))
        rows.append(session.logits())
    output.mkdir()
    generated = session.tokens[len(prompt) :]
    files.write_json(output / "expected.json", {"prompt": prompt, "generated": generated})
    np.save(output / "logits.npy", np.stack(rows))
    [ideal] = compute_float_logits(checkpoint, [session.tokens], [range(len(rows))], model.capacity)
    np.save(output / "float_logits.npy", ideal)
