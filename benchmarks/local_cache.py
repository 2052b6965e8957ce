"""What the CPU does for each token at Llama 3.2 3B's shape: the three stages and cache upkeep.

GenAI runs the real pipeline, with graphs that compute nothing in the place of the binaries.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from local_large import LLAMA_3B, Row
from npu_assets.base import files
from npu_assets.base.onnx_graph import Builder
from npu_assets.genai import stages
from npu_assets.genai.cache import with_cache
from npu_assets.genai.genai_config import CONFIG, genai_config
from npu_assets.genai.generation import Model
from npu_assets.genai.tokenizer_files import TokenIds
from npu_assets.llm.layout import CACHE, COS, LOGITS, MASK, SIN, TOKENS, Layout, Stage
from npu_assets.qnn.metadata import Graph, Tensor

_LAYERS, _HEADS, _SIZE, _VOCABULARY, _WINDOW = 28, 8, 128, 128256, 128
_IDS = TokenIds(bos=1, eos=[2], pad=3)


def _stage(name: str, window: int, context: int) -> Stage:
    def tensor(name: str, dtype: str, *shape: int) -> Tensor:
        return Tensor(name=name, dtype=dtype, shape=shape, scale=0.01, zero_point=128)

    def cache(end: str, slots: int) -> Iterator[Tensor]:
        for layer in range(_LAYERS):
            yield tensor(f"past_key_{layer}_{end}", "uint8", _HEADS, 1, _SIZE, slots)
            yield tensor(f"past_value_{layer}_{end}", "uint8", _HEADS, 1, slots, _SIZE)

    inputs = (
        Tensor(name=TOKENS, dtype="int32", shape=(1, window)),
        tensor(MASK, "uint16", 1, 1, window, context),
        *(tensor(name, "uint16", 1, 1, window, _SIZE // 2) for name in (COS, SIN)),
        *cache("in", context - window),
    )
    outputs = (tensor(LOGITS, "uint16", 1, window, _VOCABULARY), *cache("out", window))
    return Stage(name=name, binary="", graph=Graph(name=name, inputs=inputs, outputs=outputs))


def _idle_graph(builder: Builder, graph: Graph) -> None:
    """Each output is made anew, as the NPU's would be, and waits for the cache that it follows."""
    for tensor in graph.outputs:
        if CACHE.fullmatch(tensor.name):
            past = builder.op("Reshape", tensor.name.replace("_out", "_in"), [-1])
            first = builder.op("Slice", past, [0], [math.prod(tensor.shape)])
            builder.op("Reshape", first, tensor.shape, out=tensor.name)
        else:
            builder.op("Expand", np.zeros(_VOCABULARY, np.uint16), tensor.shape, out=tensor.name)


def _write_pipeline(folder: Path, context: int) -> None:
    prompt, token = _stage("prompt", _WINDOW, context), _stage("token", 1, context)
    layout = Layout(context=context, window=_WINDOW, build_id="", prompt=(prompt,), token=(token,))
    folder.mkdir(exist_ok=True)
    stages.position_processor(layout, LLAMA_3B, _IDS).save(folder / stages.POSITIONS_FILE)
    stages.quantizer(layout).save(folder / stages.QUANTIZER_FILE)
    stages.dequantizer(layout).save(folder / stages.DEQUANTIZER_FILE)
    for stage in layout.stages:
        idle = partial(_idle_graph, graph=stage.graph)
        with_cache(layout, stage, idle).save(folder / stage.wrapper)
    session = {"intra_op_num_threads": 1}
    files.write_json(folder / CONFIG, genai_config(layout, _IDS, folder, session))


def _milliseconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return 1000 * (time.process_time() - start)


def _costs(folder: Path, context: int) -> tuple[float, float]:
    """Median CPU time for one token and for one prompt window."""
    _write_pipeline(folder, context)
    model, windows = Model(folder), []
    for _ in range(5):
        session = model.start()
        windows += [_milliseconds(partial(session.append, [5] * _WINDOW)) for _ in range(2)]
    reply = session.generate(200)
    tokens = [_milliseconds(reply.__next__) for _ in range(200)]
    return statistics.median(tokens), statistics.median(windows)


def rows(folder: Path) -> Iterator[Row]:
    short, long = (_costs(folder / f"context_{context}", context) for context in (512, 4096))
    names = "one token", f"a prompt window of {_WINDOW}"
    peers = "a sliding cache moves 235 MB", ""
    for name, at_512, at_4096, peer in zip(names, short, long, peers, strict=True):
        found = f"{at_4096:.2f} ms at context 4096, {at_4096 / at_512:.2f} times that at 512"
        yield f"CPU stages and cache upkeep at 3B's shape, {name}", found, peer
