"""This module finds the operators that the NPU leaves on the CPU, or cannot compile."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx_ir as ir

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import Offload
from npu_assets.boards.onnx import graphs, storage
from npu_assets.boards.onnx.high_rank import MAX_RANK, has_too_many_axes
from npu_assets.config.chips import Chip

_NAMES_SHOWN = 8


def list_cpu_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the operators that a compiled model leaves on the CPU.

    Our own nodes follow a refused operator to the CPU, and count only when they are alone.
    """
    left = [graphs.unwrap_operator(node) for node in model.graph if node.op_type != "EPContext"]
    return [node for node in left if not graphs.is_ours(node)] or left


def _count_by_type(nodes: list[ir.Node], partitions: int) -> Offload:
    counts = Counter(node.op_type for node in nodes)
    return Offload(partitions=partitions, cpu_operators=dict(sorted(counts.items())))


def count_offload(model: ir.Model) -> Offload:
    """Count a compiled model's NPU partitions and CPU operators."""
    partitions = sum(node.op_type == "EPContext" for node in model.graph)
    return _count_by_type(list_cpu_nodes(model), partitions)


def find_refused_operators(left: Iterable[str], source: ir.Graph) -> list[ir.Node]:
    """Return the user's operators among the nodes named, or else those that these nodes serve."""
    names = {name.partition("/duplicated")[0] for name in left}
    nodes = [node for node in source if {node.name, graphs.unwrap_operator(node).name} & names]
    refused = [node for node in map(graphs.unwrap_operator, nodes) if not graphs.is_ours(node)]
    consumers = graphs.map_consumers(source)

    def list_successors(node: ir.Node) -> list[ir.Node]:
        return [consumer for value in node.outputs for consumer in consumers[value]]

    for list_neighbours in (list_successors, ir.Node.predecessors):
        reached = nodes
        while reached and not refused:
            reached = list(dict.fromkeys(n for node in reached for n in list_neighbours(node)))
            refused = [node for node in reached if not graphs.is_ours(node)]
    return refused


def describe_refusal(compiled: Path, source: Path, chip: Chip, precision: str) -> str:
    """Name the operators of `source` that the model at `compiled` leaves on the CPU."""
    left = list_cpu_nodes(storage.open_model(compiled))
    graph = storage.open_model(source).graph
    nodes = find_refused_operators(map(graphs.get_name, left), graph) or left
    names = list(map(graphs.describe_node, nodes))
    print("Refused:", *names, sep="\n  ")
    unshown = len(names) - _NAMES_SHOWN
    more = f", and {unshown} more in the log" if unshown > 0 else ""
    counts = _count_by_type(nodes, 0).describe_cpu_operators()
    too_wide = any(map(has_too_many_axes, nodes))
    cause = f" Some have tensors of over {MAX_RANK} axes, which no NPU takes." if too_wide else ""
    return (
        f"The NPU of {chip.name} refuses {counts} at precision {precision}:"
        f" {', '.join(names[:_NAMES_SHOWN])}{more}.{cause}"
    )


def find_first_failure(path: Path, compile_file: Callable[[Path], None], scratch: Path) -> str:
    """Bisect the model's prefixes to name the first operator that does not compile."""
    model = storage.open_model(path)
    storage.attach_weights(model, path.parent)
    graph = model.graph
    graphs.name_nodes(graph)
    results = list(graphs.map_operator_outputs(graph).items())

    def fails(count: int) -> bool:
        outputs = [name for _, names in results[:count] for name in names]
        prefix = ir.convenience.extract(graph, graph.inputs, outputs)
        file = scratch / "start.onnx"
        storage.save_model(ir.Model(prefix, ir_version=model.ir_version), file, external_data=True)
        try:
            compile_file(file)
        except BuildError:
            return True
        return False

    index = bisect_left(range(1, len(results)), True, key=fails)
    return graphs.describe_node(graph.node(results[index][0]))
