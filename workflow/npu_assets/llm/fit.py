"""Whether the graphs of a layout fit each other and the checkpoint; and the layout step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.llm.layout import (
    CACHE,
    COS,
    LOGITS,
    MASK,
    MASKS,
    POSITIONAL,
    SIN,
    TOKENS,
    Layout,
    Stage,
    arrange,
    hidden_states,
)
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import read_ropes
from npu_assets.qnn.metadata import Metadata, Tensor, read_metadata

_MAX_FAULTS_SHOWN = 5
_HIGHEST_MASK_FLOOR = -10.0
_CLIPPING_ALLOWED = 0.02


def _where(tensor: Tensor, stage: Stage) -> str:
    return f"{tensor.name} of {stage.name} in {stage.binary}"


def _expected_shape(layout: Layout, name: str, window: int) -> tuple[int, ...] | None:
    heads, size = layout.kv_heads, layout.head_size
    if cache := CACHE.fullmatch(name):
        slots = layout.context - window if cache["end"] == "in" else window
        return (heads, 1, size, slots) if cache["kind"] == "key" else (heads, 1, slots, size)
    if name in MASKS:
        return 1, 1, window, layout.context
    if name in POSITIONAL:  # a part of each head may turn
        return 1, 1, window, min((*layout.tensor(name).shape[-1:], size // 2))
    return {TOKENS: (1, window), LOGITS: (1, window, layout.vocab_size)}.get(name)


def _tensor_faults(layout: Layout, stage: Stage, window: int) -> Iterator[str]:
    for tensor in stage.tensors:
        shape = _expected_shape(layout, tensor.name, window)
        if shape is None:
            continue
        cache = CACHE.fullmatch(tensor.name)
        # All graphs get one mask and one set of RoPE rows, and the cache holds raw bytes.
        model = layout.tensor(f"past_{cache['kind']}_{cache['layer']}_in" if cache else tensor.name)
        if tensor.shape != shape:
            yield f"{_where(tensor, stage)} has shape {list(tensor.shape)}, not {list(shape)}."
        elif tensor.encoding != model.encoding:
            yield (
                f"{_where(tensor, stage)} is {tensor.encoding}, but {model.name} of the token"
                f" graphs is {model.encoding}."
            )
        elif cache and tensor.dtype != "uint8":
            yield f"{_where(tensor, stage)} is {tensor.dtype}; the cache must be uint8."
        elif tensor.name != TOKENS and tensor.scale is None:
            yield f"{_where(tensor, stage)} is {tensor.dtype}; export with integer activations."


def _phase_faults(layout: Layout, stages: Sequence[Stage], window: int) -> Iterator[str]:
    for before, after in pairwise(stages):
        given, taken = hidden_states(before.graph.outputs)[0], hidden_states(after.graph.inputs)[0]
        if given != taken:
            yield (
                f"{_where(given, before)} is {list(given.shape)} {given.encoding}, but"
                f" {after.binary} takes it as {list(taken.shape)} {taken.encoding}."
            )
    layers = [layer for stage in stages for layer in stage.layers]
    if layers != list(range(layout.layers)):
        yield f"The graphs for a window of {window} hold the layers {layers}; a part is missing."
        return
    for stage in stages:
        for end, tensors in (("in", stage.graph.inputs), ("out", stage.graph.outputs)):
            wanted = {f"past_{kind}_{i}_{end}" for kind in ("key", "value") for i in stage.layers}
            if odd := wanted ^ {tensor.name for tensor in tensors if CACHE.fullmatch(tensor.name)}:
                yield f"{min(odd)} of {stage.name} in {stage.binary} has no partner."
                return
        fed = {tensor.name for tensor in stage.graph.inputs}
        partners = {name.replace(*swap) for name in fed for swap in ((COS, SIN), (SIN, COS))}
        lacking = partners - fed or (set() if fed & {*MASKS} else {MASK})
        if stage.layers and lacking:
            yield f"{stage.name} in {stage.binary} has layers, but takes no {min(lacking)}."
        yield from _tensor_faults(layout, stage, window)


def _limits(tensor: Tensor) -> tuple[float, float]:
    """The lowest and the highest value that a tensor's encoding can hold."""
    stored, scale = np.iinfo(tensor.dtype), tensor.scale or 0
    return (stored.min - tensor.zero_point) * scale, (stored.max - tensor.zero_point) * scale


def mask_floor(layout: Layout, name: str = MASK) -> float:
    return _limits(layout.tensor(name))[0]


def link_faults(layout: Layout) -> list[str]:
    """Every way in which one graph's tensors disagree with another's."""
    if len(layout.tensor("past_value_0_in").shape) != 4 or not layout.tensor(LOGITS).shape:
        return ["The cache or the logits are not in AI Hub's tensor layout."]
    faults = [
        *_phase_faults(layout, layout.token, 1),
        *_phase_faults(layout, layout.prompt, layout.window),
    ]
    for name in () if faults else set(MASKS).intersection(layout.positional):
        if (floor := mask_floor(layout, name)) > _HIGHEST_MASK_FLOOR:
            faults.append(f"{name} only reaches {floor:.3g}, which hides no position.")
    return faults


def _position_faults(layout: Layout, config: Mapping[str, Any]) -> Iterator[str]:
    ropes = read_ropes(config, layout.head_size)
    for name in (name for name in layout.positional if name.endswith(COS)):
        tensor, rope = layout.tensor(name), ropes.get(name.removesuffix(COS), ropes[""])
        # Long RoPE scales its tables up, and the quantizer would clip them in silence.
        peak, room = rope.tables(1)[0].max(), _limits(tensor)[1]
        if rope.size != 2 * tensor.shape[-1]:
            yield f"RoPE turns {rope.size} channels, not {2 * tensor.shape[-1]}"
        elif peak > room * (1 + _CLIPPING_ALLOWED):
            yield f"the RoPE settings make {name} reach {peak:.3f}, not at most {room:.3f}"
    if MASKS[1] in layout.positional and type(config.get("sliding_window")) is not int:
        yield f"there is no sliding_window for {MASKS[1]}"


def checkpoint_faults(layout: Layout, config: Mapping[str, Any]) -> list[str]:
    """Every way in which a config.json describes another model than the graphs hold."""
    heads, hidden = config.get("num_attention_heads"), config.get("hidden_size")
    whole = isinstance(heads, int) and isinstance(hidden, int) and heads > 0
    pairs = {
        "num_hidden_layers": (config.get("num_hidden_layers"), layout.layers),
        "num_key_value_heads": (config.get("num_key_value_heads") or heads, layout.kv_heads),
        "head_dim": (config.get("head_dim") or (whole and hidden // heads), layout.head_size),  # type: ignore[operator]
        "hidden_size": (hidden, layout.hidden_size or hidden),
        "vocab_size": (config.get("vocab_size"), layout.vocab_size),
    }
    if faults := [f"{key} is {a}, not {b}" for key, (a, b) in pairs.items() if a != b]:
        return faults
    return list(_position_faults(layout, config))


def plan_layout(
    binaries: Mapping[str, Metadata], config: Mapping[str, Any], context_length: int | None = None
) -> Layout:
    """Arrange the graphs, and refuse them unless they fit each other and `config`."""
    layout = arrange(binaries, context_length)
    if faults := link_faults(layout):
        raise BuildError(
            f"The binaries do not fit together. {' '.join(faults[:_MAX_FAULTS_SHOWN])} Give all"
            " the binaries of one export, and no others."
        )
    if faults := checkpoint_faults(layout, config):
        raise BuildError(
            f"The checkpoint does not match the binaries: in its config.json {'; '.join(faults)}."
            " Set `checkpoint` to the model that they were made from."
        )
    return layout


def write_layout(
    *, metadata: Path, checkpoint: Path, context_length: int | None, output: Path
) -> None:
    binaries = {f"{path.stem}.bin": read_metadata(path) for path in files.members(metadata)}
    layout = plan_layout(binaries, read_config(checkpoint), context_length)
    files.write_json(output, layout.model_dump())
