"""Write logits.npz: what `transformers` computes for the seeded toy checkpoints.

PyTorch stays out of the project's environment, so name the Python of another one that has
torch and transformers 4.57.3:

    PYTHONPATH=tests scripts/run python tests/golden/write_golden.py OTHER/bin/python
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).with_name("logits.npz")
LINEAR = {"rope_type": "linear", "factor": 4.0}
# Case -> toy, sequence length, arguments of write_toy.
CASES = {
    "llama": ("llama", 48, {}),
    "llama-biases-linear-rope": (
        "llama",
        48,
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": LINEAR, "dtype": np.float32},
    ),
    "llama3": ("llama3", 300, {"shards": 3}),
    "phi3-short": ("phi3", 48, {}),
    "phi3-long": ("phi3", 300, {}),
    "qwen2": ("qwen2", 48, {"dtype": np.float16}),
    "qwen3": ("qwen3", 48, {}),
}


def tokens_and_rows(case):
    length = CASES[case][1]
    return [(i * i * 7 + i * 31 + 11) % 384 for i in range(length)], [0, 1, length // 2, length - 1]


def write_case(folder, case):
    from support.toys import write_toy

    return write_toy(folder, CASES[case][0], **CASES[case][2])


def run_transformers(root):
    import torch
    from transformers import AutoModelForCausalLM

    logits = {}
    for case in CASES:
        model = AutoModelForCausalLM.from_pretrained(root / case, dtype=torch.float32)
        tokens, rows = tokens_and_rows(case)
        with torch.no_grad():
            logits[case] = model(torch.tensor([tokens])).logits[0, rows].numpy()
    np.savez(GOLDEN, **logits)


if __name__ == "__main__":
    if sys.argv[1] == "--toys":
        run_transformers(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for name in CASES:
                write_case(Path(scratch, name), name)
            subprocess.run([sys.argv[1], __file__, "--toys", scratch], check=True)
