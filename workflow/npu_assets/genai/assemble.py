"""The assemble step: one folder with all that a language model's bundle holds."""

from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.card import declared_licence, render
from npu_assets.bundle.manifest import RUNTIMES, Manifest, Target, tool_versions, write_manifest
from npu_assets.config.chips import Chip
from npu_assets.config.model_files import LICENCES, matching
from npu_assets.config.runtime import Runtime
from npu_assets.genai import token_ids
from npu_assets.genai.genai_config import CONFIG
from npu_assets.llm.layout import read_layout
from npu_assets.qnn.metadata import read_metadata
from npu_assets.qnn.readback import chip_faults, runtime_needs

_EXAMPLE_TOKENS = 256


def write_card(folder: Path, manifest: Manifest, checkpoint: Path) -> None:
    runtime = Runtime.model_validate(manifest.settings.get("runtime", {}))
    mode = runtime.htp_performance_mode
    render(
        Path(__file__).with_suffix(".README.md.j2"),
        folder,
        manifest,
        licence=declared_licence(checkpoint),
        chats=bool(files.read_json(folder / "tokenizer_config.json").get("chat_template")),
        shared=bool(manifest.model.get("weight_sharing")),
        low_memory=runtime.low_memory,
        one_turn=runtime.enable_htp_shared_memory_allocator,
        length=min(manifest.model["max_tokens"], _EXAMPLE_TOKENS),
        mode=mode,
        cool="extreme_power_saver" if "power_saver" in mode else "power_saver",
    )


def assemble(
    *,
    binaries: Path,
    metadata: Path,
    layout: Path,
    wrappers: Path,
    stages: Path,
    genai_config: Path,
    tokenizer: Path,
    checkpoint: Path,
    name: str,
    chip: Chip,
    source: dict[str, Any],
    settings: dict[str, Any],
    output: Path,
) -> None:
    plan, target = read_layout(layout), Target.of(chip)
    used = {Path(stage.binary).stem for stage in plan.stages}
    described = {f"{stem}.bin": read_metadata(metadata / f"{stem}.json") for stem in sorted(used)}
    if faults := chip_faults(described, target):
        raise BuildError(f"{faults[0]} Correct `chip`, or get binaries for that chip.")
    output.mkdir()
    for path in (
        *(
            path
            for path in (*files.members(binaries), *files.members(metadata))
            if path.stem in used
        ),
        *files.members(wrappers),
        *files.members(stages),
    ):
        files.link(path, output / path.name)
    # Through a link, damage to these would reach the user's folder, or all that is calibrated.
    for path in (*(tokenizer / name for name in token_ids.FILES), *matching(checkpoint, LICENCES)):
        files.copy(path, output / path.name)
    files.link(genai_config, output / CONFIG)
    tools = tool_versions(RUNTIMES)
    manifest = Manifest(
        kind="llm",
        name=name,
        source=source,
        settings=settings,
        chip=target,
        qairt_build=plan.build_id,
        tools=tools,
        runtime={**runtime_needs(plan.build_id), "onnxruntime-genai": tools["onnxruntime-genai"]},
        model={
            "context_length": plan.context,
            "max_tokens": plan.context,
            "prompt_window": plan.window,
            "layers": plan.layers,
            "vocab_size": plan.vocab_size,
            "weight_sharing": any(binary.shares_weights for binary in described.values()),
        },
    )
    write_card(output, manifest, checkpoint)
    write_manifest(output, manifest)
