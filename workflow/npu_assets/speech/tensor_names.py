"""What Whisper's graphs, and the wrappers around them, call their inputs and outputs."""

ENCODER, DECODER = "encoder", "decoder"
"""These name the two chains of graphs, and their wrappers."""
KINDS = ("key", "value")

MEL, EMBEDDED, MASK, RAW_LOGITS = "log_mel", "embedded", "attention_mask", "raw_logits"
EMBEDDING_FILE = "embedding.npz"
"""This lies beside the graphs, with the tables `tokens` and `positions` that the CPU looks up."""


def name_cross(kind: str, layer: int) -> str:
    """Name the encoder's keys or values for a layer. The keys are transposed."""
    return f"cross_{kind}_{layer}"


def name_past(kind: str, layer: int | str) -> str:
    """Name the input with the keys or values of the earlier tokens."""
    return f"past_{kind}_{layer}"


def name_new(kind: str, layer: int) -> str:
    """Name the output with the current token's key or value."""
    return f"new_{kind}_{layer}"
