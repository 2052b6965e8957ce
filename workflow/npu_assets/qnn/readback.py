"""Holding what context binaries say about themselves to what was asked for."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from npu_assets.bundle.manifest import Target
from npu_assets.config.chips import OLDEST_SHARING_HEXAGON, all_chips
from npu_assets.qnn.metadata import Metadata, extract_sdk_version

Binaries = Mapping[str, Metadata]


def list_runtime_needs(build_id: str) -> dict[str, str]:
    """Return the oldest QAIRT and wheels that a bundle of this SDK build may run with.

    A binary loads on no QAIRT older than its compiler. The wheels are those that checked it.
    """
    wheels = {name: version(name) for name in ("onnxruntime", "onnxruntime-qnn")}
    sdk = extract_sdk_version(build_id)
    return {"qairt": sdk, **wheels} if sdk else wheels


def find_chip_faults(binaries: Binaries, target: Target) -> list[str]:
    """Name each binary that is for another chip, or shares weights on a chip that cannot."""
    numbers = {target.soc_model}.union(
        *(c.soc_models for c in all_chips() if c.name == target.name)
    )
    faults = []
    for name, binary in binaries.items():
        if binary.soc_model not in (None, *numbers) or binary.hexagon not in (None, target.hexagon):
            known = [chip.name for chip in all_chips() if binary.soc_model in chip.soc_models]
            faults.append(
                f"{name} was compiled for {known[0] if known else 'another chip'} (SoC"
                f" {binary.soc_model or 'unknown'}, Hexagon v{binary.hexagon or '?'}), not for"
                f" {target.name} (SoC {target.soc_model}, Hexagon v{target.hexagon})."
            )
        elif binary.shares_weights and target.hexagon < OLDEST_SHARING_HEXAGON:
            faults.append(f"{name} shares weights, which {target.name} cannot load.")
    return faults


def find_vtcm_faults(binaries: Binaries, target: Target) -> list[str]:
    """Name each binary that declares more VTCM than the chip has, which the chip would refuse.

    Older manifests lack the figure for some chips, so the chip table fills in for them.
    """
    listed = (chip.vtcm_mb for chip in all_chips() if chip.name == target.name)
    available = target.vtcm_mb or next(listed, None)
    faults = []
    for name, binary in binaries.items():
        declared = max(graph.vtcm_mb or 0 for graph in binary.graphs)
        if available and declared > available:
            faults.append(
                f"{name} needs {declared} MB of VTCM; {target.name} has {available}, and would"
                f" not load it. Compile it again for {available} MB."
            )
    return faults


def find_option_faults(binaries: Binaries, settings: Mapping[str, Any]) -> list[str]:
    """Name each compile option that a graph lacks. The compiler drops them in silence."""
    return [
        f"{name} has {option} {getattr(graph, option)}, not {settings[option]}."
        for name, binary in binaries.items()
        for graph in binary.graphs
        for option in ("vtcm_mb", "optimization_level")
        if settings.get(option) not in (None, getattr(graph, option))
    ]
