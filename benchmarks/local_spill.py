"""What the compiler says that graphs of real shapes spill from the NPU's memory to main memory."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from measure import Row
from npu_assets.base import files
from npu_assets.config.chips import find_chip
from npu_assets.graphs.compile import compile_part
from npu_assets.graphs.writer import write_graphs
from npu_assets.models.architecture import read_decoder
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import parse_metadata
from npu_assets.quantize.frames.frame import FRAMED
from npu_assets.quantize.quantized import QuantizedLayer, QuantizedMatrix

_QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
_LAYERS, _CHIP, _GROUP = 6, "x2-elite", 8
_PEER = "AI Hub: prompt 1.9 MB, token 0; no DDR tensors"
_ACTIVATIONS = (
    *("attention_norm", "q", "k", "v", "q_unbiased", "k_unbiased", "v_unbiased"),
    *("q_rope", "k_rope", "key", "value", "scores", "attended", "o", "after_o"),
    *("mlp_norm", "gate", "up", "gated", "down", "after_down", "embedded", "norm", "head"),
)


def _write_quantized(folder: Path, config: dict[str, Any]) -> None:
    """Random 4-bit weights with frames. Ranges differ, so that no conversion drops out."""
    folder.mkdir()
    files.write_json(folder / "config.json", config)
    decoder, random = read_decoder(folder), np.random.default_rng(0)

    def matrix(rows: int, columns: int, bits: int) -> QuantizedMatrix:
        group, offsets = (_GROUP, columns // _GROUP) if bits == 4 else (0, 0)
        codes = random.integers(-8, 8, (rows, columns + offsets), np.int8)
        scales = random.uniform(1e-3, 2e-3, rows).astype(np.float32)
        return QuantizedMatrix(codes, scales, bits, group)

    def save(name: str, layer: QuantizedLayer) -> None:
        layer.activation_ranges = {activation: random.uniform(5, 20) for activation in _ACTIVATIONS}
        layer.activation_ranges |= {name + FRAMED: 20 for name in layer.matrices}
        layer.activation_ranges["attended"] = layer.activation_ranges["value"]
        layer.save(folder / f"{name}.safetensors")

    for name in ("embedding", "head"):
        save(name, QuantizedLayer({name: matrix(decoder.vocab_size, decoder.hidden_size, 8)}))
    for index in range(decoder.layers):
        matrices = {name: matrix(*shape, 4) for name, shape in decoder.shapes.items()}
        biases = {
            n: random.standard_normal(decoder.shapes[n][0], np.float32) for n in decoder.biased
        }
        save(f"layer_{index}", QuantizedLayer(matrices, biases))


def _figures(folder: Path) -> str:
    quantized, split, graphs, binary = (folder / name for name in ("q", "s", "g", "part"))
    _write_quantized(quantized, _QWEN_7B | {"num_hidden_layers": _LAYERS, "vocab_size": 256})
    files.write_json(split, {"layers": [[0, _LAYERS]]})
    write_graphs(
        quantized=quantized, split=split, context_length=4096, prompt_window=128, output=graphs
    )
    compile_part(
        graphs=[graphs],
        split=split,
        contexts=[4096],
        prompt_window=128,
        part="part2_of_3",
        chip=find_chip(_CHIP),
        output=binary,
    )
    [binary] = binary.glob("*.bin")
    compiled = parse_metadata(describe(binary), binary).graphs
    token, prompt = sorted(compiled, key=lambda graph: sum(x.nbytes for x in graph.outputs))

    def megabytes(size: int | None) -> str:
        return "unknown" if size is None else f"{size / 1e6:.3g} MB"

    return (
        f"prompt {megabytes(prompt.spill_fill_bytes)}, token {megabytes(token.spill_fill_bytes)};"
        f" DDR tensors {megabytes(prompt.ddr_tensor_bytes)} and {megabytes(token.ddr_tensor_bytes)}"
    )


def measure_spill(folder: Path) -> Row:
    """Compile one part of Qwen2.5 7B's shape, and return its spill-fill sizes."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        found = _figures(Path(scratch))
    return f"Spill-fill of {_LAYERS} layers of Qwen2.5 7B's shape for {_CHIP}", found, _PEER
