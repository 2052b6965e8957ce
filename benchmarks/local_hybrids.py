"""What the compiler says that one layer of each hybrid's real shape reads, and spills."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from measure import Row
from npu_assets.base import files
from npu_assets.config.chips import find_chip
from npu_assets.graphs.compile import TRAFFIC, compile_part
from npu_assets.graphs.writer import write_graphs
from npu_assets.models.architecture import read_decoder
from npu_assets.models.blocks.layer import make_blocks, run_layer
from npu_assets.models.mixers import Shapes
from npu_assets.models.reference import make_rope_tables
from npu_assets.models.tensors import Floats
from npu_assets.models.weights import Layer
from npu_assets.qnn.inspect import describe
from npu_assets.qnn.metadata import parse_metadata
from npu_assets.quantize.numpy_ops import NumpyOps
from npu_assets.quantize.observer import Observer
from npu_assets.quantize.quantized import QuantizedLayer
from npu_assets.quantize.ranges import choose_ranges
from npu_assets.quantize.rotation import rotate_layer
from npu_assets.quantize.rounding import round_to_int8

_CHIP, _CONTEXT, _WINDOW, _VOCABULARY, _TOKENS = "x-elite", 2048, 64, 256, 8
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
_GRANITE4 = {"model_type": "granitemoehybrid", "num_local_experts": 0, "num_key_value_heads": 4}
# The first layer of each is measured. A model needs attention, so some have a second.
SHAPES: dict[str, dict[str, Any]] = {
    "Gemma 3 1B, sliding window": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention"],
        "sliding_window": 512,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
    "Granite 4 350M, attention": _GRANITE4
    | {
        "layer_types": ["attention"],
        "position_embedding_type": "rope",
        "hidden_size": 1024,
        "shared_intermediate_size": 2048,
        "num_attention_heads": 16,
    },
    "Granite 4 H 1B, Mamba2": _GRANITE4
    | {
        "layer_types": ["mamba", "attention"],
        "hidden_size": 1536,
        "shared_intermediate_size": 4096,
        "num_attention_heads": 12,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
    "LFM2 1.2B, convolution": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "hidden_size": 2048,
        "block_ff_dim": 12288,
        "num_attention_heads": 32,
    },
    "Qwen3.5 2B, delta rule": _QWEN3_5 | {"layer_types": ["linear_attention", "full_attention"]},
    "Qwen3.5 2B, attention": _QWEN3_5 | {"layer_types": ["full_attention"]},
}


def _draw(shapes: Shapes) -> dict[str, Floats]:
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        for name, shape in shapes.items()
    }


def _write_quantized(folder: Path, config: dict[str, Any]) -> None:
    """Write random 8-bit weights, with the ranges that a few random tokens give them."""
    folder.mkdir()
    sizes = {"num_hidden_layers": len(config["layer_types"]), "vocab_size": _VOCABULARY}
    files.write_json(folder / "config.json", config | sizes)
    decoder = read_decoder(folder)
    hidden = decoder.hidden_size
    for name, matrix in _draw(dict.fromkeys(("embedding", "head"), (_VOCABULARY, hidden))).items():
        ranges = {"embedded": 1.0, "norm": hidden**0.5, "head": 10.0}
        ends = QuantizedLayer({name: round_to_int8(matrix)}, activation_ranges=ranges)
        ends.save(folder / f"{name}.safetensors")
    for index, spec in enumerate(decoder.specs):
        norms = {
            name: np.ones(decoder.head_size if name in "qk" else hidden, np.float32)
            for name in decoder.family.norms.keys() & {"attention", "mlp", *spec.shapes}
        }
        layer = Layer(_draw({**spec.shapes}), {}, norms, _draw(spec.mixer.list_parameters()))
        layer = rotate_layer(layer, decoder, spec)
        observer = Observer(spec.rope.size if spec.rope else 0)
        ops = NumpyOps(decoder, spec, layer, *make_rope_tables(spec, _TOKENS), observer)
        run_layer(make_blocks(decoder, index), ops, _draw({"x": (_TOKENS, hidden)})["x"])
        matrices = {name: round_to_int8(matrix) for name, matrix in layer.matrices.items()}
        others = layer.biases, layer.norm_weights, choose_ranges(observer), layer.parameters
        QuantizedLayer(matrices, *others).save(folder / f"layer_{index}.safetensors")


def _measure_layer(folder: Path, config: dict[str, Any]) -> str:
    quantized, split, graphs, part = (folder / name for name in ("q", "s", "g", "part"))
    _write_quantized(quantized, config)
    files.write_json(split, {"layers": [[0, 1]]})
    write_graphs(
        quantized=quantized,
        split=split,
        context_length=_CONTEXT,
        prompt_window=_WINDOW,
        output=graphs,
    )
    compile_part(
        graphs=[graphs],
        split=split,
        contexts=[_CONTEXT],
        prompt_window=_WINDOW,
        part="part2_of_3",
        chip=find_chip(_CHIP),
        output=part,
    )
    [binary] = part.glob("*.bin")
    compiled = parse_metadata(describe(binary), binary).graphs
    spilled = sum(graph.spill_fill_bytes or 0 for graph in compiled)
    prompt, token = files.read_json(part / TRAFFIC)["graphs"]
    return (
        f"a token reads {token['read'] / 1e6:.1f} MB, for {token['needed'] / 1e6:.1f} MB of weights"
        f" and state; a window reads {prompt['read'] / 1e6:.1f} MB; spill-fill {spilled} bytes"
    )


def measure_layers(folder: Path) -> Iterator[Row]:
    """Compile one layer of each shape at `w8a16`, and yield what its graphs read and spill."""
    for name, config in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield f"One layer of {name}", _measure_layer(Path(scratch), config), ""
