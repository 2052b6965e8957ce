"""The assemble step gathers all that a language model's bundle holds into one folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.manifest import (
    RUNTIMES,
    Manifest,
    NetworkRecord,
    Target,
    read_tool_versions,
    write_manifest,
)
from npu_assets.config.chips import Chip
from npu_assets.config.model_files import ADAPTER_CONFIG, LICENCES, matching
from npu_assets.config.runtime import Runtime
from npu_assets.fetch.environments import versions_in
from npu_assets.llm.arrange import list_contexts
from npu_assets.llm.decoder_network import read_network
from npu_assets.models.checkpoint_config import read_config
from npu_assets.models.rope import read_ropes
from npu_assets.qnn.metadata import read_metadata
from npu_assets.qnn.readback import find_chip_faults, list_runtime_needs
from npu_assets.qnn.tensor_names import TOWER_CHAIN
from npu_assets.runtimes.card import write_card
from npu_assets.runtimes.chains import CompiledChain
from npu_assets.runtimes.genai import foundry
from npu_assets.runtimes.genai.genai_config import CONFIG
from npu_assets.runtimes.genie.sliding_window import list_required_releases
from npu_assets.runtimes.obstacle import OBSTACLE
from npu_assets.text import token_ids
from npu_assets.text.generation_defaults import choose_sampling


def _list_needs(
    build_id: str, runtimes: Sequence[str], tools: Mapping[str, str], environment: Path | None
) -> dict[str, str]:
    """Genie needs only a QAIRT as new as the compiler. GenAI needs the wheels that checked it."""
    needs = {**list_runtime_needs(build_id), "onnxruntime-genai": tools["onnxruntime-genai"]}
    needs |= versions_in(environment) if environment else {}
    return {name: v for name, v in needs.items() if name == "qairt" or "genai" in runtimes}


def _describe_tower(vision: Path) -> NetworkRecord:
    graphs = CompiledChain.read(vision, TOWER_CHAIN).list_records()
    return NetworkRecord(name=TOWER_CHAIN, phases={"inference": graphs})


def assemble(
    *,
    binaries: Path,
    metadata: Path,
    layout: Path,
    genai: list[Path],
    genie: Path | None,
    vision: Path | None = None,
    geniex: Path | None = None,
    environment: Path | None = None,
    tokenizer: Path,
    checkpoint: Path,
    name: str,
    chip: Chip,
    source: dict[str, Any],
    settings: dict[str, Any],
    output: Path,
) -> None:
    """Gather a language model's binaries, runtime files and tokenizer, with a card and manifest.

    `genai`, `genie` and `geniex` hold each runtime's own files, if the entry wants it.
    `environment` holds the release that compiled the binaries, if that is not the installed one.
    `vision` holds a vision-language model's tower.
    """
    network, target = read_network(layout), Target.of(chip)
    if network.embedding_ports and not vision:
        raise BuildError(
            "These graphs take embeddings, as a vision-language model's do. Build the checkpoint"
            " with `source: local`, and without `task`."
        )
    own_files, without = {"genai": genai} if genai else {}, {}
    for runtime, folder in (("genie", genie), ("geniex", geniex)):
        if folder and (folder / OBSTACLE).exists():
            without[runtime] = (folder / OBSTACLE).read_text("utf-8")
        elif folder:
            own_files[runtime] = [folder]
    runtimes = list(own_files)
    described = {f"{path.stem}.bin": read_metadata(path) for path in files.members(metadata)}
    if "genie" not in runtimes:  # GenAI has no use for the other contexts
        described = {n: described[n] for n in sorted({stage.binary for stage in network.stages})}
    if faults := find_chip_faults(described, target):
        raise BuildError(f"{faults[0]} Correct `chip`, or get binaries for that chip.")
    output.mkdir()
    for binary in map(Path, described):
        files.link(binaries / binary, output / binary)
        files.copy(metadata / binary.with_suffix(".json"), output / binary.with_suffix(".json"))
    for made in chain(*own_files.values(), [vision] if vision else []):
        if made.is_dir():
            for path in files.members(made):
                files.link(path, output / path.name)
        else:
            files.link(made, output / CONFIG)
    # Through a link, damage to these would reach the user's folder, or all that is calibrated.
    for path in (*(tokenizer / name for name in token_ids.FILES), *matching(checkpoint, LICENCES)):
        files.copy(path, output / path.name)
    tools = read_tool_versions(RUNTIMES)
    config = read_config(checkpoint)
    if (
        source.get("revision")
        and source["kind"] == "local"
        and (checkpoint / ADAPTER_CONFIG).exists()
    ):
        source = {**source, "adapter": source["checkpoint"], "adapter_revision": source["revision"]}
    asked = Runtime.model_validate(settings.get("runtime", {})).sampling
    sampling = choose_sampling(asked, token_ids.read_default_sampling(tokenizer))
    releases = []
    if "genie" in runtimes:
        releases = list_required_releases(network, checkpoint, source["kind"])
    if genai and chip.may_run_windows:
        foundry.write_model_file(output, name)
    manifest = Manifest(
        kind="llm",
        name=name,
        source=source,
        settings=settings,
        chip=target,
        qairt_build=network.build_id,
        tools=tools,
        runtime=_list_needs(network.build_id, runtimes, tools, environment),
        networks=[network.to_record(), *([_describe_tower(vision)] if vision else [])],
        model={
            "runtimes": runtimes,
            **({"without": without} if without else {}),
            **({"genie_releases": releases} if releases else {}),
            **({"running_state": True} if network.running_state else {}),
            "context_length": network.context,
            "contexts": [
                context for context in list_contexts(described) if context <= network.context
            ],
            "max_tokens": network.max_tokens,
            "prompt_window": network.window,
            "layers": network.layers,
            "vocab_size": network.vocab_size,
            "eos_token_ids": token_ids.read_token_ids(tokenizer).eos,
            "sampling": sampling.model_dump(exclude_none=True) | {"do_sample": sampling.is_random},
            "ropes": list(map(asdict, read_ropes(config, network.head_size).values())),
            "weight_sharing": any(binary.shares_weights for binary in described.values()),
        },
    )
    write_card(output, manifest, chip, checkpoint)
    write_manifest(output, manifest)
