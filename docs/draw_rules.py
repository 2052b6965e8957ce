"""Redraw the rule graph in workflow.md from Snakemake's own, for shipped entries of each kind."""

import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

PAGE = Path(__file__).resolve().with_name("workflow.md")
_TARGETS = [f"assets/{name}" for name in ("llama32_3b", "qwen3_4b", "smollm2_135m", "minilm")]


def _edges(folder: str, target: str) -> set[tuple[str, str]]:
    def ask(option: str) -> str:
        snakefile = PAGE.parents[1] / "Snakefile"
        words = [sys.executable, "-m", "snakemake", target, "-s", str(snakefile), "-c1", option]
        return subprocess.check_output(words, cwd=folder, text=True, stderr=subprocess.STDOUT)

    planned = ask("--dry-run")
    for split in re.findall(r"input: (\S+)\s+output: (build/split/\S+)", planned):
        checkpoint, plan = (Path(folder, path) for path in split)  # `compile` hides behind them
        checkpoint.mkdir(parents=True)
        plan.parent.mkdir()
        plan.write_text('{"layers": []}')
    dot = ask("--rulegraph")
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', dot))
    return {(names[first], names[second]) for first, second in re.findall(r"(\d+) -> (\d+)", dot)}


def _direct(edges: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Without the edges that a longer path implies."""

    @cache
    def beyond(rule: str) -> set[str]:
        following = {second for first, second in edges if first == rule}
        return following.union(*map(beyond, following))

    return {(a, b) for a, b in edges if not any(b in beyond(other) for other in beyond(a))}


def redrawn() -> str:
    """Return the page with a diagram of today's rules."""
    with tempfile.TemporaryDirectory() as folder:
        edges = set().union(*(_direct(_edges(folder, target)) for target in _TARGETS))
    lines = [
        f"    {rule} --> {' & '.join(sorted(b for a, b in edges if a == rule))}\n"
        for rule in sorted({first for first, _ in edges})
    ]
    picture = f"```mermaid\nflowchart TB\n{''.join(lines)}```"
    return re.sub("```mermaid.*?```", picture, PAGE.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(redrawn())
