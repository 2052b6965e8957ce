"""The operators for a residual stream whose sink is compressed, which `quantize.sink` explains."""

from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.graphs.qdq import Graph, Tensor, uint16_encoding
from npu_assets.graphs.qdq_ops import QdqOps
from npu_assets.models.tensors import Floats
from npu_assets.quantize.rounding import round_to_int8
from npu_assets.quantize.sink import DIRECTIONS, Sink

_FILE = "sink.json"
_NORMED_RANGE = 12  # the rotation leaves a normalised token's channels near a normal distribution
_LENGTH_HEADROOM = 1.1  # for the norm's own error


def _emit_steps(
    graph: Graph, name: str, x: Tensor, sink: Sink, steps: Floats, max_abs: float, length: float
) -> Tensor:
    """Add the `steps`, each times the component of `x` in its direction.

    No value of `x` passes `max_abs`, and no token's Euclidean length passes `length`.
    """
    largest_step = length * float(np.linalg.norm(steps, axis=0).max())
    encoding, total = uint16_encoding(max_abs + largest_step), x
    for number, (direction, step) in enumerate(zip(sink.directions, steps, strict=True)):
        weights = graph.weights(f"sink_{number}", round_to_int8(direction[None]))
        component = graph.op("MatMul", [x, weights], uint16_encoding(length))
        term = graph.op("Mul", [component, graph.real_constant(f"{name}_{number}", step)], encoding)
        total = graph.op("Add", [total, term], encoding)
    return total


def emit_compression(graph: Graph, hidden: Tensor, sink: Sink) -> Tensor:
    """Compress a stream that holds no sink yet."""
    max_abs = 32767 * hidden.encoding.scale
    length = max_abs * sink.directions.shape[1] ** 0.5
    steps = sink.compression_steps
    return _emit_steps(graph, "sink_compression", hidden, sink, steps, max_abs, length)


def emit_expansion(graph: Graph, hidden: Tensor, sink: Sink, epsilon: float) -> Tensor:
    """Return the true stream for a norm to read. Normalised first, all its tokens fit one range."""
    size, steps = sink.directions.shape[1], sink.expansion_steps
    normed = graph.rms_norm(hidden, size, epsilon, uint16_encoding(_NORMED_RANGE))
    length = _LENGTH_HEADROOM * size**0.5
    return _emit_steps(graph, "sink_expansion", normed, sink, steps, _NORMED_RANGE, length)


class CompressedQdqOps(QdqOps):
    """These `Ops` emit a layer that reads and writes the compressed stream."""

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        """Emit the RMSNorm of the true stream."""
        sink = Sink(self.layer.parameters[DIRECTIONS])
        return super().rms_norm(name, emit_expansion(self.graph, x, sink, self.decoder.epsilon))


def write_sink(graphs: Path, first_layer: int, sink: Sink) -> None:
    """Note beside the graphs from which layer on they compress the stream."""
    noted = {"layer": first_layer, "directions": sink.directions.tolist()}
    files.write_json(graphs / _FILE, noted)


def read_sink(graphs: Path, layer: int) -> Sink | None:
    """Return the sink that is compressed in the stream that enters `layer`, if there is one."""
    noted = files.read_json(graphs / _FILE) if (graphs / _FILE).exists() else None
    if not noted or layer <= noted["layer"]:
        return None
    return Sink(np.array(noted["directions"], np.float32))
