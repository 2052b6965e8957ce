"""These checks cover Genie's files. Genie reports few of their faults, and crashes at some."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.isolation import isolated
from npu_assets.bundle.manifest import Manifest
from npu_assets.bundle.results import Check, judge, skip
from npu_assets.llm.arrange import list_contexts
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.models.rope import Rope
from npu_assets.qnn.binary_checks import LEVEL
from npu_assets.qnn.readback import Binaries
from npu_assets.runtimes.genie.genie_config import BACKEND, CONFIG, describe_embedding_table
from npu_assets.runtimes.genie.graphs import find_graph_faults
from npu_assets.runtimes.genie.rope import NO_ROPE, from_genie
from npu_runner.sessions import genie

_TABLE_TOLERANCE = 1e-4


def _is_accepted(config: dict[str, Any]) -> bool:
    try:
        genie.parse_config(config)
    except RuntimeError:
        return False
    return True


def _check_acceptance(config: dict[str, Any]) -> Check:
    if not genie.is_installed():
        return skip("genie_config", LEVEL, "This host's onnxruntime-qnn holds no Genie.")
    with tempfile.TemporaryFile() as log:
        is_accepted = isolated(partial(_is_accepted, config), f"Reading {CONFIG}", log=log)
        log.seek(0)
        said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    faults = [] if is_accepted else [f"Genie refuses {CONFIG}: {said}"]
    return judge("genie_config", LEVEL, faults, f"Genie accepts {CONFIG}.")


def _find_config_faults(
    bundle: Path,
    dialog: Mapping[str, Any],
    manifest: Manifest,
    network: DecoderNetwork,
    binaries: Binaries,
) -> Iterator[str]:
    engine, device = dialog["engine"], files.read_json(bundle / BACKEND)["devices"][0]
    pairs = {
        "ctx-bins": (sorted(engine["model"]["binary"]["ctx-bins"]), sorted(binaries)),
        "size": (dialog["context"]["size"], network.context),
        "n-vocab": (dialog["context"]["n-vocab"], network.vocab_size),
        "eos-token": (dialog["context"]["eos-token"], manifest.model["eos_token_ids"]),
        "kv-dim": (engine["backend"]["QnnHtp"]["kv-dim"], network.head_size),
        genie.LINEAR_ATTENTION: (
            engine["model"].get(genie.LINEAR_ATTENTION, False),
            bool(network.running_state),
        ),
        "soc_model": (device["soc_model"], manifest.chip.soc_model),
        "dsp_arch": (device["dsp_arch"], f"v{manifest.chip.hexagon}"),
    }
    if port := network.find_port("embeddings"):
        pairs["embedding"] = (dialog["embedding"], describe_embedding_table(port))
    yield from (f"Genie's {key} is {a}, not {b}." for key, (a, b) in pairs.items() if a != b)
    for name in (dialog["tokenizer"]["path"], engine["backend"]["extensions"]):
        if name not in manifest.files:
            yield f"{CONFIG} refers to '{name}', which is no file here."


def _find_rope_faults(encodings: Any, manifest: Manifest, network: DecoderNetwork) -> Iterator[str]:
    listed = encodings if isinstance(encodings, list) else [encodings]
    ropes = (from_genie(encoding) for encoding in listed if encoding != NO_ROPE)
    given = {rope.prefix: rope for rope in ropes}
    for wanted in (Rope(**stated) for stated in manifest.model["ropes"]):
        cos = network.find_port("rope_cos", wanted.prefix)
        if not cos:
            continue
        if (got := given.get(wanted.prefix)) is None:
            yield f"Genie has no RoPE settings for {cos.name}."
        elif got.size != wanted.size:
            yield f"Genie's rope-dim is {got.size // 2}, not {wanted.size // 2}."
        else:
            ours, theirs = (np.array(rope.tables(network.context)) for rope in (wanted, got))
            if (apart := np.abs(ours - theirs).max()) > _TABLE_TOLERANCE:
                yield f"Genie's RoPE settings give tables up to {apart:.3g} from the checkpoint's."


def check_genie_structure(
    bundle: Path, manifest: Manifest, network: DecoderNetwork, binaries: Binaries
) -> Iterator[Check]:
    """Check that Genie accepts its config, and that it fits the graphs and the model's RoPE."""
    config = files.read_json(bundle / CONFIG)
    yield _check_acceptance(config)
    try:
        faults = list(_find_config_faults(bundle, config["dialog"], manifest, network, binaries))
        encoding = config["dialog"]["engine"]["model"]["positional-encoding"]
        rope = list(_find_rope_faults(encoding, manifest, network))
    except (LookupError, TypeError, AttributeError) as error:
        raise BuildError(f"{CONFIG} or {BACKEND} is damaged ({error!r}).") from error
    contexts = ", ".join(map(str, list_contexts(binaries)))
    success = f"Names, sizes and contexts ({contexts}) agree with the binaries."
    yield judge("genie_graphs", LEVEL, [*faults, *find_graph_faults(binaries)], success)
    success = f"Its settings give the checkpoint's tables at all {network.context} positions."
    if encoding == NO_ROPE:
        success = "The model has no RoPE, and Genie computes none."
    yield judge("genie_rope", LEVEL, rope, success)
