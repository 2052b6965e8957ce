"""`precision: auto` searches for the fewest operators to raise above 8 bits."""

import heapq
import platform
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.boards import recording
from npu_assets.boards.interface import AS_IS, read_prepared
from npu_assets.boards.onnx import graphs, mixed_precision, storage
from npu_assets.boards.onnx.cpu import open_cpu_session, run_session
from npu_assets.boards.onnx.emulator import Emulator, find_faulty_operators
from npu_assets.boards.onnx.masks import FLOAT_FLOOR
from npu_assets.boards.onnx.mixed_precision import LADDER, Raised, merge_highest, raise_around
from npu_assets.boards.onnx.offload import find_refused_operators
from npu_assets.boards.onnx.prepare import write_quantized
from npu_assets.boards.onnx.quantizer import quantize_to_qdq
from npu_assets.boards.onnx.search_samples import Trials, record_trials
from npu_assets.boards.onnx.sensitivity import SwitchableModel
from npu_assets.boards.onnx.source import LoadedModel, Source
from npu_assets.boards.ranges import RANGES, Calibration, Level
from npu_assets.boards.sample_split import CalibrationSettings
from npu_assets.config.chips import Chip

_MOST_TRIALS, _MOST_ROUNDS = 160, 8
_AIM = 0.8  # of the error that the limits allow, which leaves the NPU a decibel


def rank_by_sensitivity(count: int, sensitivity: Callable[[range], float]) -> list[int]:
    """Rank units by sensitivity, highest first.

    Runs of them are halved, worst first, while trials last.
    """
    runs, single = [(-1.0, 0, count)], []
    for _ in progress.track(range(min(_MOST_TRIALS // 2, count - 1)), "ranking operators"):
        _, start, stop = heapq.heappop(runs)
        middle = (start + stop) // 2
        for half in (range(start, middle), range(middle, stop)):
            entry = -sensitivity(half), half.start, half.stop
            if len(half) > 1:
                heapq.heappush(runs, entry)
            else:
                single.append(entry)
    shares = {n: total / (b - a) for total, a, b in (*runs, *single) for n in range(a, b)}
    return sorted(shares, key=lambda unit: (shares[unit], unit))


class Search:
    """A search tries mixed-precision assignments until the outputs meet their limits."""

    def __init__(
        self,
        opened: LoadedModel,
        calibration: Calibration,
        per_channel: bool,
        trials: Trials,
        folder: Path,
    ) -> None:
        self._floats, self._listed = opened.model, opened.interface.model_dump()
        self._calibration, self._per_channel = calibration, per_channel
        self._trials, self._folder = trials, folder
        self._orders: dict[Level, list[list[str]]] = {}

    def with_raised(self, raised: Raised) -> Calibration:
        """Return the calibration with these operators raised."""
        return self._calibration.model_copy(update={"raised": dict(sorted(raised.items()))})

    def quantize(self, raised: Raised, *, whole: bool = False) -> ir.Model:
        """Quantise the float model with these operators raised."""
        return quantize_to_qdq(
            self._floats, self.with_raised(raised), self._per_channel, whole=whole
        )

    def measure_error_ratio(self, raised: Raised) -> float:
        """Return the worst error on the CPU, as a share of what its limit allows."""
        path = self._folder / "tried.onnx"
        storage.save_model(self.quantize(raised), path, external_data=True)
        run = partial(run_session, open_cpu_session(path))
        score, _ = self._trials.holding.score(run, self._listed)
        error_ratio = float(max(score.list_error_ratios()))
        print(f"With {len(raised)} operators raised, {error_ratio:.2f} of the allowed error")
        return error_ratio

    def _rank_units(self, level: Level, raised: Raised) -> list[list[str]]:
        if level not in self._orders:
            switchable = SwitchableModel(
                self._floats, self.quantize(raised, whole=True), self._folder
            )

            def measure_sensitivity(units: range) -> float:
                score = self._trials.ranking.score(partial(switchable.run, units), self._listed)[0]
                return float(sum(score.list_error_ratios()))

            self._orders[level] = [
                switchable.units[n]
                for n in rank_by_sensitivity(len(switchable.units), measure_sensitivity)
            ]
        return self._orders[level]

    def _raise_fewest(self, base: Raised, level: Level, aim: float, rest: Raised) -> Raised:
        """Add to `base` the fewest units at `level` that meet `aim`, with the others at `rest`."""
        order = self._rank_units(level, rest)

        def raise_first(count: int) -> Raised:
            tensors = (name for unit in order[:count] for name in unit)
            return merge_highest(base, raise_around(self._floats.graph, tensors, level))

        def holds(count: int) -> bool:
            return self.measure_error_ratio(merge_highest(rest, raise_first(count))) <= aim

        return raise_first(bisect_left(range(len(order)), True, key=holds))

    def search_on_cpu(self, base: Raised, aim: float, beyond: Level | None) -> Raised:
        """Raise the fewest operators that bring the error on the CPU within `aim`.

        `beyond` is what there is above 16 bits.
        """
        if (own := self.measure_error_ratio(base)) <= aim:
            return base
        all_16_bit: Raised = dict.fromkeys(graphs.list_names(self._floats.graph), "w8a16")
        best = self.measure_error_ratio(merge_highest(base, all_16_bit))
        enough = 1 if aim == _AIM else aim  # at the first aim, the limits themselves will do
        if own <= min(best, enough):  # more bits can even lose a near tie, by chance
            return base
        if best > enough:
            if not beyond:
                return merge_highest(base, all_16_bit)
            base, best = self._raise_fewest(base, beyond, aim, all_16_bit), aim
        return self._raise_fewest(base, "w8a16", max(aim, best), self._calibration.raised)

    def _raise_one_step(
        self, raised: Raised, names: Sequence[str], ladder: Sequence[Level]
    ) -> Raised:
        """Raise the named operators by one step of precision."""
        plans, nodes = [raised], {node.name: node for node in self._floats.graph}
        for name in (name for name in names if name in nodes):
            now = LADDER.index(raised.get(name, "w8a8"))
            level = next((level for level in ladder if LADDER.index(level) > now), None)
            if level == "fp16":
                outputs = graphs.list_names(nodes[name].outputs)
                plans.append(raise_around(self._floats.graph, outputs, level))
            elif level:
                plans.append({name: level})
        return merge_highest(*plans)

    def _raise_refused(self, raised: Raised, ladder: Sequence[Level], emulator: Emulator) -> Raised:
        """Raise the operators that the NPU takes only at a higher precision."""

        def find_refused(plan: Raised) -> set[str]:
            model = self.quantize(plan)
            on_cpu = emulator.run(model, [])[0]
            return set(graphs.list_names(find_refused_operators(on_cpu, model.graph)))

        tried, names = raised, find_refused(raised)
        steps = [level for level in ladder if level != "cpu"]
        for _ in steps:
            if not names:
                break
            tried = self._raise_one_step(tried, sorted(names), steps)
            still = find_refused(tried)
            if len(still) < len(names):
                raised, names = tried, still
        return raised

    def search_on_npu(self, ladder: Sequence[Level], emulator: Emulator | None) -> Raised:
        """Search on the CPU, then raise the operators that the emulator refuses or gets wrong."""
        beyond = next((level for level in ladder if level in ("fp16", "cpu")), None)
        forced: Raised = self._calibration.raised
        recorded, aim = self._trials.emulating, _AIM
        samples = [
            recorded.load_sample(self._listed, recording.WHOLE, number)[0]
            for number in range(recorded.about["samples"])
        ]
        raised = self.search_on_cpu(forced, aim, beyond)
        if not (emulator and self.measure_error_ratio(raised) <= 1):
            return raised
        for _ in range(_MOST_ROUNDS):
            raised = self._raise_refused(raised, ladder, emulator)
            model = self.quantize(raised)
            results = iter(emulator.run(model, samples)[1])
            score, _ = recorded.score(lambda _: next(results), self._listed)  # noqa: B023
            if not score.judge()[0]:
                break
            ratios = emulator.measure_operator_sqnr(model, samples[0])
            names = find_faulty_operators(ratios, recorded.about["gates"]["min_sqnr_db"])
            print(f"The emulator misses the limits. At fault: {', '.join(names) or 'none'}")
            moved = self._raise_one_step(raised, names, ladder)
            if moved == raised and not names:
                aim /= 4
                moved = self.search_on_cpu(raised, aim, beyond)
            if moved == raised:
                break
            raised = moved
        return raised


def search(
    *,
    folder: Path,
    samples: Path | None = None,
    source: Source,
    prepared: Path,
    recorded: Path,
    per_channel: bool,
    quantized_io: bool,
    calibrating: CalibrationSettings,
    chip: Chip,
    allow_cpu_fallback: bool,
    emulator: bool,
    environment: Path | None = None,
    output: Path,
) -> None:
    """Write what the prepare step writes. Where nothing helps, the check will say so.

    `recorded` gives the limits alone. Its samples steer nothing, so that they can judge the result.
    """
    scratch = output.parent
    if read_prepared(prepared).precision == AS_IS:
        output.mkdir()
        for path in files.members(prepared):
            files.copy(path, output / path.name)
        return
    about = recording.read_recording(recorded)
    trials = record_trials(source, folder, calibrating.with_made_samples(samples), about, scratch)
    opened = source.load_simplified(folder, scratch)
    calibration = Calibration.model_validate(files.read_json(prepared / RANGES))
    assert opened.masks is not None
    opened.masks.set_floor(opened.model, calibration.mask_floor or FLOAT_FLOOR)
    allowed = {"fp16": chip.fp16, "cpu": allow_cpu_fallback}
    ladder = [level for level in mixed_precision.LADDER if allowed.get(level, True)]
    found = Search(opened, calibration, per_channel, trials, scratch)
    can_emulate = emulator and platform.machine() == "x86_64"
    try:
        raised = found.search_on_npu(
            ladder, Emulator(chip, environment, scratch) if can_emulate else None
        )
    except BuildError as error:  # the compile step will name the operator
        print(error)
        raised = found.search_on_npu(ladder, None)
    output.mkdir()
    write_quantized(opened, found.with_raised(raised), per_channel, quantized_io, output)
