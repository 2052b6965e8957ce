"""The compile step makes a context binary with the QNN provider's own compiler."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import onnx

from npu_assets.base.errors import BuildError
from npu_assets.boards.interface import BINARY, Offload, check_fp16, read_prepared
from npu_assets.boards.onnx import control_flow, graphs, model_file
from npu_assets.config.chips import Chip
from npu_assets.qnn.compiler import compile_graphs

PARTIAL = "partial.onnx"
"""Where operators stay on the CPU: the provider's model, with an EPContext node for each run of
those that do not."""

_NAMES_SHOWN = 8


def list_cpu_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the operators that a compiled model leaves on the CPU.

    Our own nodes follow a refused operator to the CPU, and count only when they are alone.
    """
    left = [
        graphs.unwrap_operator(node) for node in model.graph.node if node.op_type != "EPContext"
    ]
    return [node for node in left if not graphs.is_ours(node)] or left


def _counted(nodes: list[onnx.NodeProto], partitions: int) -> Offload:
    kinds = Counter(node.op_type for node in nodes)
    return Offload(partitions=partitions, cpu_operators=dict(sorted(kinds.items())))


def count_offload(model: onnx.ModelProto) -> Offload:
    """Count a compiled model's NPU partitions and CPU operators."""
    return _counted(
        list_cpu_nodes(model), sum(node.op_type == "EPContext" for node in model.graph.node)
    )


def find_refused_operators(left: Iterable[str], source: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the user's operators among the nodes named, or else those that these nodes serve."""
    names = {name.partition("/duplicated")[0] for name in left}
    nodes = [n for n in source.node if {n.name, graphs.unwrap_operator(n).name} & names]
    own = [node for node in map(graphs.unwrap_operator, nodes) if not graphs.is_ours(node)]
    read, made = graphs.map_consumers(source), graphs.map_producers(source)

    def after(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [reader for name in node.output for reader in read[name]]

    def before(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [made[name] for name in node.input if name in made]

    for step in (after, before):
        reached = nodes
        while reached and not own:
            reached = [other for node in reached for other in step(node)]
            own = list({n.name: n for n in reached if not graphs.is_ours(n)}.values())
    return own


def _refusal(left: onnx.ModelProto, source: onnx.ModelProto, chip: Chip, precision: str) -> str:
    nodes = find_refused_operators(
        (node.name for node in list_cpu_nodes(left)), source.graph
    ) or list_cpu_nodes(left)
    names = list(map(graphs.describe_node, nodes))
    print("Refused:", *names, sep="\n  ")
    unshown = len(names) - _NAMES_SHOWN
    more = f", and {unshown} more in the log" if unshown > 0 else ""
    return (
        f"The NPU of {chip.name} refuses {_counted(nodes, 0).describe_cpu_operators()} at precision"
        f" {precision}: {', '.join(names[:_NAMES_SHOWN])}{more}."
    )


def _compile(path: Path, chip: Chip, environment: Path | None, folder: Path) -> None:
    """Write the binary and the provider's model there, unless all stays on the CPU."""
    left = folder / PARTIAL
    run = partial(
        compile_graphs,
        chip=chip,
        output=folder / BINARY,
        provider_model=left,
        environment=environment,
    )
    try:
        run([path])
    except BuildError:
        model = onnx.load(path, load_external_data=False)
        if not any(map(graphs.subgraphs, model.graph.node)):
            raise
        model_file.load_weights(model, path.parent)
        graphs.sort_nodes(model.graph)
        taken = control_flow.turn_constants_into_inputs(model.graph)
        opened = folder.parent / "opened.onnx"
        model_file.save_model(model, opened, apart=True)
        (folder / BINARY).unlink(missing_ok=True)
        run([opened])
        if left.exists():
            model = onnx.load(left)
            control_flow.restore_constants(model.graph, taken)
            left.write_bytes(model.SerializeToString())


def _first_to_fail(path: Path, chip: Chip, environment: Path | None, folder: Path) -> str:
    """Bisect the model's prefixes to name the first operator that does not compile."""
    model = onnx.load(path, load_external_data=False)
    model_file.load_weights(model, path.parent)
    graphs.name_nodes(model.graph)
    graphs.sort_nodes(model.graph)
    results = list(graphs.map_operator_outputs(model.graph).items())
    tried = folder / "tried"
    tried.mkdir()

    def fails(count: int) -> bool:
        start = graphs.copy_with_outputs(model, (n for _, names in results[:count] for n in names))
        graphs.drop_unused(start.graph)
        part = folder / "start.onnx"
        model_file.save_model(start, part, apart=True)
        try:
            _compile(part, chip, environment, tried)
        except BuildError:
            return True
        return False

    place = bisect_left(range(1, len(results)), True, key=fails)
    return next(graphs.describe_node(n) for n in model.graph.node if n.name == results[place][0])


def compile_model(
    *,
    prepared: Path,
    chip: Chip,
    allow_cpu_fallback: bool,
    environment: Path | None = None,
    output: Path,
) -> None:
    """Compile the prepared model, and name the operators that fail or that the NPU refuses."""
    about = read_prepared(prepared)
    check_fp16("fp16" if "fp16" in about.raised else about.precision, chip)
    output.mkdir()
    path, left = prepared / about.model.file, output / PARTIAL
    source = onnx.load(path, load_external_data=False)
    try:
        _compile(path, chip, environment, output)
    except BuildError as error:
        if "lack of memory" in str(error):
            raise
        print(error)
        raise BuildError(
            f"The compiler for {chip.name} fails at"
            f" {_first_to_fail(path, chip, environment, output.parent)}, at precision"
            f" {about.precision}. Replace that operator, or try another precision or chip. The"
            " compiler's own messages are in the log."
        ) from None
    if not (output / BINARY).exists():
        refusal = _refusal(source, source, chip, about.precision)
        raise BuildError(f"{refusal} That is all of them. Try another precision or chip.")
    model = onnx.load(left, load_external_data=False)
    if not list_cpu_nodes(model):
        left.unlink()
    elif not allow_cpu_fallback:
        raise BuildError(
            f"{_refusal(model, source, chip, about.precision)} Replace them, try another precision"
            " or chip, or set `allow_cpu_fallback: true` to run them on the CPU."
        )
