"""Compiling ONNX models into one context binary, with the same bytes in any folder."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import KEEP_FREED, isolated
from npu_assets.config.chips import Chip
from npu_assets.fetch.environments import prefer_packages_of
from npu_assets.qnn.compiler_process import run_compiler
from npu_assets.qnn.ddr_traffic import Traffic, read_traffic

# The compiler copies uninitialised heap bytes into its output. These make glibc clear every
# allocation; its per-thread cache would hand memory back uncleared.
CLEAN_HEAP = {"MALLOC_PERTURB_": "255", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
# Its threads take turns, so each can have what another has freed.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1", **KEEP_FREED}


def make_compile_options(chip: Chip) -> dict[str, str]:
    """Return the provider options for a chip. The compiler's own defaults are 4 MB and level 0."""
    return {
        "soc_model": str(chip.soc_model),
        "vtcm_mb": str(chip.vtcm_mb),
        "htp_graph_finalization_optimization_mode": "3",
        "offload_graph_io_quantization": "0",
        "enable_htp_fp16_precision": str(int(chip.fp16)),
    }


def _show(line: bytes) -> None:
    sys.stderr.write(line.decode(errors="replace"))


def compile_graphs(
    models: Sequence[Path],
    chip: Chip,
    output: Path,
    options: Mapping[str, str] | None = None,
    provider_model: Path | None = None,
    *,
    names: Sequence[str] = (),
    environment: Path | None = None,
    traffic: bool = False,
) -> list[Traffic]:
    """Write one context binary with a graph for each model, all on the NPU, sharing weights.

    The graphs get `names`. Without those, each is named by a hash of its model's file name.
    `environment` holds the wheels of another release to compile with.
    `options` adds to the provider options. With `provider_model`, operators may stay on the CPU:
    the provider's own model, which shows them, goes there. If all stay, nothing is written.
    With `traffic`, return that of each graph; only the compiler's log has it.
    """
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".compile-") as scratch:
        folder = Path(scratch).resolve()
        models = [model.absolute() for model in models]
        options = {**make_compile_options(chip), **(options or {})}
        whole = not provider_model
        job = partial(run_compiler, models, names, chip.name, options, folder, whole, traffic)
        activity = f"Compiling {output.name} for {chip.name}"
        env = CLEAN_HEAP | _ONE_HEAP | prefer_packages_of(environment)
        with tempfile.TemporaryFile(dir=folder) as log:
            try:
                isolated(job, activity, env=env, log=log)
            finally:
                log.seek(0)
                moved = read_traffic(log, _show)
        binaries = list(folder.glob("*.bin"))
        if provider_model:
            if not binaries:
                return []
            (folder / "graph_1.onnx").replace(provider_model)
        if len(binaries) != 1:
            raise BuildError(
                f"The compiler wrote {len(binaries)} context binaries for {models[0].name}, not "
                "one. Check that the model has operators to run and is not already compiled."
            )
        binaries[0].replace(output)
        return moved
