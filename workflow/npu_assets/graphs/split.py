"""The split step: dividing a model into parts that compile one by one."""

from itertools import pairwise
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.files import write_json
from npu_assets.config.chips import MAX_BINARIES
from npu_assets.models.architecture import Decoder
from npu_assets.models.rope import read_ropes
from npu_assets.models.weights import Weights
from npu_assets.quantize.bit_allocation import check_budget

# The compiler takes about six bytes of memory for each weight. The limit is fixed, and not read
# from the host, so that every host builds the same bundle.
_PART_WEIGHTS = 420_000_000
_PART_LAYERS = 8
# A model that this would cut into more groups, as it would a 7B one, gets larger parts: a device
# loads only so many binaries. At 8 bits such a part is still below the limit for a graph, and takes
# half of what a process on the NPU can address.
_MOST_SMALL_GROUPS = 12
_LARGE_PART_WEIGHTS = 1_650_000_000
GRAPH_BYTES = 1 << 31


def _count_layers_within(decoder: Decoder, weights: int) -> int:
    return max(1, min(_PART_LAYERS, weights // decoder.layer_weights))


def _needs_large_parts(decoder: Decoder) -> bool:
    return decoder.layers > _MOST_SMALL_GROUPS * _count_layers_within(decoder, _PART_WEIGHTS)


def group_layers(decoder: Decoder, most: int | None = None) -> list[tuple[int, int]]:
    """Return the fewest even groups of at most `most` layers, each as [start, stop)."""
    part_weights = _LARGE_PART_WEIGHTS if _needs_large_parts(decoder) else _PART_WEIGHTS
    most = most or _count_layers_within(decoder, part_weights)
    count = -(-decoder.layers // most)
    return list(pairwise(decoder.layers * i // count for i in range(count + 1)))


def check_sizes(decoder: Decoder, groups: list[tuple[int, int]], bits: float) -> None:
    """Refuse a part whose weights alone pass the compiler's limit for a graph."""
    layer = int(decoder.layer_weights * bits / 8)
    most = max(stop - start for start, stop in groups)
    too_large = "more than the 2 GiB that the compiler takes in one graph"
    if max(layer, decoder.vocab_size * decoder.hidden_size) >= GRAPH_BYTES:
        what = "One layer" if layer >= GRAPH_BYTES else "The embedding"
        raise BuildError(f"{what} of this model holds {too_large}. Use a smaller model.")
    if most * layer >= GRAPH_BYTES:
        raise BuildError(
            f"{most} layers hold {too_large}. Remove layers_per_part, or set it to"
            f" {(GRAPH_BYTES - 1) // layer} or less."
        )


def check_binary_count(
    decoder: Decoder, groups: list[tuple[int, int]], contexts: int, *, shared: bool
) -> None:
    """Refuse, before hours are spent on it, a large model in more binaries than a device loads.

    A small model may be cut so for the emulator's sake. The structure level warns of that.
    """
    parts = len(groups) + 2  # with the embedding and the head
    count = parts if shared else parts * 2 * contexts
    if count <= MAX_BINARIES or not _needs_large_parts(decoder):
        return
    if len(groups) > len(group_layers(decoder)):
        fix = "Remove layers_per_part, or raise it."
    elif parts <= MAX_BINARIES:
        fix = "Share weights, on a chip that can, or list fewer contexts."
    else:
        fix = "Use a smaller model."
    raise BuildError(
        f"This model would take {count} context binaries, and a device loads at most"
        f" {MAX_BINARIES}. {fix}"
    )


def plan_parts(
    decoder: Decoder,
    precision: str,
    context: int,
    window: int,
    layers_per_part: int | None,
    bits: float | None = None,
) -> list[tuple[int, int]]:
    """Return the groups of layers, or refuse a shape that cannot be built so."""
    for rope in read_ropes(decoder.config, decoder.head_size).values():
        rope.tables(context)
    if not 1 < window < context:
        raise BuildError("prompt_window must be at least 2 and less than context_length.")
    groups = group_layers(decoder, layers_per_part)
    check_budget(decoder, bits)
    check_sizes(decoder, groups, max(bits or 0, 5) if precision == "w4a16" else 8)
    return groups


def split(
    *,
    checkpoint: Path,
    precision: str,
    context_length: int,
    prompt_window: int,
    output: Path,
    layers_per_part: int | None = None,
    bits: float | None = None,
) -> None:
    """Check the checkpoint and plan its parts: the embedding, groups of layers, then the head."""
    decoder = Weights(checkpoint).decoder
    groups = plan_parts(decoder, precision, context_length, prompt_window, layers_per_part, bits)
    write_json(output, {"layers": groups, "lookup": not decoder.takes_embeddings})
