"""The write_graphs step: a prompt graph and a token graph for each part."""

from pathlib import Path

from npu_assets.base.files import read_json
from npu_assets.base.progress import track
from npu_assets.graphs.binaries import count_parts
from npu_assets.graphs.npu_decoder import MASK_GAP, Block, Positions
from npu_assets.graphs.qdq import Encoding, Graph, Store, Tensor, wide
from npu_assets.llm.layout import COS, MASK, SIN
from npu_assets.models.architecture import LayerSpec, read_decoder
from npu_assets.models.rope import SLIDING, ropes_of
from npu_assets.qnn.graph_names import Place
from npu_assets.quantize.quantized import Piece, read_limits


class _Writer:
    def __init__(self, quantized: Path, context_length: int, longest: int) -> None:
        self._folder, self._context_length = quantized, context_length
        self._decoder = decoder = read_decoder(quantized)
        limits = [read_limits(self._path(f"layer_{i}")) for i in range(decoder.layers)]
        # Entry i is the encoding of the hidden state that enters layer i.
        self._hidden = [wide(read_limits(self._path("embedding"))["embedded"])]
        self._hidden += [wide(layer["after_down"]) for layer in limits]
        # The floor takes the highest score of any layer to the bottom of that layer's range.
        floor = 2 * max(layer["scores"] for layer in limits) + MASK_GAP
        self._mask = Encoding(floor / 65535, 65535)
        ropes = ropes_of(decoder.config, decoder.head_size).values()
        self._rope = {rope.prefix: wide(float(rope.tables(1)[0].max())) for rope in ropes}
        self._longest = longest

    def _path(self, piece: str) -> Path:
        return self._folder / f"{piece}.safetensors"

    def _boundary(self, layer: int, window: int) -> tuple[str, list[int]]:
        name = f"hidden_{layer - 1}" if layer else "embedding"
        return name, [1, window, self._decoder.hidden_size]

    def _enter(self, graph: Graph, layer: int, window: int) -> Tensor:
        return graph.input(*self._boundary(layer, window), self._hidden[layer])

    def _blocks(self, name: str, graphs: dict[int, Graph]) -> list[Block]:
        piece = Piece.load(self._path(name))
        return [Block(graph, self._decoder, size, name, piece) for size, graph in graphs.items()]

    def embedding(self, graphs: dict[int, Graph]) -> None:
        for block in self._blocks("embedding", graphs):
            ids = block.graph.integer_input("input_ids", [1, block.window])
            block.graph.output(block.embedding(ids), *self._boundary(0, block.window))

    def _positions(self, graph: Graph, window: int, spec: LayerSpec) -> Positions:
        rows = []
        if rope := spec.rope:
            shape, encoding = [1, 1, window, rope.size // 2], self._rope[rope.prefix]
            rows = [graph.input(rope.prefix + name, shape, encoding) for name in (COS, SIN)]
        name = SLIDING + MASK if spec.slides_in(self._longest) else MASK
        mask = graph.input(name, [1, 1, window, self._context_length], self._mask)
        return Positions(tuple(rows), mask, self._context_length)

    def layers(self, graphs: dict[int, Graph], start: int, stop: int) -> None:
        hidden = {window: self._enter(graph, start, window) for window, graph in graphs.items()}
        for index in range(start, stop):
            for block in self._blocks(f"layer_{index}", graphs):
                window = block.window
                at = self._positions(block.graph, window, self._decoder.specs[index])
                hidden[window] = block.layer(hidden[window], index, at)
        for window, graph in graphs.items():
            graph.output(hidden[window], *self._boundary(stop, window))

    def head(self, graphs: dict[int, Graph]) -> None:
        for block in self._blocks("head", graphs):
            logits = block.head(self._enter(block.graph, self._decoder.layers, block.window))
            block.graph.output(logits, "logits", [1, block.window, self._decoder.vocab_size])


def write_graphs(
    *,
    quantized: Path,
    split: Path,
    context_length: int,
    prompt_window: int,
    longest: int | None = None,
    output: Path,
) -> None:
    """Write a graph for each `Place`, and the weights that a part's two graphs share.

    The graphs of all contexts take the encodings of the `longest`.
    """
    writer = _Writer(quantized, context_length, longest or context_length)
    groups, count = read_json(split)["layers"], count_parts(split)
    output.mkdir()
    for number in track(range(1, count + 1), "Writing graphs"):
        names = {prompt_window: Place("prompt", number, count), 1: Place("token", number, count)}
        with (output / f"weights_{number}_of_{count}.data").open("wb") as file:
            store = Store(file)
            graphs = {window: Graph(str(name), store) for window, name in names.items()}
            if number == 1:
                writer.embedding(graphs)
            elif number == count:
                writer.head(graphs)
            else:
                writer.layers(graphs, *groups[number - 2])
        for window, name in names.items():
            graphs[window].save(output / name.file)
