"""A language model's card. It leads with the runtime that suits the chip."""

from contextlib import suppress
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.bundle.card import declared_licence, render
from npu_assets.bundle.manifest import Manifest
from npu_assets.config.chips import Chip
from npu_assets.config.runtime import Runtime
from npu_assets.genie.prompts import Format, Prompts

_EXAMPLE_TOKENS = 256


def _c_literal(text: str) -> str:
    """Also safe in Markdown's fences and tables."""
    plain = set(range(32, 127)) - set(b'"\\`?')
    shown = (chr(b) if b in plain else "\\n" if b == 10 else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(shown)}"'


def write_card(folder: Path, manifest: Manifest, chip: Chip, checkpoint: Path) -> None:
    runtime = Runtime.model_validate(manifest.settings.get("runtime", {}))
    mode, around = runtime.htp_performance_mode, Format("", "", "")
    with suppress(BuildError):  # the structure level words such a fault
        around = Prompts(folder, manifest.model["eos_token_ids"]).format()
    is_phone = (chip.os or "Android").startswith("Android")
    render(
        Path(__file__).with_suffix(".README.md.j2"),
        folder,
        manifest,
        runtimes=sorted(manifest.runtimes, key=lambda name: (name == "genie") != is_phone),
        may_run_windows=(chip.os or "Windows").startswith("Windows"),
        licence=declared_licence(checkpoint),
        chats=bool(files.read_json(folder / "tokenizer_config.json").get("chat_template")),
        around=Format(*map(_c_literal, around)),
        shared=bool(manifest.model.get("weight_sharing")),
        low_memory=runtime.low_memory,
        one_turn=runtime.enable_htp_shared_memory_allocator,
        length=min(manifest.model["max_tokens"], _EXAMPLE_TOKENS),
        mode=mode,
        cool="extreme_power_saver" if "power_saver" in mode else "power_saver",
    )
