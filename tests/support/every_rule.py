"""The workflow, loaded in this process with a config that leads to every rule. Nothing is built."""

import json
from contextlib import chdir, contextmanager
from pathlib import Path

from snakemake.api import SnakemakeApi
from snakemake.settings.types import OutputSettings, ResourceSettings

from support.board_rig import CNN, LITE, write_cnn
from support.projects import REPOSITORY, TOY, Project
from support.speech import TOY_WHISPER, write_whisper
from support.toys import write_toy
from support.vision import TOY_VISION, write_vision_toy

_SDK_PROGRAMS = (
    "qairt-converter qairt-quantizer qnn-onnx-converter qnn-model-lib-generator"
    " qnn-context-binary-generator qnn-context-binary-utility"
)
_SDK_LIBRARIES = "libQnnHtp.so libQnnHtpNetRunExtensions.so libQnnModelDlc.so"
_EXPORT = {"source": "hub_export", "hub_model": "toy", "checkpoint": "toy", "chip": "x-elite"}
_ENCODER = {"source": "local", "checkpoint": "toy", "task": "embedding", "chip": "x-elite"}
ENTRIES = {
    "toy": TOY | {"devices": ["here"], "validation": {"tasks": "tasks.jsonl"}},
    "brief": TOY | {"validation": {"depth": "brief"}, "runtime": {"sampling": {"top_k": 5}}},
    "adapted": TOY | {"adapter": "owner/lora", "context_length": [32, 64], "qairt_version": "2.49"},
    "tuned": TOY | {"adapter": "lora", "precision": "w4a16", "bits": 5, "runtimes": ["genie"]},
    "exported": _EXPORT | {"export_command": "exporter", "context_length": [512, 1024]},
    "adopted": _EXPORT | {"hub_jobs": ["jabc"], "validation": {"tasks": "tasks.jsonl"}},
    "own": {"source": "binaries", "path": "binaries", "chip": "x-elite"},
    "own_named": {"source": "binaries", "path": "binaries", "checkpoint": "toy", "chip": "x-elite"},
    "net": CNN | {"precision": "auto"},
    "on_hub": CNN | {"compiler": "hub"},
    "dlc": CNN | {"compiler": "qairt"},
    "library": CNN | {"compiler": "qairt", "qairt_route": "library"},
    "lite": LITE,
    "encoder": _ENCODER | {"context_length": [16, 32]},
    "ears": TOY_WHISPER,
    "eyes": TOY_VISION | {"checkpoint": "idefics3", "devices": ["here"]},
}


def _write_inputs(folder):
    write_toy(folder / "toy")
    write_toy(folder / "binaries")
    write_vision_toy(folder / "idefics3", "idefics3")
    write_whisper(folder / "whisper")
    write_cnn(folder / "net.onnx")
    placeholders = [
        *("tasks.jsonl", "samples.npz", "lite.npz", "net.tflite", "binaries/part1_of_1.bin"),
        *(f"sdk/bin/x86_64-linux-clang/{name}" for name in _SDK_PROGRAMS.split()),
        *(f"sdk/lib/x86_64-linux-clang/{name}" for name in _SDK_LIBRARIES.split()),
        *("lora/adapter_model.safetensors", "key.pem"),
    ]
    for name in placeholders:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))


@contextmanager
def load_workflow(folder):
    """Yield Snakemake's workflow object, with `folder` as the working directory."""
    _write_inputs(Path(folder))
    devices = {"here": {"transport": "local"}, "far": {"transport": "kit", "result": "{name}.json"}}
    top_level = {"release": ["net"], "qnn_sdk_root": "sdk", "signing_key": "key.pem"}
    Project(folder).configure(ENTRIES, devices=devices, **top_level)
    with chdir(folder), SnakemakeApi(OutputSettings()) as api:
        loaded = api.workflow(ResourceSettings(cores=1), snakefile=REPOSITORY / "Snakefile")
        yield loaded._workflow
