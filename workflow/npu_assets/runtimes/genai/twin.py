"""The twin step writes the bundle's pipeline with a CPU graph in the place of each binary."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from npu_assets.base import files
from npu_assets.base.onnx_graph import Builder
from npu_assets.config.runtime import Runtime
from npu_assets.graphs.qdq import InitializerStore
from npu_assets.llm.consistency import arrange_and_check
from npu_assets.models.checkpoint_config import read_config
from npu_assets.qnn.metadata import Graph, Metadata, Tensor
from npu_assets.qnn.tensor_names import EMBEDDING_TABLE
from npu_assets.runtimes.genai.cache import wrap_with_cache
from npu_assets.runtimes.genai.cpu_graph import rewrite_for_cpu
from npu_assets.runtimes.genai.genai_config import CONFIG, make_genai_config, set_sampling
from npu_assets.runtimes.genai.stages import save_stages
from npu_assets.text import token_ids
from npu_assets.text.generation_defaults import choose_sampling

# Optimisation would fuse QDQ groups into CPU kernels that round otherwise.
_SESSION = {
    "provider_options": [],
    "graph_optimization_level": "ORT_DISABLE_ALL",
    "intra_op_num_threads": 0,  # every core, where GenAI would take half of them
    "session.intra_op.allow_spinning": "0",
}


def describe(graph: onnx.GraphProto) -> Metadata:
    """Return what a context binary compiled from `graph` would say about itself."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    encodings = {
        node.input[0] if node.op_type == "DequantizeLinear" else node.output[0]: node.input[1:]
        for node in graph.node
        if node.op_type in ("QuantizeLinear", "DequantizeLinear")
    }

    def tensor(value: onnx.ValueInfoProto) -> Tensor:
        kind = value.type.tensor_type
        numbers = [
            numpy_helper.to_array(constants[n]).item() for n in encodings.get(value.name, ())
        ]
        return Tensor(
            name=value.name,
            dtype=helper.tensor_dtype_to_np_dtype(kind.elem_type).name,
            shape=tuple(axis.dim_value for axis in kind.shape.dim),
            **dict(zip(("scale", "zero_point"), numbers, strict=False)),
        )

    inputs, outputs = tuple(map(tensor, graph.input)), tuple(map(tensor, graph.output))
    return Metadata(graphs=(Graph(name=graph.name, inputs=inputs, outputs=outputs),))


def _inline(builder: Builder, fed: Mapping[str, str], graph: onnx.GraphProto) -> None:
    for value in (value for value in graph.input if value.name in fed):
        shape = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        builder.op("Reshape", fed[value.name], shape, out=value.name)
    builder.graph.node.extend(graph.node)
    builder.graph.initializer.extend(graph.initializer)


def write_twin(*, graphs: Path, checkpoint: Path, tokenizer: Path, output: Path) -> None:
    """Write a folder in which stock GenAI runs the quantised graphs on the CPU."""
    output.mkdir()
    paths = sorted(graphs.glob("*.onnx"))
    models = {path.name: onnx.load(path, load_external_data=False).graph for path in paths}
    described = {name: describe(graph) for name, graph in models.items()}
    network = arrange_and_check(described, read_config(checkpoint))
    save_stages(network, checkpoint, output)
    if network.embedding_ports:
        files.link(graphs / EMBEDDING_TABLE, output / EMBEDDING_TABLE)
    config = make_genai_config(network, token_ids.read_token_ids(tokenizer), output, _SESSION)
    set_sampling(config, token_ids.read_default_sampling(tokenizer))
    for number, pair in enumerate(zip(network.prompt, network.token, strict=True), 1):
        with (output / f"weights_{number}_of_{len(network.token)}.data").open("wb") as file:
            store = InitializerStore(file)
            for stage in pair:
                graph = rewrite_for_cpu(models[stage.binary], stage.inputs, graphs, store)
                wrap_with_cache(network, stage, partial(_inline, graph=graph)).save(
                    output / stage.binary
                )
                config["model"]["decoder"]["pipeline"][0][stage.name]["filename"] = stage.binary
    files.write_json(output / CONFIG, config)
    for name in token_ids.FILES:
        files.copy(tokenizer / name, output / name)


def write_sampling_twin(*, twin: Path, tokenizer: Path, runtime: Runtime, output: Path) -> None:
    """Write `twin` again with the entry's `runtime.sampling`, which its checks do not depend on."""
    output.mkdir()
    for path in files.members(twin):
        if path.name != CONFIG:
            files.link(path, output / path.name)
    config, default = files.read_json(twin / CONFIG), token_ids.read_default_sampling(tokenizer)
    set_sampling(config, choose_sampling(runtime.sampling, default))
    files.write_json(output / CONFIG, config)
