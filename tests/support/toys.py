"""Tiny seeded checkpoints of every supported architecture, with a real tokenizer."""

import itertools
import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from npu_assets.models.architecture import read_decoder
from npu_assets.models.families import FAMILIES
from npu_assets.models.tensors import EMBEDDING
from npu_assets.models.weights import tensor_shapes

SPECIAL_TOKENS = ["<|bos|>", "<|eos|>", "<|start|>", *(f"<|reserved_{i}|>" for i in range(5))]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start|>{{ message['role'] }}\n{{ message['content'] }}<|eos|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WRITERS = ("o_proj", "down_proj", "out_proj", "output_linear", ".w2.")
COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 384,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
GRANITE4 = {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
# Each toy has the features that set its family apart.
HYBRIDS = ["lfm2", "qwen3_5", "granite4h"]
ARCHITECTURES = {
    "llama": {"model_type": "llama"},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "phi3": {
        "model_type": "phi3",
        "hidden_size": 192,
        "num_attention_heads": 2,
        "original_max_position_embeddings": 256,
        "sliding_window": 262144,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + i / 32 for i in range(48)],
            "long_factor": [1 + i / 2 for i in range(48)],
        },
    },
    "qwen2": {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "rms_norm_eps": 1e-6},
    "gemma3": {
        "model_type": "gemma3_text",  # not tied: each token would only ever predict itself
        "hidden_size": 192,
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 40,
        "sliding_window": 12,
        "sliding_window_pattern": 2,
        "rope_theta": 1e6,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 12},
    "phi4": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6},
    },
    "smollm3": {
        "model_type": "smollm3",
        "no_rope_layers": [0, 1],
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    },
    "granite4": GRANITE4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "granite4h": GRANITE4
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 24,
    },
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_ff_dim": 170,
        "block_multiple_of": 32,
    },
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
}


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def _byte_symbols():
    """The printable stand-in for each byte in a byte-level vocabulary."""
    spare = itertools.count(256)
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def write_tokenizer(folder, vocab_size):
    """A byte-level BPE tokenizer whose merges are pairs of common letters."""
    symbols, letters = _byte_symbols(), "etaoinshrdlucmfwypvbg"
    runs = itertools.product(symbols[ord(" ")] + letters, letters)
    merges = list(itertools.islice(runs, min(vocab_size - len(SPECIAL_TOKENS) - len(symbols), 400)))
    vocabulary = [*SPECIAL_TOKENS, *symbols, *map("".join, merges)]
    vocabulary += (f"unused{number}" for number in range(len(vocabulary), vocab_size))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"content": token, **flags, "special": True} for token in SPECIAL_TOKENS]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, **token} for i, token in enumerate(added)],
        "normalizer": None,
        "pre_tokenizer": {**level, "use_regex": True},
        "post_processor": None,
        "decoder": {**level, "use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(vocabulary)},
            "merges": [" ".join(pair) for pair in merges],
        },
    }
    settings = {
        "tokenizer_class": "GPT2Tokenizer",
        "added_tokens_decoder": dict(enumerate(added)),
        "add_bos_token": False,
        "bos_token": "<|bos|>",
        "eos_token": "<|eos|>",
        "unk_token": "<|bos|>",
        "clean_up_tokenization_spaces": False,
        "model_max_length": 8192,
        "chat_template": CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer.json", tokenizer)
    _write_json(folder / "tokenizer_config.json", settings)


def _draw(name, shape, seed, decoder):
    """Values at a scale that makes attention selective and logits peaked."""
    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(
        shape, np.float32
    )
    offset, norms = decoder.family.norm_weight_offset, decoder.family.norms
    if name == decoder.family.final_norm:
        return 2.5 + 0.25 * noise - offset
    if name.endswith(("A_log", ".D", "linear_attn.norm.weight")):
        return 1 + 0.3 * noise
    if name.endswith("dt_bias"):  # heads that forget in one token, and in hundreds
        return np.linspace(0, -7, len(noise), dtype=np.float32)
    if len(shape) == 3:
        return noise * shape[2] ** -0.5
    if any(f".{norms[ending]}." in name for ending in ("o", "down") if ending in norms):
        return 0.6 + 0.1 * noise - offset
    if name.endswith("norm.weight"):
        return 1.1 + 0.2 * noise - offset
    if name.endswith(".bias"):
        return 0.5 * noise
    if name == EMBEDDING:
        return noise * decoder.hidden_size**-0.5
    is_writer = any(module in name for module in WRITERS)
    return noise * (0.15 if is_writer else 1.1) * shape[1] ** -0.5


def write_weights(folder, *, seed=0, dtype=ml_dtypes.bfloat16, shards=1):
    """Seeded weights for the config.json in `folder`, made a shard at a time."""
    decoder = read_decoder(folder)
    shapes = dict(tensor_shapes(decoder))
    weight_map = {}
    for number, names in enumerate(np.array_split(list(shapes), shards), 1):
        file = f"model-{number:05}-of-{shards:05}" if shards > 1 else "model"
        tensors = {
            name: _draw(name, shapes[name], seed, decoder).astype(dtype) for name in names.tolist()
        }
        save_file(tensors, folder / f"{file}.safetensors", metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"{file}.safetensors")
    if shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)


def write_toy(
    folder, architecture="llama", *, seed=0, dtype=ml_dtypes.bfloat16, shards=1, **config_overrides
) -> Path:
    """Write a whole checkpoint into `folder` and return it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    own = ARCHITECTURES[architecture]
    classes = {"architectures": [FAMILIES[own["model_type"]].model_class]}
    config = classes | COMMON | own | config_overrides
    _write_json(folder / "config.json", config)
    ends = {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    _write_json(folder / "generation_config.json", ends)
    write_tokenizer(folder, config["vocab_size"])
    write_weights(folder, seed=seed, dtype=dtype, shards=shards)
    return folder
