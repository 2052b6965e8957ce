"""A language model's structure checks cover its binaries, and then each runtime's files."""

from collections.abc import Iterator
from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.llm.arrange import arrange, leave_out_tower
from npu_assets.llm.consistency import find_link_faults
from npu_assets.qnn.binary_checks import LEVEL, check_binaries, check_memory, read_back
from npu_assets.runtimes.genai.cache import count_cache_bytes
from npu_assets.runtimes.table import RUNTIMES
from npu_assets.runtimes.tower_structure import check_tower


def check_llm_structure(
    bundle: Path, manifest: Manifest, max_memory_mb: int | None, sdk: Path | None
) -> Iterator[Check]:
    """Check a language model's binaries, their links, each runtime's files, and its memory."""
    binaries = read_back(bundle, (name for name in manifest.files if name.endswith(".bin")), sdk)
    yield from check_binaries(bundle, manifest, binaries)
    own = leave_out_tower(binaries)
    network = arrange(own, manifest.model.get("context_length"))
    success = "Type, shape, scale and offset agree across every link and cache pair."
    yield judge("links", LEVEL, find_link_faults(network), success)
    if network.embedding_ports:
        yield check_tower(bundle, {n: b for n, b in binaries.items() if n not in own}, network)
    for name in manifest.runtimes:
        if name not in RUNTIMES:
            raise BuildError(f"The bundle is for the unknown runtime '{name}'. Upgrade npu-assets.")
        yield from RUNTIMES[name].check_structure(bundle, manifest, network, own)
    for name, reason in manifest.model.get("without", {}).items():
        yield skip(f"{name}_config", LEVEL, f"The bundle goes without. {reason}")
    yield check_memory(bundle, manifest, binaries, count_cache_bytes(network), max_memory_mb)
