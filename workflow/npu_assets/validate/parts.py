"""The graphs of one part run alone here: against the float model, and on the emulator.

A part gets the float model's hidden state, so a fault shows in the part that has it, however
much or little of it reaches the logits.
"""

import math
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.base.progress import say, track
from npu_assets.bundle.results import Check, judge, skip, write_checks
from npu_assets.config.chips import Chip
from npu_assets.fetch.environments import prefer_packages_of
from npu_assets.graphs.sink import read_sink
from npu_assets.models.architecture import read_decoder
from npu_assets.models.reference import trace_float_model
from npu_assets.models.rope import read_ropes
from npu_assets.models.tensors import Floats
from npu_assets.qnn.compiler import make_compile_options
from npu_assets.qnn.emulator import one_cpu
from npu_assets.qnn.graph_names import PHASES, Phase, Place
from npu_assets.qnn.metadata import Tensor
from npu_assets.qnn.network import Stage
from npu_assets.qnn.ports import Port, State
from npu_assets.qnn.provider import session_options
from npu_assets.qnn.tensor_names import CACHE_KINDS
from npu_assets.quantize.numpy_ops import measure_relative_error
from npu_assets.quantize.rotation import rotate
from npu_assets.runtimes.genai.twin import describe
from npu_assets.text.tokenizer import Tokenizer

_SAMPLE_PROMPT = "What is the capital of France, and which river runs through it?"


def _make_cpu_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = 1
    return options


def _make_emulator_options(chip: Chip) -> Any:
    entries = {"session.disable_cpu_ep_fallback": "1"}
    return session_options(make_compile_options(chip), entries)


def _quantize(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    if tensor.scale is not None:
        stored = np.rint(values / tensor.scale) + tensor.zero_point
        values = np.clip(stored, 0, np.iinfo(tensor.dtype).max)
    return values.astype(tensor.dtype).reshape(tensor.shape)


def _make_state(state: State, filled: NDArray[Any] | None) -> NDArray[Any]:
    """The KV cache's unused slots hold an extreme byte, which only a sound mask hides."""
    past = state.read
    slots = np.full(past.shape, 255 if state.kind in CACHE_KINDS else past.zero_point, past.dtype)
    if filled is not None:
        slots[tuple(map(slice, filled.shape))] = filled
    return slots


def _count_parts(graphs: Path) -> int:
    return len(list(graphs.glob("*.onnx"))) // len(PHASES)


class Part:
    """This runs the prompt and token graphs of part `number`, which counts from 1."""

    def __init__(self, graphs: Path, checkpoint: Path, number: int) -> None:
        self._decoder = read_decoder(checkpoint)
        self._paths = [graphs / Place(phase, number, _count_parts(graphs)).file for phase in PHASES]
        models = (onnx.load(path, load_external_data=False) for path in self._paths)
        graphs_read = (describe(model.graph).graphs[0] for model in models)
        self._stages = [Stage(name=graph.name, binary="", graph=graph) for graph in graphs_read]
        prompt = self._stages[0]
        self.window: int = prompt.inputs[0].shape[1]
        self.layers = len(prompt.layers)
        first = min(prompt.layers, default=self._decoder.layers if number > 1 else 0)
        self._sink_before = read_sink(graphs, first)
        self._sink_after = read_sink(graphs, first + self.layers) if self.layers else None
        self.context = max((mask.shape[-1] for mask in prompt.find_inputs("mask")), default=0)

    def _make_positional_input(
        self, port: Port, start: int, count: int, context: int
    ) -> NDArray[Any]:
        if port.role == "mask":
            places = np.concatenate([np.arange(context - count), start + np.arange(count)])
            is_filled = (places < start) | (np.arange(context) >= context - count)
            age = start + np.arange(count)[:, None] - places
            return np.where(is_filled & (age >= 0), 0, -np.inf)
        rope = read_ropes(self._decoder.config, self._decoder.head_size)[port.prefix]
        cos, sin = rope.tables(context)
        return (cos if port.role == "rope_cos" else sin)[start : start + count]

    def run(self, given: NDArray[Any], options: Callable[[], Any] = _make_cpu_options) -> Floats:
        """Run a window of rows on the prompt graph and one more on the token graph; return all."""
        given = self._sink_before.compress(given) if self._sink_before else given
        rows, stored = [], dict[str, NDArray[Any]]()
        for path, stage, start in zip(self._paths, self._stages, (0, self.window), strict=True):
            count, feed = stage.inputs[0].shape[1], {}
            for state in stage.states:
                earlier = stored.get(state.write.name) if state.write else None
                feed[state.read.name] = _make_state(state, earlier)
            for port in stage.inputs:
                if port.is_positional:
                    real = self._make_positional_input(port, start, count, self.context)
                    feed[port.name] = _quantize(real, port)
                elif port.role == "deepstack":
                    feed[port.name] = _quantize(np.zeros(port.shape), port)
                elif not port.state:
                    feed[port.name] = _quantize(given[start : start + count], port)
            session = onnxruntime.InferenceSession(path, options(), enable_fallback=False)
            names = [port.name for port in stage.outputs]
            stored = dict(zip(names, session.run(names, feed), strict=True))
            del session
            [result] = stage.find_outputs("hidden", "logits")
            values = stored[result.name][0].astype(np.float32)
            rows.append((values - result.zero_point) * result.scale)
        joined: Floats = np.concatenate(rows)
        return self._sink_after.expand(joined) if self._sink_after else joined


def _measure_sqnr(wanted: Floats, got: Floats) -> dict[Phase, float]:
    """Return the SQNR in dB of the prompt graph's rows, and of the token graph's."""
    errors = (
        measure_relative_error(wanted[rows], got[rows]) for rows in (slice(-1), slice(-1, None))
    )
    decibels = (round(-10 * math.log10(max(error, 1e-12)), 2) for error in errors)
    return dict(zip(PHASES, decibels, strict=True))


def _judge(name: str, level: str, ratios: dict[str, float], least: float, against: str) -> Check:
    faults = [
        f"{graph} is {ratio:.1f} dB from {against}, under the limit of {least:g} dB."
        for graph, ratio in ratios.items()
        if not ratio >= least
    ]
    success = (
        f"The signal-to-noise ratio against {against} is at least {min(ratios.values()):.1f} dB"
        f" (limit {least:g}) in {', '.join(ratios) if len(ratios) <= 2 else 'every graph'}."
    )
    metrics = {"sqnr_db": ratios, "min_sqnr_db": least}
    return judge(name, level, faults, success, metrics=metrics)


def _measure_against_float(
    graphs: Path, checkpoint: Path, tokens: Sequence[int], context_length: int
) -> Iterator[tuple[str, float]]:
    """Layers are judged by what they add to the hidden state, which would else drown them."""
    count = _count_parts(graphs)
    trace = trace_float_model(checkpoint, tokens, context_length)
    takes_embeddings = read_decoder(checkpoint).takes_embeddings
    given: NDArray[Any] = rotate(next(trace)) if takes_embeddings else np.array(tokens)
    for number in track(range(1, count + 1), "Checking each part"):
        part = Part(graphs, checkpoint, number)
        *_, wanted = (next(trace) for _ in range(part.layers or 1))
        wanted = wanted if number == count else rotate(wanted)
        base = given if part.layers else 0
        for phase, ratio in _measure_sqnr(wanted - base, part.run(given) - base).items():
            yield str(Place(phase, number, count)), ratio
        given = wanted


def check_against_float(
    graphs: Path, checkpoint: Path, tokens: Sequence[int], context_length: int, min_sqnr_db: float
) -> Check:
    """Check each part's SQNR against the float model.

    `tokens` fill a prompt window, with one more for the token graphs.
    """
    ratios = dict(_measure_against_float(graphs, checkpoint, tokens, context_length))
    return _judge("parts", "twin", ratios, min_sqnr_db, "the float model")


def _emulate(graphs: Path, checkpoint: Path, number: int, chip: Chip, given: Floats) -> Floats:
    say("  emulating the first layers")
    return Part(graphs, checkpoint, number).run(given, partial(_make_emulator_options, chip))


def emulate_sample(
    *,
    graphs: Path,
    checkpoint: Path,
    tokenizer: Path,
    chip: Chip,
    min_sqnr_db: float,
    environment: Path | None = None,
    output: Path,
) -> None:
    """Run the emulator level on only the first part with layers. That earns no verdict."""
    level = "emulator"
    if platform.machine() != "x86_64":
        write_checks(output, [skip(level, level, "The emulator needs an x86-64 host.")])
        return
    number = 1 if read_decoder(checkpoint).takes_embeddings else 2
    first = Part(graphs, checkpoint, number)
    tokens = np.resize(Tokenizer(tokenizer).ask(_SAMPLE_PROMPT), first.window + 1)
    trace = trace_float_model(checkpoint, tokens.tolist(), first.context)
    start, *_, end = (rotate(next(trace)) for _ in range(first.layers + 1))
    given = start if number == 1 else Part(graphs, checkpoint, 1).run(tokens)
    wanted = first.run(given)
    try:
        emulate = partial(_emulate, graphs, checkpoint, number, chip, given)
        with one_cpu():
            got = isolated(emulate, "The emulator", env=prefer_packages_of(environment))
    except BuildError as error:
        check = judge("first_layers", level, [str(error)], "")
    else:
        found = _measure_sqnr(wanted - given, got - given)
        ratios = {f"{kind} graph {number}": ratio for kind, ratio in found.items()}
        check = _judge("first_layers", level, ratios, min_sqnr_db, "the twin")
        own, twins = (min(_measure_sqnr(end - start, x - given).values()) for x in (got, wanted))
        check.metrics |= {"float_sqnr_db": own, "twin_float_sqnr_db": twins}
        check.detail += f" Against float it is {own:.1f} dB, where the twin's is {twins:.1f}."
    reason = "validation.depth is brief, so the emulator ran only the first part with layers."
    write_checks(output, [check, skip("agreement", level, reason)])
