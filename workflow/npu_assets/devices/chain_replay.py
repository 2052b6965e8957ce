"""A chain's graphs are replayed one by one. The emulator takes as many as it has time for."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from npu_assets.base import files, progress
from npu_assets.bundle.manifest import read_manifest
from npu_assets.bundle.results import WHOLE_MODEL, Check, skip
from npu_assets.devices.cases import Case, Tensors
from npu_assets.devices.check_scripts import run_on_emulator
from npu_assets.qnn.emulator import one_cpu
from npu_assets.runtimes.chains import CompiledChain
from npu_runner.scripts import check_replay

_PRODUCTS_A_SECOND = 1.5e8  # of a weight and a row, as measured on SmolVLM's tower


def list_chain_cases(chain: CompiledChain, values: Tensors) -> Iterator[Case]:
    """Yield a case for each graph, from the values of all the chain's tensors."""
    for name, graph in chain.graphs.items():
        yield Case(name, f"{name}.bin", graph, values, values)


def estimate_part_seconds(bundle: Path, chain: CompiledChain, rows: int) -> dict[str, float]:
    """Estimate how long the emulator takes over each part, if its layers have `rows` rows."""
    is_fp16 = read_manifest(bundle).settings["precision"] == "fp16"
    weights = {
        n: (bundle / f"{n}.bin").stat().st_size / (2 if is_fp16 else 1) for n in chain.graphs
    }
    return {name: count * rows / _PRODUCTS_A_SECOND for name, count in weights.items()}


def choose_first_parts(seconds: Mapping[str, float], minutes: float) -> list[str]:
    """Return the parts that fit in `minutes`, from the first on. That one always runs."""
    totals = zip(seconds, accumulate(seconds.values()), strict=True)
    return [name for name, total in totals if total <= 60 * minutes] or [next(iter(seconds))]


def emulate_parts(bundle: Path, replay: Path, parts: Sequence[str], scratch: Path) -> list[Check]:
    """Replay the named parts of a bundle on the emulator. That alone earns no verdict."""
    index = files.read_json(replay / "replay.json")
    index["cases"] = [case for case in index["cases"] if case["name"] in parts]
    with tempfile.TemporaryDirectory(dir=scratch) as folder, one_cpu():
        for path in (path for path in files.members(replay) if path.stem in parts):
            files.link(path, Path(folder, path.name))
        files.write_json(Path(folder, "replay.json"), index)
        checks = run_on_emulator(check_replay, bundle, Path(folder), {}, scratch)
    return [check.model_copy(update={"evidence": None}) for check in checks]


def emulate_first_layers(
    bundle: Path, replay: Path, parts: Sequence[str], seconds: Mapping[str, float], scratch: Path
) -> list[Check]:
    """Replay `parts`, and say why the rest of the chain that `seconds` times does not run."""
    progress.send(doing="emulating", left=sum(seconds.get(name, 0) for name in parts))
    checks = emulate_parts(bundle, replay, parts, scratch)
    for check in (check for check in checks if check.name == "replay"):
        check.name = "first_layers"
    left = ", ".join(name for name in seconds if name not in parts)
    reason = (
        f"The emulator left out {left}. To run the whole model, set validation.emulator_minutes to"
        f" {math.ceil(sum(seconds.values()) / 60)}."
    )
    return [*checks, skip(WHOLE_MODEL, "emulator", reason)]
