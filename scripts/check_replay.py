"""Run each graph of a bundle on recorded inputs, and compare its outputs with recorded ones.

It needs device_support.py beside it, and onnxruntime and onnxruntime-qnn.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import device_support as support
import numpy as np
from device_support import Check, Job, judged
from numpy.typing import NDArray

Tensors = Mapping[str, NDArray[Any]]
Case = Mapping[str, Any]

_EXACT_DB = 120.0


def sqnr_db(wanted: NDArray[Any], got: NDArray[Any] | None, zero_point: int) -> float:
    """The signal-to-noise ratio of stored values. A missing or misshapen output has 0 dB."""
    if got is None or got.size != wanted.size or not np.isfinite(got).all():
        return 0.0
    signal = wanted.astype(np.float64).reshape(-1) - zero_point
    noise = np.square(got.astype(np.float64).reshape(-1) - zero_point - signal).sum()
    if not noise:
        return _EXACT_DB
    return float(np.clip(10 * np.log10(max(np.square(signal).sum(), 1e-30) / noise), 0, _EXACT_DB))


def _score(wanted: NDArray[Any], got: NDArray[Any] | None, zero_point: int, by_row: bool) -> float:
    """A language model's first token is so much larger than the rest that it can hide them."""
    whole = sqnr_db(wanted, got, zero_point)
    if not (by_row and whole and wanted.ndim == 3) or got is None:
        return whole
    rows = zip(wanted[0], got.reshape(wanted.shape)[0], strict=True)
    return min(whole, statistics.median(sqnr_db(*pair, zero_point) for pair in rows))


def replay(recorded: Path, run: Callable[[Case, Tensors], Tensors]) -> Check:
    """Judge what `run` makes of every recorded case."""
    index = json.loads((recorded / "replay.json").read_bytes())
    limit, faults, worst = index["min_sqnr_db"], [], {}
    by_row = index.get("by_row", False)
    for case in index["cases"]:
        graph = case["graph"]
        with np.load(recorded / f"{case['name']}.npz") as arrays:
            got = run(case, {t["name"]: arrays[f"in{i}"] for i, t in enumerate(graph["inputs"])})
            ratio, tensor = min(
                (_score(arrays[f"out{i}"], got.get(t["name"]), t["zero_point"], by_row), t["name"])
                for i, t in enumerate(graph["outputs"])
                if t["name"] not in case.get("ignored", ())
            )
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
    return judged("replay", faults, success, metrics=metrics, evidence=True)


def checks(job: Job) -> Iterator[Check]:
    """Replay the recorded inputs, and yield checks on the outputs."""
    import onnxruntime

    if not (recorded := job.recorded):
        raise ValueError("Name the folder of recordings with --recorded.")

    def run(case: Case, inputs: Tensors) -> Tensors:
        options = support.qnn_session_options(job)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # The wrapper names its binary by a bare name, which is looked up beside this path.
        options.add_session_config_entry("ep.context_file_path", str(job.bundle / "replay.onnx"))
        wrapper = (recorded / f"{case['name']}.onnx").read_bytes()
        session = onnxruntime.InferenceSession(wrapper, options, enable_fallback=False)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))

    yield replay(recorded, run)


if __name__ == "__main__":
    sys.exit(support.main(checks))
