"""The operators for a residual stream whose sink is compressed, which `quantize.sink` explains."""

from pathlib import Path

import numpy as np

from npu_assets.base import files
from npu_assets.graphs.qdq import Graph, Tensor, uint16_encoding
from npu_assets.graphs.qdq_ops import QdqOps
from npu_assets.quantize.rounding import round_to_int8
from npu_assets.quantize.sink import COMPRESSION, DIRECTION, Sink

_FILE = "sink.json"
_NORMED_RANGE = 12  # the rotation leaves a normalised token's channels near a normal distribution


def _emit_stretch(graph: Graph, x: Tensor, sink: Sink, factor: float, max_abs: float) -> Tensor:
    """Multiply the sink's direction by `factor`. `max_abs` is the range of `x`."""
    direction, encoding = sink.direction, uint16_encoding(max_abs * max(factor, 2))
    weights = graph.weights("sink", round_to_int8(direction[None]))
    along = graph.op("MatMul", [x, weights], uint16_encoding(max_abs * len(direction) ** 0.5))
    steps = graph.real_constant(f"sink_times_{factor}", (factor - 1) * direction)
    return graph.op("Add", [x, graph.op("Mul", [along, steps], encoding)], encoding)


def emit_compression(graph: Graph, hidden: Tensor, sink: Sink) -> Tensor:
    """Compress a stream that holds no sink yet."""
    return _emit_stretch(graph, hidden, sink, 1 / COMPRESSION, 32767 * hidden.encoding.scale)


def emit_expansion(graph: Graph, hidden: Tensor, sink: Sink, epsilon: float) -> Tensor:
    """Return the true stream for a norm to read. Normalised first, all its tokens fit one range."""
    normed = graph.rms_norm(hidden, len(sink.direction), epsilon, uint16_encoding(_NORMED_RANGE))
    return _emit_stretch(graph, normed, sink, COMPRESSION, _NORMED_RANGE)


class CompressedQdqOps(QdqOps):
    """These `Ops` emit a layer that reads and writes the compressed stream."""

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        """Emit the RMSNorm of the true stream."""
        sink = Sink(self.layer.parameters[DIRECTION])
        return super().rms_norm(name, emit_expansion(self.graph, x, sink, self.decoder.epsilon))


def write_sink(graphs: Path, first_layer: int, sink: Sink) -> None:
    """Note beside the graphs from which layer on they compress the stream."""
    files.write_json(graphs / _FILE, {"layer": first_layer, "direction": sink.direction.tolist()})


def read_sink(graphs: Path, layer: int) -> Sink | None:
    """Return the sink that is compressed in the stream that enters `layer`, if there is one."""
    noted = files.read_json(graphs / _FILE) if (graphs / _FILE).exists() else None
    if not noted or layer <= noted["layer"]:
        return None
    return Sink(np.array(noted["direction"], np.float32))
