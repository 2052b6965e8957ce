"""The write_graphs step: a prompt graph and a token graph for each part."""

from pathlib import Path

from npu_assets.base.files import read_json
from npu_assets.base.progress import track
from npu_assets.graphs.binaries import count_parts
from npu_assets.graphs.masks import Masks
from npu_assets.graphs.qdq import Encoding, Graph, InitializerStore, Tensor, uint16_encoding
from npu_assets.graphs.qdq_ops import MASK_GAP, Positions, QdqOps
from npu_assets.graphs.sink import CompressedQdqOps, emit_compression, emit_expansion, write_sink
from npu_assets.graphs.vocabulary import emit_embedding, emit_head, write_embedding_table
from npu_assets.models.architecture import LayerSpec, read_decoder
from npu_assets.models.blocks.layer import make_blocks, run_layer
from npu_assets.models.rope import read_ropes
from npu_assets.qnn.graph_names import Place
from npu_assets.qnn.tensor_names import (
    COS,
    DEEPSTACK,
    EMBEDDING_TABLE,
    EMBEDDINGS,
    LOGITS,
    SIN,
    TOKEN_IDS,
)
from npu_assets.quantize.quantized import QuantizedLayer, read_activation_ranges
from npu_assets.quantize.sink import Sink


class _Writer:
    """A writer fills the graphs of one part at a time, in order, with a graph for each window."""

    def __init__(self, quantized: Path, context_length: int) -> None:
        self._folder, self._context_length = quantized, context_length
        decoder = read_decoder(quantized)
        self._decoder = decoder
        ranges = [read_activation_ranges(self._path(f"layer_{i}")) for i in range(decoder.layers)]
        # Entry i is the encoding of the hidden state that enters layer i.
        self._peaks = [read_activation_ranges(self._path("embedding"))["embedded"]]
        self._peaks += [layer["after_down"] for layer in ranges]
        self._hidden = list(map(uint16_encoding, self._peaks))
        # The floor takes the highest score of any layer to the bottom of that layer's range.
        floor = 2 * max(layer.get("scores", 0) for layer in ranges) + MASK_GAP
        self._mask = Encoding(floor / 65535, 65535)
        ropes = read_ropes(decoder.config, decoder.head_size).values()
        self._rope = {
            rope.prefix: uint16_encoding(float(rope.tables(1)[0].max())) for rope in ropes
        }
        self._masks: dict[Graph, Masks] = {}
        self.sinks: dict[int, Sink] = {}
        """The layers written so far that compress the stream have their sink here."""

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def _boundary(self, layer: int, window: int) -> tuple[str, list[int]]:
        first = EMBEDDINGS if self._decoder.takes_embeddings else "embedding"
        name = f"hidden_{layer - 1}" if layer else first
        return name, [1, window, self._decoder.hidden_size]

    def _declare_hidden(self, graph: Graph, layer: int, window: int) -> Tensor:
        return graph.input(*self._boundary(layer, window), self._hidden[layer])

    def write_embedding(self, graphs: dict[int, Graph]) -> None:
        embedding = QuantizedLayer.load(self._path("embedding"))
        for window, graph in graphs.items():
            token_ids = graph.integer_input(TOKEN_IDS, [1, window])
            graph.output(emit_embedding(graph, embedding, token_ids), *self._boundary(0, window))

    def _add_deepstack(self, graph: Graph, layer: int, window: int, hidden: Tensor) -> Tensor:
        rows = graph.input(f"{DEEPSTACK}{layer}", self._boundary(0, window)[1], self._hidden[0])
        return graph.op("Add", [hidden, rows], uint16_encoding(self._peaks[layer] + self._peaks[0]))

    def _declare_positions(self, graph: Graph, window: int, spec: LayerSpec) -> Positions:
        tables = []
        if rope := spec.rope:
            shape, encoding = [1, 1, window, rope.size // 2], self._rope[rope.prefix]
            tables = [graph.input(rope.prefix + name, shape, encoding) for name in (COS, SIN)]
        if graph not in self._masks:
            self._masks[graph] = Masks(graph, window, self._context_length, self._mask)
        return Positions(tuple(tables), self._masks[graph])

    def write_layers(self, graphs: dict[int, Graph], start: int, stop: int) -> None:
        hidden = {
            window: self._declare_hidden(graph, start, window) for window, graph in graphs.items()
        }
        for index in range(start, stop):
            layer = QuantizedLayer.load(self._path(f"layer_{index}"))
            blocks = make_blocks(self._decoder, index)
            if sink := Sink.of(layer.parameters):
                if not self.sinks:
                    hidden = {w: emit_compression(graphs[w], x, sink) for w, x in hidden.items()}
                self.sinks[index] = sink
            make_ops = CompressedQdqOps if sink else QdqOps
            for window, graph in graphs.items():
                if index in self._decoder.deepstack_layers:
                    hidden[window] = self._add_deepstack(graph, index, window, hidden[window])
                positions = self._declare_positions(graph, window, self._decoder.specs[index])
                ops = make_ops(graph, self._decoder, window, index, layer, positions)
                hidden[window] = run_layer(blocks, ops, hidden[window])
        for window, graph in graphs.items():
            graph.output(hidden[window], *self._boundary(stop, window))

    def write_head(self, graphs: dict[int, Graph]) -> None:
        head, decoder = QuantizedLayer.load(self._path("head")), self._decoder
        for window, graph in graphs.items():
            hidden = self._declare_hidden(graph, decoder.layers, window)
            if sink := self.sinks.get(decoder.layers - 1):
                hidden = emit_expansion(graph, hidden, sink, decoder.epsilon)
            logits = emit_head(graph, head, decoder, window, hidden)
            graph.output(logits, LOGITS, [1, window, decoder.vocab_size])


def write_graphs(
    *,
    quantized: Path,
    split: Path,
    context_length: int,
    prompt_window: int,
    output: Path,
) -> None:
    """Write a graph for each `Place`, and the weights that a part's two graphs share."""
    writer = _Writer(quantized, context_length)
    groups, count = read_json(split)["layers"], count_parts(split)
    output.mkdir()
    first_group = count - len(groups)
    if first_group == 1:
        embedding = QuantizedLayer.load(quantized / "embedding.safetensors")
        write_embedding_table(embedding, output / EMBEDDING_TABLE)
    for number in track(range(1, count + 1), "Writing graphs"):
        names = {prompt_window: Place("prompt", number, count), 1: Place("token", number, count)}
        with (output / f"weights_{number}_of_{count}.data").open("wb") as file:
            store = InitializerStore(file)
            graphs = {window: Graph(str(name), store) for window, name in names.items()}
            if number < first_group:
                writer.write_embedding(graphs)
            elif number == count:
                writer.write_head(graphs)
            else:
                writer.write_layers(graphs, *groups[number - first_group])
        for window, name in names.items():
            graphs[window].save(output / name.file)
    if writer.sinks:
        first = min(writer.sinks)
        write_sink(output, first, writer.sinks[first])
