"""Write logits.npz: what `transformers` and PEFT compute for the seeded toy checkpoints.

PyTorch stays out of the project's environment, so name the Python of another one that has
torch, transformers 5.27.1 and peft 0.22.0:

    PYTHONPATH=tests scripts/run python tests/golden/write_golden.py OTHER/bin/python [CASE …]

With cases, only those are computed again. PEFT is needed only for those of adapters.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).with_name("logits.npz")
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 12}
GEMMA_ROPES = {
    "rope_scaling": None,
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
MAMBA_BIASES = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "position_embedding_type": "rope",
    "mamba_proj_bias": True,
    "mamba_conv_bias": False,
    "mamba_n_groups": 1,
    "mamba_d_conv": 2,
}
LFM2_BIASES = {
    "layer_types": ["conv", "conv", "full_attention"],
    "conv_bias": True,
    "conv_L_cache": 4,
    "block_auto_adjust_ff_dim": False,
    "tie_embedding": True,
}
QWEN3_5_MULTIMODAL = {
    "stored": "with a tower and mtp",
    "attention_bias": True,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ENDS = ["embed_tokens", "lm_head"]
# Around the edges of a prompt window of 16, and after 200 more tokens.
HYBRID_LENGTH, HYBRID_ROWS = 240, [0, 1, 14, 15, 16, 17, 32, 33, 120, *range(232, 240)]
# Case -> toy, sequence length, arguments of write_toy.
MODELS = {
    "gemma3": ("gemma3", 48, {}),
    "gemma3-multimodal": ("gemma3", 48, {"stored": "multimodal", "tie_word_embeddings": True}),
    "gemma3-newer-config": ("gemma3", 48, GEMMA_ROPES),
    "granite": ("granite", 48, {"attention_bias": True, "mlp_bias": True}),
    "granite4": ("granite4", HYBRID_LENGTH, {}),
    "granite4h": ("granite4h", HYBRID_LENGTH, {}),
    "granite4h-biases-rope": ("granite4h", 48, MAMBA_BIASES),
    "lfm2": ("lfm2", HYBRID_LENGTH, {}),
    "lfm2-biases": ("lfm2", 48, LFM2_BIASES),
    "llama": ("llama", 48, {}),
    "llama-biases-linear-rope": (
        "llama",
        48,
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": LINEAR, "dtype": np.float32},
    ),
    "llama-gelu": ("llama", 48, {"hidden_act": "gelu_pytorch_tanh"}),
    "llama-tied-with-its-own-head": ("llama", 48, {"stored": "tied flag"}),
    "llama3": ("llama3", 300, {"shards": 3}),
    "llama3-head-alone": ("llama3", 48, {"stored": "head alone"}),
    "mistral": ("mistral", 48, {}),
    "phi3-short": ("phi3", 48, {}),
    "phi3-long": ("phi3", 300, {}),
    "phi3-default-length": ("phi3", 300, {"stored": "no length", "max_position_embeddings": 8192}),
    "phi4": ("phi4", 48, {"sliding_window": 12}),
    "qwen2": ("qwen2", 48, {"dtype": np.float16}),
    "qwen2-sliding-yarn": ("qwen2", 48, SLIDING | {"max_window_layers": 1, "rope_scaling": YARN}),
    "qwen3": ("qwen3", 48, {}),
    "qwen3-yarn": ("qwen3", 48, {"rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 1}}),
    "qwen3_5": ("qwen3_5", HYBRID_LENGTH, {}),
    "qwen3_5-multimodal": ("qwen3_5", 48, QWEN3_5_MULTIMODAL),
    "smollm3": ("smollm3", 48, {}),
    "smollm3-sliding": ("smollm3", 48, SLIDING),
}
# Case -> toy, arguments of write_adapter. The toy llama3 has a tied head.
ADAPTERS = {
    "lora": ("llama", {}),
    "lora-fused": ("phi4", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "lora-patterns": (
        "llama",
        {
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"layers\.1\..*q_proj": 1, "down_proj": 3},
        },
    ),
    "dora": ("qwen2", {"use_dora": True, "target_modules": ["q_proj", "down_proj", *ENDS]}),
    "lora-scaled-embedding": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "lora-tied-embedding": ("llama3", {"target_modules": ["embed_tokens", "q_proj"]}),
    "lora-tied-head": ("llama3", {"target_modules": ["lm_head"]}),
    "saved-tied-embedding": ("llama3", {"modules_to_save": ["embed_tokens"]}),
    "saved-ends-and-norm": ("llama3", {"modules_to_save": [*ENDS, "input_layernorm"]}),
    "added-tokens": ("llama3", {"added_tokens": 8}),
    "added-tokens-saved-ends": ("llama3", {"added_tokens": 8, "modules_to_save": ENDS}),
    "trained-tokens": ("llama3", {"trainable_token_indices": [11, 49]}),
    "trained-tokens-apart": (
        "llama3",
        {"trainable_token_indices": {"model.embed_tokens": [11, 49], "lm_head": [5, 7]}},
    ),
}
CASES = [*MODELS, *ADAPTERS]


def tokens_and_rows(case):
    length = MODELS[case][1] if case in MODELS else 48
    tokens = [(i * i * 7 + i * 31 + 11) % 384 for i in range(length)]
    if length == HYBRID_LENGTH:  # these are forced as a reply, which an EOS would end
        return [max(token, 2) for token in tokens], HYBRID_ROWS
    return tokens, [0, 1, length // 2, length - 1]


def _store(folder, form):
    """Save the checkpoint again, in another of the forms that exist."""
    from safetensors.numpy import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if form == "tied flag":
        config["tie_word_embeddings"] = True
    elif form == "no length":
        del config["original_max_position_embeddings"]
    elif form == "head alone":
        weights[HEAD] = weights.pop(EMBEDDING)
    elif form == "with a tower and mtp":
        weights = {n.replace("model.", "model.language_model."): x for n, x in weights.items()}
        weights["model.visual.merger.norm.bias"] = np.zeros(8, np.float32)
        weights["mtp.norm.weight"] = np.zeros(8, np.float32)
        inner = {key: value for key, value in config.items() if key != "architectures"}
        config = {"model_type": "qwen3_5", "text_config": inner, "vision_config": {"depth": 1}}
        config["architectures"] = ["Qwen3_5ForConditionalGeneration"]
    else:
        weights = {f"language_model.{name}": tensor for name, tensor in weights.items()}
        weights["vision_tower.vision_model.post_layernorm.bias"] = np.zeros(8, np.float32)
        eyes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        eyes |= {"intermediate_size": 8, "image_size": 32, "patch_size": 2}
        inner = {key: value for key, value in config.items() if key != "architectures"}
        config = {"model_type": "gemma3", "text_config": inner, "vision_config": eyes}
        config["architectures"] = ["Gemma3ForConditionalGeneration"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def write_case(folder, case):
    """Return the checkpoint that the workflow would read."""
    from npu_assets.models.adapted import adapt
    from support.adapters import write_adapter
    from support.toys import write_toy

    if case in ADAPTERS:
        base = write_toy(folder / "base", ADAPTERS[case][0])
        adapter = write_adapter(folder / "adapter", base, **ADAPTERS[case][1])
        adapt(checkpoint=base, adapter=adapter, output=folder / "adapted")
        return folder / "adapted"
    toy, _, options = MODELS[case]
    base = write_toy(folder / "base", toy, **{k: v for k, v in options.items() if k != "stored"})
    if "stored" in options:
        _store(base, options["stored"])
    return base


def run_transformers(root, cases):
    import torch
    from transformers import AutoModelForCausalLM

    logits = {} if cases == CASES else dict(np.load(GOLDEN))
    for case in cases:
        model = AutoModelForCausalLM.from_pretrained(root / case / "base", dtype=torch.float32)
        if case in ADAPTERS:
            from peft import PeftModel

            if added := ADAPTERS[case][1].get("added_tokens"):
                model.resize_token_embeddings(model.config.vocab_size + added)
            model = PeftModel.from_pretrained(model, root / case / "adapter")
        tokens, rows = tokens_and_rows(case)
        with torch.no_grad():
            logits[case] = model.eval()(input_ids=torch.tensor([tokens])).logits[0, rows].numpy()
    np.savez(GOLDEN, **logits)


if __name__ == "__main__":
    if sys.argv[1] == "--toys":
        run_transformers(Path(sys.argv[2]), sys.argv[3:])
    else:
        names = sys.argv[2:] or CASES
        with tempfile.TemporaryDirectory() as scratch:
            for name in names:
                write_case(Path(scratch, name), name)
            subprocess.run([sys.argv[1], __file__, "--toys", scratch, *names], check=True)
