"""These checks hold a twin's answers about pictures to the float model's."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.progress import track
from npu_assets.bundle.results import Check, judge, write_checks
from npu_assets.llm.divergence import kl_divergence
from npu_assets.models.image_rows import CASES, ImageRows
from npu_assets.models.tensors import Floats
from npu_assets.runtimes.genai.loading import load_model
from npu_assets.text.tokenizer import Tokenizer
from npu_assets.vision.float_answers import Case
from npu_assets.vision.tower_session import TowerSession
from npu_runner.constraint import Constraint
from npu_runner.picture_input import Pixels
from npu_runner.scoring.tasks import judge_answers, pick_choice, read_constraint
from npu_runner.sessions.genai import Images

LEVEL = "twin"


def load_tiles(in_float: Path, number: int) -> list[Pixels]:
    """Read the tiles of one of the evaluation's chats."""
    with np.load(in_float / f"{number}_tiles.npz") as arrays:
        return list(arrays.values())


class _Twin:
    def __init__(self, twin: Path, in_float: Path, threads: int) -> None:
        self._in_float, self._tokenizer = in_float, Tokenizer(twin)
        self._tower, self._session = TowerSession(twin, threads), load_model(twin, threads).start()

    def _start(
        self, number: int, prompt: Sequence[int], constraint: Constraint | None = None
    ) -> None:
        images = ImageRows.load(self._in_float / f"{number}.npz")
        rows = self._tower.run(load_tiles(self._in_float, number))
        self._session.reset(constraint)
        self._session.set_images(Images(images.places, rows, images.rope_positions))
        self._session.append(prompt)

    def score(self, number: int, prompt: Sequence[int], reply: Sequence[int]) -> Floats:
        self._start(number, prompt)
        return self._session.force_reply(reply)

    def write_reply(self, number: int, case: Case) -> str:
        self._start(number, case["tokens"], read_constraint(case["task"] or {}))
        reply = list(self._session.generate(case["max_tokens"]))
        return str(self._tokenizer.own.decode(reply)).strip()

    def answer_task(self, number: int, case: Case) -> str:
        if "choices" not in case["task"]:
            return self.write_reply(number, case)
        return pick_choice(case["task"] | {"tokens": case["tokens"]}, partial(self.score, number))


def _check_held_out(cases: Sequence[Case], calibration: Path) -> Check:
    """A chat counts as seen by its last tile, which shows the whole of its last picture."""
    calibrated = files.read_json(calibration / CASES)["cases"]
    seen = {tile for case in calibrated for tile in case["tiles"]}
    faults = [
        f"The picture of {case['name']!r} was used for calibration. Evaluate on other pictures."
        for case in cases
        if seen.intersection(case["tiles"][-1:])
    ]
    return judge("held_out_pictures", LEVEL, faults, "Calibration saw none of these pictures.")


def _check_pictures(twin: _Twin, cases: dict[int, Case], in_float: Path, max_kl: float) -> Check:
    kl, same_best, samples = [], [], []
    for number, case in track(cases.items(), "Showing the twin pictures"):
        wanted = np.load(in_float / f"{number}.npy")
        got = twin.score(number, case["tokens"], case["reply"])
        kl.append(kl_divergence(wanted, got))
        same_best.append(wanted.argmax(axis=1) == got.argmax(axis=1))
        is_same = same_best[-1].all() and case["reply"] == case["own_reply"]
        text = case["text"] if is_same else twin.write_reply(number, case)
        samples.append(
            {"prompt": case["name"], "float": case["text"], "twin": text, "media": case["media"]}
        )
    metrics: dict[str, Any] = {
        "mean_kl": float(np.concatenate(kl).mean()),
        "kl": {
            case["name"]: float(own.mean()) for case, own in zip(cases.values(), kl, strict=True)
        },
        "max_kl": max_kl,
        "top1": float(np.concatenate(same_best).mean()),
        "chats": len(cases),
        "positions": sum(map(len, kl)),
        "samples": samples,
    }
    found = (
        "Mean KL {mean_kl:.4f} (limit {max_kl}) over {positions} forced tokens of {chats} chats;"
        " top-1 agreement {top1:.1%}."
    ).format(**metrics)
    advice = "Calibrate on pictures more like these, or use more bits."
    faults = [] if metrics["mean_kl"] <= max_kl else [found, advice]
    return judge("pictures", LEVEL, faults, found, metrics=metrics)


def _check_tasks(twin: _Twin, cases: dict[int, Case], max_drop: float | None) -> Check:
    answers = [twin.answer_task(*pair) for pair in track(cases.items(), "Answering with the twin")]
    found = judge_answers([case["task"] for case in cases.values()], answers, max_drop)
    return Check.model_validate({**found, "level": LEVEL, "evidence": None})


def check(
    *,
    twin: Path,
    in_float: Path,
    calibration: Path,
    max_kl: float,
    max_task_drop: float | None,
    threads: int = 1,
    output: Path,
) -> None:
    """Run the tower and the decoder on the chats and tasks that `in_float` has answers to."""
    model, cases = _Twin(twin, in_float, threads), files.read_json(in_float / CASES)["cases"]
    chats = {number: case for number, case in enumerate(cases) if not case["task"]}
    tasks = {number: case for number, case in enumerate(cases) if case["task"]}
    checks = [_check_held_out(cases, calibration), _check_pictures(model, chats, in_float, max_kl)]
    if tasks:
        checks.append(_check_tasks(model, tasks, max_task_drop))
    write_checks(output, checks)
