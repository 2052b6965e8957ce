"""Collect Qualcomm's published Whisper speeds into the table that `estimate` reads.

The figures are those of the perf.yaml files of qai-hub-models 0.65.0 (BSD-3-Clause).
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.chips import find_chip
from npu_assets.report.speech_estimates import SPEEDS, name_size

_RUNTIME = "precompiled_qnn_onnx"
# Each model's width, and its layers in the encoder and in the decoder.
_SIZES = {
    "whisper_tiny": (384, 4, 4),
    "whisper_base": (512, 6, 6),
    "whisper_small": (768, 12, 12),
    "whisper_medium": (1024, 24, 24),
    "whisper_large_v3_turbo": (1280, 32, 4),
}
_PRECISIONS = {"float": "fp16", "w8a16": "w8a16"}


def list_times(component: dict[str, Any], runtime: str = _RUNTIME) -> Iterator[tuple[str, float]]:
    """Yield each chip with the milliseconds that one of a model's graphs takes on it."""
    for device, runtimes in component["performance_metrics"].items():
        if milliseconds := runtimes.get(runtime, {}).get("inference_time_milliseconds"):
            try:
                yield find_chip(device).name, milliseconds
            except BuildError:
                print(f"No chip of ours is {device}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder qai_hub_models/models")
    models, table = parser.parse_args().models, {}
    for name, size in _SIZES.items():
        for path in sorted(models.glob(f"{name}*/perf.yaml")):
            for precision, measured in yaml.safe_load(path.read_bytes())["precisions"].items():
                parts = measured["components"]
                encoder, decoder = (dict(list_times(parts[n])) for n in ("encoder", "decoder"))
                chips = sorted(encoder.keys() & decoder.keys())
                times = {chip: f"{encoder[chip]:.1f} {decoder[chip]:.2f}" for chip in chips}
                table[name_size(*size, _PRECISIONS[precision])] = times
    files.write_json(SPEEDS, table)


if __name__ == "__main__":
    main()
