"""A wrapper runs a chain of graphs from context binaries, or in a twin from their ONNX nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

from npu_assets.base import files
from npu_assets.base.onnx_graph import Builder
from npu_assets.bundle.manifest import GraphRecord, PortRecord
from npu_assets.graphs.chains import list_parts
from npu_assets.qnn.metadata import Graph, Metadata, Tensor, read_metadata
from npu_assets.qnn.wrap import add_context_node, add_encoding
from npu_assets.runtimes.genai.twin import describe

TWIN_ENTRIES = {
    "session.disable_quant_qdq": "1",
    "session.disable_double_qdq_remover": "1",
    "session.intra_op.allow_spinning": "0",
}
"""With these, ONNX Runtime unpacks a twin's weights once, and still rounds every activation."""


def make_twin_options(threads: int) -> onnxruntime.SessionOptions:
    """Return the options for a twin's wrapper. With no `threads`, it takes every core."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for key, value in TWIN_ENTRIES.items():
        options.add_session_config_entry(key, value)
    return options


class Chain(Protocol):
    """A chain's graphs are linked by the names of their tensors."""

    @property
    def graphs(self) -> Mapping[str, Graph]:
        """Each graph by the name of its part, in running order."""

    def add_to(self, builder: Builder, fed: Mapping[str, str]) -> None:
        """Add the graphs' nodes. `fed` names, for some inputs, a value with the same bytes."""


def list_tensors(chain: Chain) -> dict[str, Tensor]:
    """Return the inputs and outputs of all the chain's graphs, by name."""
    return {t.name: t for graph in chain.graphs.values() for t in (*graph.inputs, *graph.outputs)}


def store(builder: Builder, real: str, tensor: Tensor, out: str = "") -> str:
    """Convert float32 values to the type and encoding of a graph's tensor, and give its name."""
    out = out or tensor.name
    if tensor.scale is None:
        return builder.op("Cast", real, to=TensorProto.FLOAT16, out=out)
    return builder.op("QuantizeLinear", real, *add_encoding(builder, tensor), out=out)


def load(builder: Builder, tensor: Tensor) -> str:
    """Convert a graph's output to float32."""
    if tensor.scale is None:
        return builder.op("Cast", tensor.name, to=TensorProto.FLOAT)
    return builder.op("DequantizeLinear", tensor.name, *add_encoding(builder, tensor))


@dataclass(frozen=True)
class CompiledChain:
    """This chain runs context binaries."""

    binaries: Mapping[str, Metadata]
    """Each binary's metadata by its file name, in running order."""

    @classmethod
    def read(cls, folder: Path, name: str) -> "CompiledChain":
        """Read the metadata of the chain `name` from a folder of its binaries' JSON files."""
        paths = list_parts(folder, name, ".json")
        return cls({f"{path.stem}.bin": read_metadata(path) for path in paths})

    @property
    def graphs(self) -> Mapping[str, Graph]:
        """Each graph by the name of its part, in running order."""
        return {Path(name).stem: binary.graphs[0] for name, binary in self.binaries.items()}

    @property
    def build_id(self) -> str:
        """The QAIRT build that compiled the binaries."""
        return next(iter(self.binaries.values())).build_id

    def add_to(self, builder: Builder, fed: Mapping[str, str]) -> None:
        """Add an EPContext node for each graph."""
        for name, graph in self.graphs.items():
            own = {tensor.name: fed[tensor.name] for tensor in graph.inputs if tensor.name in fed}
            add_context_node(builder, graph, f"{name}.bin", self.build_id, own)
            for tensor in graph.outputs:
                builder.declare(tensor.name, tensor.dtype, tensor.shape)

    def list_records(self) -> list[GraphRecord]:
        """Return what a manifest says of the graphs."""
        return [
            GraphRecord(
                binary=f"{name}.bin",
                graph=graph.name,
                inputs=[PortRecord(name=tensor.name, role="data") for tensor in graph.inputs],
                outputs=[PortRecord(name=tensor.name, role="data") for tensor in graph.outputs],
            )
            for name, graph in self.graphs.items()
        ]


def _widen_to_float32(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield an fp16 graph's nodes as a CPU runs them quickly.

    Every sum is still rounded to fp16, so a residual stream that overflows does so here too.
    """

    def name_wide(name: str) -> str:
        return f"{graph.name}_float32_{name}"

    def widen(name: str) -> onnx.NodeProto:
        return helper.make_node("Cast", [name], [name_wide(name)], to=TensorProto.FLOAT)

    halves = {t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT16}
    halves.update(value.name for value in graph.input)
    yield from map(widen, sorted(halves))
    outputs = {value.name for value in graph.output}
    for node in graph.node:
        [result] = node.output
        node.input[:] = [name_wide(name) if name in halves else name for name in node.input]
        halves.add(result)
        is_rounded = node.op_type == "Add" or result in outputs
        node.output[0] = f"{result}_exact" if is_rounded else name_wide(result)
        yield node
        if is_rounded:
            yield helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT16)
            yield widen(result)


class TwinChain:
    """This chain runs the graphs that were compiled, on the CPU."""

    def __init__(self, folder: Path, name: str) -> None:
        self._paths = list_parts(folder, name, ".onnx")
        self.graphs: Mapping[str, Graph] = {
            graph.name: describe(graph).graphs[0] for graph in self._load_graphs()
        }

    def _load_graphs(self) -> Iterator[onnx.GraphProto]:
        return (onnx.load(path, load_external_data=False).graph for path in self._paths)

    def add_to(self, builder: Builder, fed: Mapping[str, str]) -> None:
        """Add the graphs' own nodes, which refer to the files of `link_weights`."""
        for name, tensor in list_tensors(self).items():
            if name in fed:
                builder.op("Reshape", fed[name], tensor.shape, out=name)
        for graph in self._load_graphs():
            is_fp16 = graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT16
            builder.graph.node.extend(_widen_to_float32(graph) if is_fp16 else graph.node)
            builder.graph.initializer.extend(graph.initializer)

    def link_weights(self, folder: Path) -> None:
        """Put the graphs' weights in a twin's folder."""
        for path in self._paths:
            files.link(path.with_suffix(".data"), folder / f"{path.stem}.data")


class TracedWrapper:
    """This runs a twin's wrapper, and also shows what enters and leaves each graph within it."""

    def __init__(self, wrapper: Path, chain: Chain) -> None:
        model = onnx.load(wrapper, load_external_data=False)
        shown = {value.name for value in (*model.graph.input, *model.graph.output)}
        hidden = (name for name in list_tensors(chain) if name not in shown)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
        options = make_twin_options(threads=1)
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(wrapper.parent.resolve())
        )
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(self, values: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Take the wrapper's inputs from `values`, and return them with all that it shows."""
        feed = {given.name: values[given.name] for given in self._session.get_inputs()}
        names = [output.name for output in self._session.get_outputs()]
        return feed | dict(zip(names, self._session.run(names, feed), strict=True))


def find_link_faults(binaries: Mapping[str, Metadata]) -> Iterator[str]:
    """Name each tensor that two binaries hold under one name, but in different forms."""
    first: dict[str, tuple[str, Tensor]] = {}
    for name, binary in binaries.items():
        for tensor in (t for graph in binary.graphs for t in (*graph.inputs, *graph.outputs)):
            holder, other = first.setdefault(tensor.name, (name, tensor))
            if other != tensor:
                yield (
                    f"{tensor.name} is {list(tensor.shape)} {tensor.encoding} in {name}, but"
                    f" {list(other.shape)} {other.encoding} in {holder}."
                )
