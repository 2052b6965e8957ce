"""What a decoder's inputs and outputs are called in AI Hub's tensor layout.

Graphs are written with these names, and `qnn.ports` reads them back as roles.
"""

from typing import Literal

StateKind = Literal["key", "value"]

TOKEN_IDS, LOGITS = "input_ids", "logits"
MASK, COS, SIN = "attention_mask", "position_ids_cos", "position_ids_sin"

SLIDING = "swa_"
"""The masks and RoPE tables of sliding-window layers have this prefix, where theirs differ."""


def name_state(kind: StateKind, layer: int) -> tuple[str, str]:
    """Return the names of the input and the output that carry one layer's keys or values."""
    return f"past_{kind}_{layer}_in", f"past_{kind}_{layer}_out"
