"""The cost of a build at Llama 3.2 3B's size. Its weights are random, so it shows no quality."""

import sys
from collections.abc import Iterator
from pathlib import Path

from main_build import configure
from measure import REPOSITORY, measure, snakemake
from npu_assets.base import files

Row = tuple[str, str, str]

LLAMA_3B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "bos_token_id": 128000,
    "eos_token_id": [128001, 128008, 128009],
}
_ENTRY = {
    "source": "local",
    "checkpoint": "checkpoint",
    "chip": "x-elite",
    "precision": "w4a16",
    "context_length": 4096,
    "prompt_window": 128,
    # Random weights predict nothing, so the KL checks only add their cost. The others gate.
    "validation": {"depth": "brief", "max_kl": 100, "max_generation_kl": 100},
}


def rows(folder: Path) -> Iterator[Row]:
    """Build random weights of Llama 3.2 3B's shape, and yield what that cost."""
    if not (folder / "checkpoint").exists():
        with files.staged(folder / "checkpoint") as draft:
            draft.mkdir()
            files.write_json(draft / "config.json", LLAMA_3B)
            measure([sys.executable, REPOSITORY / "tests/support/toys.py", draft], folder)
    configure(folder, {"large": _ENTRY})
    resumed = " (resumed)" if (folder / "build").exists() else ""
    cost = measure(snakemake("assets/large", cores=2), folder)
    size = sum(path.stat().st_size for path in files.members(folder / "assets/large"))
    name = f"Llama 3.2 3B's shape, w4a16{resumed}"
    took = f"{cost.seconds / 60:.0f} min ({cost.cpu_seconds / 60:.0f} CPU min)"
    yield f"{name}: time to a published bundle", took, "AI Hub: 2 to 3 h"
    memory = f"{cost.total_mb / 1e3:.1f} GB in all; largest process {cost.largest_mb / 1e3:.1f} GB"
    yield f"{name}: memory", memory, "AI Hub: 80 GB"
    yield f"{name}: bundle", f"{size / 1e9:.2f} GB", ""
