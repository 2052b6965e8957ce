"""A replay runs each graph on recorded inputs, and compares its outputs with recorded ones."""

import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_runner.results import Check, judge
from npu_runner.scoring.sqnr import to_decibels

Tensors = Mapping[str, NDArray[Any]]
Case = Mapping[str, Any]
"""A case of replay.json has a `name`, a `binary`, a `graph`, and perhaps `ignored` outputs."""


def measure_sqnr_db(wanted: NDArray[Any], got: NDArray[Any] | None, zero_point: int) -> float:
    """Return the SQNR of stored values. A missing or misshapen output has 0 dB."""
    if got is None or got.size != wanted.size or not np.isfinite(got).all():
        return 0.0
    signal = wanted.astype(np.float64).reshape(-1) - zero_point
    noise = got.astype(np.float64).reshape(-1) - zero_point - signal
    return to_decibels(max(np.square(signal).sum(), 1e-30), np.square(noise).sum())


def _score_output(
    wanted: NDArray[Any], got: NDArray[Any] | None, zero_point: int, by_row: bool
) -> float:
    """A language model's first token is so much larger than the rest that it can hide them."""
    whole = measure_sqnr_db(wanted, got, zero_point)
    if not (by_row and whole and wanted.ndim == 3) or got is None:
        return whole
    rows = zip(wanted[0], got.reshape(wanted.shape)[0], strict=True)
    return min(whole, statistics.median(measure_sqnr_db(*pair, zero_point) for pair in rows))


def replay(recorded: Path, run: Callable[[Case, Tensors], Tensors]) -> Check:
    """Judge what `run` makes of every recorded case."""
    index = json.loads((recorded / "replay.json").read_bytes())
    limit, by_row = index["min_sqnr_db"], index["by_row"]
    faults, worst = [], {}
    for case in index["cases"]:
        graph = case["graph"]
        with np.load(recorded / f"{case['name']}.npz") as arrays:
            got = run(case, {t["name"]: arrays[f"in{i}"] for i, t in enumerate(graph["inputs"])})
            ratios = {
                t["name"]: _score_output(
                    arrays[f"out{i}"], got.get(t["name"]), t["zero_point"], by_row
                )
                for i, t in enumerate(graph["outputs"])
                if t["name"] not in case.get("ignored", ())
            }
        ratio, tensor = min((ratio, name) for name, ratio in ratios.items())
        worst[case["name"]] = ratio
        if ratio < limit:
            faults.append(
                f"{case['name']} in {case['binary']} is wrong: its output {tensor} has"
                f" {ratio:.1f} dB against the recording (at least {limit:g} needed)."
            )
    success = (
        f"All {len(worst)} graphs match their recordings; the worst output has"
        f" {min(worst.values()):.1f} dB (at least {limit:g} needed)."
    )
    metrics = {"sqnr_db": worst, "min_sqnr_db": limit}
    return judge("replay", faults, success, metrics=metrics, evidence=True)
