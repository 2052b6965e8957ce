"""Whether a decoder's graphs fit each other and the checkpoint; and the layout step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.llm.arrange import arrange
from npu_assets.llm.decoder_network import GIVE_ALL_BINARIES, DecoderNetwork
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import read_ropes
from npu_assets.qnn.metadata import Metadata, read_metadata
from npu_assets.qnn.network import Stage
from npu_assets.qnn.ports import Port, Role, StateId, name_port, slot_axis
from npu_assets.qnn.tensor_names import CACHE_KINDS, RUNNING_KINDS, SLIDING, name_state

_MAX_FAULTS_SHOWN = 5
_HIGHEST_MASK_FLOOR = -10.0
_CLIPPING_ALLOWED = 0.02
_ROPE_PARTNERS: dict[Role, Role] = {"rope_cos": "rope_sin", "rope_sin": "rope_cos"}


def _locate(port: Port, stage: Stage) -> str:
    return f"{port.name} of {stage.name} in {stage.binary}"


def _expect_shape(network: DecoderNetwork, port: Port, window: int, slots: int) -> tuple[int, ...]:
    """Return the shape that a port should have. `slots` is its length if it is a KV cache."""
    if port.state and not port.state.is_cache:
        return network.get_state_input(port.state).shape
    if port.state:
        shape = [network.kv_heads, 1, network.head_size, network.head_size]
        shape[slot_axis(port.state.kind)] = slots
        return tuple(shape)
    if port.role == "mask":
        return 1, 1, window, network.context
    if port.role in ("embeddings", "deepstack"):
        return 1, window, network.embedding_ports[0].shape[-1]
    if port.is_positional:  # RoPE may cover only a part of each head
        pairs = network.get_port(port.role, port.prefix).shape[-1:]
        return 1, 1, window, min((*pairs, network.head_size // 2))
    return (1, window, network.vocab_size) if port.role == "logits" else (1, window)


def _find_port_fault(network: DecoderNetwork, port: Port, shape: tuple[int, ...]) -> str | None:
    # All graphs get one mask and one set of RoPE tables, and the KV cache holds raw bytes.
    if port.state:
        model = network.get_state_input(port.state)
    else:
        model = network.get_port(port.role, port.prefix)
    if port.shape != shape:
        return f"has shape {list(port.shape)}, not {list(shape)}."
    if port.encoding != model.encoding:
        return f"is {port.encoding}, but {model.name} of the token graphs is {model.encoding}."
    if port.state and port.state.is_cache and port.dtype != "uint8":
        return f"is {port.dtype}; the cache must be uint8."
    if port.state and not port.state.is_cache and port.dtype != "uint16":
        return f"is {port.dtype}; convolution and recurrent state must be uint16."
    if port.role != "token_ids" and port.scale is None:
        return f"is {port.dtype}; export with integer activations."
    return None


def _find_port_faults(network: DecoderNetwork, stage: Stage, window: int) -> Iterator[str]:
    for ports, slots in ((stage.inputs, network.context - window), (stage.outputs, window)):
        for port in ports:
            if port.role == "hidden":
                continue
            shape = _expect_shape(network, port, window, slots)
            if fault := _find_port_fault(network, port, shape):
                yield f"{_locate(port, stage)} {fault}"


def _find_unpaired_state(stage: Stage) -> str | None:
    """Return the name of a port that keeps a layer from reading and writing both its states."""
    wanted = {
        StateId(kind, layer)
        for layer in stage.layers
        for kind in (CACHE_KINDS if layer in stage.cache_layers else RUNNING_KINDS)
    }
    for side, ports in enumerate((stage.inputs, stage.outputs)):
        if unpaired := wanted ^ {port.state for port in ports if port.state}:
            return min(name_state(*state)[side] for state in unpaired)
    return None


def _find_missing_positional(stage: Stage) -> str | None:
    taken = {(port.role, port.prefix) for port in stage.inputs}
    partners = {(_ROPE_PARTNERS[role], prefix) for role, prefix in taken if role in _ROPE_PARTNERS}
    if missing := partners - taken:
        return min(name_port(role, prefix) for role, prefix in missing)
    return None if stage.find_inputs("mask") else name_port("mask")


def _find_phase_faults(
    network: DecoderNetwork, stages: Sequence[Stage], window: int
) -> Iterator[str]:
    for before, after in pairwise(stages):
        given, taken = before.find_outputs("hidden")[0], after.find_inputs("hidden")[0]
        if given != taken:
            yield (
                f"{_locate(given, before)} is {list(given.shape)} {given.encoding}, but"
                f" {after.binary} takes it as {list(taken.shape)} {taken.encoding}."
            )
    layers = [layer for stage in stages for layer in stage.layers]
    if layers != list(range(network.layers)):
        yield f"The graphs for a window of {window} hold the layers {layers}; a part is missing."
        return
    for stage in stages:
        if unpaired := _find_unpaired_state(stage):
            yield f"{unpaired} of {stage.name} in {stage.binary} has no partner."
            return
        missing = _find_missing_positional(stage)
        if stage.cache_layers and missing:
            yield f"{stage.name} in {stage.binary} has layers, but takes no {missing}."
        yield from _find_port_faults(network, stage, window)


def get_real_range(port: Port) -> tuple[float, float]:
    """Return the lowest and the highest value that a port's encoding can hold."""
    stored, scale = np.iinfo(port.dtype), port.scale or 0
    return (stored.min - port.zero_point) * scale, (stored.max - port.zero_point) * scale


def find_link_faults(network: DecoderNetwork) -> list[str]:
    """Return every way in which one graph's ports disagree with another's."""
    if len(network.value_cache_shape) != 4 or not network.get_port("logits").shape:
        return ["The cache or the logits are not in AI Hub's tensor layout."]
    faults = [
        *_find_phase_faults(network, network.token, 1),
        *_find_phase_faults(network, network.prompt, network.window),
    ]
    if faults:
        return faults
    floors = {p.name: get_real_range(p)[0] for p in network.positional if p.role == "mask"}
    return [
        f"{name} only reaches {floor:.3g}, which hides no position."
        for name, floor in floors.items()
        if floor > _HIGHEST_MASK_FLOOR
    ]


def _find_position_faults(network: DecoderNetwork, config: Mapping[str, Any]) -> Iterator[str]:
    ropes = read_ropes(config, network.head_size)
    for cos in (port for port in network.positional if port.role == "rope_cos"):
        rope = ropes.get(cos.prefix, ropes[""])
        # LongRoPE scales its tables up, and the quantizer would clip them in silence.
        peak, room = rope.tables(1)[0].max(), get_real_range(cos)[1]
        if rope.size != 2 * cos.shape[-1]:
            yield f"RoPE covers {rope.size} channels, not {2 * cos.shape[-1]}"
        elif peak > room * (1 + _CLIPPING_ALLOWED):
            yield f"the RoPE settings make {cos.name} reach {peak:.3f}, not at most {room:.3f}"
    sliding_mask = network.find_port("mask", SLIDING)
    if sliding_mask and type(config.get("sliding_window")) is not int:
        yield f"there is no sliding_window for {sliding_mask.name}"


def _find_checkpoint_faults(network: DecoderNetwork, config: Mapping[str, Any]) -> list[str]:
    heads, hidden = config.get("num_attention_heads"), config.get("hidden_size")
    head_size = config.get("head_dim")
    if not head_size and isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        head_size = hidden // heads
    pairs = {
        "num_hidden_layers": (config.get("num_hidden_layers"), network.layers),
        "num_key_value_heads": (config.get("num_key_value_heads") or heads, network.kv_heads),
        "head_dim": (head_size, network.head_size),
        "hidden_size": (hidden, network.hidden_size or hidden),
        "vocab_size": (config.get("vocab_size"), network.vocab_size),
    }
    faults = [f"{key} is {said}, not {real}" for key, (said, real) in pairs.items() if said != real]
    return faults or list(_find_position_faults(network, config))


def arrange_and_check(
    binaries: Mapping[str, Metadata], config: Mapping[str, Any], context_length: int | None = None
) -> DecoderNetwork:
    """Arrange the graphs, and refuse them unless they fit each other and `config`."""
    network = arrange(binaries, context_length)
    if faults := find_link_faults(network):
        shown = " ".join(faults[:_MAX_FAULTS_SHOWN])
        raise BuildError(f"The binaries do not fit together. {shown} {GIVE_ALL_BINARIES}")
    if faults := _find_checkpoint_faults(network, config):
        raise BuildError(
            f"The checkpoint does not match the binaries: in its config.json {'; '.join(faults)}."
            " Set `checkpoint` to the model that they were made from."
        )
    return network


def write_layout(
    *, metadata: Path, checkpoint: Path, context_length: int | None, output: Path
) -> None:
    """Write the decoder's network, as the binaries' metadata gives it."""
    binaries = {f"{path.stem}.bin": read_metadata(path) for path in files.members(metadata)}
    network = arrange_and_check(binaries, read_config(checkpoint), context_length)
    files.write_json(output, network.model_dump())
