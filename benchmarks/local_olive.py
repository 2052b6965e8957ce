"""The peer: Olive's passes for a QNN language model, in an environment of their own."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from measure import Cost, measure
from npu_assets.base import files
from npu_assets.models.tensors import Floats

_REQUIREMENTS = Path(__file__).with_name("olive-requirements.txt")
# Olive sends a heartbeat before it reads its own switch, unless CI is set.
_QUIET = {"OLIVE_DISABLE_TELEMETRY": "1", "CI": "1", "HF_HUB_OFFLINE": "1"}
_BYTES_IN_GROUPS = {"bits": 8, "group_size": 32}
_WEIGHTS = {
    "w8a16": {
        "type": "Rtn",
        "bits": 8,
        "embeds": True,
        "overrides": {"lm_head": _BYTES_IN_GROUPS, "model.embed_tokens": _BYTES_IN_GROUPS},
    },
    "w4a16": {
        "type": "Gptq",
        "bits": 4,
        "data_config": "text",
        "overrides": {
            "lm_head": _BYTES_IN_GROUPS,
            **{f"model.layers.{i}.self_attn.v_proj": {"bits": 8} for i in range(10)},
        },
    },
}
_SURGEONS = (
    "RemoveRopeMultiCache",
    "AttentionMaskToSequenceLengths",
    "RemoveGidxFromMatMulNBits",
    "SimplifiedLayerNormToL2Norm",
)


def install(folder: Path) -> Path:
    """Make Olive's environment unless `folder` has it, and return its programs' folder."""
    environment, uv = folder / "olive-environment", [sys.executable, "-m", "uv"]
    if not (environment / "complete").exists():
        measure([*uv, "venv", "--clear", "--python", sys.executable, environment], folder)
        options = ["--compile-bytecode", "--python", str(environment), "-r", str(_REQUIREMENTS)]
        measure([*uv, "pip", "install", *options], folder)
        (environment / "complete").touch()
    return environment / "bin"


def _passes(precision: str) -> dict[str, dict[str, Any]]:
    """In the order, and with the settings, of Olive's recipe for Phi-3.5 on X Elite."""
    external = {"save_as_external_data": True}
    steps: list[dict[str, Any]] = [
        {"type": "QuaRot"},
        {"type": "CaptureSplitInfo", "num_splits": 4, "unique_embeds_lm_head_splits": True},
        {**_WEIGHTS[precision], "sym": True, "group_size": -1, "lm_head": True},
        {
            "type": "ModelBuilder",
            "precision": "int4",
            "int4_block_size": 32,
            "int4_accuracy_level": 4,
            "int4_op_types_to_quantize": ["Gather"],
        },
        {
            "type": "MatMulNBitsToQDQ",
            "use_int4": True,
            "add_zero_point": True,
            "nodes_to_exclude": ["/lm_head/MatMulNBits"],
            **external,
        },
        {"type": "GraphSurgeries", "surgeries": [{"surgeon": s} for s in _SURGEONS], **external},
        {
            "type": "OnnxFloatToFloat16",
            "op_include_list": ["GroupQueryAttention"],
            "keep_io_types": ["logits"],
            **external,
        },
        {
            "type": "OnnxStaticQuantization",
            "data_config": "text",
            "activation_type": "uint16",
            "precision": "uint8",
            "quant_preprocess": True,
            "op_types_to_exclude": ["GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits"],
            **external,
        },
        {"type": "SplitModel"},
        {"type": "StaticLLM", "batch_size": 1, "context_length": 64},
        {
            "type": "EPContextBinaryGenerator",
            "provider_options": {
                "soc_model": "60",
                "htp_performance_mode": "burst",
                "htp_graph_finalization_optimization_mode": "3",
            },
            "weight_sharing": False,  # with it, Olive's last pass fails
        },
        {"type": "ComposeOnnxModels"},
    ]
    return {step["type"].lower(): step for step in steps}


def build(programs: Path, checkpoint: Path, text: Path, precision: str, folder: Path) -> Cost:
    """Build context binaries with Olive, and return what that cost."""
    source = {"data_name": "text", "data_files": str(text), "split": "train"}
    cut = {"strategy": "join", "add_special_tokens": False, "max_seq_len": 256, "max_samples": 16}
    model = {"model_path": str(checkpoint), "load_kwargs": {"torch_dtype": "float32"}}
    recipe = {
        "input_model": {"type": "HfModel", **model},
        "target": {
            "type": "PythonEnvironment",
            "python_environment_path": str(programs),
            "accelerators": [{"execution_providers": ["QNNExecutionProvider"]}],
        },
        "data_configs": [
            {
                "name": "text",
                "type": "HuggingfaceContainer",
                "load_dataset_config": source,
                "pre_process_data_config": cut,
            }
        ],
        "passes": _passes(precision),
        "cache_dir": "cache",
        "output_dir": "bundle",
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    variables = _QUIET | {"HF_HOME": str(folder / "huggingface")}
    cost = measure([programs / "olive", "run", "--config", "recipe.json"], folder, variables)
    if not any((folder / "bundle").rglob("*.bin")):
        sys.exit(f"Olive wrote no context binaries. Run its recipe in {folder} to see why.")
    return cost


def logits(folder: Path, windows: Sequence[Sequence[int]]) -> Floats:
    """From the quantised model before it is split and compiled, with no graph optimisation."""
    runs = {
        files.read_json(p)["pass_name"]: p.parent for p in folder.glob("cache/*/runs/*/run.json")
    }
    [path] = runs["onnxstaticquantization"].rglob("*.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session, rows = onnxruntime.InferenceSession(path, options), []
    for tokens in windows:
        feed: dict[str, Any] = {
            "input_ids": np.array([tokens], np.int64),
            "past_seq_len": np.array([[len(tokens) - 1]], np.int32),
            "total_seq_len": np.array(len(tokens), np.int32),
        }
        for value in session.get_inputs():
            if value.name not in feed:
                feed[value.name] = np.zeros((1, value.shape[1], 0, value.shape[3]), np.float16)
        rows.append(session.run(["logits"], feed)[0][0])
    return np.concatenate(rows).astype(np.float32)
