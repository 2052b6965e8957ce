"""ONNX and LiteRT entries: the time that the workflow adds, and memory by calibration size."""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from huggingface_hub import hf_hub_download

from measure import REPOSITORY, Cost, measure, print_table, snakemake
from npu_assets.base.onnx_graph import Builder
from npu_assets.fetch.environments import site_of

Entry = dict[str, Any]

EMULATED, FEW, MANY = 2, 40, 400
FACE_DETECTOR = "mediapipe/modules/face_detection/face_detection_short_range.tflite"
COMMON = {"chip": "iq-9075", "validation": {"samples": EMULATED}}


def write_cnn(path: Path) -> None:
    """Write a small seeded CNN for 224 by 224 pictures."""
    net, random = Builder("cnn"), np.random.default_rng(0)
    x = net.input("input", "float32", [1, 3, 224, 224])
    for before, after in ((3, 16), (16, 32), (32, 64)):
        weights = random.normal(0, (5 * before) ** -0.5, (after, before, 3, 3)).astype(np.float32)
        x = net.op("Relu", net.op("Conv", x, weights, strides=[2, 2]))
    net.op("GlobalAveragePool", x, out=net.output("features", "float32", [1, 64, 1, 1]))
    net.save(path)


def write_samples(path: Path, count: int, shape: tuple[int, ...]) -> None:
    """From a child: a process starts with its parent's peak memory as its own."""
    values = f"numpy.random.default_rng(0).random({(count, *shape)}, 'float32')"
    script = f"import numpy, sys; numpy.savez(sys.argv[1], input={values})"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def entries(folder: Path) -> dict[str, Entry]:
    """Write or download the models and their samples, and return an entry for each."""
    write_cnn(folder / "cnn.onnx")
    where = ["--platform=manylinux_2_28_x86_64", "--python-version=3.11", "--only-binary=:all:"]
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", *where]
    measure([*pip, "mediapipe==0.10.21"], folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (folder / "face.tflite").write_bytes(wheel.read(FACE_DETECTOR))
    for name, shape in (("cnn", (3, 224, 224)), ("face", (128, 128, 3))):
        for count in (FEW, MANY):
            write_samples(folder / f"{name}{count}.npz", count, shape)
    shipped = yaml.safe_load((REPOSITORY / "config/config.yaml").read_text())["models"]["minilm"]
    minilm = {
        "source": "onnx",
        "path": hf_hub_download(
            shipped["checkpoint"], shipped["path"], revision=shipped["revision"]
        ),
        "shapes": shipped["shapes"],
        "calibration": str(REPOSITORY / "config/examples/sentences.npz"),
    }
    cnn = {"source": "onnx", "path": f"{folder}/cnn.onnx", "calibration": f"{folder}/cnn{FEW}.npz"}
    face = {
        "source": "litert",
        "path": f"{folder}/face.tflite",
        "calibration": f"{folder}/face{FEW}.npz",
        "precision": "fp16",
    }
    return {"Small CNN, ONNX": cnn, "MiniLM, ONNX": minilm, "Face detector, LiteRT": face}


class Bench:
    """Every run starts in an empty folder, but for LiteRT's packages, which are installed once."""

    def __init__(self, folder: Path, litert: Entry) -> None:
        self._folder, self._packages = folder / "run", folder / "packages"
        self._packages.mkdir()
        self.workflow(litert)

    def _emptied(self) -> Path:
        shutil.rmtree(self._folder, ignore_errors=True)
        (self._folder / "build").mkdir(parents=True)
        (self._folder / "build/environment").symlink_to(self._packages)
        return self._folder

    def workflow(self, entry: Entry) -> Cost:
        """Measure a first build of the entry."""
        config = self._emptied() / "net.json"
        config.write_text(json.dumps({"models": {"net": COMMON | entry}}))
        command = snakemake("assets/net", "--configfile", config, cores=2)
        return measure(command, self._folder)

    def bare(self, entry: Entry, emulated: int) -> Cost:
        """Measure the same work done by the bare tools."""
        sizes = [f"{axis}={size}" for axis, size in entry.get("shapes", {}).items()]
        script = Path(__file__).resolve().with_name("boards_bare.py")
        command: list[str | Path] = [
            sys.executable,
            script,
            entry["path"],
            entry["calibration"],
            str(emulated),
            *sizes,
        ]
        site = site_of(next(self._packages.glob("litert-*")))
        return measure(command, self._emptied(), {"PYTHONPATH": str(site)})


def times(bench: Bench, models: dict[str, Entry]) -> Iterator[list[str]]:
    """Yield a row for each model, with the workflow's time beside the bare tools'."""
    for name, entry in models.items():
        bare, ours = bench.bare(entry, EMULATED), bench.workflow(entry)
        pairs = [(bare.seconds, ours.seconds), (bare.cpu_seconds, ours.cpu_seconds)]
        yield [
            name,
            *(text for a, b in pairs for text in (f"{a:.1f}", f"{b:.1f}", f"{b - a:+.1f}")),
        ]


def memory(bench: Bench, models: dict[str, Entry]) -> Iterator[list[str]]:
    """Yield the rows that show how peak memory grows with the number of samples."""
    cnn, _, face = models.values()
    for name, entry, is_bare in (
        ("Small CNN, the workflow", cnn, False),
        ("Small CNN, bare tools on `numpy.load`", cnn, True),
        ("Face detector to w8a8, the workflow", {**face, "precision": "w8a8"}, False),
    ):
        peaks = []
        for count in (FEW, MANY):
            data = entry["calibration"].removesuffix(f"{FEW}.npz") + f"{count}.npz"
            sized = {**entry, "calibration": data, "validation": {"emulator": False}}
            peaks.append((bench.bare(sized, 0) if is_bare else bench.workflow(sized)).largest_mb)
        yield [name, *(f"{peak:.0f}" for peak in peaks), f"{peaks[1] / peaks[0]:.2f}"]


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as name:
        models = entries(folder := Path(name))
        bench = Bench(folder, models["Face detector, LiteRT"])
        heads = ["Bare tools, s", "Workflow, s", "Added, s"]
        heads += [head.replace(", s", ", CPU s") for head in heads]
        print_table(["Model", *heads], list(times(bench, models)))
        print()
        sizes = [f"{FEW} samples, MB", f"{MANY} samples, MB", "Ratio"]
        print_table(["Largest process", *sizes], list(memory(bench, models)))


if __name__ == "__main__":
    main()
