"""What the CPU does at Llama 3.2 3B's shape and context 4096.

GenAI runs the real pipeline, with graphs that compute nothing in the place of the binaries.
"""

import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from local_large import LLAMA_3B
from measure import print_table
from npu_assets.base import files
from npu_assets.base.onnx_graph import Builder
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.metadata import Graph, Tensor
from npu_assets.qnn.network import Stage
from npu_assets.qnn.ports import assign_role
from npu_assets.qnn.tensor_names import COS, LOGITS, MASK, SIN, TOKEN_IDS
from npu_assets.runtimes.genai import stages
from npu_assets.runtimes.genai.cache import wrap_with_cache
from npu_assets.runtimes.genai.genai_config import CONFIG, make_genai_config
from npu_assets.text.token_ids import TokenIds

_LAYERS, _HEADS, _SIZE, _VOCABULARY, _WINDOW = 28, 8, 128, 128256, 128
_CONTEXT, _ROUNDS = 4096, 5
_IDS = TokenIds(bos=1, eos=[2], pad=3)


def _stage(name: str, window: int, context: int) -> Stage:
    def tensor(name: str, dtype: str, *shape: int) -> Tensor:
        return Tensor(name=name, dtype=dtype, shape=shape, scale=0.01, zero_point=128)

    def cache(end: str, slots: int) -> Iterator[Tensor]:
        for layer in range(_LAYERS):
            yield tensor(f"past_key_{layer}_{end}", "uint8", _HEADS, 1, _SIZE, slots)
            yield tensor(f"past_value_{layer}_{end}", "uint8", _HEADS, 1, slots, _SIZE)

    inputs = (
        Tensor(name=TOKEN_IDS, dtype="int32", shape=(1, window)),
        tensor(MASK, "uint16", 1, 1, window, context),
        *(tensor(name, "uint16", 1, 1, window, _SIZE // 2) for name in (COS, SIN)),
        *cache("in", context - window),
    )
    outputs = (tensor(LOGITS, "uint16", 1, window, _VOCABULARY), *cache("out", window))
    return Stage(name=name, binary="", graph=Graph(name=name, inputs=inputs, outputs=outputs))


def _idle_graph(builder: Builder, fed: Mapping[str, str], graph: Graph) -> None:
    """Each output is made anew, as the NPU's would be, and waits for the cache that it follows."""
    for tensor in graph.outputs:
        if assign_role(tensor).state:
            past = builder.op("Reshape", fed[tensor.name.replace("_out", "_in")], [-1])
            first = builder.op("Slice", past, [0], [math.prod(tensor.shape)])
            builder.op("Reshape", first, tensor.shape, out=tensor.name)
        else:
            builder.op("Expand", np.zeros(_VOCABULARY, np.uint16), tensor.shape, out=tensor.name)


def _write_pipeline(folder: Path, context: int) -> None:
    prompt, token = _stage("prompt", _WINDOW, context), _stage("token", 1, context)
    network = DecoderNetwork(
        context=context,
        window=_WINDOW,
        build_id="",
        phases={"prompt": (prompt,), "token": (token,)},
    )
    folder.mkdir(exist_ok=True)
    stages.make_position_processor(network, LLAMA_3B).save(folder / stages.POSITIONS_FILE)
    stages.make_quantizer(network).save(folder / stages.QUANTIZER_FILE)
    stages.make_dequantizer(network).save(folder / stages.DEQUANTIZER_FILE)
    for stage in network.stages:
        idle = partial(_idle_graph, graph=stage.graph)
        wrap_with_cache(network, stage, idle).save(folder / stage.wrapper)
    session = {"intra_op_num_threads": 1}
    files.write_json(folder / CONFIG, make_genai_config(network, _IDS, folder, session))


def _milliseconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return 1000 * (time.process_time() - start)


def _costs(folder: Path) -> dict[str, float]:
    """Medians, in a process of its own. Each conversation has a long prompt and a second turn."""
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    starts, windows, tokens, generators = [], [], [], list[Any]()
    for _ in range(3):
        generators.clear()
        params = og.GeneratorParams(model)
        starts.append(_milliseconds(lambda: generators.append(og.Generator(model, params))))  # noqa: B023
        for count in (8, 4):
            append = partial(generators[0].append_tokens, [5] * _WINDOW)
            windows += [_milliseconds(append) for _ in range(count)]
            tokens += [_milliseconds(generators[0].generate_next_token) for _ in range(100)]
        del append
    return {
        f"A prompt window of {_WINDOW}, ms": statistics.median(windows),
        "A token, ms": statistics.median(tokens),
        "A new generator, ms": statistics.median(starts),
        "Resident memory, MB": psutil.Process().memory_info().rss / 1e6,
    }


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as name:
        _write_pipeline(Path(name), _CONTEXT)
        spawning = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
            rounds = list(pool.map(_costs, [Path(name)] * _ROUNDS))
    medians = {cost: statistics.median(each[cost] for each in rounds) for cost in rounds[0]}
    print_table(("CPU work", "Median"), [(cost, f"{value:.4g}") for cost, value in medians.items()])


if __name__ == "__main__":
    main()
