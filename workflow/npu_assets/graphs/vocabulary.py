"""The operators of the two parts that have a row for each token: the embedding and the head."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np

from npu_assets.graphs.qdq import Encoding, Graph, Tensor, uint8_encoding, uint16_encoding
from npu_assets.models.architecture import Decoder
from npu_assets.quantize.frames.frame import read_frame
from npu_assets.quantize.quantized import QuantizedLayer

_LONGEST_FOLDED_ROW, _SHORTEST_FOLDED_ROW = 256, 32
_TABLE_ROWS = 4096


def emit_embedding(graph: Graph, embedding: QuantizedLayer, token_ids: str) -> Tensor:
    """Look up 8-bit rows, convert them to 16 bits, and multiply each by its own scale."""
    table = embedding.matrices["embedding"]
    unsigned = table.codes.view(np.uint8) ^ 128
    codes = graph.constant("embedding_rows", unsigned, uint8_encoding(1))
    rows = graph.convert(graph.op("Gather", [codes, token_ids], codes.encoding), uint16_encoding(1))
    row_peaks = 127 * table.scales[:, None]
    encoding = Encoding(float(row_peaks.max()) / 65535, 0)
    sizes = graph.constant("embedding_sizes", encoding.encode(row_peaks), encoding)
    factors = graph.op("Gather", [sizes, token_ids], encoding)
    return graph.op(
        "Mul", [rows, factors], uint16_encoding(embedding.activation_ranges["embedded"])
    )


def write_embedding_table(embedding: QuantizedLayer, path: Path) -> None:
    """Write each token's row as the first layer takes it, for a runtime to look up on the CPU."""
    table = embedding.matrices["embedding"]
    encoding = uint16_encoding(embedding.activation_ranges["embedded"])
    with path.open("wb") as file:
        for start in range(0, len(table.codes), _TABLE_ROWS):
            rows = slice(start, start + _TABLE_ROWS)
            encoding.encode(table.codes[rows] * table.scales[rows, None]).tofile(file)


def emit_head(
    graph: Graph, head: QuantizedLayer, decoder: Decoder, window: int, hidden: Tensor
) -> Tensor:
    """Normalise the residual stream, and project it to logits."""
    ranges = head.activation_ranges
    normed = graph.rms_norm(
        hidden, decoder.hidden_size, decoder.epsilon, uint16_encoding(ranges["norm"])
    )
    matrix = head.matrices["head"]
    if matrix.group:
        encoding = uint16_encoding(ranges["norm"] * read_frame(matrix.group).gain)
        normed = graph.apply_frame(normed, matrix.group, window, encoding)
    # Cut by its outputs, like other large matrices, the head spills when they are joined.
    weights = graph.weights("head", matrix)
    logits = graph.op("MatMul", [normed, weights], uint16_encoding(ranges["head"]))
    return logits if window > 1 else _fold_and_unfold(graph, logits, decoder.vocab_size)


def _fold_and_unfold(graph: Graph, logits: Tensor, size: int) -> Tensor:
    """One long row is written out in tiles that are mostly padding, unless it is folded first.

    It is folded in halves, since the compiler would undo a plain pair of reshapes.
    """
    row = math.gcd(size, _LONGEST_FOLDED_ROW)
    if not _SHORTEST_FOLDED_ROW <= row < size:
        return logits
    spans = pairwise((0, size // row // 2 * row, size))
    halves = [graph.reshape(graph.slice(logits, 2, *span), 1, -1, row) for span in spans]
    return graph.reshape(graph.concat(halves, 1), 1, 1, size)
