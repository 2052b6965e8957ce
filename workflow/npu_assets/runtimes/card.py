"""A language model's card leads with the runtime that suits the chip."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.versions import parse_release
from npu_assets.bundle.card import read_licence, render
from npu_assets.bundle.manifest import Manifest
from npu_assets.config.chips import Chip
from npu_assets.config.compilers import WINDOWS_ML
from npu_assets.config.runtime import Runtime
from npu_assets.qnn.tensor_names import VISION_SETTINGS
from npu_assets.runtimes.genai.foundry import name_in_foundry
from npu_assets.runtimes.genie.prompts import Format, Prompts, Trimmed
from npu_assets.runtimes.titles import TITLES
from npu_assets.text.generation_defaults import find_unsupported_settings
from npu_assets.text.vocabulary import NORMALIZATION

VISION_TWIN_CARD = Path(__file__).with_name("vision_twin.README.md.j2")

_EXAMPLE_TOKENS = 256


def _quote_for_c(text: str) -> str:
    """Write text as a C string literal that is also safe in Markdown's fences and tables."""
    plain = set(range(32, 127)) - set(b'"\\`?')
    shown = (chr(b) if b in plain else "\\n" if b == 10 else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(shown)}"'


def _describe_sampling(sampling: Mapping[str, Any]) -> str:
    keys = ["repetition_penalty"]
    if sampling.get("do_sample"):
        keys = ["temperature", "top_k", "top_p", *keys, "random_seed"]
    values = (f"`{key}` {sampling[key]}" for key in keys if key in sampling)
    return ", ".join(["sampled" if sampling.get("do_sample") else "greedy", *values])


def write_card(folder: Path, manifest: Manifest, chip: Chip, checkpoint: Path) -> None:
    """Write the bundle's README.md, with example programs for each of its runtimes."""
    runtime = Runtime.model_validate(manifest.settings.get("runtime", {}))
    mode, around = runtime.htp_performance_mode, Format("", "", "")
    dated_opening, trimmed = None, Trimmed([], [])
    with suppress(BuildError):  # the structure level words such a fault
        prompts = Prompts(folder, manifest.model["eos_token_ids"])
        around, trimmed = prompts.format(), prompts.find_trimmed()
        dated_opening = prompts.find_dated_opening()
    text_settings = files.read_json(folder / "tokenizer_config.json")
    normalization = text_settings.get(NORMALIZATION, {})
    markers = "|".join(map(re.escape, normalization.get("verbatim", [])))
    vision = folder / VISION_SETTINGS
    leading = "genie" if (chip.os or "Android").startswith("Android") else "genai"
    render(
        Path(__file__).with_suffix(".README.md.j2"),
        folder,
        manifest,
        runtimes=sorted(manifest.runtimes, key=lambda name: name != leading),
        titles=TITLES,
        may_run_windows=chip.may_run_windows,
        foundry_name=name_in_foundry(manifest.name),
        windows_ml=WINDOWS_ML,
        suits_windows_ml=parse_release(manifest.qairt_build)[:2] <= parse_release(WINDOWS_ML)[:2],
        licence=read_licence(checkpoint),
        chats=bool(text_settings.get("chat_template")),
        form=normalization.get("form"),
        markers=markers and ascii(f"({markers})").replace("`", "\\x60"),
        sampling=_describe_sampling(manifest.model.get("sampling", {})),
        unsupported=find_unsupported_settings(checkpoint),
        dated_opening=dated_opening and _quote_for_c(dated_opening),
        trimmed=Trimmed(*(list(map(_quote_for_c, side)) for side in trimmed)),
        around=Format(*map(_quote_for_c, around)),
        shared=bool(manifest.model.get("weight_sharing")),
        low_memory=runtime.low_memory,
        one_turn=runtime.enable_htp_shared_memory_allocator,
        length=min(manifest.model["max_tokens"], _EXAMPLE_TOKENS),
        vision=files.read_json(vision) if vision.exists() else None,
        mode=mode,
        cool="extreme_power_saver" if "power_saver" in mode else "power_saver",
    )
