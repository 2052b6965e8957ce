"""These checks run an ONNX or LiteRT bundle by each route that the job asks for."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_runner import sensors
from npu_runner.checks.board_example import check_example, run_example
from npu_runner.checks.board_routes import LABELS, ON_NPU, Board, bind_session
from npu_runner.checks.harness import NOT_TIMED, Job, describe_error
from npu_runner.results import Check, judge, skip
from npu_runner.scoring.outputs import Array, Json
from npu_runner.scoring.recorded import WHOLE, Run
from npu_runner.scoring.score import Score
from npu_runner.sessions.litert import UnavailableError
from npu_runner.sessions.qnn import PROVIDER

_FAULTS_SHOWN = 4
_ADVICE = "Try a higher precision or more varied calibration data."
_RANDOM_ADVICE = (
    "Only a real sample shows what the model's inputs are like. Give at least one as"
    " `validation.data`, or several as `calibration` to quantise it."
)
_WARM_UPS, _MIN_RUNS, _MAX_RUNS, _TIMED_SECONDS = 2, 5, 200, 2.0


class _Outcome(NamedTuple):
    """This is what came of one route."""

    checks: list[Check]
    first: Sequence[Array] = ()
    """The outputs for the first sample."""
    is_from_example: bool = False
    """Whether it was example.py that gave those outputs."""


def _locate_loss(board: Board) -> tuple[str, str]:
    """Return whether quantising or the NPU loses the accuracy, and a sentence that says so."""
    model = board.get_model("cpu")
    score, _ = board.recorded.score(board.load("cpu", "").run, model)
    misses, findings, _ = score.judge()
    cause = "quantising" if misses else "the NPU"
    said = f"On the CPU, {model['file']} has {misses[0] if misses else findings}"
    return cause, f"{said}, so {cause} loses it."


def _judge_score(
    board: Board, name: str, route: str, score: Score, data: str = WHOLE, placement: str = ""
) -> Check:
    about = board.recorded.about
    reference = about["reference"] if data == WHOLE else "the plain model"
    misses, findings, metrics = score.judge()
    metrics |= {"sample_count": about["samples"], "origin": about["origin"]}
    metrics["samples_sha256"] = board.recorded.digest_samples()
    against = f"against {reference}, on {about['samples']} {about['origin']}"
    faults = []
    if misses:
        faults.append(f"Too far off: {', '.join(misses[:_FAULTS_SHOWN])}, {against}.")
        is_random = about["origin"].startswith("random")
        if is_random:
            faults.append(_RANDOM_ADVICE)
        # A model that is right in some range of inputs has no operator that is simply wrong.
        if board.is_onnx and route == "compiled" and not score.is_any_group_right():
            with contextlib.suppress(Exception):  # only advice; the fault stands without it
                metrics["lost_by"], said = _locate_loss(board)
                faults.append(said)
        is_explained = board.job.settings.get("is_explained") and "lost_by" in metrics
        if not (is_explained or is_random):
            faults.append(_ADVICE)
    success = f"{LABELS[route]}: {findings}, {against}.{placement}"
    return judge(name, faults, success, metrics=metrics, evidence=route in ON_NPU)


def _score_with_example(
    board: Board, run: Run, model: Json
) -> tuple[Score, Sequence[Array]] | None:
    """An emulated sample takes seconds, so example.py's run counts as one, if all then passes."""
    with contextlib.suppress(Exception):  # the separate runs that follow will name the fault
        score, first = board.recorded.score(run, model, first=run_example(board, "compiled", ""))
        if not score.judge()[0]:
            return score, first
    return None


def _check_on_provider(board: Board, route: str, mode: str) -> _Outcome:
    """Wrappers hold CPU nodes too, so only a profile shows that the NPU did the work."""
    about = board.recorded.about
    whole_name = "agreement" if route == "compiled" else route
    checks = []
    for part in about["partitions"] or [{"wrapper": board.get_model(route), "data": WHOLE}]:
        model, data = part["wrapper"], part["data"]
        session = board.open_session(route, model, mode, profile=True)
        run, with_example = bind_session(session, model), None
        if board.is_onnx and route == "compiled" and about["samples"] > 1:
            with_example = _score_with_example(board, run, model)
        score, first = with_example or board.recorded.score(run, model, data)
        events = json.loads(Path(session.end_profiling()).read_bytes())
        name = whole_name if data == WHOLE else data
        if any(event.get("args", {}).get("provider") == PROVIDER for event in events):
            checks.append(_judge_score(board, name, route, score, data))
        else:
            fault = f"The QNN provider ran nothing in {model['file']}: all fell back to the CPU."
            checks.append(judge(name, [fault], ""))
    return _Outcome(checks, first, is_from_example=bool(with_example))


def _check_route(board: Board, route: str, mode: str) -> _Outcome:
    try:
        if route in ("compiled", "portable"):
            return _check_on_provider(board, route, mode)
        loaded = board.load(route, mode)
        score, first = board.recorded.score(loaded.run, board.get_model(route))
        check = _judge_score(board, route, route, score, placement=loaded.placement)
    except Exception as error:  # one route's fault should not hide the others
        reason = f"{LABELS[route]}: {describe_error(error)}"
        is_excused = board.job.emulator and isinstance(error, UnavailableError)
        return _Outcome([skip(route, reason) if is_excused else judge(route, [reason], "")])
    return _Outcome([check], first)


def _check_example(board: Board, passed: Mapping[str, _Outcome], mode: str) -> Check:
    preferred = ["compiled"] if board.is_onnx else ["qnn-htp", *passed]
    route = next((route for route in preferred if route in passed), None)
    if not route:
        return skip("example", "No route that example.py takes has passed.")
    if passed[route].is_from_example:
        return judge("example", [], "example.py ran the first of those samples.")
    return check_example(board, route, mode, passed[route].first)


def _measure_speed(board: Board, route: str, mode: str) -> dict[str, Any]:
    inputs, _ = board.recorded.load_sample(board.get_model(route), WHOLE, 0)
    started = time.perf_counter()
    run = board.load(route, mode).run
    marks = [time.perf_counter()]
    while len(marks) <= _WARM_UPS + _MIN_RUNS or (
        len(marks) <= _WARM_UPS + _MAX_RUNS and marks[-1] - marks[0] < _TIMED_SECONDS
    ):
        run(inputs)
        marks.append(time.perf_counter())
    median, p90 = 1000 * np.percentile(np.diff(marks[_WARM_UPS:]), [50, 90])
    return {
        "label": f"{LABELS[route]}, {mode}" if route in ON_NPU else LABELS[route],
        "latency_ms": float(median),
        "p90_ms": float(p90),
        "load_s": marks[0] - started,
        "temperature_c": sensors.read_temperature_c(),
    }


def _check_speed(board: Board, routes: Iterable[str]) -> Check:
    modes, rows = board.job.performance_modes, []
    for route in routes:
        for mode in modes if route in ON_NPU else modes[:1]:
            rows.append(_measure_speed(board, route, mode))
    said = " ".join(map("{label}: {latency_ms:.2f} ms.".format_map, rows))
    return judge("speed", [], said, metrics={"speed": rows})


def run_checks(job: Job) -> Iterator[Check]:
    """Yield the checks of each route's results, of example.py, and of the speed."""
    if folder := job.settings.get("litert_folder"):
        sys.path.append(folder)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        board, mode = Board(job, Path(scratch)), job.performance_modes[0]
        default = ["compiled"] if board.is_onnx else ["compiled", "xnnpack"]
        passed = {}
        for route in job.settings.get("routes", default):
            outcome = _check_route(board, route, mode)
            yield from outcome.checks
            if all(check["status"] == "passed" for check in outcome.checks):
                passed[route] = outcome
        if not board.is_onnx:
            passed.pop("compiled", None)  # it ran in pieces, and not through LiteRT
        yield _check_example(board, passed, mode)
        if job.emulator:
            yield skip("speed", NOT_TIMED)
        elif passed:
            yield _check_speed(board, passed)
