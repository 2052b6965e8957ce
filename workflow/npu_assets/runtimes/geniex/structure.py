"""This check holds GenieX's metadata.json, and the binaries as read back, to its contract."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judge
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.qnn.binary_checks import LEVEL
from npu_assets.qnn.readback import Binaries
from npu_assets.runtimes.geniex.contract import (
    METADATA,
    find_graph_faults,
    find_rope_faults,
    restate_dialog,
)
from npu_runner.sessions.genie import CONFIG as GENIE_CONFIG

_PART = re.compile(r"(?:(?:[A-Za-z]+_)?ar\d+_cl\d+_|(?:.*_)?part)(\d+)_of_\d+(?:\.bin)?")


def _find_metadata_faults(
    metadata: Mapping[str, Any], dialog: Mapping[str, Any], network: DecoderNetwork
) -> Iterator[str]:
    listed = {int(found[1]) for found in map(_PART.fullmatch, metadata["model_files"]) if found}
    if missing := set(range(1, len(network.token) + 1)) - listed:
        yield f"{METADATA} has no entry for part {min(missing)}."
    if metadata["geniex"] != restate_dialog(dialog):
        yield f"The `geniex` block of {METADATA} does not say what {GENIE_CONFIG} does."
    encoding = dialog["engine"]["model"]["positional-encoding"]
    yield from find_rope_faults(encoding, network.head_size)


def check_geniex_structure(
    bundle: Path, manifest: Manifest, network: DecoderNetwork, binaries: Binaries
) -> Iterator[Check]:
    """Check the graphs' names and number, and that both of GenieX's configs agree."""
    metadata, config = files.read_json(bundle / METADATA), files.read_json(bundle / GENIE_CONFIG)
    try:
        faults = list(_find_metadata_faults(metadata, config["dialog"], network))
    except (LookupError, TypeError, AttributeError) as error:
        raise BuildError(f"{METADATA} is damaged ({error!r}).") from error
    success = f"The graphs of {len(binaries)} binaries have bare names, and {METADATA} fits them."
    yield judge("geniex_contract", LEVEL, [*find_graph_faults(binaries, network), *faults], success)
