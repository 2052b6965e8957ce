"""Seeded PEFT adapters for toy checkpoints, with the names that PEFT saves."""

import json
import re
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

from npu_assets.models.architecture import read_decoder
from npu_assets.models.tensors import EMBEDDING, HEAD
from npu_assets.models.weights import tensor_shapes

LAYERS = ["q_proj", "v_proj", "down_proj"]


def _noise(name, *shape, scale=0.05):
    return scale * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(
        shape, np.float32
    )


def _low_rank(module, shape, settings):
    patterns = settings.get("rank_pattern", {}).items()
    rank = next((r for key, r in patterns if re.search(rf"\b{key}$", module)), settings["r"])
    is_table = module.endswith("embed_tokens")
    outputs, inputs = shape[::-1] if is_table else shape
    names = (
        ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
    )
    for name, size in zip(names, ((rank, inputs), (outputs, rank)), strict=True):
        yield f"{module}.{name}", _noise(module + name, *size, scale=0.1)
    if settings.get("use_dora"):
        usual = 2.5 if is_table else 0.2 if "down" in module else 1.1
        yield f"{module}.lora_magnitude_vector", usual * (1 + _noise(module, outputs))


def write_adapter(folder, base, *, added_tokens=0, **settings):
    """`added_tokens` saves a longer embedding and head, as training does after a resize."""
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": LAYERS} | settings
    shapes = dict(tensor_shapes(read_decoder(base)))
    shapes[HEAD], tensors = shapes[EMBEDDING], {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        last = module.rpartition(".")[2]
        if last in settings["target_modules"]:
            tensors |= _low_rank(module, shape, settings)
        elif last in settings.get("modules_to_save", ()):
            tensors[name] = (len(shape) == 1) + _noise(name, *shape, scale=0.12)
    if added_tokens:
        table = load_file(base / "model.safetensors")[EMBEDDING].astype(np.float32)
        longer = np.concatenate([table, _noise("added", added_tokens, table.shape[1])])
        for name in (EMBEDDING, HEAD):
            tensors[name] = longer.copy()
            if (module := name.removesuffix(".weight")).endswith(
                tuple(settings.get("modules_to_save", ()))
            ):
                tensors[name] += _noise(name, *longer.shape)
                tensors[f"{module}.modules_to_save.weight"] = tensors[name].copy()
                tensors[f"{module}.original_module.weight"] = longer.copy()
    trained = settings.get("trainable_token_indices") or {}
    for module, rows in (
        trained if isinstance(trained, dict) else {"model.embed_tokens": trained}
    ).items():
        name = f"{module}.token_adapter.trainable_tokens_delta"
        tensors[name] = _noise(name, len(rows), shapes[EMBEDDING][1], scale=0.2)
    folder.mkdir(parents=True, exist_ok=True)
    prefixed = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(prefixed, folder / "adapter_model.safetensors")
    described = {"task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(described))
    return folder


def write_lora(folder, weights, modules):
    """A LoRA on the named modules of any model. Return `weights` with it merged in."""
    settings, tensors, merged = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}, {}, dict(weights)
    for module in modules:
        pieces = dict(_low_rank(module, weights[f"{module}.weight"].shape, settings))
        first, second = pieces.values()
        merged[f"{module}.weight"] = weights[f"{module}.weight"] + 2 * second @ first
        tensors |= {f"base_model.model.{name}": piece for name, piece in pieces.items()}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged
