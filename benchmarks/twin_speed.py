"""A twin's speed in stock GenAI, beside that of another twin, such as an earlier release's."""

import argparse
import time
from pathlib import Path
from statistics import median

import npu_assets  # noqa: F401 (turns telemetry off before ONNX Runtime loads)

# isort: split
import numpy as np
import onnxruntime_genai as og

from measure import print_table

_PROMPT_TOKENS, _REPLY_TOKENS, _TURNS = 128, 24, 3


def _measure_rates(model: og.Model) -> tuple[float, float]:
    """Return the tokens a second in a prompt, and in a reply."""
    params = og.GeneratorParams(model)
    params.set_search_options(do_sample=False, min_length=_PROMPT_TOKENS + _REPLY_TOKENS + 2)
    generator = og.Generator(model, params)
    start = time.perf_counter()
    generator.append_tokens(np.arange(100, 100 + _PROMPT_TOKENS, dtype=np.int32))
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(_REPLY_TOKENS):
        generator.generate_next_token()
    return _PROMPT_TOKENS / (first - start), _REPLY_TOKENS / (time.perf_counter() - first)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("twins", nargs=2, type=Path, help="the twin, and the other")
    models = [og.Model(str(twin)) for twin in parser.parse_args().twins]
    rates = np.array([[_measure_rates(model) for model in models] for _ in range(_TURNS)])
    rows = []
    for name, (ours, other) in zip(("In a prompt", "In a reply"), rates.T, strict=True):
        figures = median(ours), median(other), median(ours / other)
        rows.append((name, *(f"{figure:.1f}" for figure in figures)))
    print_table(("Tokens a second", "The twin", "The other", "Ratio"), rows)


if __name__ == "__main__":
    main()
