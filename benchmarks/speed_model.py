"""Fit the speed estimates to Qualcomm's published figures, and print their errors.

The figures are those of the perf.yaml files of qai-hub-models 0.65.0 (BSD-3-Clause), as a CSV with
the columns model, device, runtime, context, weight_gb, cache_gb, tokens_per_s and first_window_ms.
"""

import argparse
import csv
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from measure import print_table
from npu_assets.base import files
from npu_assets.config.chips import find_chip
from npu_assets.report.speed import FITS

Values = NDArray[np.float64]

_RUNTIME = "geniex_qairt"  # the `genie` rows are from short prompts, and erratic
_CHIPS = ("x-elite", "x2-elite", "8-elite", "8-elite-gen-5", "iq-9075", "ventuno-q")
# A shape's layers times query heads, and its layers' weights in billions. Models of one shape are
# left out together.
_SHAPES = {
    "falcon_v3_7b": (28 * 12, 6.650),
    "llama_v3_8b": (32 * 32, 6.979),
    "llama_v3_1_8b": (32 * 32, 6.979),
    "llama_v3_2_1b": (16 * 32, 0.973),
    "llama_v3_2_3b": (28 * 24, 2.819),
    "qwen3_0_6b": (28 * 16, 0.440),
    "qwen3_1_7b": (28 * 16, 1.409),
    "qwen3_4b": (36 * 32, 3.633),
    "qwen3_8b": (36 * 32, 6.946),
    "smollm2_1_7b": (24 * 32, 1.611),
}


def _solve(terms: Values, times: Values) -> Values:
    """Least squares of the relative error."""
    return np.asarray(np.linalg.lstsq(terms / times[:, None], np.ones(len(times)))[0], np.float64)


def _fit(terms: Values, times: Values, shapes: Values) -> dict[str, Any]:
    """`ratios` are the lowest and highest of a true time over the prediction made without it."""
    ratios = np.empty(len(times))
    for shape in np.unique(shapes):
        out = shapes == shape
        ratios[out] = times[out] / (terms[out] @ _solve(terms[~out], times[~out]))
    errors = np.abs(1 / ratios - 1)
    return {
        "ms": _solve(terms, times).round(3).tolist(),
        "ratios": [round(ratios.min(), 3), round(ratios.max(), 3)],
        "errors": [round(np.median(errors), 3), round(errors.max(), 3)],
    }


def fit_chip(rows: list[dict[str, str]]) -> dict[str, Any]:
    """Fit the speed model to one chip's published figures."""

    def column(name: str) -> Values:
        return np.array([float(row[name]) for row in rows])

    named = (next(key for key in _SHAPES if row["model"].startswith(key)) for row in rows)
    heads, billions = np.array([_SHAPES[name] for name in named]).T
    weights, context, ones = column("weight_gb"), column("context"), np.ones(len(rows))
    token = np.stack([weights, column("cache_gb"), ones], axis=1)
    window = np.stack([billions, heads * context / 1e6, ones], axis=1)
    with_head = weights + billions / 2  # the layers have 4 bits, and the head 8
    return {
        "shapes": len(np.unique(billions)),
        "billions": [round(with_head.min(), 3), round(with_head.max(), 3)],
        "most_gb": float(weights.max()),
        "contexts": [int(context.min()), int(context.max())],
        "token": _fit(token, 1000 / column("tokens_per_s"), billions),
        "window": _fit(window, column("first_window_ms"), billions),
    }


def main() -> None:
    """Run the benchmark."""
    points = Path(os.environ.get("NPU_ASSETS_SAMPLES", "."), "speed-points.csv")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=Path, default=points, help="the CSV file")
    parser.add_argument("--write", action="store_true", help="replace the package's fits")
    arguments = parser.parse_args()
    if not arguments.points.is_file():
        parser.error(f"There is no {arguments.points}. Name the file with --points.")
    rows = list(csv.DictReader(arguments.points.read_text().splitlines()))
    rows = [row for row in rows if row["runtime"] == _RUNTIME]
    fits = {
        chip: fit_chip([row for row in rows if row["device"] == find_chip(chip).hub_device])
        for chip in _CHIPS
    }
    if arguments.write:
        files.write_json(FITS, {"format_version": 1, "chips": fits})
    heads = ("Chip", "Shapes", "Tokens a second: median, worst error", "First token: the same")
    print_table(
        heads,
        (
            (
                chip,
                str(fit["shapes"]),
                *(", ".join(f"{e:.0%}" for e in fit[k]["errors"]) for k in ("token", "window")),
            )
            for chip, fit in fits.items()
        ),
    )


if __name__ == "__main__":
    main()
