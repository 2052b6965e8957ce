"""A prompt goes through a language model one graph at a time, with the CPU stages on this host.

The prompt graphs get a whole window. The token graphs then get its last token again, over the
cache of the others, so both must arrive at the same logits. Running state cannot give a token back,
so a hybrid's token graphs get the window's first token instead.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from npu_assets.base import files
from npu_assets.bundle.manifest import read_manifest
from npu_assets.devices.cases import Case, Tensors, add_recording, write_recording
from npu_assets.llm.arrange import arrange, leave_out_tower
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.metadata import Tensor, read_metadata
from npu_assets.qnn.network import Stage
from npu_assets.qnn.ports import State, slot_axis
from npu_assets.runtimes.genai import stages
from npu_assets.runtimes.genai.genai_config import CONFIG
from npu_assets.text.tokenizer import Tokenizer

PROMPT = "What is the capital of France?"


def _run_on_cpu(model: Path | bytes, feed: Tensors, folder: Path) -> dict[str, NDArray[Any]]:
    """Run a model once on the CPU. Inputs that `feed` lacks are state, which starts as zeros."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder.resolve())
    )
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = {
        given.name: feed[given.name] if given.name in feed else np.zeros(given.shape, np.uint8)
        for given in session.get_inputs()
    }
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def _run_cpu_stages(
    bundle: Path, network: DecoderNetwork, *appends: Sequence[int]
) -> dict[str, NDArray[Any]]:
    """Return what the CPU stages hand to the graphs for the last of `appends`."""
    values: dict[str, NDArray[Any]] = {}
    buffers = stages.locate_state_buffers(network)
    for tokens in appends:
        feed = {each.past: values[each.present] for each in buffers if each.present in values}
        feed[stages.GENAI_TOKENS] = np.array([tokens], np.int32)
        values = _run_on_cpu(bundle / stages.POSITIONS_FILE, feed, bundle)
    return values | _run_on_cpu(bundle / stages.QUANTIZER_FILE, values, bundle)


def _make_past_cache(state: State, earlier: Tensors) -> NDArray[Any]:
    """Return a KV cache input with all but the last token of the prompt graph's, if it ran."""
    past = np.full(state.read.shape, state.read.zero_point, state.read.dtype)
    if state.write and state.write.name in earlier:
        given, axis = earlier[state.write.name], slot_axis(state.kind)
        slots = (*[slice(None)] * axis, slice(given.shape[axis] - 1))
        past[slots] = given[slots]
    return past


def run_graph_chain(
    bundle: Path, run: Callable[[Stage, Tensors], Tensors], cpu_stages: Path | None = None
) -> Iterator[Case]:
    """Take a prompt through each graph with `run`, and yield its inputs and outputs.

    `cpu_stages` is a folder with GenAI's CPU stages, for a bundle that may lack them.
    """
    manifest = read_manifest(bundle)
    names = [name for name in manifest.files if name.endswith(".bin")]
    binaries = {name: read_metadata((bundle / name).with_suffix(".json")) for name in names}
    network = arrange(leave_out_tower(binaries), manifest.model["context_length"])
    cpu_stages = cpu_stages or bundle
    prompt = (Tokenizer(cpu_stages).ask(PROMPT) * network.window)[-network.window :]
    earlier: Tensors = {}
    singly = [prompt[:1]] if network.running_state else [prompt[:-1], prompt[-1:]]
    for chain, appends in ((network.prompt, [prompt]), (network.token, singly)):
        values = _run_cpu_stages(cpu_stages, network, *appends)
        for stage in chain:
            available = values | {
                state.read.name: _make_past_cache(state, earlier) for state in stage.states
            }
            inputs = {port.name: available[port.name] for port in stage.inputs}
            outputs = run(stage, inputs)
            values |= outputs
            yield Case(stage.name, stage.binary, stage.graph, inputs, outputs)
        earlier = {} if network.running_state else values


def _extract_npu_graph(path: Path, stage: Stage) -> bytes:
    """Return a twin's stage without the nodes that keep the KV cache, as it was compiled."""
    model = onnx.load(path, load_external_data=False)
    graph, given = model.graph, {tensor.name for tensor in stage.graph.inputs}
    needed, kept = {tensor.name for tensor in stage.graph.outputs}, []
    for node in reversed(graph.node):
        if (needed - given).intersection(node.output):
            kept.append(node)
            needed.update(node.input)

    def declare(tensors: Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
        kind = onnx.helper.np_dtype_to_tensor_dtype
        return [
            onnx.helper.make_tensor_value_info(t.name, kind(np.dtype(t.dtype)), t.shape)
            for t in tensors
        ]

    sides = declare(stage.graph.inputs), declare(stage.graph.outputs)
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    graph.CopyFrom(onnx.helper.make_graph(kept[::-1], graph.name, *sides, weights))
    return bytes(model.SerializeToString())


def record(
    *, bundle: Path, twin: Path, min_sqnr_db: float, tower: Path | None = None, output: Path
) -> None:
    """Record what the twin's graphs take and give, under the names of the bundle's graphs.

    `tower` is such a recording of a vision tower, which is added.
    """
    pipeline = files.read_json(twin / CONFIG)["model"]["decoder"]["pipeline"][0]

    def run(stage: Stage, inputs: Tensors) -> Tensors:
        return _run_on_cpu(
            _extract_npu_graph(twin / pipeline[stage.name]["filename"], stage), inputs, twin
        )

    write_recording(output, run_graph_chain(bundle, run, twin), min_sqnr_db, by_row=True)
    if tower:
        add_recording(output, tower)
