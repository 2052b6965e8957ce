"""Twins and compiled bundles, run by GenAI, against the logits of `transformers` and PEFT."""

import numpy as np
import pytest

from golden.write_golden import GOLDEN, tokens_and_rows, write_case
from support.llm_rig import divergence, emulated_logits, genai_logits, isolated_here, twin_of

# One for each way in which the graphs can differ. Adapters change only the weights, which
# test_reference.py holds to PEFT's in every form.
CASES = [
    "gemma3",
    "granite",
    "mistral",
    "phi4",
    "qwen2-sliding-yarn",
    "smollm3-sliding",
    "dora",
]


@pytest.mark.parametrize("case", CASES)
def test_past_the_window_the_twin_and_the_emulator_agree_with_transformers(case, tmp_path):
    checkpoint, (tokens, rows) = write_case(tmp_path, case), tokens_and_rows(case)
    twin, wanted = twin_of(checkpoint, tmp_path), np.load(GOLDEN)[case]
    assert divergence(wanted, genai_logits(twin, tokens)[rows]) < 0.01
    emulated = isolated_here(emulated_logits, checkpoint, tmp_path / "graphs", tokens)
    assert divergence(wanted, emulated[rows]) < 0.01
