"""What a decoder's inputs and outputs are called in AI Hub's tensor layout.

Graphs are written with these names, and `qnn.ports` reads them back as roles.
"""

from typing import Literal

StateKind = Literal["key", "value", "conv", "recurrent"]

CACHE_KINDS: tuple[StateKind, ...] = ("key", "value")
"""Attention keeps these, with a slot for each token: the KV cache."""
RUNNING_KINDS: tuple[StateKind, ...] = ("conv", "recurrent")
"""Other mixers keep running state, which has a fixed size and which every call replaces."""

TOKEN_IDS, LOGITS = "input_ids", "logits"
MASK, COS, SIN = "attention_mask", "position_ids_cos", "position_ids_sin"

EMBEDDINGS, DEEPSTACK = "inputs_embeds", "deepstack_"
"""A vision-language decoder starts here, in place of token ids. DeepStack adds a layer's number."""
TOWER_CHAIN, EMBEDDING_TABLE, VISION_SETTINGS = "tower", "embedding_table.raw", "vision.json"
"""The tower's graphs and wrapper are named so, and these files go with them."""

SLIDING = "swa_"
"""The masks and RoPE tables of sliding-window layers have this prefix, where theirs differ."""


def name_state(kind: StateKind, layer: int) -> tuple[str, str]:
    """Return the names of the input and the output that carry one state of one layer."""
    stem = f"past_{kind}_{layer}" if kind in CACHE_KINDS else f"{kind}_state_{layer}"
    return f"{stem}_in", f"{stem}_out"
