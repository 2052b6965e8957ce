"""Board models at w8a16: our rounding of weights, beside the nearest and ONNX Runtime's quantiser.

All three calibrate on the built-in samples, and are judged on the CPU by the fresh ones, without
padding.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from measure import measure, print_table, snakemake
from npu_assets.boards.onnx import storage
from npu_assets.boards.onnx.cpu import open_cpu_session
from npu_assets.boards.onnx.prepare import prepare
from npu_assets.boards.onnx.source import Source
from npu_assets.boards.sample_split import CalibrationSettings

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "iq-9075",
    "microsoft/resnet-50": "rb3-gen2",
}
SOURCE = Source("model.onnx", {})


def read_feeds(path: Path) -> Iterator[dict[str, Any]]:
    arrays = dict(np.load(path))
    for index in range(len(next(iter(arrays.values())))):
        yield {name: values[index, None] for name, values in arrays.items()}


class Reader:
    """This is the calibration data, as ONNX Runtime's quantiser reads it."""

    def __init__(self, path: Path) -> None:
        self._feeds = read_feeds(path)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def run_model(path: Path, samples: Path) -> Any:
    session, outputs = open_cpu_session(path), []
    for feed in read_feeds(samples / "evaluation.npz"):
        [output] = session.run(None, feed)
        outputs.append(output[feed["attention_mask"] > 0] if "attention_mask" in feed else output)
    return np.concatenate(outputs).astype(float)


def quantize_with_ort(exported: Path, samples: Path, mask_floor: float, scratch: Path) -> Path:
    """It gets our simplified model and our bound on the mask, without which it loses all."""
    opened = SOURCE.load_simplified(exported, scratch)
    assert opened.masks is not None
    opened.masks.set_floor(opened.model, mask_floor)
    storage.save_model(opened.model, scratch / "float.onnx")
    types = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt8}
    reader = Reader(samples / "calibration.npz")
    config = get_qnn_qdq_config(scratch / "float.onnx", reader, per_channel=True, **types)
    quantize(scratch / "float.onnx", scratch / "ort.onnx", config)
    return scratch / "ort.onnx"


def compare(checkpoint: str, chip: str, builds: Path, scratch: Path) -> list[str]:
    name, config = checkpoint.partition("/")[2], scratch / "config.json"
    folder = builds / name
    folder.mkdir(parents=True, exist_ok=True)
    entry = {"source": "local", "checkpoint": checkpoint, "chip": chip}
    config.write_text(json.dumps({"models": {name: entry}}))
    measure(snakemake(f"twins/{name}", "--configfile", config, cores=1), folder)
    exported, samples, ours = (
        max(folder.glob(f"build/{rule}/{name}-*"), key=lambda path: path.stat().st_mtime)
        for rule in ("export_encoder", "encoder_samples", "prepare_onnx")
    )
    ranges = json.loads((ours / "ranges.json").read_text()) | {"rounding": {}}
    (scratch / "ranges.json").write_text(json.dumps(ranges))
    pinned, nearest = CalibrationSettings(ranges=scratch / "ranges.json"), scratch / "nearest"
    prepare(folder=exported, source=SOURCE, precision="w8a16", calibrating=pinned, output=nearest)
    peer = quantize_with_ort(exported, samples, ranges["mask_floor"] or -1, scratch)
    wanted = run_model(exported / "model.onnx", samples)
    noises = (
        np.square(run_model(path, samples) - wanted).sum()
        for path in (peer, nearest / "model.qdq.onnx", ours / "model.qdq.onnx")
    )
    return [name, *(f"{10 * np.log10(np.square(wanted).sum() / noise):.1f}" for noise in noises)]


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the builds are kept here, and resumed")
    folder, rows = parser.parse_args().folder.resolve(), []
    for checkpoint, chip in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(compare(checkpoint, chip, folder, Path(scratch)))
    print_table(["SQNR, dB", "ONNX Runtime", "Ours, to nearest", "Ours"], rows)


if __name__ == "__main__":
    main()
