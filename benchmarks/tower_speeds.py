"""Collect Qualcomm's published speeds of vision towers into the table that `estimate` reads.

The figures are those of the perf.yaml files of qai-hub-models 0.65.0 (BSD-3-Clause).
"""

import argparse
from pathlib import Path

import yaml

from npu_assets.base import files
from npu_assets.report.vision_estimates import SPEEDS, name_size
from speech_speeds import list_times

# Each tower's width and patch size, and the tokens of the picture that its model.py exports.
_SIZES = {
    "qwen2_5_vl_7b_instruct": (1280, 14, 216),
    "qwen3_vl_4b_instruct": (1024, 16, 256),
    "qwen3_vl_8b_instruct": (1152, 16, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder qai_hub_models/models")
    models, table = parser.parse_args().models, {}
    for name, (width, patch_size, tokens) in _SIZES.items():
        measured = yaml.safe_load((models / name / "perf.yaml").read_bytes())["precisions"]
        times = list_times(measured["w4a16"]["components"]["Vision-Encoder"], "genie")
        by_chip = {chip: round(milliseconds) for chip, milliseconds in sorted(times)}
        table[name_size(width, patch_size)] = {"tokens": tokens, "milliseconds": by_chip}
    files.write_json(SPEEDS, table)


if __name__ == "__main__":
    main()
