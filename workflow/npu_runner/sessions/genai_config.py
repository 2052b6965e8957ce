"""The GenAI driver reads a folder's genai_config.json, and loads changed copies of it."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_runner.sessions.qnn import NPU_ONLY_OPTIONS, SHARED_MEMORY

CONFIG = "genai_config.json"
IMAGE_ROWS, ROPE_POSITIONS = "image_rows", "rope_positions"
"""An application gives a vision-language model its pictures through these inputs."""


@dataclass(frozen=True)
class Pipeline:
    """This is what the driver needs to know about a folder's pipeline of stages."""

    window: int
    """The number of tokens that the prompt graphs take at once."""
    capacity: int
    """The number of tokens that a conversation can hold."""
    eos: list[int]
    vocab_size: int
    releases_stages: bool
    """Whether the token graphs free the prompt graphs, as `runtime.low_memory` has them do."""
    uses_shared_memory: bool
    pads_windows: bool
    """Whether GenAI pads each window, as it does in the first release's bundles and twins."""
    has_running_state: bool
    """Whether the model is a hybrid, with convolution or recurrent state."""
    has_mrope: bool
    """Whether the model takes three positions for each token, as Qwen's vision models do."""


def _list_qnn_options(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for provider in config["model"]["decoder"]["session_options"].get("provider_options", ()):
        if "QNN" in provider:
            yield provider["QNN"]


def read_config(folder: Path) -> dict[str, Any]:
    """Read a twin's or a bundle's genai_config.json."""
    config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
    return config


def parse_pipeline(config: Mapping[str, Any]) -> Pipeline:
    """Describe the pipeline of a genai_config.json that any release of npu-assets wrote."""
    model = config["model"]
    sliding, stages = model["decoder"]["sliding_window"], model["decoder"]["pipeline"][0]
    pads_windows = sliding.get("slide_inputs", True)
    if pads_windows:  # GenAI counts the padding, so context_length was overstated
        capacity = sliding["cache_slack"] + sliding["window_size"]
    else:
        capacity = model["context_length"]
    return Pipeline(
        window=sliding["window_size"],
        capacity=capacity,
        eos=model["eos_token_id"],
        vocab_size=model["vocab_size"],
        releases_stages=any("reset_session_idx" in stage for stage in stages.values()),
        uses_shared_memory=any(o.get(SHARED_MEMORY) == "1" for o in _list_qnn_options(config)),
        pads_windows=pads_windows,
        has_running_state="past_conv_names" in model["decoder"].get("inputs", {}),
        has_mrope=any(ROPE_POSITIONS in stage.get("inputs", ()) for stage in stages.values()),
    )


def list_npu_stages(config: Mapping[str, Any]) -> list[str]:
    """Name the stages that run a context binary. One with no inputs only loads it."""
    stages = config["model"]["decoder"]["pipeline"][0]
    wrappers = (name for name, stage in stages.items() if stage["filename"].endswith("_ctx.onnx"))
    return [name for name in wrappers if stages[name]["inputs"]]


def drop_npu_only_options(config: dict[str, Any]) -> None:
    """Remove the provider options that the emulator cannot honour."""
    for options in _list_qnn_options(config):
        for name in (*NPU_ONLY_OPTIONS, "device_filtering_options"):
            options.pop(name, None)


def set_performance_mode(config: dict[str, Any], mode: str) -> None:
    """Have the NPU run in this performance mode."""
    for options in _list_qnn_options(config):
        options["htp_performance_mode"] = mode


def enable_profiling(config: dict[str, Any], folder: Path) -> None:
    """Have each NPU stage write a profile into `folder` when it is freed."""
    decoder = config["model"]["decoder"]
    for name in list_npu_stages(config):
        stage = decoder["pipeline"][0][name]
        options = stage.get("session_options", decoder["session_options"])
        stage["session_options"] = options | {"enable_profiling": str(folder / f"profile_{name}")}


def read_profiled_providers(folder: Path, stage: str) -> set[str]:
    """Return the execution providers that ran a stage's nodes, by its profiles in `folder`."""
    profiles = folder.glob(f"profile_{stage}_*.json")
    events = (event for path in profiles for event in json.loads(path.read_bytes()))
    return {event["args"]["provider"] for event in events if "provider" in event.get("args", ())}


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def link_bundle(bundle: Path, config: Mapping[str, Any], folder: Path) -> None:
    """Make `folder` a copy of the bundle, by hard links, that has another genai_config.json."""
    folder.mkdir()
    for path in bundle.iterdir():
        if path.is_file() and path.name != CONFIG:
            _link(path, folder / path.name)
    text = json.dumps(config, ensure_ascii=False)  # GenAI cannot read \u escapes
    (folder / CONFIG).write_text(text, encoding="utf-8")
